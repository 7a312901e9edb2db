// The CUDA kernels, and how each pass is shared among blocks. Every launch goes to the caller's
// stream, with no synchronisation, so that a CUDA graph can capture it.
#pragma once

#include "cuda/adjoint.cuh"
#include "engine/route.h"

namespace capsule::CAPSULE_TARGET {

constexpr int kBlock = kRowThreads * kSeats, kSmallBlock = 64;

template <class C, class Pass>
__global__ void __launch_bounds__(kBlock)
    sweep_kernel(const __grid_constant__ Job<C> job,
                 const __grid_constant__ SweepScratch<C> scratch, Pass pass) {
  const Index bundles = job.groups.size() / kRowThreads;
  for (Index task = blockIdx.x; task < bundles * job.splits; task += gridDim.x) {
    // Neighbouring blocks read the same weights.
    const int split = task / bundles;
    const Rows<C::L> rows(job.p.rows, task % bundles * kRowThreads + Thread().row);
    Team<C> team(job, scratch, split, rows.group);
    team.parents([&](int, auto own) { pass.start(job, own.sums); });
    const Range tiles = Range{0, job.tiles()}.part(split, job.splits);
    for (int n = tiles.begin; n < tiles.end; ++n) pass(job, team, rows, job.tile(n));
    team.save_sums();
  }
}

template <class C>
__global__ void __launch_bounds__(kBlock)
    adjoint_kernel(const __grid_constant__ Job<C> job,
                   const __grid_constant__ AdjointScratch<C> scratch,
                   const __grid_constant__ AdjointPlan<C> plan) {
  for (Index task = blockIdx.x; task < plan.tasks(); task += gridDim.x) {
    const Range units = plan.units_of(task);
    for (Index unit = units.begin; unit < units.end; ++unit) {
      adjoint_unit(job, scratch, plan.bundle(unit), plan.span(job, task, unit),
                   plan.d_weights(job, task), unit == units.begin);
    }
  }
}

template <class C, class Step>
__global__ void each_kernel(const __grid_constant__ Job<C> job, Index count, Step step) {
  const Index threads = Index(gridDim.x) * blockDim.x;
  for (Index n = Index(blockIdx.x) * blockDim.x + threadIdx.x; n < count; n += threads)
    step(job, n);
}

// Numbers the (group, parent) pairs in the order in which their state lies.
template <class C, class Step>
struct ForParent {
  Step step;
  CAPSULE_FN void operator()(const Job<C>& job, Index n) const {
    const Index seat = n / kRowThreads;
    step(job, Rows<C::L>(job.p.rows, seat / job.p.J * kRowThreads + n % kRowThreads),
         seat % job.p.J);
  }
};

inline void check(cudaError_t error) {
  if (error != cudaSuccess) refuse(cudaGetErrorString(error));
}

template <class C>
struct Gpu {
  // A split's sums take about as much memory as this many children's votes.
  static constexpr int kLeastChildren = 16;

  Job<C>& job;
  int seats;
  Index sweep_blocks, adjoint_blocks;
  SweepScratch<C> sweep_scratch;
  AdjointScratch<C> adjoint_scratch;
  AdjointPlan<C> plan{};

  static std::size_t run(const Problem& p, bool backward, void* workspace) {
    return route<Gpu>(Job<C>(p, all_groups<C>(p)), backward, workspace);
  }

  Gpu(Job<C>& job, Arena& arena, bool backward) : job(job) {
    seats = least<Index>(kSeats, ceil_div(job.p.J, kSeatsInWarp) * kSeatsInWarp);
    // About 512 threads for each multiprocessor. A fixed shape has no scratch to limit its grid.
    const Index wanted = job.p.workers * Index(2 * kSeats / seats);
    const Index bundles = job.groups.size() / kRowThreads,
                limit = C::Shape::kFixed ? 1 << 30 : wanted;
    const Index splits = least(ceil_div(wanted, bundles), ceil_div(job.I, kLeastChildren));
    job.reserve(arena, least<Index>(splits, job.tiles()), backward);
    sweep_blocks = least(bundles * job.splits, limit);
    if (!C::Shape::kFixed) sweep_scratch = {job, arena, sweep_blocks};
    if (!backward) return;
    plan = {job, arena, bundles, wanted};
    adjoint_blocks = least(plan.tasks(), limit);
    if (!C::Shape::kFixed) adjoint_scratch = {job, arena, adjoint_blocks, seats};
  }

  template <class Pass>
  void sweep(Pass pass) const {
    launch(sweep_kernel<C, Pass>, sweep_blocks, seats * kRowThreads, sweep_scratch, pass);
  }

  void iterate(auto passes) const { passes(); }

  void adjoint() const {
    for (AdjointPlan<C> at = plan; at.position < job.I / job.p.C; ++at.position) {
      launch(adjoint_kernel<C>, adjoint_blocks, seats * kRowThreads, adjoint_scratch, at);
    }
  }

  template <class Step>
  void each(Index count, Step step) const {
    const Index blocks = least<Index>(ceil_div(count, kSmallBlock), 32 * job.p.workers);
    launch(each_kernel<C, Step>, blocks, kSmallBlock, count, step);
  }

  template <class Step>
  void each_parent(Step step) const {
    each(job.groups.size() * job.p.J, ForParent<C, Step>{step});
  }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, Index blocks, int threads, const Arguments&... arguments) const {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(blocks), config.blockDim = dim3(threads);
    config.stream = static_cast<cudaStream_t>(job.p.stream);
    check(cudaLaunchKernelEx(&config, kernel, job, arguments...));
  }
};

}  // namespace capsule::CAPSULE_TARGET

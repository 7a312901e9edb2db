// How a CPU shares each pass among its threads.
#pragma once

#include "cpu/adjoint.h"
#include "cpu/row_owners.h"
#include "cpu/threads.h"
#include "engine/route.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct Cpu {
  // A task takes up to kBundle groups through kChunk tiles at a time, whose weights stay in L2.
  static constexpr int kBundle = 8, kChunk = 4;
  // Under this many vote entries, waking a thread costs more than it saves.
  static constexpr Index kEntriesForThreads = 1 << 15;

  Job<C>& job;
  int workers;
  Index bundles;
  AdjointPlan<C> plan{};
  char* scratch;  // [workers, scratch_bytes]
  std::size_t scratch_bytes;

  static std::size_t run(const Problem& p, bool backward, void* workspace) {
    if (RowOwners<C> owners(p); owners.suits()) {
      return owners.run(workspace, [&](const Problem& part, Range groups, void* memory) {
        return route<C, Cpu>(part, groups, backward, memory);
      });
    }
    return route<C, Cpu>(p, all_groups<C>(p), backward, workspace);
  }

  Cpu(Job<C>& job, Arena& arena, bool backward) : job(job) {
    const Index groups = job.groups.size();
    const double entries = double(groups) * C::L * job.I * job.p.J * job.H();
    workers = entries < kEntriesForThreads ? 1 : job.p.workers;
    const Index tasks = workers > 1 ? 4 * workers : 1;  // spare ones even out the finish
    // Splitting the children, unlike the rows, reads no weight twice.
    bundles = ceil_div(groups, kBundle);
    const Index splits = least<Index>(ceil_div(tasks, bundles), ceil_div(job.tiles(), kChunk));
    bundles = most(bundles, least(groups, ceil_div(tasks, splits)));
    job.reserve(arena, splits, backward);

    Arena for_sweep{nullptr}, for_adjoint{nullptr};
    Team<C>(job, for_sweep), AdjointWorker<C>(job, for_adjoint);
    scratch_bytes = most(for_sweep.used, for_adjoint.used);
    scratch = arena.take<char>(workers * scratch_bytes);
    if (backward) plan = {job, arena, ceil_div(groups, AdjointWorker<C>::kBundle), tasks};
  }

  void sweep(auto pass) const {
    in_parallel(workers, bundles * job.splits, [&](Index task, int worker) {
      Arena own{scratch + worker * scratch_bytes};
      Team<C> team(job, own);
      const int split = task % job.splits;
      const Range groups = job.groups.part(task / job.splits, bundles);
      const Range tiles = Range{0, job.tiles()}.part(split, job.splits);
      for (Index chunk = tiles.begin; chunk < tiles.end; chunk += kChunk) {
        for (Index g = groups.begin; g < groups.end; ++g) {
          const Rows<C::L> rows(job.p.rows, g);
          team.sums = job.sums(split, g, 0).first;
          if (chunk == tiles.begin) team.parents([&](int, auto own) { pass.start(job, own.sums); });
          for (Index n = chunk; n < least(chunk + kChunk, tiles.end); ++n) {
            pass(job, team, rows, job.tile(n));
          }
        }
      }
    });
  }

  void each_parent(auto step) const {
    const Index parts = least<Index>(job.p.J, ceil_div(workers, job.groups.size()));
    in_parallel(workers, job.groups.size() * parts, [&](Index task, int) {
      const Rows<C::L> rows(job.p.rows, job.groups.begin + task / parts);
      const Range parents = Range{0, job.p.J}.part(task % parts, parts);
      for (Index j = parents.begin; j < parents.end; ++j) step(job, rows, j);
    });
  }

  void each(Index count, auto step) const {
    in_parallel(workers, workers, [&](Index part, int) {
      const Range range = Range{0, count}.part(part, workers);
      for (Index n = range.begin; n < range.end; ++n) step(job, n);
    });
  }

  void adjoint(const AdjointPlan<C>& plan) const {
    in_parallel(workers, plan.tasks(), [&](Index task, int worker) {
      Arena own{scratch + worker * scratch_bytes};
      const AdjointWorker<C> run(job, own);
      const Range units = plan.units_of(task);
      for (Index unit = units.begin; unit < units.end; ++unit) {
        run(plan.bundle(job, unit), plan.span(job, task, unit), plan.d_weights(job, task),
            unit == units.begin);
      }
    });
  }
};

}  // namespace capsule::CAPSULE_TARGET

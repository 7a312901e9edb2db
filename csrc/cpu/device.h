// How a CPU shares each pass among its threads.
#pragma once

#include "cpu/adjoint.h"
#include "cpu/shares.h"
#include "cpu/threads.h"
#include "engine/route.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct Cpu {
  using Scalar = typename C::Scalar;
  // A task takes up to kBundle groups through kChunk tiles at a time, whose weights stay in L2.
  static constexpr int kBundle = 8, kChunk = 4;
  static constexpr Index kCacheBytes = 256 << 10;

  Job<C>& job;
  int workers;
  Index bundles;
  AdjointPlan<C> plan{};
  char* scratch;  // [workers, scratch_bytes]
  std::size_t scratch_bytes;

  static std::size_t run(const Problem& p, bool backward, void* workspace) {
    const bool fold = Job<C>::kFolds && folds(p, C::L);
    const Shares<C> shares(fold ? folded<C>(p) : Job<C>(p, all_groups<C>(p)));
    return shares.run(p.workers, workspace, [&](const Job<C>& share, void* memory) {
      return route<Cpu>(share, backward, memory);
    });
  }

  Cpu(Job<C>& job, Arena& arena, bool backward) : job(job), workers(job.p.workers) {
    const Index groups = job.groups.size();
    // Spare tasks even out the finish.
    const Index tasks = workers > 1 && !job.stores() ? 4 * workers : workers;
    // Splitting the children, unlike the rows, reads no weight twice.
    bundles = job.stores() ? 1 : ceil_div(groups, kBundle);
    const Index splits = least<Index>(ceil_div(tasks, bundles), ceil_div(job.tiles(), kChunk));
    bundles = most(bundles, least(groups, ceil_div(tasks, splits)));
    job.reserve(arena, splits, backward);

    Arena for_sweep{nullptr}, for_adjoint{nullptr};
    Team<C>(job, for_sweep), AdjointWorker<C>(job, for_adjoint);
    scratch_bytes = most(for_sweep.used, for_adjoint.used);
    scratch = arena.take<char>(workers * scratch_bytes);
    const bool repeats = job.stores() && job.period() < job.p.C;
    const Index last_tasks = repeats ? tasks * job.tiles_of(job.period()) : tasks;
    if (backward) plan = {job, arena, ceil_div(groups, Bundle<C>::size(job)), last_tasks};
  }

  // Stored votes stay with one thread in every pass: cores need not share a cache.
  void share_out(Index count, auto task) const {
    job.stores() ? in_stretches(workers, count, task) : in_parallel(workers, count, task);
  }

  void iterate(auto passes) const {
    if (job.stores()) store_votes();
    // A lone thread takes no more groups through the iterations than its cache holds.
    const Range all = job.groups;
    const Index unit = whole_images<C>(job.p);
    const Index fit = most<Index>(kCacheBytes / bytes_of_group(job) / unit, 1) * unit;
    const Index each = workers == 1 && job.stores() ? fit : all.size();
    for (Index n = 0; n * each < all.size(); ++n) {
      job.groups = all.piece(n, each);
      passes();
    }
    job.groups = all;
  }

  void store_votes() const {
    const Index size = Bundle<C>::size(job), pieces = ceil_div(job.groups.size(), size);
    share_out(pieces * job.splits, [&](Index task, int worker) {
      Arena own{scratch + worker * scratch_bytes};
      Bundle<C> bundle(job, own);
      bundle.choose(job.groups.piece(task % pieces, size));
      const Range tiles = Range{0, job.tiles()}.part(task / pieces, job.splits);
      for (Index n = tiles.begin; n < tiles.end; ++n) bundle.load(job.tile(n)), bundle.store();
    });
  }

  void sweep(auto pass) const {
    share_out(bundles * job.splits, [&](Index task, int worker) {
      Arena own{scratch + worker * scratch_bytes};
      Team<C> team(job, own);
      team.revisits = pass.revisits(job);
      const int split = task % job.splits;
      const Range groups = job.groups.part(task / job.splits, bundles);
      const Range tiles = Range{0, job.tiles()}.part(split, job.splits);
      const Index step = job.stores() ? tiles.size() : kChunk;
      for (Index chunk = tiles.begin; chunk < tiles.end; chunk += step) {
        for (Index g = groups.begin; g < groups.end; ++g) {
          const Rows<C::L> rows(job.p.rows, g);
          team.sums = job.sums(split, g, 0).first;
          if (chunk == tiles.begin) team.parents([&](int, auto own) { pass.start(job, own.sums); });
          for (Index n = chunk; n < least(chunk + step, tiles.end); ++n) {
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
    in_stretches(workers, count, [&](Index n, int) { step(job, n); });
  }

  // Threads must take the positions of a window in turns. A lone one finishes each bundle first,
  // while its parents' state is in the cache.
  void adjoint() const {
    const Range positions{0, job.I / job.p.C};
    if (workers == 1) return adjoint({0, plan.tasks()}, positions, 0);
    for (Index at = 0; at < positions.end; ++at) {
      share_out(plan.tasks(),
                [&](Index task, int worker) { adjoint({task, task + 1}, {at, at + 1}, worker); });
    }
  }

  // The tasks must have the same units.
  void adjoint(Range tasks, Range positions, int worker) const {
    Arena own{scratch + worker * scratch_bytes};
    AdjointWorker<C> run(job, own);
    AdjointPlan<C> at = plan;
    Scalar* d_weights = plan.d_weights(job, tasks.begin);
    const bool begun = job.continues && d_weights == job.p.grad_weight.data;
    const Range units = plan.units_of(tasks.begin);
    for (Index unit = units.begin; unit < units.end; ++unit) {
      run.bundle.choose(job.groups.piece(plan.bundle(job, unit), Bundle<C>::size(job)));
      for (at.position = positions.begin; at.position < positions.end; ++at.position) {
        for (Index task = tasks.begin; task < tasks.end; ++task) {
          run(at.span(job, task, unit), d_weights, unit == units.begin && !begun);
        }
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

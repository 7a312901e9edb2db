// How a CPU shares each pass among its threads.
#pragma once

#include "cpu/adjoint.h"
#include "cpu/shares.h"
#include "cpu/sweep.h"
#include "cpu/threads.h"
#include "engine/route.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct Cpu {
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;
  static constexpr Index kCacheBytes = 256 << 10;
  static constexpr int kLeastTiles = 4;  // in a split of the children

  Job<C>& job;
  int workers;
  Index bundles;
  AdjointPlan<C> plan{};
  Columns<C> columns;
  Span* spans;    // [tiles]
  char* scratch;  // [workers, scratch_bytes]
  std::size_t scratch_bytes;

  static std::size_t run(const Problem& p, bool backward, void* workspace) {
    const bool fold = Job<C>::kFolds && folds(p, C::L);
    const Shares<C> shares(fold ? folded<C>(p) : Job<C>(p, all_groups<C>(p)), backward);
    return shares.run(p.workers, workspace, [&](const Job<C>& share, void* memory) {
      return route<Cpu>(share, backward, memory);
    });
  }

  Cpu(Job<C>& job, Arena& arena, bool backward)
      : job(job), workers(job.p.workers), columns(job, arena) {
    const Index groups = job.groups.size();
    // Spare tasks even out the finish.
    const Index tasks = workers > 1 && !job.holds_tiles() ? 4 * workers : workers;
    // Splitting the children, unlike the rows, reads no weight twice.
    bundles = job.holds_tiles() ? 1 : ceil_div(groups, Bundle<C>::size(job));
    const Index splits = least<Index>(ceil_div(tasks, bundles),
                                      ceil_div(job.tiles(), job.fill() < C::B ? 1 : kLeastTiles));
    bundles = most(bundles, least(groups, ceil_div(tasks, splits)));
    job.reserve(arena, splits, backward);
    auto* rows = arena.take<Rows<C::L>>(groups);
    for (Index g = 0; rows && g < groups; ++g) {
      rows[g] = Rows<C::L>(job.p.rows, job.groups.begin + g);
    }
    job.all_rows = rows;
    spans = arena.take<Span>(job.tiles());
    for (int n = 0; spans && n < job.tiles(); ++n) spans[n] = job.tile(n);

    Arena for_sweep{nullptr}, for_adjoint{nullptr};
    SweepWorker<C>(job, columns, for_sweep);
    if (backward) AdjointWorker<C>(job, columns, for_adjoint);
    scratch_bytes = most(for_sweep.used, for_adjoint.used);
    scratch = arena.take<char>(workers * scratch_bytes);
    const bool repeats = job.period() < job.p.C;
    const Index last_tasks = repeats ? tasks * job.tiles_of(job.period()) : tasks;
    if (backward) plan = {job, arena, ceil_div(groups, Bundle<C>::size(job)), last_tasks};
  }

  // What is held for a tile stays with one thread in every pass: cores need not share a cache.
  void share_out(Index count, auto task) const {
    job.holds_tiles() ? in_stretches(workers, count, task) : in_parallel(workers, count, task);
  }

  // The n-th of the nearly equal bundles that cover `groups`.
  Range bundle_of(Range groups, Index n) const {
    return groups.part(n, ceil_div(groups.size(), Bundle<C>::size(job)));
  }

  void iterate(auto passes) const {
    // A lone thread takes no more groups through the iterations than its cache holds.
    const Range all = job.groups;
    const Index unit = whole_images<C>(job.p);
    const Index bytes = job.bytes_of_parents() + job.stored_in_group() * sizeof(Tile);
    const bool fits = workers == 1 && job.stores() && bytes * unit <= 2 * kCacheBytes;
    const Index each = fits ? most<Index>(kCacheBytes / bytes / unit, 1) * unit : all.size();
    if (job.stores()) fill_store();
    for (Index n = 0; n * each < all.size(); ++n) {
      job.groups = all.piece(n, each);
      passes();
    }
    job.groups = all;
  }

  void fill_store() const {
    const Index pieces = ceil_div(job.groups.size(), Bundle<C>::size(job));
    share_out(pieces * job.splits, [&](Index task, int worker) {
      Arena own{scratch + worker * scratch_bytes};
      SweepWorker<C> run(job, columns, own);
      run.bundle.choose(bundle_of(job.groups, task % pieces));
      const Range tiles = Range{0, job.tiles()}.part(task / pieces, job.splits);
      for (Index n = tiles.begin; n < tiles.end; ++n) run.bundle.load(spans[n]), run.bundle.store();
    });
  }

  void sweep(auto pass) const {
    share_out(bundles * job.splits, [&](Index task, int worker) {
      Arena own{scratch + worker * scratch_bytes};
      SweepWorker<C> run(job, columns, own);
      const int split = task % job.splits;
      const Range groups = job.groups.part(task / job.splits, bundles);
      const Range tiles = Range{0, job.tiles()}.part(split, job.splits);
      const Index at_once = job.stores() ? 1 : run.groups_at_once(job);
      // Votes that are made again: each group takes its turn at as many weights as stay in L2.
      const Index weights = Index(C::B) * job.voters() * job.p.K * job.p.D * sizeof(Scalar);
      const Index chunk =
          job.stores() || !weights ? tiles.size() : most<Index>(kCacheBytes / 2 / weights, 1);
      for (Index c = 0; c * chunk < tiles.size(); ++c) {
        for (Index n = 0; n * at_once < groups.size(); ++n) {
          run.bundle.choose(groups.piece(n, at_once));
          run(pass, split, spans, tiles.piece(c, chunk), c == 0);
        }
      }
    });
  }

  void each_parent(auto step) const {
    const Index parts = least<Index>(job.p.J, ceil_div(workers, job.groups.size()));
    in_parallel(workers, job.groups.size() * parts, [&](Index task, int) {
      const Rows<C::L>& rows = job.rows(job.groups.begin + task / parts);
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
    const Index parts = least<Index>(plan.tiles, job.holds_tiles() ? workers : 4 * workers);
    for (Index at = 0; at < positions.end; ++at) {
      share_out(plan.splits * parts, [&](Index n, int worker) {
        const Index first = n / parts * plan.tiles;
        adjoint(Range{first, first + plan.tiles}.part(n % parts, parts), {at, at + 1}, worker);
      });
    }
  }

  // The tasks must have the same units.
  void adjoint(Range tasks, Range positions, int worker) const {
    Arena own{scratch + worker * scratch_bytes};
    AdjointWorker<C> run(job, columns, own);
    AdjointPlan<C> at = plan;
    Scalar* d_weights = plan.d_weights(job, tasks.begin);
    bool fresh = !job.continues || d_weights != job.p.grad_weight.data;
    if (job.mixes_types() && fresh) {  // no one tile is the first to reach every weight
      for (Index e = 0; e < plan.weights; ++e) d_weights[e] = 0;
      fresh = false;
    }
    const Range units = plan.units_of(tasks.begin);
    for (Index unit = units.begin; unit < units.end; ++unit, fresh = false) {
      const Range groups = bundle_of(job.groups, plan.bundle(unit));
      for (at.position = positions.begin; at.position < positions.end; ++at.position) {
        for (Index task = tasks.begin; task < tasks.end; ++task) {
          run(groups, at.span(job, task, unit), d_weights, fresh);
        }
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

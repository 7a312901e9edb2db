// Takes the rows through every pass a few groups at a time, so that their state stays in the
// cache. If there is room, so do their votes, which are then made once and not on every sweep, and
// the memo, which spares later sweeps the scores and exponentials.
#pragma once

#include "cpu/bundle.h"
#include "cpu/threads.h"
#include "engine/adjoint.h"

namespace capsule::CAPSULE_TARGET {

// The fewest groups that hold whole images. Windows of one image share children.
template <class C>
Index whole_images(const Problem& p) {
  Index groups = 1;
  if (p.kernel[0] * p.kernel[1] > 1) {
    groups = p.rows[1] * p.rows[2];
    for (int lanes = C::L; lanes > 1 && groups % 2 == 0; lanes /= 2) groups /= 2;
  }
  return groups;
}

template <class C>
struct Shares {
  using Scalar = typename C::Scalar;
  Job<C> job;
  Index unit;       // shares begin at multiples of this
  Index share;      // groups
  Index parts = 1;  // with more, each is one thread's, and has a weight gradient of its own
  Index weights;

  // In order of preference, a share holds its votes and its memo, one of them, or neither.
  Shares(const Job<C>& whole, bool backward) : job(whole), unit(whole_images<C>(whole.p)) {
    const Problem& p = job.p;
    job.p.workers = useful_workers(job);
    weights = p.grad_weight.data ? job.weights : 0;
    share = job.groups.size();
    const int layers = job.memo_layers(backward);
    job.memo_width = 1 + backward;
    if (job.folded) {
      job.stored = true, job.remembered = layers && memo_bytes(layers) * share <= p.room;
      return;
    }
    const bool full_tiles = !job.few_types() || job.mixes_types();
    const bool one_trip = !job.given_votes() && backward && p.saved && job.last_sum_only();
    if (full_tiles && !one_trip) {
      if (holds(true, layers) || (!cheap() && holds(true, 0))) return;
      if (layers && holds(false, layers)) return;
    }
    job.stored = job.remembered = false;
    if (alone() && (job.windows() || each() >= Bundle<C>::size(job))) {
      work_alone(units(Bundle<C>::size(job)));
    }
  }

  // Whether making the votes again costs about as much as reading them from L3.
  bool cheap() const { return !job.given_votes() && job.p.K < 12; }
  Index units(Index groups) const { return ceil_div(groups, unit) * unit; }
  Index each() const { return units(ceil_div(job.groups.size(), job.p.workers)); }
  Index memo_bytes(int layers) const {
    return layers * job.memo_in_group() * sizeof(typename C::Tile);
  }
  // A weight is read, and its gradient written, once for each share. A pose uses it P times.
  Index fewest() const {
    if (job.given_votes() || (job.p.P > 1 && !job.stored)) return 1;
    return least<Index>(job.groups.size(), 2);
  }

  // Threads work alone if the rows divide evenly, and more weight gradients cost little. Windows
  // may be less even: together, threads trade a child's numbers between passes, which is slow where
  // their cores share no cache.
  bool alone() const {
    const Index groups = job.groups.size(), workers = job.p.workers;
    const double entries = double(groups) * C::L * job.I * job.p.J * job.H();
    const Index spare = (workers - 1) * job.weights;
    return each() * workers <= groups + groups / (job.windows() ? 3 : 8) && each() >= fewest() &&
           spare <= entries / (cheap() && spare > 1 << 18 ? 32 : 4);
  }

  void work_alone(Index size) {
    const Index groups = job.groups.size(), workers = job.p.workers;
    share = least(size, groups);
    // Spare parts even out the finish, where they cost no more gradients.
    parts =
        weights || workers == 1 ? workers : most(workers, least(8 * workers, groups / share / 4));
    // An empty part would leave its gradient unwritten.
    parts = least(parts, ceil_div(groups, unit));
    job.p.workers = 1;
  }

  // Plans for that if there is room. The sizes were timed on two cores with 32 MB of L3.
  bool holds(bool votes, int layers) {
    const Problem& p = job.p;
    const Index groups = job.groups.size(), workers = p.workers;
    job.stored = votes, job.remembered = layers;
    // What is cheap to make again must stay well inside the cache.
    Index room = cheap() ? p.room / 8 * 5 : p.room;
    // A memo alone is worth only a small part of the memory that the votes would take.
    const Index all_votes = groups * job.stored_in_group() * sizeof(typename C::Tile);
    if (!votes && all_votes > p.room) room = least(room, all_votes / 8);
    const Index fit =
        room / Index(votes * job.stored_in_group() * sizeof(typename C::Tile) + memo_bytes(layers));
    const Index wanted = job.given_votes() ? Bundle<C>::size(job) : cheap() || C::L > 8 ? 4 : 8;
    if (alone() && units(fewest()) * workers <= fit) {
      work_alone(least(units(wanted), fit / workers / unit * unit));
      return true;
    }
    if (alone() && job.windows()) return false;
    if (least(groups, units(most(fewest(), workers))) > fit) return false;
    if (unit > 1 && votes) return groups <= fit / 4;
    share = least(groups, least(most(fit / unit * unit, unit), units(most(wanted, workers))));
    return true;
  }

  // Under this many multiply-adds, waking a thread costs more than it saves.
  static int useful_workers(const Job<C>& job) {
    const double entries = double(job.groups.size()) * C::L * job.I * job.p.J * job.H();
    return entries * (job.p.K + 8) < 1 << 19 ? 1 : job.p.workers;
  }

  // route(job, workspace) takes the job's groups through every pass, and returns the bytes it
  // needs.
  std::size_t run(int workers, void* workspace, auto route) const {
    if (parts == 1) workers = 1;
    Job<C> sized = job;
    std::size_t bytes = 0;
    // Threads that work together may split a shorter last share more finely.
    for (Index size : {share, (job.groups.size() - 1) % share + 1}) {
      sized.groups = {0, size};
      bytes = most(bytes, route(sized, nullptr));
    }
    Arena arena{workspace};
    Scalar* gradients = arena.take<Scalar>((parts - 1) * weights);
    char* scratch = arena.take<char>(workers * bytes);
    if (!workspace) return arena.used;

    in_parallel(workers, parts, [&](Index part, int worker) {
      Job<C> own = job;
      if (part && weights) own.p.grad_weight.data = gradients + (part - 1) * weights;
      const Range units = Range{0, ceil_div(job.groups.size(), unit)}.part(part, parts);
      const Range groups{units.begin * unit, least(units.end * unit, job.groups.end)};
      for (Index n = 0; n * share < groups.size(); ++n) {
        own.groups = groups.piece(n, share);
        own.continues = n > 0;
        route(own, scratch + worker * bytes);
      }
    });
    if (parts > 1 && weights) {
      const SumParts<C> sum{gradients, int(parts - 1)};
      in_stretches(weights < 1 << 16 ? 1 : workers, sum.steps(job),
                   [&](Index n, int) { sum(job, n); });
    }
    return arena.used;
  }
};

}  // namespace capsule::CAPSULE_TARGET

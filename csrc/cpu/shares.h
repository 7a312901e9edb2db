// Takes the rows through every pass a few groups at a time, so that their state stays in the
// cache. If there is room, so do their votes, which are then made once and not on every sweep.
#pragma once

#include "cpu/bundle.h"
#include "cpu/threads.h"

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

// What a sweep reads for one group.
template <class C>
Index bytes_of_group(const Job<C>& job) {
  using Algorithm = typename C::Algorithm;
  const Index each = job.size(Algorithm::kKept) + job.size(Algorithm::kSlopes);
  const Index state = job.p.iterations * (job.p.J * each + 3 * Index(job.softmaxes()));
  return (state + job.stores() * job.stored_in_group() * C::B) * sizeof(typename C::N);
}

template <class C>
struct Shares {
  using Scalar = typename C::Scalar;
  Job<C> job;
  Index unit;       // shares begin at multiples of this
  Index share;      // groups
  Index parts = 1;  // with more, each is one thread's, and has a weight gradient of its own
  Index weights;

  // In order of preference: threads that work alone or together on stored votes, then the same on
  // votes that are made again. The sizes were timed on two Zen 3 cores with 32 MB of L3.
  Shares(const Job<C>& whole) : job(whole), unit(whole_images<C>(whole.p)) {
    const Problem& p = job.p;
    const Index groups = job.groups.size(), workers = job.p.workers = useful_workers(job);
    weights = p.grad_weight.data ? job.weights : 0;
    job.stored = true;
    share = groups;
    if (job.folded) return;

    // Votes that are cheap to make again must stay well inside the cache.
    const Index room = job.given_votes() || p.K >= 12 ? p.room : p.room / 2;
    const Index bytes = job.stored_in_group() * sizeof(typename C::Tile);
    const bool full_tiles = p.T >= least(p.C, 3 * C::B) || p.T % C::B == 0;
    const Index fit = full_tiles ? room / bytes : 0;
    // A weight is read, and its gradient summed over the lanes, once for each share.
    const Index fewest = job.given_votes() ? 1 : least<Index>(groups, 2);
    const Index wanted = job.given_votes() ? Bundle<C>::kMost : 4;
    auto units = [&](Index count) { return ceil_div(count, unit) * unit; };

    // Threads work alone if the rows divide evenly, and more weight gradients cost little.
    const Index each = units(ceil_div(groups, workers));
    const bool even = each * workers <= groups + groups / 8 && each >= fewest;
    const bool light = (workers - 1) * job.weights <= groups * bytes / Index(sizeof(Scalar)) / 32;
    const bool alone = even && light;

    if (alone && units(fewest) * workers <= fit) {
      share = least(units(wanted), fit / workers / unit * unit);
    } else if (least(groups, most(fewest, workers)) <= fit && (unit == 1 || groups <= fit / 4)) {
      if (unit == 1) share = least(groups, least(fit, most(wanted, workers)));
      return;
    } else {
      job.stored = false;
      if (!alone || each < Bundle<C>::size(job)) return;
      share = units(Bundle<C>::size(job));
    }
    share = least(share, groups);
    // Spare parts even out the finish, where they cost no more gradients.
    parts =
        weights || workers == 1 ? workers : most(workers, least(8 * workers, groups / share / 4));
    job.p.workers = 1;
  }

  // Under this many vote entries, waking a thread costs more than it saves.
  static int useful_workers(const Job<C>& job) {
    const double entries = double(job.groups.size()) * C::L * job.I * job.p.J * job.H();
    return entries < 1 << 15 ? 1 : job.p.workers;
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
      in_stretches(weights < 1 << 14 ? 1 : workers, weights, [&](Index e, int) { sum(job, e); });
    }
    return arena.used;
  }
};

}  // namespace capsule::CAPSULE_TARGET

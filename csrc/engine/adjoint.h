// The last backward sweep: each vote's gradient, summed over the iterations, and taken back to the
// children and the weights at once. Each device has its own loop nest for it.
#pragma once

#include "engine/pairs.h"

namespace capsule::CAPSULE_TARGET {

// Fills d_votes for one parent, or with `adds` adds to them. Returns that parent's part of the
// activations' gradient, less what the memo holds.
template <class C>
CAPSULE_FN typename C::Tile vote_adjoint(const Pairs<C>& pairs, int j, auto votes, auto d_votes,
                                         bool adds = false) {
  using Tile = typename C::Tile;
  const Job<C>& job = pairs.job;
  const Problem& p = job.p;
  const Index g = pairs.rows.group;
  const int last = p.iterations - 1;
  const auto rule = job.rule();
  const auto vote = pairs.reader(votes, true);
  Tile d_activation = 0, d_logits = 0;

  struct Pair {
    Tile w, d_score;
  };
  auto recalled = [&](int t) {
    const Tile* memo = pairs.memo(t) + 2 * j;
    if (p.grad_logits.data && p.accumulate) d_logits = d_logits + memo[1];
    return Pair{memo[0], memo[1]};
  };
  auto pair = [&](int t) {
    if (pairs.remembers(t)) return recalled(t);
    const bool to_logits = p.grad_logits.data && (t == 0 || p.accumulate);
    const bool scored = to_logits || (t > 0 && !p.detach_votes);
    Tile c = pairs.coupling(t, pairs.score(t, j, votes), pairs.norm(t, j)), d_score = 0;
    if (scored || p.grad_activation.data) {
      Tile d_weight = pairs.d_weight(t, j, votes);
      d_activation = fma(c, d_weight, d_activation);
      if (scored) {
        d_score = c * (pairs.d_coupling(t, j, d_weight) - pairs.of_softmax(job.means, t, j, 0));
      }
      if (to_logits) d_logits = d_logits + d_score;
    }
    return Pair{c * pairs.activation, d_score};
  };
  // A vote reaches the result through each iteration's sum and score. Each way is a term that
  // adds its part to an entry of the gradient.
  auto by_sum = [&](int t, const Pair& of) {
    return rule.add_adjoint(job.kept(t, g, j), job.slopes(t, g, j), of.w);
  };
  auto by_score = [&](int t, const Pair& of) {
    return rule.score_adjoint(job.kept(t - 1, g, j), of.d_score, vote);
  };
  auto apply = [&](bool fresh, const auto&... term) {
    CAPSULE_EACH (h, job.H()) {
      Tile v = vote(h), d = fresh ? Tile(0) : d_votes[h];
      ((d = term(h, v, d)), ...);
      d_votes[h] = d;
    }
  };

  // The first three iterations share one trip through the entries, since stores are the limit.
  const int together = last >= 2 && !p.detach_votes ? 3 : 0;
  auto apply_three = [&](const Pair& a, const Pair& b, const Pair& c) {
    apply(!adds, by_sum(0, a), by_score(1, b), by_sum(1, b), by_score(2, c), by_sum(2, c));
  };
  int t = job.last_sum_only() ? last : 0;
  if (together && job.remembers()) {
    const Pair first = pair(0), second = recalled(1);
    apply_three(first, second, recalled(2));
    t = together;
  }
  for (Pair first{0, 0}, second{0, 0}; t <= last; ++t) {
    const Pair now = pair(t);
    if (t < together) {
      if (t == 0) first = now;
      if (t == 1) second = now;
      if (t == 2) apply_three(first, second, now);
    } else if (t == (p.detach_votes ? last : 0)) {
      apply(!adds, by_sum(t, now));
    } else if (!p.detach_votes) {
      apply(false, by_score(t, now), by_sum(t, now));
    }
  }
  if (p.grad_logits.data) pairs.store_d_logits(j, d_logits);
  return d_activation;
}

// How the sweep is shared out with no atomics, so that its bits repeat.
//
// The positions of a window take turns, since two of them may hold the same child. Within one, a
// task owns a tile of weights and a range of its units: the (bundle of rows, repeat of the weights)
// that use it. Each split of the units has a gradient of its own; SumParts adds them in order.
template <class C>
struct AdjointPlan {
  using Scalar = typename C::Scalar;
  int types;  // weights at one position
  int tiles, repeats, splits;
  Index units, weights;
  Scalar* parts;  // [splits - 1, weights]; split 0 writes the result itself
  int position;

  AdjointPlan() = default;
  AdjointPlan(const Job<C>& job, Arena& arena, Index bundles, Index wanted_tasks) : position(0) {
    const Problem& p = job.p;
    types = least(p.T, p.C);
    // Tiles that mix the types all count as repeats of one.
    tiles = job.mixes_types() ? 1 : job.tiles_of(types);
    repeats = job.mixes_types() ? job.tiles_of(p.C) : p.C / types;
    units = bundles * repeats;
    splits = least(units, ceil_div(wanted_tasks, tiles));
    weights = p.grad_weight.data ? job.weights : 0;
    parts = arena.take<Scalar>((splits - 1) * weights);
  }

  CAPSULE_HOST_FN Index tasks() const { return Index(tiles) * splits; }
  CAPSULE_FN Range units_of(Index task) const { return Range{0, units}.part(task / tiles, splits); }
  CAPSULE_FN Index bundle(Index unit) const { return unit / repeats; }
  CAPSULE_FN Span span(const Job<C>& job, Index task, Index unit) const {
    if (job.mixes_types()) return job.span(position, 0, job.p.C, unit % repeats);
    return job.span(position, unit % repeats * types, types, task % tiles);
  }
  CAPSULE_FN Scalar* d_weights(const Job<C>& job, Index task) const {
    Index split = task / tiles;
    return split ? parts + (split - 1) * weights : static_cast<Scalar*>(job.p.grad_weight.data);
  }
  // Whether the children's gradients start as zeros and are added to.
  static CAPSULE_FN bool adds(const Job<C>& job) { return job.windows(); }
};

template <class C>
struct SumParts {
  using Scalar = typename C::Scalar;
  static constexpr int kEach = C::kOnGpu ? 1 : 1024;  // weights in one step
  const Scalar* parts;                                // [count, weights]
  int count;

  static Index steps(const Job<C>& job) { return ceil_div(job.weights, kEach); }

  CAPSULE_FN void operator()(const Job<C>& job, Index step) const {
    const Index first = step * kEach;
    auto* total = static_cast<Scalar*>(job.p.grad_weight.data) + first;
    const int size = kEach == 1 ? 1 : least<Index>(kEach, job.weights - first);
    auto each = [size](auto act) {
      CAPSULE_SIMD
      for (int e = 0; e < size; ++e) act(e);
    };
    Scalar sums[kEach];  // on a GPU, a register
    each([&](int e) { sums[e] = total[e]; });
    for (int s = 0; s < count; ++s) {
      each([&](int e) { sums[e] += parts[s * job.weights + first + e]; });
    }
    each([&](int e) { total[e] = sums[e]; });
  }
};

}  // namespace capsule::CAPSULE_TARGET

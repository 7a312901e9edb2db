// One forward iteration: a sweep over the pairs, then each parent's finish.
//
// A sweep is written for one tile of children. Its `team` is the workers that share the tile's
// parents: one CPU thread, or the threads of a CUDA block. `team.parents(f)` calls f(j, own) for
// each parent of this worker, with storage that lasts for the tile (`votes`, `pair`) or for the
// sweep (`sums`); `team.across` reduces over the workers.
#pragma once

#include "engine/pairs.h"

namespace capsule::CAPSULE_TARGET {

struct Add {
  CAPSULE_FN auto operator()(const auto& a, const auto& b) const { return a + b; }
};
struct Maximum {
  CAPSULE_FN auto operator()(const auto& a, const auto& b) const { return maximum(a, b); }
};

template <class C>
struct ForwardSweep {
  using N = typename C::N;
  using Tile = typename C::Tile;
  Iteration it;
  Half half;

  // A leaky softmax's extra entry has the logit 0.
  static CAPSULE_FN N first_top(const Job<C>& job) { return job.p.leaky ? 0 : Pairs<C>::kLowest; }

  bool revisits(const Job<C>& job) const {
    return half == Half::both && !job.over_children() && (it.t || job.p.logits.data);
  }

  CAPSULE_FN void start(const Job<C>& job, auto sums) const {
    const int fields = job.sum_fields(job.H());
    CAPSULE_EACH (f, fields) sums[f] = 0;
    if (job.over_children()) sums[fields - 2] = first_top(job);
  }

  CAPSULE_KERNEL void operator()(const Job<C>& job, auto& team, const Rows<C::L>& rows,
                                 Span span) const {
    Pairs<C> pairs(job, rows, span);
    Source source(job, rows, span, team.stage(rows, span));
    if (job.over_children()) {
      over_children(job, team, pairs, source);
    } else {
      over_parents(job, team, pairs, source);
    }
  }

  CAPSULE_FN void over_parents(const Job<C>& job, auto& team, const Pairs<C>& pairs,
                               const auto& source) const {
    const Problem& p = job.p;
    const bool flat = pairs.flat(it.t);
    Norm<Tile> norm;
    if (half == Half::gather) {
      norm = pairs.norm(it.t, 0);
    } else if (flat) {
      norm = {0, p.initial_coupling < 0 ? N(1) / N(p.J + p.leaky) : N(p.initial_coupling)};
    } else {
      Tile top = first_top(job), total = 0;
      team.parents([&](int j, auto own) {
        source.make(j, own.votes);
        own.pair[0] = pairs.score(it.t, j, own.votes);
        top = maximum(top, own.pair[0]);
      });
      top = team.across(top, Maximum{});
      team.parents([&](int, auto own) {
        own.pair[0] = exp(own.pair[0] - top);
        total = total + own.pair[0];
      });
      total = team.across(total, Add{});
      norm = {top, inverse_or_zero(p.leaky ? total + exp(-top) : total)};
    }
    if (half != Half::gather && team.leads()) {
      pairs.keep(job.norms, it.t, 0, norm.top);
      pairs.keep(job.norms, it.t, 1, norm.inverse);
    }
    if (half == Half::normalise) return;

    const bool scored = half == Half::both && !flat;
    team.parents([&](int j, auto own) {
      if (!scored) source.make(j, own.votes);
      Tile c = scored ? own.pair[0] * norm.inverse : pairs.coupling(it.t, j, own.votes, norm);
      job.rule().add(own.sums, c * pairs.activation, pairs.reader(own.votes, it.last));
      if (it.last && p.couplings.data) pairs.store_couplings(j, c);
    });
  }

  // An online softmax: the sums are in units of exp(the largest score so far).
  CAPSULE_FN void over_children(const Job<C>& job, auto& team, const Pairs<C>& pairs,
                                const auto& source) const {
    const int fields = job.sum_fields(job.H());
    team.parents([&](int j, auto own) {
      source.make(j, own.votes);
      N &top = own.sums[fields - 2], &total = own.sums[fields - 1];
      Tile score = pairs.score(it.t, j, own.votes);
      N higher = largest(score, top);
      if (any_less(top, higher)) {
        N fade = exp(top - higher);
        CAPSULE_EACH (f, fields - 2) own.sums[f] = own.sums[f] * fade;
        total = total * fade;
        top = higher;
      }
      Tile odds = exp(score - higher);
      total = sum(odds, total);
      job.rule().add(own.sums, odds * pairs.activation, pairs.reader(own.votes, it.last));
      if (it.last && job.p.couplings.data) pairs.store_couplings(j, score);  // Finish normalises
    });
  }
};

// A parent's entries of Problem::parameters.
template <class C>
CAPSULE_FN auto parameters_of(const Job<C>& job, int j) {
  const View& view = job.p.parameters;
  return
      [&view, j](int f) { return load_constant<C>(view, j * view.stride[0] + f * view.stride[1]); };
}

// Writes a parent's first `count` numbers to a tensor [*rows, J, count].
template <class C>
CAPSULE_FN void write_parent(const View& view, const Rows<C::L>& rows, int j, int count, auto x) {
  write_run(static_cast<typename C::Scalar*>(view.data), rows.real_in(view),
            Run{j * view.stride[3], view.stride[4], count}, false,
            [&](int f) { return result(x[f]); });
}

// In a folded job, leaves in every lane of `count` numbers what merge(a, b) makes of all lanes.
template <class C>
CAPSULE_FN void join_folded(const Job<C>& job, Index group, int j, auto numbers, int count,
                            auto merge) {
  if constexpr (Job<C>::kFolds) {
    if (job.folded) join_lanes(numbers, job.sums(job.splits, group, j), count, merge);
  }
}

template <class C>
struct Finish {
  using N = typename C::N;
  Iteration it;

  CAPSULE_KERNEL void operator()(const Job<C>& job, const Rows<C::L>& rows, int j) const {
    const Index g = rows.group;
    auto sums = job.sums(0, g, j);
    if (job.over_children()) normalise(job, rows, j);
    for (int s = 1; s < job.splits; ++s) job.rule().merge(sums, job.sums(s, g, j));
    join_folded(job, g, j, sums, job.size(C::Algorithm::kSums),
                [&](auto a, auto b) { job.rule().merge(a, b); });
    job.rule().finish(it, sums, parameters_of(job, j), job.kept(most(it.t - 1, 0), g, j),
                      job.kept(it.t, g, j));
    if (it.last && job.p.output.data) {
      write_parent<C>(job.p.output, rows, j, job.size(C::Algorithm::kOutputs), sums);
    }
  }

  // Ends the online softmax over children.
  CAPSULE_FN void normalise(const Job<C>& job, const Rows<C::L>& rows, int j) const {
    const int fields = job.sum_fields(job.H()) - 2;
    auto part = [&](int s) { return job.sums(s, rows.group, j); };
    N top = ForwardSweep<C>::first_top(job);
    for (int s = 0; s < job.splits; ++s) top = maximum(top, part(s)[fields]);
    join_folded(job, rows.group, j, Slots<N>{&top}, 1,
                [](auto a, auto b) { a[0] = maximum(a[0], b[0]); });
    N total = 0;
    for (int s = 0; s < job.splits; ++s) {
      total = fma(part(s)[fields + 1], exp(part(s)[fields] - top), total);
    }
    join_folded(job, rows.group, j, Slots<N>{&total}, 1,
                [](auto a, auto b) { a[0] = a[0] + b[0]; });
    N inverse = inverse_or_zero(job.p.leaky ? total + exp(-top) : total);
    for (int s = 0; s < job.splits; ++s) {
      N share = exp(part(s)[fields] - top) * inverse;
      for (int f = 0; f < fields; ++f) part(s)[f] = part(s)[f] * share;
    }
    job.norms(it.t, rows.group, j)[0] = top;
    job.norms(it.t, rows.group, j)[1] = inverse;

    const View& view = job.p.couplings;
    if (!it.last || !view.data) return;
    Cursor<C::L> at = rows.real_in(view);
    for (int i = 0; i < job.I; ++i) {
      Index pair = pair_offset(view, i, j);
      store<C>(view, at, pair, exp(load<C>(view, at, pair) - top) * inverse);
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

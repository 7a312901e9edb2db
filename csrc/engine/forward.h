// One forward iteration: a sweep over the pairs, then each parent's finish.
//
// A sweep is written for one tile of children. Its `team` is the workers that share the tile's
// parents: one CPU thread, or the threads of a CUDA block. `team.parents(f)` calls f(j, own) for
// each parent of this worker, with storage that lasts for the tile (`votes`, `pair`) or for the
// sweep (`sums`). `team.parents_again` may take them in another order, and `team.across` reduces
// over the workers. Each step has a loop over the parents to itself: a CPU overlaps short bodies,
// but waits out a long chain such as score, exp and add.
#pragma once

#include "engine/pairs.h"

namespace capsule::CAPSULE_TARGET {

struct Add {
  CAPSULE_FN auto operator()(const auto& a, const auto& b) const { return a + b; }
};
struct Maximum {
  CAPSULE_FN auto operator()(const auto& a, const auto& b) const { return maximum(a, b); }
};

// Calls sweep(make), where make(j, votes) sees to it that a parent's votes are there.
template <class C>
CAPSULE_FN void with_source(const Job<C>& job, auto& team, const Rows<C::L>& rows, const Span& span,
                            auto sweep) {
  if (job.made_ahead()) return sweep([](int, auto) {});
  const Source source(job, rows, span, team.stage(rows, span));
  sweep([&](int j, auto votes) { source.make(j, votes); });
}

template <class C>
struct ForwardSweep {
  using N = typename C::N;
  using Tile = typename C::Tile;
  Iteration it;
  Half half;

  // A leaky softmax's extra entry has the logit 0.
  static CAPSULE_FN N first_top(const Job<C>& job) { return job.p.leaky ? 0 : Pairs<C>::kLowest; }

  bool revisits(const Job<C>& job) const {
    return half != Half::normalise && !recalls(job) && (it.t || job.p.logits.data);
  }
  // The layer of the job's memo that holds `pair`, or -1.
  CAPSULE_HOST_FN int memo_layer(const Job<C>& job) const {
    return job.remembers() && half != Half::both && it.t ? 0 : -1;
  }
  CAPSULE_HOST_FN bool recalls(const Job<C>& job) const {
    return half == Half::gather && memo_layer(job) >= 0;
  }

  CAPSULE_FN void start(const Job<C>& job, auto sums) const {
    const int fields = job.sum_fields(job.H());
    CAPSULE_EACH (f, fields) sums[f] = 0;
    if (job.over_children()) sums[fields - 2] = first_top(job);
  }

  CAPSULE_KERNEL void operator()(const Job<C>& job, auto& team, const Rows<C::L>& rows,
                                 const Span& span) const {
    Pairs<C> pairs(job, rows, span);
    with_source(job, team, rows, span, [&](auto make) {
      const bool scored = !pairs.flat(it.t) && !recalls(job);
      if (scored) {
        team.parents([&](int j, auto own) {
          make(j, own.votes);
          own.pair[0] = pairs.score(it.t, j, own.votes);
        });
      }
      // From here on a coupling is pair[0] * scale, or if the scores are flat the scale alone.
      const Tile scale =
          job.over_children() ? over_children(job, team, pairs) : over_parents(job, team, pairs);
      if (half == Half::normalise) return;
      const Tile gain = scale * pairs.activation;
      const bool flat = pairs.flat(it.t);
      team.parents_again([&](int j, auto own) {
        if (!scored) make(j, own.votes);
        job.rule().add(own.sums, flat ? gain : own.pair[0] * gain,
                       pairs.reader(own.votes, it.last));
      });
      if (it.last && job.p.couplings.data && !job.over_children()) {
        team.parents(
            [&](int j, auto own) { pairs.store_couplings(j, flat ? scale : own.pair[0] * scale); });
      }
    });
  }

  CAPSULE_FN Tile over_parents(const Job<C>& job, auto& team, const Pairs<C>& pairs) const {
    const Problem& p = job.p;
    const bool flat = pairs.flat(it.t);
    // The top that the odds in the memo are relative to.
    auto own_top = [&]() -> Tile& {
      return job.memo_of(0, pairs.rows.group, pairs.span)[job.memo_in_tile() - 1];
    };
    Norm<Tile> norm{0, 0};
    if (half == Half::gather) {
      norm = pairs.norm(it.t, 0);
      if (recalls(job)) return pairs.coupling(it.t, own_top(), norm);
    } else if (flat) {
      norm.inverse = job.uniform;
    } else {
      norm.top = first_top(job);
      team.parents([&](int, auto own) { norm.top = maximum(norm.top, own.pair[0]); });
      norm.top = team.across(norm.top, Maximum{});
    }
    Tile total = 0;
    if (!flat) {
      team.parents([&](int, auto own) {
        own.pair[0] = exp(own.pair[0] - norm.top);
        total = total + own.pair[0];
      });
    }
    if (half == Half::gather) return norm.inverse;
    if (!flat) {
      total = team.across(total, Add{});
      norm.inverse = inverse_or_zero(p.leaky ? total + exp(-norm.top) : total);
    }
    if (const int layer = it.t - job.first_norm(); layer >= 0 && team.leads()) {
      pairs.keep(job.norms, layer, 0, norm.top);
      pairs.keep(job.norms, layer, 1, norm.inverse);
    }
    if (memo_layer(job) >= 0) own_top() = norm.top;
    return norm.inverse;
  }

  // An online softmax: the sums are in units of exp(top). The top moves only when a score passes
  // it by kSlack, which is seldom, and each row's by itself.
  CAPSULE_FN Tile over_children(const Job<C>& job, auto& team, const Pairs<C>& pairs) const {
    constexpr double kSlack = 4;
    const int fields = job.sum_fields(job.H());
    const bool flat = pairs.flat(it.t);
    const Tile level = flat ? pairs.score(0, 0, static_cast<Tile*>(nullptr)) : Tile(0);
    const Tile present = if_less(level, 0, 0, 1);
    team.parents([&](int j, auto own) {
      N &top = own.sums[fields - 2], &total = own.sums[fields - 1];
      const Tile score = flat ? level : own.pair[0];
      const N highest = largest(score, top), limit = top + N(kSlack);
      if (any_less(limit, highest)) {
        const N higher = if_less(limit, highest, highest, top), fade = exp(top - higher);
        CAPSULE_EACH (f, fields - 2) own.sums[f] = own.sums[f] * fade;
        total = total * fade;
        top = higher;
      }
      if (it.last && job.p.couplings.data) pairs.store_couplings(j, score);  // Finish normalises
      own.pair[0] = flat ? present : exp(score - top);
      total = sum(own.pair[0], total);
    });
    return present;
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

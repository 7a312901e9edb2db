// One backward iteration: each parent's adjoint, then a sweep that takes it through the softmax to
// the parents of the iteration before. The votes' gradient waits for one last sweep: adjoint.h.
#pragma once

#include "engine/forward.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct FinishAdjoint {
  using N = typename C::N;
  Iteration it;

  CAPSULE_KERNEL void operator()(const Job<C>& job, const Rows<C::L>& rows, int j) const {
    using Algorithm = typename C::Algorithm;
    const Problem& p = job.p;
    const Index g = rows.group;
    auto pulls = job.sums(0, g, j), kept = job.kept(it.t, g, j), slopes = job.slopes(it.t, g, j);
    if (it.last) {
      const View& view = p.grad_output;
      Run run{j * view.stride[3], view.stride[4], job.size(Algorithm::kOutputs)};
      load_run<C>(view, rows.real_in(view), run, [&](int f) -> N& { return pulls[f]; });
    } else {
      const int count = job.size(Algorithm::kPulls);
      auto add = [&](auto a, auto b) {
        CAPSULE_EACH (f, count) a[f] = a[f] + b[f];
      };
      for (int s = 1; s < job.splits; ++s) add(pulls, job.sums(s, g, j));
      join_folded(job, g, j, pulls, count, add);
    }
    job.rule().finish_adjoint(it, pulls, parameters_of(job, j), kept,
                              job.slopes(it.last ? it.t : it.t + 1, g, j), slopes);
    if (it.first && p.grad_parameters.data) {
      write_parent<C>(p.grad_parameters, rows, j, job.size(Algorithm::kParameters), slopes);
    }
    if constexpr (Algorithm::kLinear) {
      if (job.over_children()) {
        N mean = job.rule().total_weight_adjoint(kept, slopes);
        if (it.last && p.grad_couplings.data) mean = mean + from_couplings(job, rows, j);
        job.means(it.t, g, j)[0] = mean;
      }
    }
  }

  // The sum of c * d c over the children, for the gradient of the returned couplings.
  static CAPSULE_FN N from_couplings(const Job<C>& job, const Rows<C::L>& rows, int j) {
    const View &c = job.p.couplings, &dc = job.p.grad_couplings;
    Cursor<C::L> c_at = rows.real_in(c), dc_at = rows.real_in(dc);
    N total = 0;
    for (int i = 0; i < job.I; ++i) {
      total = fma(load<C>(c, c_at, pair_offset(c, i, j)), load<C>(dc, dc_at, pair_offset(dc, i, j)),
                  total);
    }
    return total;
  }
};

// d score = c * (d c - mean), where mean is the softmax's sum of c * d c.
template <class C>
struct BackwardSweep {
  using Tile = typename C::Tile;
  Iteration it;
  Half half;

  bool revisits(const Job<C>& job) const {
    return half != Half::normalise && !recalls(job) && it.t;
  }
  // The layer of the job's memo that holds `pair`, or -1.
  CAPSULE_HOST_FN int memo_layer(const Job<C>& job) const {
    return job.remembers() ? it.t - 1 : -1;
  }
  CAPSULE_HOST_FN bool recalls(const Job<C>& job) const {
    return half == Half::gather && memo_layer(job) >= 0;
  }

  CAPSULE_FN void start(const Job<C>& job, auto pulls) const {
    CAPSULE_EACH (f, job.sum_fields(job.H())) pulls[f] = 0;
  }

  CAPSULE_KERNEL void operator()(const Job<C>& job, auto& team, const Rows<C::L>& rows,
                                 const Span& span) const {
    Pairs<C> pairs(job, rows, span);
    with_source(job, team, rows, span, [&](auto make) {
      const bool recalled = recalls(job);
      Tile mean = 0;
      if (!recalled) {
        team.parents([&](int j, auto own) {
          make(j, own.votes);
          own.pair[0] = pairs.score(it.t, j, own.votes);
          own.pair[1] = pairs.d_weight(it.t, j, own.votes);
        });
        mean = couple(job, team, pairs);
      }
      if (half == Half::normalise || it.first) return;
      if (half == Half::gather) mean = pairs.of_softmax(job.means, it.t, 0, 0);
      team.parents_again([&](int j, auto own) {
        if (recalled) make(j, own.votes);
        if (job.over_children()) mean = pairs.of_softmax(job.means, it.t, j, 0);
        const Tile c = own.pair[0], d_score = c * (own.pair[1] - mean);
        if (job.remembers()) own.pair[0] = c * pairs.activation, own.pair[1] = d_score;
        job.rule().pull(own.sums, job.kept(it.t - 1, rows.group, j), d_score,
                        pairs.reader(own.votes));
      });
    });
  }

  // Turns each pair's (score, d w) into (c, d c). Returns the mean, if it is this sweep's to find.
  CAPSULE_FN Tile couple(const Job<C>& job, auto& team, const Pairs<C>& pairs) const {
    if (job.over_children()) {
      team.parents([&](int j, auto own) {
        own.pair[0] = pairs.coupling(it.t, own.pair[0], pairs.norm(it.t, j));
      });
    } else {
      const Norm<Tile> norm = pairs.norm(it.t, 0);
      team.parents([&](int, auto own) { own.pair[0] = pairs.coupling(it.t, own.pair[0], norm); });
    }
    if (pairs.remembers(it.t) && job.p.grad_activation.data) {
      Tile d_activation = 0;
      team.parents(
          [&](int, auto own) { d_activation = fma(own.pair[0], own.pair[1], d_activation); });
      pairs.memo(it.t)[2 * job.p.J] = d_activation;
    }
    Tile mean = 0;
    team.parents([&](int j, auto own) {
      own.pair[1] = pairs.d_coupling(it.t, j, own.pair[1]);
      mean = fma(own.pair[0], own.pair[1], mean);
    });
    if (job.over_children() || half == Half::gather) return mean;
    mean = team.across(mean, Add{});
    if (team.leads()) pairs.keep(job.means, it.t, 0, mean);
    return mean;
  }
};

}  // namespace capsule::CAPSULE_TARGET

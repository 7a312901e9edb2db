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
    return half == Half::both && !job.over_children() && it.t;
  }

  CAPSULE_FN void start(const Job<C>& job, auto pulls) const {
    CAPSULE_EACH (f, job.sum_fields(job.H())) pulls[f] = 0;
  }

  CAPSULE_KERNEL void operator()(const Job<C>& job, auto& team, const Rows<C::L>& rows,
                                 Span span) const {
    Pairs<C> pairs(job, rows, span);
    Source source(job, rows, span, team.stage(rows, span));
    auto measure = [&](int j, auto own) {
      source.make(j, own.votes);
      own.pair[0] = pairs.coupling(it.t, j, own.votes, pairs.norm(it.t, j));
      own.pair[1] = pairs.d_coupling(it.t, j, pairs.d_weight(it.t, j, own.votes));
    };

    const bool mean_known = job.over_children() || half == Half::gather;
    Tile mean = 0;
    if (!mean_known) {
      team.parents([&](int j, auto own) {
        measure(j, own);
        mean = fma(own.pair[0], own.pair[1], mean);
      });
      mean = team.across(mean, Add{});
      if (team.leads()) pairs.keep(job.means, it.t, 0, mean);
    }
    if (half == Half::normalise || it.first) return;

    team.parents([&](int j, auto own) {
      if (mean_known) {
        measure(j, own);
        mean = pairs.of_softmax(job.means, it.t, j, 0);
      }
      job.rule().pull(own.sums, job.kept(it.t - 1, rows.group, j),
                      own.pair[0] * (own.pair[1] - mean), pairs.reader(own.votes));
    });
  }
};

}  // namespace capsule::CAPSULE_TARGET

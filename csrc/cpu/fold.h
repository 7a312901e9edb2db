// With few rows most lanes would idle. So each row is folded into a group of its own, whose lanes
// are neighbouring children: lane l of the folded child i is the child i * L + l.
//
// The sweeps do not notice. Each parent joins its lanes' sums, and each lane has its own weights.
// But vector capsules that all share their weights keep their usual vote source.
#pragma once

#include "cpu/runs.h"
#include "engine/job.h"
#include "engine/product.h"

namespace capsule::CAPSULE_TARGET {

inline bool one_type(const Problem& p) { return p.weight.data && p.T == 1 && p.P == 1; }

inline bool folds(const Problem& p, int lanes) {
  const Index rows = p.rows[1] * p.rows[2];
  bool dense = p.rows[0] == 1;
  for (int a = 0; a < 2; ++a) dense &= p.kernel[a] == 1 && p.stride[a] == 1 && !p.padding[a];
  auto packed = [&](const View& matrices) {
    const Index row = matrices.stride[2], column = matrices.stride[3];
    return !matrices.data || ((p.K == 1 || row == p.D) && (p.D == 1 || column == 1)) ||
           ((p.K == 1 || row == 1) && (p.D == 1 || column == p.K));
  };
  // The votes are stored, which must fit the room or take no more than the inputs do.
  const double votes = double(rows) * p.C * p.J * p.P * p.D;
  const bool fits = !p.weight.data || votes <= most(double(p.T) * p.J * p.K * p.D, p.room / 4.);
  const bool by_lanes = packed(p.weight) && packed(p.grad_weight) && !p.shared_votes &&
                        (p.T == p.C || p.T % lanes == 0);
  return dense && (by_lanes || one_type(p)) && fits && 2 * rows <= lanes && p.C >= lanes &&
         !p.saved && !(p.over == Over::children && p.couplings.data);
}

template <class C>
Job<C> folded(Problem p) {
  constexpr int L = C::L;
  auto fold = [](View& view, bool has_children) {
    Index* stride = view.stride;
    stride[0] = stride[1], stride[1] = stride[2], stride[2] = has_children ? stride[3] : 0;
    if (has_children) stride[3] *= L;
  };
  for (View* view : {&p.children, &p.activation, &p.logits, &p.couplings, &p.grad_couplings,
                     &p.grad_children, &p.grad_activation, &p.grad_logits}) {
    fold(*view, true);
  }
  for (View* view : {&p.output, &p.grad_output, &p.grad_parameters}) fold(*view, false);
  p.rows[0] = p.rows[1], p.rows[1] = p.map[0] = p.rows[2], p.rows[2] = p.map[1] = L;
  Job<C> job(p, all_groups<C>(p));
  job.folded = true, job.lane_weights = p.weight.data && !one_type(p);
  job.absent = p.C % L ? ~0u << p.C % L : 0;
  job.I = job.p.C = ceil_div(p.C, L), job.p.T = ceil_div(p.T, L);
  // Threads share out tiles, and a large layer may have few.
  if (job.lane_weights && p.K >= 16) job.places = most(least(job.I / (4 * p.workers), C::B), 1);
  return job;
}

// The vote source of a folded job, for several groups at once.
template <class C>
struct FoldedSource {
  using N = typename C::N;
  using Tile = typename C::Tile;

  const Job<C>& job;
  Span span;
  int groups;
  InGroups<N> children;  // [groups, B, P, K]
  N* matrix;             // room for one folded child's weights, in the order of the caller's

  // Each lane's first entry in a tensor whose first axis is the unfolded children, or their types.
  CAPSULE_FN Cursor<C::L> lanes_in(const View& view, int child, Index offset) const {
    Cursor<C::L> at;
    at.valid = span.present(C::L);
    CAPSULE_EACH (l, C::L) at.offset[l] = (Index(child) * C::L + l) * view.stride[0] + offset;
    return at;
  }
  CAPSULE_FN Cursor<C::L> matrices(const View& view, int b, int j) const {
    return lanes_in(view, (span.first + b) % job.p.T, j * view.stride[1]);
  }

  CAPSULE_FN auto load_matrix(int b, int j) const {
    const View& view = job.p.weight;
    load_run<C>(view, matrices(view, b, j), Run{0, 1, job.p.K * job.p.D},
                [to = matrix](int e) -> N& { return to[e]; });
    return [w = matrix, row = view.stride[2], column = view.stride[3]](int k, int d) {
      return w[k * row + d * column];
    };
  }

  CAPSULE_KERNEL void make(int j, InGroups<Tile> votes) const {
    const int P = job.p.P, K = job.p.K, D = job.p.D;
    for (int b = 0; b < span.count; ++b) {
      const auto w = load_matrix(b, j);
      for (int g = 0; g < groups; ++g) {
        const N* child = children.first + g * children.step + b * P * K;
        product<C>(
            P, D, K, [&](int r, int k) { return child[r * K + k]; }, w,
            [&](int r, int d, N x) { votes.first[g * votes.step + r * D + d][b] = x; });
      }
    }
  }

  CAPSULE_KERNEL void add_coordinates(Tile* votes) const {
    const View& view = job.p.coordinates;
    for (int b = 0; b < span.count; ++b) {
      read_run(static_cast<const typename C::Scalar*>(view.data), lanes_in(view, span.first + b, 0),
               Run{0, view.stride[1], job.H()},
               [&](int h, auto x) { votes[h][b] = votes[h][b] + N(x); });
    }
  }

  // d_votes is [groups, H], and d_children is like `children`.
  CAPSULE_KERNEL void take_back(int j, InGroups<Tile> d_votes,
                                InGroups<typename C::Plain> d_children) const {
    const int P = job.p.P, K = job.p.K, D = job.p.D;
    for (int b = 0; b < span.count; ++b) {
      const auto w = load_matrix(b, j);
      for (int g = 0; g < groups; ++g) {
        auto* d_child = d_children.first + g * d_children.step + b * P * K;
        product<C>(
            P, K, D, [&](int r, int d) { return d_votes.first[g * d_votes.step + r * D + d][b]; },
            [&](int d, int k) { return w(k, d); },
            [&](int r, int k, N x) { d_child[r * K + k] = d_child[r * K + k] + result(x); });
      }
    }
  }

  CAPSULE_KERNEL void weight_gradient(int j, InGroups<Tile> d_votes, typename C::Scalar* d_weights,
                                      bool fresh) const {
    const int P = job.p.P, K = job.p.K, D = job.p.D;
    const View& view = job.p.grad_weight;
    const Index row = view.stride[2], column = view.stride[3];
    for (int b = 0; b < span.count; ++b) {
      for (int n = 0; n < groups * P; ++n) {
        const N* child = children.first + n / P * children.step + (b * P + n % P) * K;
        const Tile* d_vote = d_votes.first + n / P * d_votes.step + n % P * D;
        for (int k = 0; k < K; ++k) {
          N *to = matrix + k * row, entry = child[k];
          for (int d = 0; d < D; ++d, to += column) {
            *to = n ? fma(entry, d_vote[d][b], *to) : entry * d_vote[d][b];
          }
        }
      }
      write_run(d_weights, matrices(view, b, j), Run{0, 1, K * D}, !fresh,
                [from = matrix](int e) { return result(from[e]); });
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

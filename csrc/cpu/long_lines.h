// The vote source of a folded job with long vector capsules. A weight serves only a few rows, so
// transposing it would cost more than using it. Here the lanes run along the lines of one child's
// matrices, as they lie in memory, and only the votes are transposed.
#pragma once

#include "cpu/runs.h"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct LongLines {
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;
  static constexpr int L = C::L;

  static bool suit(const Job<C>& job) {
    const Problem& p = job.p;
    return !C::kDual && job.lane_weights && p.P == 1 && 2 * p.D >= L && p.weight.stride[3] == 1 &&
           (!p.grad_weight.data || p.grad_weight.stride[3] == 1);
  }
  static int width(const Job<C>& job) { return ceil_div(job.p.D, L); }  // vectors in a vote
  // How many parents go at once.
  static int parents(const Job<C>& job) { return least(job.p.J, most(16 / width(job), 1)); }
  static Index line(const Job<C>& job) { return parents(job) * width(job) | 1; }
  static Index room(const Job<C>& job) { return L * (line(job) + job.p.K); }  // for a group

  const Job<C>& job;
  Span span;
  int groups;
  InGroups<Plain> children;  // [groups, B, K]
  InGroups<Plain> scratch;   // [groups, (L, line) of votes, and then (K, L) of partial sums]
  const Index step = line(job);

  CAPSULE_KERNEL void make(Range parents, InGroups<Tile> votes) const {
    const int K = job.p.K;
    const Index row = job.p.weight.stride[2];
    for (int b = 0; b < span.count; ++b) {
      for (int g = 0; g < groups; ++g) {
        each_vector(job.p.weight, job.p.weight.data, b, parents,
                    [&](int l, Index at, const Scalar* w, auto count, auto& fetch) {
                      const Scalar* u = child(g, b, l);
                      scratch.first[g * scratch.step + at] =
                          over_entries(K, Plain(0), [&](int k, Plain sum) {
                            fetch();
                            return fma(Plain(u[k * L]), Plain::load(w + k * row, count), sum);
                          });
                    });
      }
      each_run(parents, [&](int g, Scalar* lines, const Cursor<L>& at, Run run, Index first) {
        read_run(lines, at, run,
                 [to = votes.first + g * votes.step + first, b](int e, Plain x) { to[e][b] = x; });
      });
    }
  }

  // `fresh`: nothing has reached these weights' gradient yet.
  void take_back(Range parents, InGroups<Tile> d_votes, InGroups<Plain> d_children,
                 Scalar* d_weights, bool fresh) const {
    for (int b = 0; b < span.count; ++b) {
      each_run(parents, [&](int g, Scalar* lines, const Cursor<L>& at, Run run, Index first) {
        write_run(
            lines, at, run, false,
            [from = d_votes.first + g * d_votes.step + first, b](int e) { return from[e][b]; });
      });
      for (int g = 0; job.p.grad_children.data && g < groups; ++g) {
        to_children(g, b, parents, d_children.first + g * d_children.step + b * job.p.K);
      }
      if (d_weights) to_weights(b, parents, d_weights, fresh);
    }
  }

  CAPSULE_KERNEL void to_children(int g, int b, Range parents, Plain* d_child) const {
    const int K = job.p.K;
    const Index row = job.p.weight.stride[2];
    Plain *d_votes = scratch.first + g * scratch.step, *sums = d_votes + L * step;
    for (int e = 0; e < K * L; ++e) sums[e] = 0;
    each_vector(job.p.weight, job.p.weight.data, b, parents,
                [&](int l, Index at, const Scalar* w, auto count, auto& fetch) {
                  const Plain d_vote = Plain::load(scalars(d_votes + at), count);
                  for (Plain *sum = sums + Index(l) * K, *end = sum + K; sum < end;
                       ++sum, w += row) {
                    fetch();
                    *sum = fma(d_vote, Plain::load(w, count), *sum);
                  }
                });
    for (int k = 0; k < K; ++k) {
      Plain some[L];
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) some[l] = sums[Index(l) * K + k];
      d_child[k] = d_child[k] + sum_each(some);
    }
  }

  CAPSULE_KERNEL void to_weights(int b, Range parents, Scalar* d_weights, bool fresh) const {
    const int K = job.p.K, rows = groups;
    const Index row = job.p.grad_weight.stride[2], next_u = children.step * L,
                next_d = scratch.step;
    each_vector(job.p.grad_weight, d_weights, b, parents,
                [&](int l, Index at, Scalar* to, auto count, auto& fetch) {
                  const Plain* d_vote = scratch.first + at;
                  const Scalar* u = child(0, b, l);
                  for (int k = 0; k < K; ++k, to += row, u += L) {
                    fetch();
                    Plain sum = Plain(*u) * *d_vote;
                    for (int g = 1; g < rows; ++g)
                      sum = fma(Plain(u[g * next_u]), d_vote[g * next_d], sum);
                    (fresh ? sum : sum + Plain::load(to, count)).store(to, count);
                  }
                });
  }

  // The entries of an unfolded child, which lie L apart.
  CAPSULE_FN const Scalar* child(int g, int b, int l) const {
    return scalars(children.first + g * children.step + b * job.p.K) + l;
  }

  // Calls act(lane, place in the scratch, first line of the matrix, how many lanes, fetch) for each
  // vector of a folded child's votes. fetch() asks for the next cache line of what follows.
  CAPSULE_FN void each_vector(const View& view, void* data, int b, Range parents, auto act) const {
    const int D = job.p.D, count = __builtin_popcount(span.present(L));
    const Index apart = view.stride[1], type = Index((span.first + b) % job.p.T) * L;
    for (int l = 0; l < count; ++l) {
      Scalar* w = static_cast<Scalar*>(data) + (type + l) * view.stride[0] + parents.begin * apart;
      auto fetch = [ahead = address<Scalar>(w, view.stride[0])]() mutable {
        fetch_soon(ahead), ahead += sizeof(Plain);
      };
      Index at = l * step;
      for (Index j = parents.size(); j; --j, w += apart) {
        int d = 0;
        for (; d + L <= D; d += L) act(l, at++, w + d, AllLanes{}, fetch);
        if (d < D) act(l, at++, w + d, D - d, fetch);
      }
    }
  }

  // Calls move(group, its lines, cursor, run, first entry) for runs that cover the parents' votes.
  CAPSULE_FN void each_run(Range parents, auto move) const {
    Cursor<L> at;
    at.valid = span.present(L);
    for (int l = 0; l < L; ++l) at.offset[l] = l * step * L;
    const int D = job.p.D, together = D % L ? 1 : parents.size();
    for (int g = 0; g < groups; ++g) {
      for (Index j = 0; j < parents.size(); j += together) {
        move(g, scalars(scratch.first + g * scratch.step), at,
             Run{j * width(job) * L, 1, together * D}, j * D);
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

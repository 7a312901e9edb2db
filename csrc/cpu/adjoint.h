// The CPU's loop nest for the last backward sweep.
#pragma once

#include <new>

#include "cpu/team.h"
#include "engine/adjoint.h"

namespace capsule::CAPSULE_TARGET {

// A weight's gradient is a sum over rows, and so over lanes. That sum is slow, so it is taken once
// for a bundle of groups, whose vote gradients for one parent wait in the cache.
template <class C>
struct AdjointWorker {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;
  static constexpr int kBundle = 8;

  const Job<C>& job;
  Rows<C::L>* rows;       // [bundle]
  Pairs<C>* pairs;        // [bundle]
  N* children;            // [bundle, B, E]
  Plain* d_children;      // [bundle, B, E]
  Tile *votes, *d_votes;  // [H] and [bundle, H]
  Tile* d_activations;    // [bundle]

  AdjointWorker(const Job<C>& job, Arena& arena)
      : job(job),
        rows(arena.take<Rows<C::L>>(kBundle)),
        pairs(arena.take<Pairs<C>>(kBundle)),
        children(arena.take<N>(Index(kBundle) * C::B * job.E())),
        d_children(arena.take<Plain>(Index(kBundle) * C::B * job.E())),
        votes(arena.take<Tile>(job.H())),
        d_votes(arena.take<Tile>(Index(kBundle) * job.H())),
        d_activations(arena.take<Tile>(kBundle)) {}

  // `fresh`: this is the first unit to reach these weights' gradient.
  void operator()(Index bundle, Span span, Scalar* d_weights, bool fresh) const {
    const Problem& p = job.p;
    const Range range = job.groups.piece(bundle, kBundle);
    const int groups = range.size(), H = job.H();
    const Index tile = C::B * job.E();
    for (int g = 0; g < groups; ++g) {
      rows[g] = Rows<C::L>(p.rows, range.begin + g);
      new (pairs + g) Pairs<C>(job, rows[g], span);
      stage_children(job, rows[g], span, children + g * tile);
      for (Index e = 0; e < tile; ++e) d_children[g * tile + e] = 0;
      d_activations[g] = 0;
    }
    Source source(job, rows[0], span, children);
    for (int j = 0; j < p.J; ++j) {
      for (int g = 0; g < groups; ++g) {
        source.move_to(rows[g], children + g * tile);
        source.make(j, votes);
        d_activations[g] = d_activations[g] + vote_adjoint(pairs[g], j, votes, d_votes + g * H);
        if (p.grad_children.data) {
          source.take_back(rows[g], j, d_votes + g * H, d_children + g * tile);
        }
      }
      for (int b = 0; d_weights && b < span.count; ++b) {
        weight_gradient(b, groups, d_weights + source.matrix(p.grad_weight, b, j), fresh);
      }
    }
    for (int g = 0; g < groups; ++g) write(rows[g], span, d_children + g * tile, d_activations[g]);
  }

  // d_matrix[k, d] = the sum over groups, lanes and pose rows r of child[r, k] * d_vote[r, d]
  CAPSULE_KERNEL void weight_gradient(int b, int groups, Scalar* d_matrix, bool fresh) const {
    constexpr int MB = 2, NB = 4, L = C::L, kBlocks = ceil_div(MB * NB, L);
    const int P = C::Shape::P(job.p), K = C::Shape::K(job.p), D = C::Shape::D(job.p);
    const Index row = job.p.grad_weight.stride[2], column = job.p.grad_weight.stride[3];
    for (int k0 = 0; k0 < K; k0 += MB) {
      for (int d0 = 0; d0 < D; d0 += NB) {
        // As in blocked_product, a block that hangs over an edge repeats it.
        const int last_k = K % MB ? K - 1 - k0 : MB, last_d = D % NB ? D - 1 - d0 : NB;
        N sums[MB * NB];
        CAPSULE_UNROLL
        for (int e = 0; e < MB * NB; ++e) sums[e] = 0;
        for (int g = 0; g < groups; ++g) {
          for (int r = 0; r < P; ++r) {
            const N* child = children + (Index(g * C::B + b) * P + r) * K + k0;
            const Tile* d_vote = d_votes + Index(g * P + r) * D + d0;
            add_outer_product<MB, NB>(
                sums, [&](int k) { return child[least(k, last_k)]; },
                [&](int d) { return d_vote[least(d, last_d)][b]; });
          }
        }
        Scalar totals[kBlocks * L];
        CAPSULE_UNROLL
        for (int block = 0; block < kBlocks; ++block) {
          Plain some[L];
          CAPSULE_UNROLL
          for (int l = 0; l < L; ++l) some[l] = result(sums[(block * L + l) % (MB * NB)]);
          sum_each(some).store(totals + block * L);
        }
        CAPSULE_UNROLL
        for (int m = 0; m < MB; ++m) {
          if (m > last_k) break;
          Scalar* to = d_matrix + (k0 + m) * row + d0 * column;
          if (column == 1 && last_d >= NB - 1) {
            auto line = Lanes<Scalar, NB>::load(totals + m * NB);
            (fresh ? line : line + line.load(to)).store(to);
          } else {
            for (int n = 0; n < NB && n <= last_d; ++n, to += column) {
              *to = totals[m * NB + n] + (fresh ? 0 : *to);
            }
          }
        }
      }
    }
  }

  void write(const Rows<C::L>& rows, Span span, const Plain* d_tile, Tile d_activation) const {
    const Problem& p = job.p;
    const bool add = AdjointPlan<C>::adds(job);
    if (const View& view = p.grad_children; view.data && !job.given_votes()) {
      Cursor<C::L> at = rows.real_in(view, p, span);
      runs_of_children(view, span, job.E(), [&](int first, Run run) {
        write_run(static_cast<Scalar*>(view.data), at, run, add,
                  [from = d_tile + first](int e) { return from[e]; });
      });
    }
    if (const View& view = p.grad_activation; view.data) {
      Cursor<C::L> at = rows.real_in(view, p, span);
      for (int b = 0; b < span.count; ++b) {
        store_lanes(view.data, at, b * view.stride[3], result(d_activation[b]), add);
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

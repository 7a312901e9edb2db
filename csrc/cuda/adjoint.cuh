// The GPU's loop nest for the last backward sweep.
#pragma once

#include "cuda/team.cuh"
#include "engine/adjoint.h"
#include "engine/forward.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct AdjointScratch {
  Scratch<typename C::N> children;     // [B, E]
  Scratch<typename C::Tile> tiles;     // [seats, 2, H]: votes and their gradient
  Scratch<typename C::Plain> of_seat;  // [seats, B * E + B]: d children, then d activations
  Scratch<typename C::Plain> of_warp;  // [warps, B * E + B]

  AdjointScratch() = default;
  AdjointScratch(const Job<C>& job, Arena& arena, Index blocks, Index seats)
      : children(arena, blocks, C::B * job.E()),
        tiles(arena, blocks, seats * 2 * job.H()),
        of_seat(arena, blocks, seats * C::B * (job.E() + 1)),
        of_warp(arena, blocks, seats / kSeatsInWarp * C::B * (job.E() + 1)) {}
};

// Row thread n gets the sum of every row thread's x[n], for 7 shuffles in all.
template <class Scalar>
CAPSULE_FN Scalar sum_each(Scalar (&x)[kRowThreads], const Thread& thread) {
  const unsigned seat = ((1u << kRowThreads) - 1) << thread.seat % kSeatsInWarp * kRowThreads;
  CAPSULE_UNROLL
  for (int half = kRowThreads / 2; half > 0; half /= 2) {
    const bool upper = thread.row & half;
    CAPSULE_EACH (n, kRowThreads / 2) {
      if (n >= half) continue;
      Scalar mine = upper ? x[n + half] : x[n], theirs = upper ? x[n] : x[n + half];
      x[n] = mine + __shfl_xor_sync(seat, theirs, half);
    }
  }
  return x[0];
}

// d_matrix[k, d] = the sum over the block's rows and pose rows r of child[r, k] * d_vote[r, d]
template <class C>
CAPSULE_FN void weight_gradient(const Problem& p, auto child, auto d_vote,
                                typename C::Scalar* d_matrix, bool fresh) {
  const Thread thread;
  const int P = C::Shape::P(p), K = C::Shape::K(p), D = C::Shape::D(p);
  CAPSULE_UNROLL
  for (int first = 0; first < K * D; first += kRowThreads) {
    typename C::Scalar sums[kRowThreads];
    CAPSULE_EACH (n, kRowThreads) {
      const int e = least(first + n, K * D - 1), k = e / D, d = e % D;
      typename C::N sum = 0;
      CAPSULE_EACH (r, P) sum = fma(child[r * K + k], d_vote(r * D + d), sum);
      sums[n] = result(sum).lane[0];
      CAPSULE_EACH (l, C::L - 1) sums[n] += result(sum).lane[l + 1];
    }
    const auto total = sum_each(sums, thread);
    const int e = first + thread.row;
    const Index at = e / D * p.grad_weight.stride[2] + e % D * p.grad_weight.stride[3];
    if (e < K * D) d_matrix[at] = fresh ? total : d_matrix[at] + total;
  }
}

// One unit of an AdjointPlan. `fresh`: it is the first to reach these weights' gradient.
template <class C>
CAPSULE_FN void adjoint_unit(const Job<C>& job, const AdjointScratch<C>& scratch, Index bundle,
                             Span span, typename C::Scalar* d_weights, bool fresh) {
  using Plain = typename C::Plain;
  using Tile = typename C::Tile;
  using Shape = typename C::Shape;
  constexpr int kCount = Shape::kFixed ? C::B * (Shape::kP * Shape::kK + 1) : 0;
  const Problem& p = job.p;
  const Thread thread;
  const int H = job.H(), E = job.E(), count = C::B * (E + 1);
  const Rows<C::L> rows(p.rows, bundle * kRowThreads + thread.row);
  const Pairs<C> pairs(job, rows, span);
  const Source source(job, rows, span, stage_children(job, rows, span, scratch.children));

  ThreadArray<2 * Shape::kP * Shape::kD, Tile> tiles;
  ThreadArray<kCount, Plain> gradients;
  auto votes = tiles.at(scratch.tiles, Index(thread.seat) * 2 * H), d_votes = votes + H;
  auto d_children = gradients.at(scratch.of_seat, Index(thread.seat) * count);
  auto d_activations = d_children + C::B * E;
  CAPSULE_EACH (n, count) d_children[n] = 0;
  for (int j = thread.seat; j < p.J; j += thread.seats) {
    source.make(j, votes);
    const Tile d_activation = vote_adjoint(pairs, j, votes, d_votes);
    if (p.grad_children.data) source.take_back(rows, j, d_votes, d_children);
    CAPSULE_EACH (b, C::B) {
      d_activations[b] = d_activations[b] + result(d_activation[b]);
      if (!d_weights || b >= span.count) continue;
      weight_gradient<C>(
          p, source.children + b * E, [&](int h) { return d_votes[h][b]; },
          d_weights + source.matrix(p.grad_weight, b, j), fresh);
    }
    if constexpr (Shape::kFixed) break;
  }

  // The children's gradients are sums over the seats: first within each warp, then across them.
  auto of_warp = block_array<kWarps * kCount>(scratch.of_warp);
  __syncthreads();  // the last unit's have been read
  CAPSULE_EACH (n, count) {
    const Plain sum = across_warp(d_children[n], Add{});
    if (thread.seat % kSeatsInWarp == 0) of_warp[thread.warp() * count + n] = sum;
  }
  __syncthreads();
  auto write = [&](const View& view, int first, int entries) {
    if (!view.data) return;
    const Cursor<C::L> at = rows.real_in(view, p, span);
    for (int n = thread.seat; n < span.count * entries; n += thread.seats) {
      Plain sum = 0;
      for (int w = 0; w < thread.warps(); ++w) sum = sum + of_warp[w * count + first + n];
      store_lanes(view.data, at, n / entries * view.stride[3] + n % entries * view.stride[4], sum,
                  AdjointPlan<C>::adds(job));
    }
  };
  if (!job.given_votes()) write(p.grad_children, 0, E);
  write(p.grad_activation, C::B * E, 1);
}

}  // namespace capsule::CAPSULE_TARGET

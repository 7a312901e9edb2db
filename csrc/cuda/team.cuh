// On a GPU a block shares a tile: kRowThreads threads for the rows, times up to kSeats for parents.
//
// A warp is then 8 groups of rows by 4 parents, so its weight loads have four addresses. With a
// fixed shape each seat has one parent, whose votes and sums stay in registers. Otherwise a seat
// takes every kSeats-th parent, and keeps them in the block's scratch in global memory.
#pragma once

#include "cuda/lanes.cuh"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

constexpr int kRowThreads = 8, kSeats = 32, kSeatsInWarp = 32 / kRowThreads;
constexpr int kWarps = kSeats / kSeatsInWarp;

struct Thread {
  int row = threadIdx.x % kRowThreads, seat = threadIdx.x / kRowThreads;
  int seats = blockDim.x / kRowThreads;
  CAPSULE_FN int warp() const { return seat / kSeatsInWarp; }
  CAPSULE_FN int warps() const { return seats / kSeatsInWarp; }
};

// Reduces over the seats of a warp.
template <class T>
CAPSULE_FN T across_warp(T x, auto combine) {
  CAPSULE_UNROLL
  for (int distance = kRowThreads; distance < 32; distance *= 2) {
    x = combine(x, from_neighbour(x, distance));
  }
  return x;
}

// Each block's arrays of T, one for each row thread, interleaved.
template <class T>
struct Scratch {
  T* data = nullptr;
  Index count = 0;

  Scratch() = default;
  Scratch(Arena& arena, Index blocks, Index count)
      : data(arena.take<T>(blocks * count * kRowThreads)), count(count) {}
  CAPSULE_FN Slots<T, kRowThreads> own() const {
    return {data + blockIdx.x * count * kRowThreads + threadIdx.x % kRowThreads};
  }
};

// An array that the seats share: in shared memory if its Size is known, else in the scratch.
template <int Size, class T>
CAPSULE_FN Slots<T, kRowThreads> block_array(const Scratch<T>& scratch) {
  if constexpr (Size > 0) {
    __shared__ T array[Size * kRowThreads];
    return {array + threadIdx.x % kRowThreads};
  } else {
    return scratch.own();
  }
}

// A thread's own array: in registers if its Size is known, else at `offset` in the scratch.
template <int Size, class T>
struct ThreadArray {
  T registers[most(Size, 1)];
  CAPSULE_FN auto at(const Scratch<T>& scratch, Index offset) {
    if constexpr (Size > 0) {
      return Slots<T>{registers};
    } else {
      return scratch.own() + offset;
    }
  }
};

template <class C>
CAPSULE_FN auto stage_children(const Job<C>& job, const Rows<C::L>& rows, Span span,
                               const Scratch<typename C::N>& scratch) {
  auto children = block_array<C::B * C::Shape::kP * C::Shape::kK>(scratch);
  if (job.given_votes()) return children;
  const Thread thread;
  const View& view = job.p.children;
  const Cursor<C::L> at = rows.in(view, job.p, span);
  __syncthreads();  // the last tile's children are no longer read
  for (int n = thread.seat; n < C::B * job.E(); n += thread.seats) {
    const int b = n / job.E(), e = n % job.E();
    children[n] = b < span.count ? load<C>(view, at, b * view.stride[3] + e * view.stride[4]) : 0;
  }
  __syncthreads();
  return children;
}

template <class C>
struct SweepScratch {
  Scratch<typename C::N> children;  // [B, E]
  Scratch<typename C::Tile> tiles;  // [J, H + 2]

  SweepScratch() = default;
  SweepScratch(const Job<C>& job, Arena& arena, Index blocks)
      : children(arena, blocks, C::B * job.E()),
        tiles(arena, blocks, Index(job.p.J) * (job.H() + 2)) {}
};

template <class C>
struct Team {
  using N = typename C::N;
  using Tile = typename C::Tile;
  static constexpr bool kFixed = C::Shape::kFixed;
  static constexpr int kH = C::Shape::kP * C::Shape::kD, kFields = Job<C>::sum_fields(kH);
  template <class Tiles, class Sums>
  struct Own {
    Tiles votes, pair;
    Sums sums;
  };

  const Job<C>& job;
  const SweepScratch<C>& scratch;
  const int split;
  const Index group;
  const Thread thread;
  ThreadArray<kFixed ? kH + 2 : 0, Tile> tiles;
  N sums[kFixed ? kFields : 1];

  CAPSULE_FN Team(const Job<C>& job, const SweepScratch<C>& scratch, int split, Index group)
      : job(job), scratch(scratch), split(split), group(group), thread() {}

  CAPSULE_FN auto stage(const Rows<C::L>& rows, Span span) const {
    return stage_children(job, rows, span, scratch.children);
  }

  CAPSULE_FN void parents(auto visit) {
    for (int j = thread.seat; j < job.p.J; j += thread.seats) {
      auto votes = tiles.at(scratch.tiles, Index(j) * (job.H() + 2));
      if constexpr (kFixed) {
        visit(j, Own<decltype(votes), Slots<N>>{votes, votes + kH, {sums}});
        break;
      } else {
        auto kept = job.sums(split, group, j);
        visit(j, Own<decltype(votes), decltype(kept)>{votes, votes + job.H(), kept});
      }
    }
  }

  CAPSULE_FN void parents_again(auto visit) { parents(visit); }

  CAPSULE_FN void save_sums() {
    if constexpr (kFixed) {
      parents([&](int j, auto own) {
        CAPSULE_EACH (f, kFields) job.sums(split, group, j)[f] = own.sums[f];
      });
    }
  }

  // Every seat gets the same bits, as each combines the warps in the same order.
  CAPSULE_FN Tile across(Tile x, auto combine) const {
    __shared__ Tile of_warp[kWarps][kRowThreads];
    x = across_warp(x, combine);
    if (thread.warps() == 1) return x;
    __syncthreads();  // the last reduction has been read
    if (thread.seat % kSeatsInWarp == 0) of_warp[thread.warp()][thread.row] = x;
    __syncthreads();
    x = of_warp[0][thread.row];
    for (int w = 1; w < thread.warps(); ++w) x = combine(x, of_warp[w][thread.row]);
    return x;
  }

  CAPSULE_FN bool leads() const { return thread.seat == 0; }
};

}  // namespace capsule::CAPSULE_TARGET

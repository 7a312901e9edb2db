// Moves numbers between the caller's tensors, where a row's entries lie together, and lanes.
#pragma once

#include <utility>

#include "cpu/lanes.h"
#include "engine/rows.h"

namespace capsule::CAPSULE_TARGET {

// One stage of a transposition, which takes half of the lanes from each of a and b. Within four
// lanes those are the even (High: odd) ones, which is one instruction and twice over transposes
// them. Beyond, they are the first (High: second) Width of each 2 * Width.
template <int Width, bool High, class Scalar, int L>
CAPSULE_FN Lanes<Scalar, L> halves(Lanes<Scalar, L> a, Lanes<Scalar, L> b) {
  constexpr auto pick = [](int l) {
    if (Width < 4 && L >= 4) return l / 4 * 4 + (l & 2 ? L : 0) + l % 2 * 2 + High;
    return (l & Width ? L + l - Width : l) + High * Width;
  };
  return [&]<int... l>(std::integer_sequence<int, l...>) {
#ifdef __clang__
    return a.of(__builtin_shufflevector(a.lane, b.lane, pick(l)...));
#else
    return a.of(__builtin_shuffle(a.lane, b.lane, decltype(a.lane < b.lane){pick(l)...}));
#endif
  }(std::make_integer_sequence<int, L>{});
}

template <int Width, bool High, class Plain>
CAPSULE_FN Dual<Plain> halves(Dual<Plain> a, Dual<Plain> b) {
  return {halves<Width, High>(a.value, b.value), halves<Width, High>(a.tangent, b.tangent)};
}

// Reduces x[0] to x[count - 1] over their lanes with merge(x, spare), to the same bits in each.
template <int Width = 1, class N>
CAPSULE_FN void join_lanes(Slots<N> x, Slots<N> spare, int count, auto merge) {
  if constexpr (Width * sizeof(typename N::Scalar) < sizeof(result(x[0]))) {
    for (int f = 0; f < count; ++f) {
      spare[f] = halves<Width, true>(x[f], x[f]), x[f] = halves<Width, false>(x[f], x[f]);
    }
    merge(x, spare);
    join_lanes<2 * Width>(x, spare, count, merge);
  }
}

template <class N, int L, int Width = 1>
CAPSULE_FN void transpose(N (&x)[L]) {
  if constexpr (Width < L) {
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) {
      if (l & Width) continue;
      auto a = x[l], b = x[l + Width];
      x[l] = halves<Width, false>(a, b), x[l + Width] = halves<Width, true>(a, b);
    }
    transpose<N, L, 2 * Width>(x);
  }
}

// Lane l of the result is the sum of x[l]'s lanes.
template <class Scalar, int L, int Width = 1>
CAPSULE_FN Lanes<Scalar, L> sum_each(Lanes<Scalar, L> (&x)[L]) {
  if constexpr (Width < L) {
    CAPSULE_UNROLL
    for (int l = 0; l < L; l += 2 * Width) {
      x[l] = halves<Width, false>(x[l], x[l + Width]) + halves<Width, true>(x[l], x[l + Width]);
    }
    return sum_each<Scalar, L, 2 * Width>(x);
  } else {
    return x[0];
  }
}

// Whether the lanes' rows are neighbours in memory, as in a channels-first tensor.
template <int L>
CAPSULE_FN bool side_by_side(const Cursor<L>& at) {
  bool adjacent = at.valid == (1u << L) - 1;
  for (int l = 1; l < L; ++l) adjacent &= at.offset[l] == at.offset[0] + l;
  return adjacent;
}

// Calls move(first entry, how many of its first entries are already moved) for blocks of L entries
// that cover a run with no gaps, if it holds one. The last block may overlap the one before.
template <int L>
CAPSULE_FN bool in_blocks(Run run, auto move) {
  if (run.stride != 1 || run.count < L) return false;
  for (int e = 0; e + L <= run.count; e += L) move(e, 0);
  if (run.count % L) move(run.count - L, L - run.count % L);
  return true;
}

template <class Scalar, int L>
CAPSULE_KERNEL void read_run(const Scalar* data, const Cursor<L>& at, Run run, auto put) {
  using Plain = Lanes<Scalar, L>;
  auto move = [&](int e, int moved) {
    Plain block[L];
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) {
      block[l] = at.has(l) ? Plain::load(data + at.offset[l] + run.offset + e) : Plain(0);
    }
    transpose(block);
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) {
      if (l >= moved) put(e + l, block[l]);
    }
  };
  if (in_blocks<L>(run, move)) return;
  const bool adjacent = side_by_side(at);
  for (int e = 0; e < run.count; ++e) {
    const Index entry = run.offset + e * run.stride;
    put(e, adjacent ? Plain::load(data + at.offset[0] + entry) : load_lanes(data, at, entry));
  }
}

template <class Scalar, int L>
CAPSULE_KERNEL void write_run(Scalar* data, const Cursor<L>& at, Run run, bool add, auto get) {
  using Plain = Lanes<Scalar, L>;
  auto write = [&](Scalar* to, Plain x) { (add ? Plain::load(to) + x : x).store(to); };
  auto move = [&](int e, int moved) {
    Plain block[L];
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) block[l] = add && l < moved ? Plain(0) : get(e + l);
    transpose(block);
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) {
      if (at.has(l)) write(data + at.offset[l] + run.offset + e, block[l]);
    }
  };
  if (in_blocks<L>(run, move)) return;
  const bool adjacent = side_by_side(at);
  for (int e = 0; e < run.count; ++e) {
    const Index entry = run.offset + e * run.stride;
    adjacent ? write(data + at.offset[0] + entry, get(e))
             : store_lanes(data, at, entry, get(e), add);
  }
}

}  // namespace capsule::CAPSULE_TARGET

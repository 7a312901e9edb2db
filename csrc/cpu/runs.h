// Moves numbers between the caller's tensors, where a row's entries lie together, and lanes.
#pragma once

#include <utility>

#include "cpu/lanes.h"
#include "engine/rows.h"

namespace capsule::CAPSULE_TARGET {

// Of each 2 * Width lanes, a's and b's first (High: second) Width.
template <int Width, bool High, class Scalar, int L>
CAPSULE_FN Lanes<Scalar, L> halves(Lanes<Scalar, L> a, Lanes<Scalar, L> b) {
  return [&]<int... l>(std::integer_sequence<int, l...>) {
#ifdef __clang__
    return a.of(
        __builtin_shufflevector(a.lane, b.lane, (l & Width ? L + l - Width : l) + High * Width...));
#else
    using Picks = decltype(a.lane < b.lane);
    return a.of(__builtin_shuffle(a.lane, b.lane,
                                  Picks{(l & Width ? L + l - Width : l) + High * Width...}));
#endif
  }(std::make_integer_sequence<int, L>{});
}

template <class Scalar, int L, int Width = 1>
CAPSULE_FN void transpose(Lanes<Scalar, L> (&x)[L]) {
  if constexpr (Width < L) {
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) {
      if (l & Width) continue;
      auto a = x[l], b = x[l + Width];
      x[l] = halves<Width, false>(a, b), x[l + Width] = halves<Width, true>(a, b);
    }
    transpose<Scalar, L, 2 * Width>(x);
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

template <class Scalar, int L>
CAPSULE_KERNEL void read_run(const Scalar* data, const Cursor<L>& at, Run run, auto put) {
  using Plain = Lanes<Scalar, L>;
  int e = 0;
  if (run.stride == 1) {
    for (; e + L <= run.count; e += L) {
      Plain block[L];
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) {
        block[l] = at.has(l) ? Plain::load(data + at.offset[l] + run.offset + e) : Plain(0);
      }
      transpose(block);
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) put(e + l, block[l]);
    }
  } else if (side_by_side(at)) {
    for (; e < run.count; ++e)
      put(e, Plain::load(data + at.offset[0] + run.offset + e * run.stride));
  }
  for (; e < run.count; ++e) put(e, load_lanes(data, at, run.offset + e * run.stride));
}

template <class Scalar, int L>
CAPSULE_KERNEL void write_run(Scalar* data, const Cursor<L>& at, Run run, bool add, auto get) {
  using Plain = Lanes<Scalar, L>;
  auto write = [&](Scalar* to, Plain x) { (add ? Plain::load(to) + x : x).store(to); };
  int e = 0;
  if (run.stride == 1) {
    for (; e + L <= run.count; e += L) {
      Plain block[L];
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) block[l] = get(e + l);
      transpose(block);
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) {
        if (at.has(l)) write(data + at.offset[l] + run.offset + e, block[l]);
      }
    }
  } else if (side_by_side(at)) {
    for (; e < run.count; ++e) write(data + at.offset[0] + run.offset + e * run.stride, get(e));
  }
  for (; e < run.count; ++e) store_lanes(data, at, run.offset + e * run.stride, get(e), add);
}

}  // namespace capsule::CAPSULE_TARGET

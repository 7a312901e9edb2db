// Small matrix products, in blocks that stay in registers.
#pragma once

#include "engine/config.h"

namespace capsule::CAPSULE_TARGET {

template <int MB, int NB, class N>
CAPSULE_FN void add_outer_product(N (&sums)[MB * NB], auto a, auto b) {
  CAPSULE_UNROLL
  for (int e = 0; e < MB * NB; ++e) sums[e] = fma(a(e / NB), b(e % NB), sums[e]);
}

template <class C, int MB, int NB>
CAPSULE_FN void blocked_product(int rows, int columns, int depth, auto a, auto b, auto out) {
  CAPSULE_UNROLL_ON_GPU
  for (int m0 = 0; m0 < rows; m0 += MB) {
    CAPSULE_UNROLL_ON_GPU
    for (int n0 = 0; n0 < columns; n0 += NB) {
      typename C::N sums[MB * NB];
      CAPSULE_UNROLL
      for (int e = 0; e < MB * NB; ++e) sums[e] = 0;
      // A block that hangs over an edge repeats the last row or column, and drops the copies.
      const int last_m = rows % MB ? rows - 1 - m0 : MB;
      const int last_n = columns % NB ? columns - 1 - n0 : NB;
      auto step = [&](int k, int last) {
        add_outer_product<MB, NB>(
            sums, [&](int m) { return a(m0 + least(m, last_m), k); },
            [&](int n) { return b(k, n0 + least(n, last)); });
      };
      if constexpr (C::Shape::kFixed) {
        CAPSULE_UNROLL
        for (int k = 0; k < depth; ++k) step(k, last_n);
      } else if (last_n >= NB - 1) {
        for (int k = 0; k < depth; ++k) step(k, NB);
      } else {
        for (int k = 0; k < depth; ++k) step(k, last_n);
      }
      CAPSULE_UNROLL
      for (int e = 0; e < MB * NB; ++e) {
        if (e / NB <= last_m && e % NB <= last_n) out(m0 + e / NB, n0 + e % NB, sums[e]);
      }
    }
  }
}

// Calls out(m, n, the sum over k of a(m, k) * b(k, n)). Eight independent sums hide the latency of
// a multiply-add, and twelve are the most that fit AVX2's 16 registers.
template <class C>
CAPSULE_FN void product(int rows, int columns, int depth, auto a, auto b, auto out) {
  constexpr int kSums = C::kDual ? 4 : 8;
  // Sizes that are known only at run time may fill another block better.
  constexpr bool kChooses = !C::Shape::kFixed && !C::kDual && !C::kOnGpu;
  auto covered = [&](int m, int n) { return ceil_div(rows, m) * m * ceil_div(columns, n) * n; };
  if constexpr (kChooses) {
    if (rows == 1 && covered(1, 6) * 9 < covered(1, 8) * 8) {
      return blocked_product<C, 1, 6>(1, columns, depth, a, b, out);
    }
    if (rows > 2 && covered(4, 3) * 8 < covered(2, 4) * 9) {
      return blocked_product<C, 4, 3>(rows, columns, depth, a, b, out);
    }
  }
  if (rows == 1) {
    blocked_product<C, 1, kSums>(1, columns, depth, a, b, out);
  } else {
    blocked_product<C, 2, kSums / 2>(rows, columns, depth, a, b, out);
  }
}

}  // namespace capsule::CAPSULE_TARGET

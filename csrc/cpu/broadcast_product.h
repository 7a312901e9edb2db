// A matrix of SIMD vectors times a matrix of scalars, for any sizes and strides.
#pragma once

#include "cpu/lanes.h"

namespace capsule::CAPSULE_TARGET {

// Entry (r, c) begins at first[r * row + c * column].
template <class Scalar>
struct Vectors {
  Scalar* first;
  Index row, column;
};

// Entry (r, c) is first[row[r] + column[c]], so that one axis can run across several matrices.
template <class Scalar>
struct Scalars {
  const Scalar* first;
  const Index *row, *column;
};

// out [rows, columns] becomes, or with `add` gains, a [rows, depth] times b [depth, columns].
// OutColumn, unless it is 0, is out.column.
template <class Scalar, int L, int OutColumn>
struct BroadcastProduct {
  using Plain = Lanes<Scalar, L>;
  int rows, columns, depth;
  Vectors<const Scalar> a;
  Scalars<Scalar> b;
  Vectors<Scalar> out;
  bool add;
  // What the next product needs. This one asks for it a little at every step, since a processor's
  // own prefetching does not follow a block down a column, and a burst of requests would stall.
  std::uintptr_t next;
  Index next_bytes;

  // Eight independent sums hide the latency of a multiply-add, and more spare loads. A column takes
  // an integer register. Blocks of nearly equal sizes keep a small remainder from running alone.
  static constexpr int kSums = kRegisters / 4 * 3;
  CAPSULE_FN void operator()() {
    for (int m = 0; m < rows;) {
      const int left = rows - m, height = left <= 4 ? left : left % 4 ? 3 : 4;
      if (height == 4) band<4, kSums / 4>(m);
      if (height == 3) band<3, kSums / 3>(m);
      if (height == 2) band<2, least(kSums / 2, 8)>(m);
      if (height == 1) band<1, 8>(m);
      m += height;
    }
  }

  template <int MB, int Widest>
  CAPSULE_FN void band(int m) {
    const int count = (columns + Widest - 1) / Widest, spare = count * Widest - columns;
    const int width = spare < count ? Widest : (columns + count - 1) / count;
    const int wide = (columns - count * (width - 1)) * width;
    of_width<MB, Widest>(width, m, 0, wide);
    if (wide < columns) of_width<MB, Widest>(width - 1, m, wide, columns);
  }

  template <int MB, int NB>
  CAPSULE_FN void of_width(int width, int m, int begin, int end) {
    if constexpr (NB > 1) {
      if (width < NB) return of_width<MB, NB - 1>(width, m, begin, end);
    }
    blocks<MB, NB>(m, begin, end);
  }

  template <int MB, int NB>
  CAPSULE_KERNEL void blocks(int m0, int begin, int end) {
    const Index out_column = OutColumn ? OutColumn : out.column, out_row = out.row;
    const Index row = a.row, step = a.column;
    const Index *const first_k = b.row, *const last_k = first_k + depth;
    const Scalar* const left = a.first + m0 * row;
    const bool adds = add;
    const Index pace = float(next_bytes * MB * NB) / (float(rows) * columns * depth) + 0.9f;
    auto ahead = next;
    Scalar* corner = out.first + m0 * out_row + begin * out_column;
    for (const Index *at = b.column + begin, *last = b.column + end; at < last; at += NB) {
      Plain sums[MB][NB];
      auto each_sum = [&](auto act) {
        Scalar* line = corner;
        CAPSULE_UNROLL
        for (int m = 0; m < MB; ++m, line = opaque(line + out_row)) {
          CAPSULE_UNROLL
          for (int n = 0; n < NB; ++n) act(sums[m][n], line + n * out_column);
        }
      };
      const Scalar *column[NB], *from = left;
      CAPSULE_UNROLL
      for (int n = 0; n < NB; ++n) column[n] = opaque(b.first + at[n]);
      auto take_step = [&](Index k, bool first) {
        // The shorter side of the block waits in registers while the longer one passes through.
        CAPSULE_UNROLL
        for (int e = 0; e < MB * NB; ++e) {
          const int m = MB > NB ? e / NB : e % MB, n = MB > NB ? e % NB : e / MB;
          const Plain x = Plain::load(from + m * row), y = column[n][k];
          sums[m][n] = first ? x * y : fma(x, y, sums[m][n]);
        }
        fetch_soon(ahead);
        from += step, ahead += pace;
      };
      const Index* k = first_k;
      if (adds) {
        each_sum([](Plain& sum, Scalar* at) { sum = Plain::load(at); });
      } else {
        take_step(*k++, true);
      }
      for (; k < last_k; ++k) take_step(*k, false);
      each_sum([](const Plain& sum, Scalar* at) { sum.store(at); });
      corner += NB * out_column;
    }
    next = ahead;
  }

  // Keeps a pointer as it is. GCC would rebuild it from its parts at each use, and at a small depth
  // those instructions outnumber the multiply-adds.
  static CAPSULE_FN auto* opaque(auto* pointer) {
    asm("" : "+r"(pointer));
    return pointer;
  }
};

}  // namespace capsule::CAPSULE_TARGET

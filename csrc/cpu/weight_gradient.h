// One matrix's gradient: d_matrix[k, d] is the sum of child[r, k] * d_vote[r, d] over the pose rows
// r and the rows of some groups.
#pragma once

#include "cpu/runs.h"
#include "engine/job.h"
#include "engine/product.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct WeightGradient {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  static constexpr int L = C::L;

  const Job<C>& job;
  int groups;
  const N *children, *d_votes;  // the entries of a vote lie B apart
  Index child_step, vote_step;  // from one group to the next
  Scalar* d_matrix;
  bool fresh;  // nothing has reached d_matrix yet

  // `scratch` has room for 2 * L numbers a group.
  CAPSULE_FN void operator()(N* scratch) const {
    const Index* stride = job.p.grad_weight.stride;
    // A pose's rows make the sum over lanes cheap beside the multiply-adds.
    if constexpr (C::Shape::kP <= 1) {
      if (job.p.P == 1 && stride[3] == 1) return transposed<true>(scratch);
      if (job.p.P == 1 && stride[2] == 1) return transposed<false>(scratch);
    }
    sum_over_lanes();
  }

  // Transposes the operand that runs along the matrix's lines in memory, so that the lanes hold a
  // piece of a line and the sum over rows is a plain one.
  template <bool ByRows>
  CAPSULE_KERNEL void transposed(N* scratch) const {
    const int width = ByRows ? C::Shape::D(job.p) : C::Shape::K(job.p);
    int first = 0;
    for (; first + L < width; first += 2 * L) some_lanes<ByRows, 2, 4>(first, width, scratch);
    if (first < width) some_lanes<ByRows, 1, 8>(first, width, scratch);
  }

  // MB vectors of each line from entry `first` on, NB lines at a time.
  template <bool ByRows, int MB, int NB>
  CAPSULE_FN void some_lanes(int first, int width, N* scratch) const {
    const int lines = ByRows ? C::Shape::K(job.p) : C::Shape::D(job.p);
    const Index line_step = job.p.grad_weight.stride[ByRows ? 2 : 3];
    auto operand = [&](bool vote, int g, int e) -> const N& {
      return vote ? d_votes[g * vote_step + e * C::B] : children[g * child_step + e];
    };
    for (int g = 0; g < groups; ++g) {
      for (int m = 0; m < MB; ++m) {
        N block[L];
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l)
          block[l] = operand(ByRows, g, least(first + m * L + l, width - 1));
        transpose(block);
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) scratch[(g * L + l) * MB + m] = block[l];
      }
    }
    for (int n0 = 0; n0 < lines; n0 += NB) {
      const int last = lines % NB ? lines - 1 - n0 : NB;
      N sums[MB * NB];
      CAPSULE_UNROLL
      for (int e = 0; e < MB * NB; ++e) sums[e] = 0;
      for (int g = 0; g < groups; ++g) {
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) {
          add_outer_product<MB, NB>(
              sums, [&](int m) { return scratch[(g * L + l) * MB + m]; },
              [&](int n) { return in_every_lane(operand(!ByRows, g, n0 + least(n, last)), l); });
        }
      }
      CAPSULE_UNROLL
      for (int e = 0; e < MB * NB; ++e) {
        const int entry = first + e / NB * L;
        if (e % NB <= last)
          write(d_matrix + (n0 + e % NB) * line_step + entry, result(sums[e]), width - entry);
      }
    }
  }

  static CAPSULE_FN Plain in_every_lane(const Plain& x, int l) {
    return reinterpret_cast<const Scalar*>(&x)[l];
  }
  static CAPSULE_FN Dual<Plain> in_every_lane(const Dual<Plain>& x, int l) {
    return {in_every_lane(x.value, l), in_every_lane(x.tangent, l)};
  }

  // Writes x's first `count` lanes.
  CAPSULE_FN void write(Scalar* to, Plain x, int count) const {
    if (count >= L) return (fresh ? x : x + Plain::load(to)).store(to);
    Scalar lanes[L];
    x.store(lanes);
    for (int l = 0; l < count; ++l) to[l] = lanes[l] + (fresh ? 0 : to[l]);
  }

  // Multiplies with the rows in the lanes, as they come, and then sums over the lanes.
  CAPSULE_KERNEL void sum_over_lanes() const {
    constexpr int MB = 2, NB = 4, kBlocks = ceil_div(MB * NB, L);
    const int P = C::Shape::P(job.p), K = C::Shape::K(job.p), D = C::Shape::D(job.p);
    const Index row = job.p.grad_weight.stride[2], column = job.p.grad_weight.stride[3];
    for (int d0 = 0; d0 < D; d0 += NB) {
      for (int k0 = 0; k0 < K; k0 += MB) {
        // As in blocked_product, a block that hangs over an edge repeats it.
        const int last_k = K % MB ? K - 1 - k0 : MB, last_d = D % NB ? D - 1 - d0 : NB;
        N sums[MB * NB];
        CAPSULE_UNROLL
        for (int e = 0; e < MB * NB; ++e) sums[e] = 0;
        for (int g = 0; g < groups; ++g) {
          for (int r = 0; r < P; ++r) {
            const N* child = children + g * child_step + r * K + k0;
            const N* d_vote = d_votes + g * vote_step + (r * D + d0) * C::B;
            add_outer_product<MB, NB>(
                sums, [&](int k) { return child[least(k, last_k)]; },
                [&](int d) { return d_vote[least(d, last_d) * C::B]; });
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
};

}  // namespace capsule::CAPSULE_TARGET

// One matrix's gradient: d_matrix[k, d] is the sum of child[r, k] * d_vote[r, d] over the pose rows
// r and the rows of some groups.
#pragma once

#include "cpu/runs.h"
#include "engine/product.h"

namespace capsule::CAPSULE_TARGET {

// Multiplies with the rows in the lanes, as they come, and then sums over the lanes, which a pose's
// rows make cheap. The entries of a vote lie B apart. `fresh`: nothing has reached d_matrix yet.
template <class C>
CAPSULE_KERNEL void pose_gradient(const Problem& p, int groups, InGroups<typename C::N> children,
                                  InGroups<typename C::N> d_votes, typename C::Scalar* d_matrix,
                                  bool fresh) {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  constexpr int L = C::L;
  constexpr int MB = 2, NB = 4, kBlocks = ceil_div(MB * NB, L);
  const int P = C::Shape::P(p), K = C::Shape::K(p), D = C::Shape::D(p);
  const Index row = p.grad_weight.stride[2], column = p.grad_weight.stride[3];
  for (int d0 = 0; d0 < D; d0 += NB) {
    for (int k0 = 0; k0 < K; k0 += MB) {
      // As in blocked_product, a block that hangs over an edge repeats it.
      const int last_k = K % MB ? K - 1 - k0 : MB, last_d = D % NB ? D - 1 - d0 : NB;
      N sums[MB * NB];
      CAPSULE_UNROLL
      for (int e = 0; e < MB * NB; ++e) sums[e] = 0;
      for (int g = 0; g < groups; ++g) {
        for (int r = 0; r < P; ++r) {
          const N* child = children.first + g * children.step + r * K + k0;
          const N* d_vote = d_votes.first + g * d_votes.step + (r * D + d0) * C::B;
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

}  // namespace capsule::CAPSULE_TARGET

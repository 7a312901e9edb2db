// The CPU's vote source for vector capsules. A child's matrices for several parents lie side by
// side in each product, and the groups of rows one below the other, so no size needs to be round.
#pragma once

#include "cpu/broadcast_product.h"
#include "cpu/runs.h"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

// Where the products' scalars lie. All workers share these tables.
template <class C>
struct Columns {
  static constexpr int L = C::L, kParts = C::kDual ? 2 : 1, kMostGroups = 8, kMostColumns = 48;
  int parents = 1;                // in one product
  Index *of_weights, *lines;      // [parents * D] and [K], in a child's weights
  Index *of_children, *of_lanes;  // [K] and [groups, parts, L], in the staged children

  Columns(const Job<C>& job, Arena& arena) {
    if (!job.vectors()) return;
    const Problem& p = job.p;
    // The weights' gradient has the columns in its lanes, so they should fill whole vectors.
    auto filled = [&](int n) { return double(n * p.D) / ceil_div(n * p.D, L); };
    for (int n = 2; n <= least(job.voters(), kMostColumns / p.D); ++n) {
      if (filled(n) >= filled(parents) * 0.95) parents = n;
    }
    auto table = [&](int count, auto offset) {
      Index* entries = arena.take<Index>(count);
      for (int n = 0; entries && n < count; ++n) entries[n] = offset(n);
      return entries;
    };
    const Index* stride = p.weight.stride;
    of_weights =
        table(parents * p.D, [&](int n) { return n / p.D * stride[1] + n % p.D * stride[3]; });
    lines = table(p.K, [&](int k) { return k * stride[2]; });
    of_children = table(p.K, [&](Index k) { return k * kParts * L; });
    // A product's tangent pairs each factor's value with the other's tangent.
    of_lanes = table(kMostGroups * kParts * L, [&](int n) {
      return (n / L / kParts * job.children_in_tile() * kParts + kParts - 1 - n / L % kParts) * L +
             n % L;
    });
  }
};

template <class C>
struct VectorSource {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;
  template <class Out>
  using Product = BroadcastProduct<Scalar, C::L, sizeof(Out) / sizeof(Scalar)>;
  static constexpr int L = C::L, kParts = Columns<C>::kParts;

  // The first child's type, the number of children, and the parents of one product.
  struct Piece {
    int type, children;
    Range parents;
  };

  const Job<C>& job;
  const Columns<C>& columns;
  Plain *turned, *sums;  // [groups, parts, L, vectors] and [K, vectors]

  VectorSource(const Job<C>& job, const Columns<C>& columns, Arena& arena)
      : job(job), columns(columns) {
    const Index vectors = job.vectors() ? ceil_div(columns.parents * job.p.D, L) : 0;
    turned = arena.take<Plain>(columns.kMostGroups * kParts * L * vectors);
    sums = arena.take<Plain>(job.p.K * vectors);
  }

  void make(const Piece& piece, int groups, InGroups<N> children, InGroups<Tile> votes) const {
    const Problem& p = job.p;
    const View& w = p.weight;
    const int width = piece.parents.size() * p.D;
    each_child(piece, [&](int b, int type) {
      const Index at = type * w.stride[0] + piece.parents.begin * w.stride[1];
      auto multiply = [&](int from, void* weights, int to, bool add) {
        Product<Tile>{groups,
                      width,
                      p.K,
                      of_child<const Scalar>(children, b, from),
                      {static_cast<Scalar*>(weights) + at, columns.lines, columns.of_weights},
                      of_votes<Scalar>(votes, b, to),
                      add,
                      next(w, weights, at, piece),
                      bytes(piece)}();
      };
      for (int part = 0; part < kParts; ++part) multiply(part, w.data, part, false);
      if (C::kDual && w.tangent) multiply(0, w.tangent, 1, true);
    });
  }

  // Adds these parents' part to d_children.
  void take_back(const Piece& piece, int groups, InGroups<Tile> d_votes,
                 InGroups<Plain> d_children) const {
    const Problem& p = job.p;
    const View& w = p.weight;
    const int width = piece.parents.size() * p.D;
    each_child(piece, [&](int b, int type) {
      const Index at = type * w.stride[0] + piece.parents.begin * w.stride[1];
      auto multiply = [&](int from, void* weights) {
        Product<Plain>{groups,
                       p.K,
                       width,
                       of_votes<const Scalar>(d_votes, b, from),
                       {static_cast<Scalar*>(weights) + at, columns.of_weights, columns.lines},
                       of_child<Scalar>(d_children, b, 0),
                       true,
                       next(w, weights, at, piece),
                       bytes(piece)}();
      };
      multiply(kParts - 1, w.data);
      if (C::kDual && w.tangent) multiply(0, w.tangent);
    });
  }

  // `fresh`: nothing has reached these weights' gradient yet.
  void weight_gradient(const Piece& piece, int groups, InGroups<N> children, InGroups<Tile> d_votes,
                       Scalar* d_weights, bool fresh) const {
    const Problem& p = job.p;
    const View& view = p.grad_weight;
    const int vectors = ceil_div(piece.parents.size() * p.D, L);
    each_child(piece, [&](int b, int type) {
      const Index at = type * view.stride[0] + piece.parents.begin * view.stride[1];
      turn(of_votes<const Scalar>(d_votes, b, 0), groups, vectors);
      BroadcastProduct<Scalar, L, 0>{
          vectors,
          p.K,
          groups * kParts * L,
          {scalars(turned), L, vectors * L},
          {of_child<Scalar>(children, b, 0).first, columns.of_lanes, columns.of_children},
          {scalars(sums), L, vectors * L},
          false,
          next(view, d_weights, at, piece),
          bytes(piece)}();
      if (view.stride[3] == 1) {
        write_lines<L>(d_weights + at, piece.parents.size(), vectors * L, 0, fresh);
      } else {
        write_columns(d_weights + at, piece.parents.size(), vectors, fresh);
      }
    });
  }

 private:
  CAPSULE_FN void each_child(const Piece& piece, auto act) const {
    for (int b = 0, type = piece.type; b < piece.children; ++b) {
      act(b, type);
      if (++type == job.p.T) type = 0;
    }
  }

  // One child's [groups, K], and its [groups, columns] of votes: the values, or with part 1 the
  // tangents.
  template <class S, class Number>
  CAPSULE_FN Vectors<S> of_child(InGroups<Number> x, int b, int part) const {
    constexpr Index kSize = sizeof(Number) / sizeof(Scalar);
    return {scalars(x.first + Index(b) * job.p.K) + part * L, x.step * kSize, kSize};
  }
  template <class S>
  static CAPSULE_FN Vectors<S> of_votes(InGroups<Tile> x, int b, int part) {
    constexpr Index kSize = sizeof(Tile) / sizeof(Scalar);
    return {scalars(&x.first[0][b]) + part * L, x.step * kSize, kSize};
  }

  // The matrices that will take the place of those at `at`: the next parents', or the next tile's.
  CAPSULE_FN std::uintptr_t next(const View& view, const void* data, Index at,
                                 const Piece& piece) const {
    const Index ahead = piece.parents.end < job.voters()
                            ? piece.parents.size() * view.stride[1]
                            : C::B * view.stride[0] - piece.parents.begin * view.stride[1];
    return address<Scalar>(data, at + ahead);
  }
  CAPSULE_FN Index bytes(const Piece& piece) const {
    return piece.parents.size() * job.p.K * job.p.D * sizeof(Scalar);
  }

  // Fills `turned`, whose lanes are columns, so that the sum over rows is a plain one.
  CAPSULE_KERNEL void turn(const Vectors<const Scalar>& d_votes, int groups, int vectors) const {
    constexpr Index kColumn = sizeof(Tile) / sizeof(Scalar);
    Plain* const to = turned;
    for (int n = 0; n < groups * kParts; ++n) {
      const Scalar* from = d_votes.first + n / kParts * d_votes.row + n % kParts * L;
      for (int m = 0; m < vectors; ++m, from += L * kColumn) {
        Plain block[L];
        load_transposed(block, [&](int l) { return from + l * kColumn; });
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) to[Index(n * L + l) * vectors + m] = block[l];
      }
    }
  }

  // Moves `sums` to matrices that are stored by rows, Width columns at a time from column `first`.
  template <int Width>
  CAPSULE_KERNEL void write_lines(Scalar* matrices, int parents, Index line, int first,
                                  bool fresh) const {
    using Some = Lanes<Scalar, Width>;
    const int K = job.p.K, D = job.p.D, end = D - (D - first) % Width;
    const Index apart = job.p.grad_weight.stride[1], row = job.p.grad_weight.stride[2];
    for (int j = 0; j < parents; ++j) {
      for (int d = first; d < end; d += Width) {
        const Scalar* from = scalars(sums) + j * D + d;
        Scalar* to = matrices + j * apart + d;
        for (int k = 0; k < K; ++k, from += line, to += row) {
          (fresh ? Some::load(from) : Some::load(from) + Some::load(to)).store(to);
        }
      }
    }
    if constexpr (Width > 1) {
      if (end < D) write_lines<Width / 2>(matrices, parents, line, end, fresh);
    }
  }

  void write_columns(Scalar* matrices, int parents, int vectors, bool fresh) const {
    const int D = job.p.D;
    const Index* stride = job.p.grad_weight.stride;
    for (int m = 0, j = 0, d = 0; m < vectors; ++m) {
      Cursor<L> at;
      at.valid = 0;
      for (int l = 0; l < L; ++l) {
        at.valid |= unsigned(j < parents) << l;
        at.offset[l] = j * stride[1] + d * stride[3];
        if (++d == D) d = 0, ++j;
      }
      write_run(matrices, at, Run{0, stride[2], job.p.K}, !fresh,
                [from = sums + m, vectors](Index k) { return from[k * vectors]; });
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

// The vote source: makes one parent's votes for a tile of children, and takes back their adjoint.
#pragma once

#include "engine/job.h"
#include "engine/product.h"

namespace capsule::CAPSULE_TARGET {

// `children` is the tile's [B, P*K], which the sweep has copied out of the caller's tensor.
template <class C, class Children>
struct Source {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Shape = typename C::Shape;

  const Job<C>& job;
  Span span;
  Children children;
  int types[C::B];  // which weights each child uses
  Cursor<C::L> given;

  CAPSULE_FN Source(const Job<C>& job, const Rows<C::L>& rows, Span span, Children children)
      : job(job), span(span) {
    const Problem& p = job.p;
    move_to(rows, children);
    int type = span.first % p.T;
    CAPSULE_EACH (b, C::B) {
      types[b] = type;
      if (++type == p.T) type = 0;
      if (b + 1 >= span.count) type = span.first % p.T;
    }
  }

  CAPSULE_FN void move_to(const Rows<C::L>& rows, Children of_rows) {
    children = of_rows;
    if (job.given_votes()) given = rows.in(job.p.children, job.p, span);
  }

  // Where a pair's matrix begins in the weights or their gradient.
  CAPSULE_FN Index matrix(const View& view, int b, int j) const {
    return types[b] * view.stride[0] + j * view.stride[1];
  }

  // A fixed shape on a CPU has a second copy of its products, for matrices stored by columns.
  static constexpr bool kTwoLayouts = Shape::kFixed && !C::kOnGpu;
  CAPSULE_FN bool by_columns() const { return kTwoLayouts && job.p.weight.stride[3] != 1; }

  CAPSULE_FN void make(int j, auto votes) const {
    by_columns() ? make<kTwoLayouts>(j, votes) : make<false>(j, votes);
  }

  // Adds one parent's part to d_children [B, P*K], or writes out the given votes' gradient.
  CAPSULE_FN void take_back(const Rows<C::L>& rows, int j, auto d_votes, auto d_children) const {
    by_columns() ? take_back<kTwoLayouts>(rows, j, d_votes, d_children)
                 : take_back<false>(rows, j, d_votes, d_children);
  }

  template <bool ByColumns>
  CAPSULE_KERNEL void make(int j, auto votes) const {
    const Problem& p = job.p;
    const int P = Shape::P(p), K = Shape::K(p), D = Shape::D(p), H = P * D;
    CAPSULE_EACH (b, C::B) {
      if (!job.given_votes()) {
        auto child = children + b * P * K;
        with_matrix<ByColumns>(b, j, [&](auto w) {
          product<C>(
              P, D, K, [&](int r, int k) { return child[r * K + k]; }, w,
              [&](int r, int d, N x) { votes[r * D + d][b] = x; });
        });
      } else if (b < span.count) {
        Run run{pair_offset(p.children, b, j), p.children.stride[5], H};
        load_run<C>(p.children, given, run, [&](int h) -> N& { return votes[h][b]; });
      } else {
        CAPSULE_EACH (h, H) votes[h][b] = 0;
      }
      if (p.coordinates.data && b < span.count) {
        CAPSULE_EACH (h, H) {
          Index at = (span.first + b) * p.coordinates.stride[0] + h * p.coordinates.stride[1];
          votes[h][b] = votes[h][b] + load_constant<C>(p.coordinates, at);
        }
      }
    }
  }

  template <bool ByColumns>
  CAPSULE_KERNEL void take_back(const Rows<C::L>& rows, int j, auto d_votes,
                                auto d_children) const {
    const Problem& p = job.p;
    const int P = Shape::P(p), K = Shape::K(p), D = Shape::D(p);
    if (job.given_votes()) {
      Cursor<C::L> at = rows.real_in(p.grad_children, p, span);
      CAPSULE_EACH (b, C::B) {
        if (b >= span.count) continue;
        Run run{pair_offset(p.grad_children, b, j), p.grad_children.stride[5], P * D};
        write_run(static_cast<Scalar*>(p.grad_children.data), at, run, false,
                  [&](int h) { return result(d_votes[h][b]); });
      }
      return;
    }
    CAPSULE_EACH (b, C::B) {
      auto d_child = d_children + b * P * K;
      with_matrix<ByColumns>(b, j, [&](auto w) {
        product<C>(
            P, K, D, [&](int r, int d) { return d_votes[r * D + d][b]; },
            [&](int d, int k) { return w(k, d); },
            [&](int r, int k, N x) { d_child[r * K + k] = d_child[r * K + k] + result(x); });
      });
    }
  }

  // Calls use(w), where w(k, d) is a weight. A gradient penalty gives the weights no tangent,
  // which saves a third of the multiply-adds.
  template <bool ByColumns>
  CAPSULE_FN void with_matrix(int b, int j, auto use) const {
    const View& view = job.p.weight;
    constexpr bool kPacked = C::kOnGpu || Shape::kFixed;
    const Index row = !kPacked ? view.stride[2] : ByColumns ? 1 : Shape::D(job.p);
    const Index column = !kPacked ? view.stride[3] : ByColumns ? Shape::K(job.p) : 1;
    auto reader = [&](void* data) {
      void* first = static_cast<Scalar*>(data) + matrix(view, b, j);
      // Alignment and known strides let a GPU thread load four weights at once.
      if constexpr (C::kOnGpu && Shape::kFixed) first = __builtin_assume_aligned(first, 16);
      return [=](int k, int d) { return Plain(static_cast<Scalar*>(first)[k * row + d * column]); };
    };
    const auto value = reader(view.data);
    if constexpr (C::kDual) {
      if (view.tangent) {
        const auto tangent = reader(view.tangent);
        return use([&](int k, int d) { return N(value(k, d), tangent(k, d)); });
      }
    }
    use(value);
  }
};

}  // namespace capsule::CAPSULE_TARGET

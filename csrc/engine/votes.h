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

  CAPSULE_FN Source(const Job<C>& job, const Rows<C::L>& rows, const Span& span, Children children)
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
    if (job.given_votes() && !job.stores()) given = rows.in(job.p.children, job.p, span);
  }

  // Where a pair's matrix begins in the weights or their gradient.
  CAPSULE_FN Index matrix(const View& view, int b, int j) const {
    return types[b] * view.stride[0] + j * view.stride[1];
  }

  // A fixed shape on a CPU has a second copy of its products, for matrices stored by columns.
  static constexpr bool kTwoLayouts = Shape::kFixed && !C::kOnGpu;
  CAPSULE_FN bool by_columns() const { return kTwoLayouts && job.p.weight.stride[3] != 1; }

  CAPSULE_FN void make(int j, auto votes) const {
    job.given_votes() ? load_given(j, votes) : multiply(j, votes);
    if (job.p.coordinates.data) add_coordinates(votes);
  }

  // Adds one parent's part to d_children [B, P*K], or writes out the given votes' gradient.
  CAPSULE_FN void take_back(const Rows<C::L>& rows, int j, auto d_votes, auto d_children) const {
    job.given_votes() ? store_given(rows, j, d_votes) : multiply_back(j, d_votes, d_children);
  }

  CAPSULE_FN void multiply(int j, auto votes) const {
    by_columns() ? multiply<kTwoLayouts>(j, votes) : multiply<false>(j, votes);
  }

  CAPSULE_FN void multiply_back(int j, auto d_votes, auto d_children) const {
    by_columns() ? multiply_back<kTwoLayouts>(j, d_votes, d_children)
                 : multiply_back<false>(j, d_votes, d_children);
  }

  template <bool ByColumns>
  CAPSULE_KERNEL void multiply(int j, auto votes) const {
    CAPSULE_EACH (b, C::B) {
      auto child = children + b * job.E();
      with_matrix<ByColumns>(b, j, [&](auto w) {
        product<C>(
            Shape::P(job.p), Shape::D(job.p), Shape::K(job.p),
            [&](int r, int k) { return child[r * Shape::K(job.p) + k]; }, w,
            [&](int r, int d, N x) { votes[r * Shape::D(job.p) + d][b] = x; });
      });
    }
  }

  template <bool ByColumns>
  CAPSULE_KERNEL void multiply_back(int j, auto d_votes, auto d_children) const {
    CAPSULE_EACH (b, C::B) {
      auto d_child = d_children + b * job.E();
      with_matrix<ByColumns>(b, j, [&](auto w) {
        product<C>(
            Shape::P(job.p), Shape::K(job.p), Shape::D(job.p),
            [&](int r, int d) { return d_votes[r * Shape::D(job.p) + d][b]; },
            [&](int d, int k) { return w(k, d); },
            [&](int r, int k, N x) {
              Plain& sum = d_child[r * Shape::K(job.p) + k];
              sum = sum + result(x);
            });
      });
    }
  }

  CAPSULE_FN void load_given(int j, auto votes) const {
    const View& view = job.p.children;
    CAPSULE_EACH (b, C::B) {
      if (b < span.count) {
        Run run{pair_offset(view, b, j), view.stride[5], job.H()};
        load_run<C>(view, given, run, [&](int h) -> N& { return votes[h][b]; });
      } else {
        CAPSULE_EACH (h, job.H()) votes[h][b] = 0;
      }
    }
  }

  CAPSULE_FN void store_given(const Rows<C::L>& rows, int j, auto d_votes) const {
    const View& view = job.p.grad_children;
    Cursor<C::L> at = rows.real_in(view, job.p, span);
    CAPSULE_EACH (b, C::B) {
      if (b >= span.count) continue;
      write_run(static_cast<Scalar*>(view.data), at,
                Run{pair_offset(view, b, j), view.stride[5], job.H()}, false,
                [&](int h) { return result(d_votes[h][b]); });
    }
  }

  CAPSULE_KERNEL void add_coordinates(auto votes) const {
    const View& view = job.p.coordinates;
    CAPSULE_EACH (b, C::B) {
      if (b >= span.count) continue;
      CAPSULE_EACH (h, job.H()) {
        Index at = (span.first + b) * view.stride[0] + h * view.stride[1];
        votes[h][b] = votes[h][b] + load_constant<C>(view, at);
      }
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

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
  Index matrices[C::B];  // where each child's weights begin
  Cursor<C::L> given;

  CAPSULE_FN Source(const Job<C>& job, const Rows<C::L>& rows, Span span, Children children)
      : job(job), span(span) {
    const Problem& p = job.p;
    move_to(rows, children);
    int type = span.first % p.T;
    CAPSULE_EACH (b, C::B) {
      matrices[b] = Index(type) * p.J * Shape::K(p) * Shape::D(p);
      if (++type == p.T) type = 0;
      if (b + 1 >= span.count) type = span.first % p.T;
    }
  }

  CAPSULE_FN void move_to(const Rows<C::L>& rows, Children of_rows) {
    children = of_rows;
    if (job.given_votes()) given = rows.in(job.p.children, job.p, span);
  }

  CAPSULE_FN Index matrix(int b, int j) const {
    return matrices[b] + Index(j) * Shape::K(job.p) * Shape::D(job.p);
  }

  CAPSULE_KERNEL void make(int j, auto votes) const {
    const Problem& p = job.p;
    const int P = Shape::P(p), K = Shape::K(p), D = Shape::D(p), H = P * D;
    CAPSULE_EACH (b, C::B) {
      if (!job.given_votes()) {
        auto child = children + b * P * K;
        with_matrix(b, j, [&](auto w) {
          product<C>(
              P, D, K, [&](int r, int k) { return child[r * K + k]; },
              [&](int k, int d) { return w(Index(k) * D + d); },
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

  // Adds one parent's part to d_children [B, P*K], or writes out the given votes' gradient.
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
      with_matrix(b, j, [&](auto w) {
        product<C>(
            P, K, D, [&](int r, int d) { return d_votes[r * D + d][b]; },
            [&](int d, int k) { return w(Index(k) * D + d); },
            [&](int r, int k, N x) { d_child[r * K + k] = d_child[r * K + k] + result(x); });
      });
    }
  }

  // Calls use(w), where w(k * D + d) is a weight. A gradient penalty gives the weights no tangent,
  // which saves a third of the multiply-adds.
  CAPSULE_FN void with_matrix(int b, int j, auto use) const {
    auto start = [&](void* data) {
      void* first = static_cast<Scalar*>(data) + matrix(b, j);
      // Lets a GPU thread load four weights at once.
      return static_cast<const Scalar*>(Shape::kFixed ? __builtin_assume_aligned(first, 16)
                                                      : first);
    };
    const Scalar* values = start(job.p.weight.data);
    if constexpr (C::kDual) {
      if (job.p.weight.tangent) {
        const Scalar* tangents = start(job.p.weight.tangent);
        return use([&](Index e) { return N(values[e], tangents[e]); });
      }
    }
    use([&](Index e) { return Plain(values[e]); });
  }
};

}  // namespace capsule::CAPSULE_TARGET

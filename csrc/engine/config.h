// The compile-time choices that one instantiation of the engine is built for.
#pragma once

#include <type_traits>

#include "numbers/dual.h"
#include "numbers/tile.h"

namespace capsule::CAPSULE_TARGET {

template <class Scalar, int L>
struct Lanes;  // each device defines it

// Pose sizes that the compiler knows. Zeros mean that they are read at run time.
template <int P_, int K_, int D_>
struct Shape {
  static constexpr bool kFixed = P_ > 0;
  static constexpr int kP = P_, kK = K_, kD = D_;
  static CAPSULE_HOST_FN int P(const Problem& p) { return kFixed ? P_ : p.P; }
  static CAPSULE_HOST_FN int K(const Problem& p) { return kFixed ? K_ : p.K; }
  static CAPSULE_HOST_FN int D(const Problem& p) { return kFixed ? D_ : p.D; }
  // The compiler knows the strides of a matrix too: it is stored by rows or by columns.
  static bool fits(const Problem& p) {
    const Index row = p.weight.stride[2], column = p.weight.stride[3];
    return p.weight.data && p.P == P_ && p.K == K_ && p.D == D_ &&
           ((row == D_ && column == 1) || (row == 1 && column == K_));
  }
};
using AnyShape = Shape<0, 0, 0>;

// A number holds L rows (a group), a tile B children, and Step groups interleave their state.
template <class Algorithm_, class Shape_, class Scalar_, bool Dual_, int L_, int B_, int Step_>
struct Config {
  using Algorithm = Algorithm_;
  using Shape = Shape_;
  using Scalar = Scalar_;
  static constexpr bool kDual = Dual_;
  static constexpr int L = L_, B = B_, kStep = Step_;
  static constexpr bool kOnGpu = kStep > 1;
  static_assert(kRowPadding % (L * kStep) == 0);

  using Plain = Lanes<Scalar, L>;
  using N = std::conditional_t<kDual, Dual<Plain>, Plain>;
  using Tile = CAPSULE_TARGET::Tile<N, B>;
  using Rule = typename Algorithm::template Rule<N, Tile>;
};

struct Iteration {
  int t;
  bool first, last;
  double schedule;  // this iteration's entry of Problem::schedule
};

}  // namespace capsule::CAPSULE_TARGET

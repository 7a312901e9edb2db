// The ways to rescale a vector by its length, and their common adjoint.
#pragma once

#include "numbers/dual.h"
#include "numbers/tile.h"

namespace capsule::CAPSULE_TARGET {

// x -> y * gain, where y = x * shrink and gain depends on |y|^2. `shrink` is a constant.
template <class N>
struct Scaling {
  N shrink, gain;
  N slope;  // 2 * d gain / d |y|^2

  CAPSULE_FN N operator()(const N& x) const { return x * shrink * gain; }

  CAPSULE_FN N factor() const { return shrink * gain; }

  // Calls out(h, d x[h]), given the gradient grad(h) of the result.
  CAPSULE_FN void adjoint(int size, auto x, auto grad, auto out) const {
    const N along = slope * over_entries(size, N(0), [&](int h, N sum) {
                      return fma(x(h) * shrink, grad(h), sum);
                    });
    CAPSULE_EACH (h, size) out(h, fma(x(h) * shrink, along, gain * grad(h)) * shrink);
  }
};

// A vector in units where its squared length q, and q's powers, neither overflow nor vanish.
template <class N>
struct Measured {
  N shrink = 1, q, floor;  // `floor` is root_floor^2 in those units

  CAPSULE_FN Measured(int size, auto x, double root_floor) {
    using Scalar = typename N::Scalar;
    auto squares = [&](auto y) {
      return over_entries(size, N(0), [&](int h, N sum) { return fma(y(h), y(h), sum); });
    };
    q = squares(x);
    const N low = 1e-12, high = 1e12, whole = q + N(root_floor * root_floor);
    if (any_less(N(0), maximum(low - q, whole - high))) {  // then the unit is the largest entry
      N unit = root_floor, tiny = kTiny<Scalar>, ceiling = kHuge<Scalar> / 16;
      CAPSULE_EACH (h, size) unit = maximum(unit, maximum(x(h), -x(h)));
      unit = held(N(1) / if_less(unit, tiny, N(1), if_less(unit, ceiling, unit, ceiling)));
      shrink = if_less(q, low, unit, if_less(high, whole, unit, shrink));
      q = squares([&](int h) { return x(h) * shrink; });
    }
    floor = shrink * root_floor;
    floor = held(floor * floor);
  }
};

// x * q / (offset + q) / sqrt(q + eps), with q = |x|^2.
template <class N>
CAPSULE_FN Scaling<N> squashing(int size, auto x, double offset, double root_eps) {
  const auto [shrink, q, floor] = Measured<N>(size, x, root_eps);
  const N tiny = kTiny<typename N::Scalar>;
  N inverse = inverse_or_zero(q + floor);  // 0 for the zero vector, and with it every derivative
  N root = if_less(q + floor, tiny, N(0), sqrt(inverse));
  if (offset == 0) return {shrink, root, -root * inverse};
  N whole = held(shrink * offset * shrink) + q, length = q / whole;
  return {shrink, length * root, root * (N(2) * (N(1) - length) / whole - length * inverse)};
}

// x / max(|x|, 1e-8), as in a cosine.
template <class N>
CAPSULE_FN Scaling<N> normalising(int size, auto x) {
  const auto [shrink, q, floor] = Measured<N>(size, x, 1e-8);
  const N gain = N(1) / sqrt(if_less(q, floor, floor, q));
  return {shrink, gain, if_less(q, floor, N(0), -gain * gain * gain)};
}

}  // namespace capsule::CAPSULE_TARGET

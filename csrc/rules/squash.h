// The ways to rescale a vector by its length, and their common adjoint.
#pragma once

#include "numbers/dual.h"

namespace capsule::CAPSULE_TARGET {

// x -> y * gain, where y = x * shrink and gain depends on |y|^2. `shrink` is a constant.
template <class N>
struct Scaling {
  N shrink, gain;
  N slope;  // 2 * d gain / d |y|^2

  CAPSULE_FN N operator()(const N& x) const { return x * shrink * gain; }

  // Calls out(h, d x[h]), given the gradient grad(h) of the result.
  CAPSULE_FN void adjoint(int size, auto x, auto grad, auto out) const {
    N along = 0;
    CAPSULE_EACH (h, size) along = fma(x(h) * shrink, grad(h), along);
    along = along * slope;
    CAPSULE_EACH (h, size) out(h, fma(x(h) * shrink, along, gain * grad(h)) * shrink);
  }
};

// x * q / (offset + q) / sqrt(q + eps), with q = |x|^2.
template <class N>
CAPSULE_FN Scaling<N> squashing(int size, auto x, double offset, double root_eps) {
  using Scalar = typename N::Scalar;
  // Work in units of the largest entry, so that no square overflows.
  N unit = root_eps, tiny = kTiny<Scalar>, ceiling = kHuge<Scalar> / 16;
  CAPSULE_EACH (h, size) unit = maximum(unit, maximum(x(h), -x(h)));
  N shrink = held(N(1) / if_less(unit, tiny, N(1), if_less(unit, ceiling, unit, ceiling)));
  N floor = shrink * root_eps, q = 0;
  floor = held(floor * floor);
  CAPSULE_EACH (h, size) q = fma(x(h) * shrink, x(h) * shrink, q);

  N inverse = inverse_or_zero(q + floor);  // 0 for the zero vector, and with it every derivative
  N root = if_less(q + floor, tiny, N(0), sqrt(inverse));
  if (offset == 0) return {shrink, root, -root * inverse};
  N whole = held(shrink * offset * shrink) + q, length = q / whole;
  return {shrink, length * root, root * (N(2) * (N(1) - length) / whole - length * inverse)};
}

// x / max(|x|, 1e-8), as in a cosine.
template <class N>
CAPSULE_FN Scaling<N> normalising(int size, auto x) {
  N q = 0, floor = 1e-16;
  CAPSULE_EACH (h, size) q = fma(x(h), x(h), q);
  N gain = N(1) / sqrt(if_less(q, floor, floor, q));
  return {1, gain, if_less(q, floor, N(0), -gain * gain * gain)};
}

}  // namespace capsule::CAPSULE_TARGET

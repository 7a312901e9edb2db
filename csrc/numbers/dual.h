// Dual numbers. Forward and backward, run on them, give every second derivative.
//
// A number type has + - * /, and fma, sqrt, log, exp (of x < 88), maximum, if_less and held. Each
// device supplies the plain one, Lanes<Scalar, L>: one number for each of L rows.
#pragma once

#include "platform.h"

namespace capsule::CAPSULE_TARGET {

template <class Plain>
struct Dual {
  using Scalar = typename Plain::Scalar;
  Plain value, tangent;

  Dual() = default;
  CAPSULE_FN Dual(Plain v, Plain t) : value(v), tangent(t) {}
  CAPSULE_FN Dual(Plain constant) : value(constant), tangent(0) {}
  CAPSULE_FN Dual(double constant) : value(constant), tangent(0) {}

  friend CAPSULE_FN Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
  friend CAPSULE_FN Dual operator+(Dual a, Dual b) {
    return {a.value + b.value, a.tangent + b.tangent};
  }
  friend CAPSULE_FN Dual operator-(Dual a, Dual b) {
    return {a.value - b.value, a.tangent - b.tangent};
  }
  friend CAPSULE_FN Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, fma(a.value, b.tangent, a.tangent * b.value)};
  }
  friend CAPSULE_FN Dual operator/(Dual a, Dual b) {
    Plain quotient = a.value / b.value;
    return {quotient, fma(-quotient, b.tangent, a.tangent) / b.value};
  }
  friend CAPSULE_FN Dual fma(Dual a, Dual b, Dual c) {
    return {fma(a.value, b.value, c.value),
            fma(a.value, b.tangent, fma(a.tangent, b.value, c.tangent))};
  }
  friend CAPSULE_FN Dual fma(Dual a, Plain b, Dual c) {
    return {fma(a.value, b, c.value), fma(a.tangent, b, c.tangent)};
  }
  friend CAPSULE_FN Dual sqrt(Dual a) {
    Plain root = sqrt(a.value);
    return {root, a.tangent / (root + root)};
  }
  friend CAPSULE_FN Dual log(Dual a) { return {log(a.value), a.tangent / a.value}; }
  friend CAPSULE_FN Dual exp(Dual a) {
    Plain power = exp(a.value);
    return {power, power * a.tangent};
  }
  // A maximum only ever rescales a calculation, so it is a constant.
  friend CAPSULE_FN Dual maximum(Dual a, Dual b) { return maximum(a.value, b.value); }
  friend CAPSULE_FN Dual if_less(Dual a, Dual b, Dual x, Dual y) {
    return {if_less(a.value, b.value, x.value, y.value),
            if_less(a.value, b.value, x.tangent, y.tangent)};
  }
  friend CAPSULE_FN bool any_less(Dual a, Dual b) { return any_less(a.value, b.value); }
  friend CAPSULE_FN Dual held(Dual a) { return a.value; }
  // The part that a pass hands back to Python.
  friend CAPSULE_FN Plain result(Dual a) { return a.tangent; }
};

// 1 / x for x >= 0, but 0 at 0: an empty softmax or an empty parent has no share to hand out.
template <class N>
CAPSULE_FN N inverse_or_zero(N x) {
  N tiny = kTiny<typename N::Scalar>;
  return if_less(x, tiny, N(0), N(1) / if_less(x, tiny, N(1), x));
}

}  // namespace capsule::CAPSULE_TARGET

// One number for each of B children. Rules work on tiles, so that a parent's state is loaded once
// for B pairs and B chains of multiply-adds are in flight.
#pragma once

#include "platform.h"

namespace capsule::CAPSULE_TARGET {

template <class N, int B>
struct Tile {
  using Scalar = typename N::Scalar;
  N child[B];

#define CAPSULE_MAP(expression)                            \
  Tile out;                                                \
  CAPSULE_UNROLL                                           \
  for (int b = 0; b < B; ++b) out.child[b] = (expression); \
  return out

  Tile() = default;
  CAPSULE_FN Tile(N same) {
    CAPSULE_UNROLL
    for (int b = 0; b < B; ++b) child[b] = same;
  }
  CAPSULE_FN Tile(double same) : Tile(N(same)) {}
  CAPSULE_FN const N& operator[](int b) const { return child[b]; }
  CAPSULE_FN N& operator[](int b) { return child[b]; }

  using In = const Tile&;
  static CAPSULE_FN Tile of(auto make) { CAPSULE_MAP(make(b)); }
  friend CAPSULE_FN Tile operator-(In x) { CAPSULE_MAP(-x[b]); }
  friend CAPSULE_FN Tile operator+(In x, In y) { CAPSULE_MAP(x[b] + y[b]); }
  friend CAPSULE_FN Tile operator-(In x, In y) { CAPSULE_MAP(x[b] - y[b]); }
  friend CAPSULE_FN Tile operator*(In x, In y) { CAPSULE_MAP(x[b] * y[b]); }
  friend CAPSULE_FN Tile operator/(In x, In y) { CAPSULE_MAP(x[b] / y[b]); }
  friend CAPSULE_FN Tile fma(In x, In y, In z) { CAPSULE_MAP(fma(x[b], y[b], z[b])); }
  friend CAPSULE_FN Tile sqrt(In x) { CAPSULE_MAP(sqrt(x[b])); }
  friend CAPSULE_FN Tile held(In x) { CAPSULE_MAP(held(x[b])); }
  friend CAPSULE_FN Tile maximum(In x, In y) { CAPSULE_MAP(maximum(x[b], y[b])); }
  friend CAPSULE_FN Tile if_less(In p, In q, In x, In y) {
    CAPSULE_MAP(if_less(p[b], q[b], x[b], y[b]));
  }
#undef CAPSULE_MAP

  // start + the sum of x over the children
  friend CAPSULE_FN N sum(In x, N start) {
    CAPSULE_UNROLL
    for (int b = 0; b < B; ++b) start = start + x[b];
    return start;
  }
  // start + the sum of x * y over the children
  friend CAPSULE_FN N dot(In x, In y, N start) {
    CAPSULE_UNROLL
    for (int b = 0; b < B; ++b) start = fma(x[b], y[b], start);
    return start;
  }
  friend CAPSULE_FN bool any_less(In x, In y) { return any_less(N(0), largest(y - x, N(0))); }
  friend CAPSULE_FN N largest(In x, N start) {
    CAPSULE_UNROLL
    for (int b = 0; b < B; ++b) start = maximum(start, x[b]);
    return start;
  }
};

// A template, so that a device can overload it.
template <class N, int B>
CAPSULE_FN Tile<N, B> exp(const Tile<N, B>& x) {
  return Tile<N, B>::of([&](int b) { return exp(x[b]); });
}

// Chains step(h, total) over the entries of a vote. Two chains halve the wait for each other's
// multiply-adds.
template <class T>
CAPSULE_FN T over_entries(int count, T start, auto step) {
  T even = start, odd = 0;
  CAPSULE_EACH (pair, count / 2) {
    even = step(2 * pair, even);
    odd = step(2 * pair + 1, odd);
  }
  return (count % 2 ? step(count - 1, even) : even) + odd;
}

}  // namespace capsule::CAPSULE_TARGET

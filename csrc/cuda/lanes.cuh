// The GPU's plain number: the L rows that one thread carries, so that a loaded weight serves each.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <type_traits>

#include "engine/rows.h"

namespace capsule::CAPSULE_TARGET {

template <class Scalar_, int L>
struct Lanes {
  using Scalar = Scalar_;
  alignas(sizeof(Scalar) * L) Scalar lane[L];

#define CAPSULE_MAP(expression)                           \
  Lanes out;                                              \
  CAPSULE_UNROLL                                          \
  for (int l = 0; l < L; ++l) out.lane[l] = (expression); \
  return out

  Lanes() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  CAPSULE_FN Lanes(Number same) {
    CAPSULE_EACH (l, L) lane[l] = Scalar(same);
  }

  friend CAPSULE_FN Lanes operator-(Lanes a) { CAPSULE_MAP(-a.lane[l]); }
  friend CAPSULE_FN Lanes operator+(Lanes a, Lanes b) { CAPSULE_MAP(a.lane[l] + b.lane[l]); }
  friend CAPSULE_FN Lanes operator-(Lanes a, Lanes b) { CAPSULE_MAP(a.lane[l] - b.lane[l]); }
  friend CAPSULE_FN Lanes operator*(Lanes a, Lanes b) { CAPSULE_MAP(a.lane[l] * b.lane[l]); }
  friend CAPSULE_FN Lanes operator/(Lanes a, Lanes b) { CAPSULE_MAP(a.lane[l] / b.lane[l]); }
  friend CAPSULE_FN Lanes sqrt(Lanes a) { CAPSULE_MAP(std::sqrt(a.lane[l])); }
  friend CAPSULE_FN Lanes exp(Lanes a) { CAPSULE_MAP(std::exp(a.lane[l])); }
  friend CAPSULE_FN Lanes log(Lanes a) { CAPSULE_MAP(std::log(a.lane[l])); }
  friend CAPSULE_FN Lanes fma(Lanes a, Lanes b, Lanes c) {
    CAPSULE_MAP(std::fma(a.lane[l], b.lane[l], c.lane[l]));
  }
  friend CAPSULE_FN Lanes maximum(Lanes a, Lanes b) {
    CAPSULE_MAP(std::fmax(a.lane[l], b.lane[l]));
  }
  friend CAPSULE_FN Lanes if_less(Lanes a, Lanes b, Lanes x, Lanes y) {
    CAPSULE_MAP(a.lane[l] < b.lane[l] ? x.lane[l] : y.lane[l]);
  }
#undef CAPSULE_MAP
  friend CAPSULE_FN Lanes held(Lanes a) { return a; }
  friend CAPSULE_FN Lanes result(Lanes a) { return a; }
  friend CAPSULE_FN bool any_less(Lanes a, Lanes b) {
    bool any = false;
    CAPSULE_EACH (l, L) any |= a.lane[l] < b.lane[l];
    return any;
  }
};

template <class Scalar, int L>
CAPSULE_FN void read_run(const Scalar* data, const Cursor<L>& at, Run run, auto put) {
  for (int e = 0; e < run.count; ++e) put(e, load_lanes(data, at, run.offset + e * run.stride));
}

template <class Scalar, int L>
CAPSULE_FN void write_run(Scalar* data, const Cursor<L>& at, Run run, bool add, auto get) {
  for (int e = 0; e < run.count; ++e)
    store_lanes(data, at, run.offset + e * run.stride, get(e), add);
}

// x from the thread whose number differs in the bits of `distance`, for any number or tile.
template <class T>
CAPSULE_FN T from_neighbour(const T& x, int distance, unsigned threads = ~0u) {
  constexpr int kCount = sizeof(T) / sizeof(typename T::Scalar);
  typename T::Scalar scalars[kCount];
  memcpy(scalars, &x, sizeof(T));
  CAPSULE_EACH (n, kCount) scalars[n] = __shfl_xor_sync(threads, scalars[n], distance);
  T y;
  memcpy(&y, scalars, sizeof(T));
  return y;
}

}  // namespace capsule::CAPSULE_TARGET

// The CPU's plain number: a SIMD vector whose lanes are rows.
#pragma once

#include <type_traits>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "engine/config.h"

namespace capsule::CAPSULE_TARGET {

constexpr int kCacheLine = 64;
constexpr int kRegisters = CAPSULE_VECTOR_BYTES == 64 ? 32 : 16;

// What is fetched ahead may lie outside its tensor, where a pointer may not.
template <class Scalar>
CAPSULE_FN std::uintptr_t address(const void* data, Index offset) {
  return reinterpret_cast<std::uintptr_t>(data) + offset * sizeof(Scalar);
}
CAPSULE_FN void fetch_soon(std::uintptr_t at) {
  __builtin_prefetch(reinterpret_cast<void*>(at), 0, 2);
}
// Returns where those bytes end.
CAPSULE_FN std::uintptr_t fetch_soon(std::uintptr_t at, Index bytes) {
  for (Index b = 0; b < bytes; b += kCacheLine) fetch_soon(at + b);
  return at + bytes;
}

// In place of a count of lanes.
struct AllLanes {};

template <class Scalar_, int L>
struct Lanes {
  using Scalar = Scalar_;
  static constexpr int kBytes = sizeof(Scalar) * L;
  static constexpr bool kFloat = sizeof(Scalar) == 4;
  typedef Scalar Vector __attribute__((vector_size(kBytes)));
  typedef std::uint32_t Bits __attribute__((vector_size(kBytes)));
  Vector lane;

  Lanes() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  CAPSULE_FN Lanes(Number same) : lane(Scalar(same) - Vector{}) {}  // x - 0 folds to a broadcast
  static CAPSULE_FN Lanes of(Vector vector) {
    Lanes x;
    x.lane = vector;
    return x;
  }
  static CAPSULE_FN Lanes each(auto make) {
    Lanes x = 0;
    for (int l = 0; l < L; ++l) x.lane[l] = make(l);
    return x;
  }
  static CAPSULE_FN Lanes load(const Scalar* from, AllLanes = {}) {
    Lanes x;
    __builtin_memcpy(&x.lane, from, kBytes);
    return x;
  }
  CAPSULE_FN void store(Scalar* to, AllLanes = {}) const {
    typedef Scalar Unaligned __attribute__((vector_size(kBytes), aligned(sizeof(Scalar))));
    *reinterpret_cast<Unaligned*>(to) = lane;
  }

  // Only the first `count` lanes, which are fewer than L, touch memory. The others load 0.
  static CAPSULE_FN Lanes load(const Scalar* from, int count) {
#ifdef __AVX512F__
    if constexpr (kFloat && L == 16) return of(_mm512_maskz_loadu_ps((1 << count) - 1, from));
#endif
#ifdef __AVX2__
    if constexpr (kFloat && L == 8) {
      const auto mask = _mm256_set1_epi32(count), place = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
      return of(_mm256_maskload_ps(from, _mm256_cmpgt_epi32(mask, place)));
    }
#endif
    return each([&](int l) { return l < count ? from[l] : 0; });
  }
  CAPSULE_FN void store(Scalar* to, int count) const {
#ifdef __AVX512F__
    if constexpr (kFloat && L == 16) return _mm512_mask_storeu_ps(to, (1 << count) - 1, lane);
#endif
    // In halves, quarters and so on: AVX2's masked store is very slow before Zen 4.
    if constexpr (L > 1) {
      Lanes<Scalar, L / 2> half[2];
      __builtin_memcpy(half, &lane, kBytes);
      if (count < L / 2) return half[0].store(to, count);
      half[0].store(to), half[1].store(to + L / 2, count - L / 2);
    }
  }

  friend CAPSULE_FN Lanes operator-(Lanes a) { return of(-a.lane); }
  friend CAPSULE_FN Lanes operator+(Lanes a, Lanes b) { return of(a.lane + b.lane); }
  friend CAPSULE_FN Lanes operator-(Lanes a, Lanes b) { return of(a.lane - b.lane); }
  friend CAPSULE_FN Lanes operator*(Lanes a, Lanes b) { return of(a.lane * b.lane); }
  friend CAPSULE_FN Lanes operator/(Lanes a, Lanes b) { return of(a.lane / b.lane); }
  friend CAPSULE_FN Lanes maximum(Lanes a, Lanes b) { return if_less(a, b, b, a); }
  friend CAPSULE_FN Lanes held(Lanes a) { return a; }
  friend CAPSULE_FN Lanes result(Lanes a) { return a; }
  friend CAPSULE_FN Lanes if_less(Lanes a, Lanes b, Lanes x, Lanes y) {
    return of(a.lane < b.lane ? x.lane : y.lane);
  }
  friend CAPSULE_FN bool any_less(Lanes a, Lanes b) {
#ifdef __AVX512F__
    if constexpr (kFloat && L == 16) return _mm512_cmp_ps_mask(a.lane, b.lane, _CMP_LT_OQ);
#endif
    auto less = a.lane < b.lane;
#ifdef __AVX2__
    if constexpr (kBytes == 32) return _mm256_movemask_ps((__m256)less);
#endif
    bool any = false;
    for (int l = 0; l < L; ++l) any |= less[l] != 0;
    return any;
  }

  friend CAPSULE_FN Lanes fma(Lanes a, Lanes b, Lanes c) {
#ifdef __AVX512F__
    if constexpr (kFloat && L == 16) return of(_mm512_fmadd_ps(a.lane, b.lane, c.lane));
#endif
#ifdef __FMA__
    if constexpr (kFloat && L == 8) return of(_mm256_fmadd_ps(a.lane, b.lane, c.lane));
#endif
#ifdef __aarch64__
    if constexpr (kFloat) {
      return each([&](int l) { return __builtin_fmaf(a.lane[l], b.lane[l], c.lane[l]); });
    }
#endif
    return a * b + c;
  }

  friend CAPSULE_FN Lanes sqrt(Lanes a) {
#ifdef __AVX512F__
    if constexpr (kFloat && L == 16) return of(_mm512_maskz_sqrt_ps(0xffff, a.lane));
#endif
#ifdef __AVX2__
    if constexpr (kFloat && L == 8) return of(_mm256_sqrt_ps(a.lane));
#endif
    return each([&](int l) { return __builtin_sqrt(a.lane[l]); });
  }

  friend CAPSULE_FN Lanes exp(Lanes x) {
    if constexpr (kFloat) {
      return exp(Tile<Lanes, 1>(x))[0];
    } else {
      return each([&](int l) { return __builtin_exp(x.lane[l]); });
    }
  }

  friend CAPSULE_FN Lanes log(Lanes x) {
    if constexpr (kFloat) {
      // x = 2^n m with m within a factor sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
      constexpr std::uint32_t kRootHalf = 0x3f3504f3, kOne = 0x3f800000;
      Bits shifted = (Bits)x.lane + (kOne - kRootHalf);
      Lanes n = of((Vector)(shifted >> 23 | 0x4b000000)) - (0x1p23 + 127);
      Lanes m = of((Vector)((shifted & 0x7fffff) + kRootHalf));
      Lanes z = (m - 1) / (m + 1), zz = z * z;
      Lanes series = fma(fma(fma(fma(zz, 2. / 9, 2. / 7), zz, 2. / 5), zz, 2. / 3), zz, 2);
      Lanes finite = fma(n, 0.6931471805599453, series * z);
      return if_less(x, kTiny<float>, -__builtin_inf(), if_less(x, __builtin_inf(), finite, x));
    } else {
      return each([&](int l) { return __builtin_log(x.lane[l]); });
    }
  }
};

// For x < 88. Exactly 0 where the result would be denormal; NaN stays NaN. Each step is taken for
// the whole tile, since a processor overlaps only the chains that lie close together.
template <int L, int B>
CAPSULE_FN Tile<Lanes<float, L>, B> exp(const Tile<Lanes<float, L>, B>& x) {
  using N = Lanes<float, L>;
  using Tile = Tile<N, B>;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n into the low bits, with the exponent's bias.
  constexpr double kRound = 0x1.8p23 + 127;
  const Tile rounded = fma(x, 1.4426950408889634, kRound), n = rounded - kRound;
  const Tile r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, x));  // ln 2 in two parts
  const Tile power = Tile::of(
      [&](int b) { return N::of(typename N::Vector(typename N::Bits(rounded[b].lane) << 23)); });
  Tile series = fma(fma(fma(r, 1. / 720, 1. / 120), r, 1. / 24), r, 1. / 6);
  series = fma(fma(fma(series, r, 0.5), r, 1), r, 1);
  return if_less(x, -87, 0, series * power);
}

template <int L, int B>
CAPSULE_FN auto exp(const Tile<Dual<Lanes<float, L>>, B>& x) {
  using N = Dual<Lanes<float, L>>;
  const auto power = exp(Tile<Lanes<float, L>, B>::of([&](int b) { return x[b].value; }));
  return Tile<N, B>::of([&](int b) { return N(power[b], power[b] * x[b].tangent); });
}

}  // namespace capsule::CAPSULE_TARGET

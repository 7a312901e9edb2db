// What differs between the host compiler and nvcc.
//
// Everything below problem.h is compiled once for each target (an instruction set, or CUDA) in the
// namespace CAPSULE_TARGET, and calls no std:: function: the linker could otherwise hand an
// AVX-512 copy of an inline function to baseline code.
#pragma once

#include "problem.h"

#ifdef __CUDACC__
#define CAPSULE_FN __device__ __forceinline__
#define CAPSULE_HOST_FN __host__ __device__ __forceinline__
#define CAPSULE_UNROLL _Pragma("unroll")
// A GPU keeps an array in registers only if every index is a constant.
#define CAPSULE_UNROLL_ON_GPU _Pragma("unroll")
#define CAPSULE_KERNEL CAPSULE_FN
#else
// GCC's `flatten` stops at an always_inline function, and leaves the lambdas in it as calls.
#define CAPSULE_FN inline
#define CAPSULE_HOST_FN CAPSULE_FN
#define CAPSULE_UNROLL _Pragma("GCC unroll 32")
#define CAPSULE_UNROLL_ON_GPU
// A loop nest that gets the registers to itself, with everything that it calls inlined.
#define CAPSULE_KERNEL __attribute__((noinline, flatten))
#endif

#ifdef _OPENMP
#define CAPSULE_SIMD _Pragma("omp simd")
#else
#define CAPSULE_SIMD
#endif

// A loop over the entries of a vote.
#define CAPSULE_EACH(h, count) \
  CAPSULE_UNROLL_ON_GPU        \
  for (int h = 0; h < (count); ++h)

namespace capsule::CAPSULE_TARGET {

template <class T>
CAPSULE_HOST_FN constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CAPSULE_HOST_FN constexpr T most(T a, T b) {
  return a < b ? b : a;
}

CAPSULE_HOST_FN constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

CAPSULE_HOST_FN constexpr int length(Fields fields, int entries) {
  return fields.per_entry * entries + fields.extra;
}

// The smallest normal number and the largest finite one.
template <class Scalar>
constexpr Scalar kTiny = sizeof(Scalar) == 4 ? 0x1p-126 : 0x1p-1022;
template <class Scalar>
constexpr Scalar kHuge = sizeof(Scalar) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

// An array whose elements lie Step apart: GPU threads interleave theirs, to coalesce.
template <class T, int Step = 1>
struct Slots {
  T* first;
  CAPSULE_FN T& operator[](Index i) const { return first[i * Step]; }
  CAPSULE_FN Slots operator+(Index i) const { return {first + i * Step}; }
};

}  // namespace capsule::CAPSULE_TARGET

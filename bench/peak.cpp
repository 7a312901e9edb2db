// Multiply-adds with nothing else to wait for: independent chains, all in registers.

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#if defined(__aarch64__)
constexpr int kChains = 24;  // four pipes, where x86 has two
#else
constexpr int kChains = 12;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));

// Returns the number of multiply-adds that it did.
extern "C" double multiply_add(int steps) {
  volatile float opaque = 0.5f;
  const Vector factor = Vector{} + opaque;
  Vector chains[kChains];
  for (int c = 0; c < kChains; ++c) chains[c] = Vector{} + opaque;
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int c = 0; c < kChains; ++c) chains[c] = chains[c] * factor + factor;
  }
  [[maybe_unused]] volatile Vector kept;
  for (int c = 0; c < kChains; ++c) kept = chains[c];
  return double(steps) * kChains * kLanes;
}

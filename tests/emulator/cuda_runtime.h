// Stands in for CUDA, so that the host compiler builds the real kernels and tests run them.
//
// Blocks run one after another, and a block's threads are fibers that yield at each barrier and
// shuffle. A thread runs until it must wait, and successive blocks take their threads in opposite
// orders, so a missing barrier shows as a wrong result. It says nothing about speed.
#pragma once

#include <ucontext.h>

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, auto) { return cudaSuccess; }

namespace emulator {

constexpr std::size_t kStackBytes = 1 << 18;

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::jmp_buf resume;  // _longjmp, unlike swapcontext, makes no system call
  bool started = false, done = false;
};

struct Barrier {
  unsigned arrived = 0, rounds = 0;
};

struct Block {
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::function<void()> kernel;
  std::jmp_buf scheduler;
  std::map<std::pair<unsigned, unsigned>, Barrier> barriers;  // by warp and mask
  unsigned long progress = 0;
  bool backwards = false;
};
inline thread_local Block block;

[[noreturn]] inline void fail(const char* why) {
  std::fprintf(stderr, "CUDA emulator: %s\n", why);
  std::abort();
}

__attribute__((noinline)) inline void yield() {
  if (!_setjmp(block.fibers[threadIdx.x]->resume)) _longjmp(block.scheduler, 1);
}

inline void wait(Barrier& barrier, unsigned threads) {
  const unsigned round = barrier.rounds;
  ++block.progress;
  if (++barrier.arrived == threads) barrier = {0, round + 1};
  while (barrier.rounds == round) yield();
}

inline void fiber_main() {
  for (;; yield()) {
    block.kernel();
    block.fibers[threadIdx.x]->done = true;
    ++block.progress;
  }
}

__attribute__((noinline)) inline void resume(Fiber& fiber) {
  if (_setjmp(block.scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

inline void run_block() {
  const unsigned threads = blockDim.x;
  while (block.fibers.size() < threads) block.fibers.push_back(std::make_unique<Fiber>());
  for (auto& fiber : block.fibers) fiber->done = false;
  block.backwards = !block.backwards;
  for (unsigned running = threads; running;) {
    const unsigned long before = block.progress;
    for (unsigned n = 0; n < threads; ++n) {
      threadIdx = block.backwards ? threads - 1 - n : n;
      Fiber& fiber = *block.fibers[threadIdx.x];
      if (fiber.done) continue;
      resume(fiber);
      running -= fiber.done;
    }
    if (block.progress == before) fail("threads wait at a barrier that others never reach");
  }
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block.barriers[{~0u, 0}], blockDim.x); }

template <class T>
__attribute__((noinline)) T __shfl_xor_sync(unsigned mask, T value, int distance) {
  using emulator::block;
  const unsigned me = threadIdx.x, other = me ^ distance;
  if (!(mask >> me % 32 & mask >> other % 32 & 1)) emulator::fail("a shuffle leaves its mask");
  emulator::Barrier& barrier = block.barriers[{me / 32, mask}];
  // A thread may go on to a shuffle under another mask, so each mask has its own slots.
  static thread_local std::map<emulator::Barrier*, T[2][32]> slots;
  T* offered = slots[&barrier][barrier.rounds % 2];
  offered[me % 32] = value;
  emulator::wait(barrier, __builtin_popcount(mask));
  return offered[other % 32];
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  gridDim = config->gridDim, blockDim = config->blockDim;
  if (!gridDim.x || gridDim.x >> 31 || !blockDim.x || blockDim.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::block.kernel = [&] { kernel(arguments...); };
  for (blockIdx = 0; blockIdx.x < gridDim.x; ++blockIdx.x) emulator::run_block();
  return cudaSuccess;
}

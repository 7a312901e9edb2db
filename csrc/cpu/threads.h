// The thread pool. With OpenMP it is torch's own, since torch has loaded the runtime first.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "platform.h"

namespace capsule::CAPSULE_TARGET {

// Tiny couplings make denormal products, and on x86 each of those can cost 100 cycles.
struct FlushDenormals {
#ifdef __SSE2__
  unsigned previous = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(previous | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(previous); }
#endif
};

// Runs task(n, worker) for each n below count. No result may depend on which worker that is.
void in_parallel(int workers, Index count, auto task) {
  if (workers == 1 || count == 1) {
    [[maybe_unused]] FlushDenormals flush;
    for (Index n = 0; n < count; ++n) task(n, 0);
    return;
  }
#pragma omp parallel num_threads(workers)
  {
    [[maybe_unused]] FlushDenormals flush;
    int worker = 0;
#ifdef _OPENMP
    worker = omp_get_thread_num();
#endif
    if (count <= workers) {
#pragma omp for schedule(static) nowait
      for (Index n = 0; n < count; ++n) task(n, worker);
    } else {
#pragma omp for schedule(dynamic, ceil_div(count, 32 * workers)) nowait
      for (Index n = 0; n < count; ++n) task(n, worker);
    }
  }
}

// As in_parallel, but each worker takes one stretch, and the same one in every call.
void in_stretches(int workers, Index count, auto task) {
  in_parallel(workers, workers, [&](Index part, int worker) {
    const Index end = count * (part + 1) / workers;
    for (Index n = count * part / workers; n < end; ++n) task(n, worker);
  });
}

}  // namespace capsule::CAPSULE_TARGET

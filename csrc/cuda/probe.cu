// Finds out whether this build's kernels can run on a GPU, without launching one.
#include <cuda_runtime.h>

namespace capsule::CAPSULE_TARGET {

__global__ void nothing() {}

// Null, or the reason why not: no driver, too old a driver, or no code for this architecture.
const char* problem_with(int device) {
  cudaFuncAttributes attributes;
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, nothing);
  cudaGetLastError();  // clears it
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace capsule::CAPSULE_TARGET

// Compiled once for each CAPSULE_RULE and CAPSULE_SCALAR.
#include "cuda/device.cuh"
#include "rules/dynamic.h"
#include "rules/em.h"

namespace capsule::CAPSULE_TARGET {

// What fits in 255 registers. A vector pose loads a weight for each multiply-add, so a thread
// takes two rows; a matrix pose reuses it P times, and gains more from two children.
template <class Algorithm, class Shape, class Scalar, bool Dual>
using Pick = Config<Algorithm, Shape, Scalar, Dual, Shape::kP == 1 && !Dual ? 2 : 1,
                    (Shape::kP > 1) && !Dual ? 2 : 1, kRowThreads>;

template <class Algorithm, class Scalar>
std::size_t routing(const Problem& p, bool backward, void* workspace) {
  if (workspace) check(cudaSetDevice(p.device));  // this module has a CUDA runtime of its own
  if constexpr (sizeof(Scalar) == 4) {
    using Tuned = typename Algorithm::Tuned;
    if (Tuned::fits(p) && p.J <= kSeats) {
      return route_as<Algorithm, Tuned, Scalar, Gpu, Pick>(p, backward, workspace);
    }
  }
  return route_as<Algorithm, AnyShape, Scalar, Gpu, Pick>(p, backward, workspace);
}

template RoutingEntry routing<CAPSULE_RULE, CAPSULE_SCALAR>;

}  // namespace capsule::CAPSULE_TARGET

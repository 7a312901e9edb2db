// Compiled once for each CAPSULE_TARGET, CAPSULE_RULE and CAPSULE_SCALAR.
#include "cpu/device.h"
#include "rules/dynamic.h"
#include "rules/em.h"

namespace capsule::CAPSULE_TARGET {

// Four children a tile, or two duals: 16 registers hold their scores, weights and sums. With 32
// registers, eight children halve the loads and stores of their parents' state.
template <int B>
struct Tiles {
  template <class Algorithm, class Shape, class Scalar, bool Dual>
  using Pick = Config<Algorithm, Shape, Scalar, Dual, CAPSULE_VECTOR_BYTES / sizeof(Scalar),
                      Dual ? 2 : B, 1>;
};

template <class Algorithm, class Scalar>
std::size_t routing(const Problem& p, bool backward, void* workspace) {
  // A VectorSource is as fast at every size, so only poses gain from a fixed shape.
  if constexpr (CAPSULE_TUNED && sizeof(Scalar) == 4 && Algorithm::Tuned::kP > 1) {
    using Tuned = typename Algorithm::Tuned;
    if (Tuned::fits(p) && !folds(p, CAPSULE_VECTOR_BYTES / sizeof(Scalar))) {
      if constexpr (kRegisters == 32) {
        const int types = least(p.T, p.C);
        // Unless wider tiles would add over an eighth of empty places.
        if (ceil_div(types, 8) * 16 <= ceil_div(types, 4) * 9) {
          return route_as<Algorithm, Tuned, Scalar, Cpu, Tiles<8>::Pick>(p, backward, workspace);
        }
      }
      return route_as<Algorithm, Tuned, Scalar, Cpu, Tiles<4>::Pick>(p, backward, workspace);
    }
  }
  return route_as<Algorithm, AnyShape, Scalar, Cpu, Tiles<4>::Pick>(p, backward, workspace);
}

template RoutingEntry routing<CAPSULE_RULE, CAPSULE_SCALAR>;

}  // namespace capsule::CAPSULE_TARGET

// The CUDA module. It links the CUDA runtime statically, so it loads on a machine with no driver.
#include "bindings.h"
#include "targets.h"

CAPSULE_DECLARE_TARGET(cuda)

namespace capsule {

namespace cuda {
const char* problem_with(int device);
}

PYBIND11_MODULE(CAPSULE_MODULE, module) {
  bind_routing(module, [](const std::string&, const Problem& p) {
    return p.float64 ? cuda::routing_for<double>(p.rule) : cuda::routing_for<float>(p.rule);
  });
  module.def("problem_with", cuda::problem_with);
}

}  // namespace capsule

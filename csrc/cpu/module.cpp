// The CPU module, which picks an instruction set at run time.
#include <pybind11/stl.h>

#include "bindings.h"
#include "targets.h"

CAPSULE_DECLARE_TARGET(baseline)
#ifdef CAPSULE_X86
CAPSULE_DECLARE_TARGET(avx2)
CAPSULE_DECLARE_TARGET(avx512)
#endif

namespace capsule {
namespace {

// float64 has only the baseline.
struct Target {
  std::string name;
  RoutingEntry* (*routing_for)(RuleName);
  SquashEntry* squash;
};
#define CAPSULE_ENTRIES(target) {#target, target::routing_for<float>, target::squash<float>}

// Those that this processor runs, the fastest last.
const std::vector<Target> kTargets = [] {
  std::vector<Target> targets{CAPSULE_ENTRIES(baseline)};
#ifdef CAPSULE_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    targets.push_back(CAPSULE_ENTRIES(avx2));
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      targets.push_back(CAPSULE_ENTRIES(avx512));
    }
  }
#endif
  return targets;
}();

const Target& named(const std::string& name) {
  for (const Target& target : kTargets) {
    if (target.name == name) return target;
  }
  throw py::value_error("this processor has no instruction set " + name);
}

void squash(const std::string& target, const py::dict& fields, const py::function& allocate) {
  SquashProblem p{};
  CAPSULE_READ(float64);
  CAPSULE_READ(rows);
  CAPSULE_READ(size);
  CAPSULE_READ(offset);
  CAPSULE_READ(root_eps);
  CAPSULE_READ(x);
  CAPSULE_READ(grad);
  CAPSULE_READ(result);
  CAPSULE_READ(workers);
  SquashEntry* entry = p.float64 ? baseline::squash<double> : named(target).squash;
  with_workspace(allocate, [&](void* workspace) { return entry(p, workspace); });
}

}  // namespace

PYBIND11_MODULE(CAPSULE_MODULE, module) {
  bind_routing(module, [](const std::string& target, const Problem& p) {
    return p.float64 ? baseline::routing_for<double>(p.rule) : named(target).routing_for(p.rule);
  });
  module.def("squash", squash);
  py::list names;
  for (const Target& target : kTargets) names.append(target.name);
  module.attr("instruction_sets") = names;
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}

}  // namespace capsule

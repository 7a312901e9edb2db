// The CPU module, which picks an instruction set at run time.
#include <pybind11/stl.h>

#include <memory>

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
  VotesEntry* votes;
};
#define CAPSULE_ENTRIES(target) \
  {#target, target::routing_for<float>, target::squash<float>, target::votes<float>}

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

// These two are often tiny, so their arguments come by position and not in a dict.
using Address = std::uintptr_t;
void* at(Address address) { return reinterpret_cast<void*>(address); }

void squash(const std::string& target, bool float64, int workers, Index outer, int size,
            Index inner, double offset, double root_eps, Address x, Address tangent, Address grad,
            Address grad_x, Address output) {
  const SquashProblem p{workers, outer,       size,     inner,      offset,    root_eps,
                        at(x),   at(tangent), at(grad), at(grad_x), at(output)};
  SquashEntry* entry = float64 ? baseline::squash<double> : named(target).squash;
  struct alignas(64) Line {
    char bytes[64];
  };
  const std::unique_ptr<Line[]> workspace(new Line[entry(p, nullptr) / sizeof(Line)]);
  py::gil_scoped_release release;
  entry(p, workspace.get());
}

void votes(const std::string& target, bool float64, int workers, Index N, Index I, Index T, Index J,
           Index P, Index K, Index D, Address pose, Address weight, Address result) {
  VotesEntry* entry = float64 ? baseline::votes<double> : named(target).votes;
  py::gil_scoped_release release;
  entry({workers, N, I, T, J, P, K, D, at(pose), at(weight), at(result)});
}

}  // namespace

PYBIND11_MODULE(CAPSULE_MODULE, module) {
  bind_routing(module, [](const std::string& target, const Problem& p) {
    return p.float64 ? baseline::routing_for<double>(p.rule) : named(target).routing_for(p.rule);
  });
  module.def("squash", squash);
  module.def("votes", votes);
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

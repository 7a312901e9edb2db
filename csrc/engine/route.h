// The order of the passes, for any rule on any device.
#pragma once

#include "engine/adjoint.h"
#include "engine/backward.h"
#include "engine/windows.h"

namespace capsule::CAPSULE_TARGET {

template <class C, template <class> class Device>
std::size_t route(const Problem& p, bool backward, void* workspace) {
  Job<C> job(p);
  Arena arena{workspace};
  Device<C> device(job, arena, backward);
  if (!workspace) return arena.used;

  auto iteration = [&](int t) {
    return Iteration{t, t == 0, t == p.iterations - 1, p.schedule[t]};
  };
  auto sweep = [&]<class Sweep>(Sweep pass, bool join) {
    if (join) {
      device.sweep(Sweep{pass.it, Half::normalise});
      device.each(JoinWindows<C>::count(p), JoinWindows<C>{pass.it.t, backward});
      pass.half = Half::gather;
    }
    device.sweep(pass);
  };
  const bool windows = p.over == Over::windows;

  if (!backward) {
    for (int t = 0; t < p.iterations; ++t) {
      sweep(ForwardSweep<C>{iteration(t), Half::both}, windows && (t || p.initial_coupling < 0));
      device.each_parent(Finish<C>{iteration(t)});
    }
    return arena.used;
  }

  for (int t = p.iterations - 1; t >= 0; --t) {
    device.each_parent(FinishAdjoint<C>{iteration(t)});
    if (job.last_sum_only()) break;
    // The first scores lead back to nothing but the logits.
    if (t || (p.grad_logits.data && !job.over_children())) {
      sweep(BackwardSweep<C>{iteration(t), Half::both}, windows);
    }
  }
  AdjointPlan<C> plan = device.plan;
  for (; plan.position < job.I / p.C; ++plan.position) device.adjoint(plan);
  if (plan.splits > 1 && plan.weights) device.each(plan.weights, SumParts<C>{plan});
  return arena.used;
}

// Picks the instantiation: Pick<Algorithm, Shape, Scalar, dual> is the device's Config for it.
template <class Algorithm, class Shape, class Scalar, template <class> class Device,
          template <class, class, class, bool> class Pick>
std::size_t route_as(const Problem& p, bool backward, void* workspace) {
  return p.dual ? route<Pick<Algorithm, Shape, Scalar, true>, Device>(p, backward, workspace)
                : route<Pick<Algorithm, Shape, Scalar, false>, Device>(p, backward, workspace);
}

}  // namespace capsule::CAPSULE_TARGET

// The order of the passes, for any rule on any device.
#pragma once

#include "engine/adjoint.h"
#include "engine/backward.h"
#include "engine/windows.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
Iteration iteration(const Job<C>& job, int t) {
  return {t, t == 0, t == job.p.iterations - 1, job.p.schedule[t]};
}

template <class C, class Sweep>
void sweep(const Job<C>& job, const auto& device, Sweep pass, bool join, bool backward) {
  if (join) {
    device.sweep(Sweep{pass.it, Half::normalise});
    const JoinWindows<C> windows(job, pass.it.t, backward);
    device.each(windows.count, windows);
    pass.half = Half::gather;
  }
  device.sweep(pass);
}

template <class C>
void forward(const Job<C>& job, const auto& device) {
  for (int t = 0; t < job.p.iterations; ++t) {
    const bool join = job.p.over == Over::windows && (t || job.p.initial_coupling < 0);
    sweep(job, device, ForwardSweep<C>{iteration(job, t), Half::both}, join, false);
    device.each_parent(Finish<C>{iteration(job, t)});
  }
}

template <class C>
void backward(const Job<C>& job, const auto& device) {
  for (int t = job.p.iterations - 1; t >= 0; --t) {
    device.each_parent(FinishAdjoint<C>{iteration(job, t)});
    if (job.last_sum_only()) break;
    // The first scores lead back to nothing but the logits.
    if (t || (job.p.grad_logits.data && !job.over_children())) {
      const bool join = job.p.over == Over::windows;
      sweep(job, device, BackwardSweep<C>{iteration(job, t), Half::both}, join, true);
    }
  }
}

template <class C>
void adjoint(const Job<C>& job, const auto& device) {
  const AdjointPlan<C>& plan = device.plan;
  device.adjoint();
  if (plan.splits > 1 && plan.weights) {
    device.each(SumParts<C>::steps(job), SumParts<C>{plan.parts, plan.splits - 1});
  }
}

// Routes the job's groups. The device's constructor lays out the workspace.
template <template <class> class Device, class C>
std::size_t route(Job<C> job, bool backwards, void* workspace) {
  Arena arena{workspace};
  const Device<C> device(job, arena, backwards);
  if (!workspace) return arena.used;

  device.iterate([&] {
    if (!backwards || !job.p.saved) forward(job, device);
    if (backwards) backward(job, device);
  });
  if (backwards) adjoint(job, device);
  return arena.used;
}

// Picks the instantiation: Pick<Algorithm, Shape, Scalar, dual> is the device's Config for it.
template <class Algorithm, class Shape, class Scalar, template <class> class Device,
          template <class, class, class, bool> class Pick>
std::size_t route_as(const Problem& p, bool backward, void* workspace) {
  return p.dual ? Device<Pick<Algorithm, Shape, Scalar, true>>::run(p, backward, workspace)
                : Device<Pick<Algorithm, Shape, Scalar, false>>::run(p, backward, workspace);
}

}  // namespace capsule::CAPSULE_TARGET

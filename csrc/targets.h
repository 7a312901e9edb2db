// The entry points of one target. Each is compiled on its own, so that a build runs in parallel.
#pragma once

#include "problem.h"

#define CAPSULE_DECLARE_TARGET(target)                                            \
  namespace capsule::target {                                                     \
  struct Dynamic;                                                                 \
  struct Em;                                                                      \
  template <class Algorithm, class Scalar>                                        \
  std::size_t routing(const Problem&, bool, void*);                               \
  template <class Scalar>                                                         \
  std::size_t squash(const SquashProblem&, void*);                                \
  template <class Scalar>                                                         \
  void votes(const VotesProblem&);                                                \
  template <class Scalar>                                                         \
  RoutingEntry* routing_for(RuleName rule) {                                      \
    return rule == RuleName::em ? routing<Em, Scalar> : routing<Dynamic, Scalar>; \
  }                                                                               \
  }

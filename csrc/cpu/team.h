// On a CPU one thread has all of a tile's parents, and keeps their votes in its cache.
#pragma once

#include "cpu/runs.h"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

// Calls visit(first entry, run) for runs that cover a span's children [count, E] in a tensor.
CAPSULE_FN void runs_of_children(const View& view, Span span, int E, auto visit) {
  // One long run fills whole vectors where a child alone is shorter than one.
  const int together = view.stride[3] == E * view.stride[4] ? span.count : 1;
  for (int b = 0; b < span.count; b += together) {
    visit(b * E, Run{b * view.stride[3], view.stride[4], together * E});
  }
}

template <class C>
CAPSULE_KERNEL void stage_children(const Job<C>& job, const Rows<C::L>& rows, Span span,
                                   typename C::N* children) {
  if (job.given_votes()) return;
  const View& view = job.p.children;
  Cursor<C::L> at = rows.in(view, job.p, span);
  runs_of_children(view, span, job.E(), [&](int first, Run run) {
    load_run<C>(view, at, run, [to = children + first](int e) -> auto& { return to[e]; });
  });
  for (int e = span.count * job.E(); e < C::B * job.E(); ++e) children[e] = 0;
}

template <class C>
struct Team {
  using N = typename C::N;
  using Tile = typename C::Tile;
  struct Own {
    Tile *votes, *pair;
    N* sums;
  };

  const Job<C>& job;
  N* children;    // [B, E]
  Tile* votes;    // [J, H]
  Tile* pairs;    // [J, 2]
  N* sums;        // [J, fields], of the present group
  bool revisits;  // whether the sweep comes back to a parent's votes after making the others'

  Team(const Job<C>& job, Arena& arena)
      : job(job),
        children(arena.take<N>(C::B * job.E())),
        votes(arena.take<Tile>(job.stores() ? 0 : Index(job.p.J) * job.H())),
        pairs(arena.take<Tile>(Index(job.p.J) * 2)) {}

  CAPSULE_FN N* stage(const Rows<C::L>& rows, Span span) {
    if (job.stores()) {
      votes = job.stored_votes(rows.group, span);
    } else {
      stage_children(job, rows, span, children);
    }
    return children;
  }

  CAPSULE_FN void parents(auto visit) const {
    // Where no parent waits for another, they all reuse the first one's storage.
    const Index H = job.H(), step = revisits || job.stores() ? H : 0;
    for (int j = 0; j < job.p.J; ++j) {
      visit(j, Own{votes + j * step, pairs + Index(j) * 2, sums + Index(j) * job.sum_fields(H)});
    }
  }

  CAPSULE_FN Tile across(Tile x, auto) const { return x; }
  CAPSULE_FN bool leads() const { return true; }
};

}  // namespace capsule::CAPSULE_TARGET

// The CPU's loop nest for the last backward sweep.
#pragma once

#include <new>

#include "cpu/bundle.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct AdjointWorker {
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;

  const Job<C>& job;
  Bundle<C> bundle;
  Pairs<C>* pairs;        // [groups]
  Plain* d_children;      // [groups, B, E]
  Tile *votes, *d_votes;  // [H] and [groups, H]
  Tile* d_activations;    // [groups]

  AdjointWorker(const Job<C>& job, Arena& arena)
      : job(job),
        bundle(job, arena),
        pairs(arena.take<Pairs<C>>(bundle.size(job))),
        d_children(arena.take<Plain>(bundle.size(job) * bundle.tile)),
        votes(arena.take<Tile>(job.H())),
        d_votes(arena.take<Tile>(bundle.size(job) * bundle.vote_step)),
        d_activations(arena.take<Tile>(bundle.size(job))) {}

  // For the groups that the bundle has chosen. `fresh`: they are the first to reach these weights.
  void operator()(Span span, Scalar* d_weights, bool fresh) {
    const Index H = job.H(), tile = bundle.tile, step = job.stored_step;
    const Rows<C::L>* rows = bundle.rows;
    const int groups = bundle.groups;
    bundle.load(span);
    for (int g = 0; g < groups; ++g) {
      new (pairs + g) Pairs<C>(job, rows[g], span);
      for (Index e = 0; e < tile; ++e) d_children[g * tile + e] = 0;
      d_activations[g] = 0;
    }
    Source source = bundle.source();
    Tile* stored = job.stores() ? job.stored_votes(rows[0].group, span) : nullptr;
    const bool in_place = stored && job.given_votes();
    for (int j = 0; j < job.p.J; ++j) {
      for (int g = 0; g < groups; ++g) {
        Tile *own = stored ? stored + g * step + j * H : votes,
             *d_own = d_votes + !in_place * g * bundle.vote_step;
        source.move_to(rows[g], bundle.children + g * tile);
        source.make(j, own);
        d_activations[g] = d_activations[g] + vote_adjoint(pairs[g], j, own, d_own);
        for (Index h = 0; in_place && h < H; ++h) own[h] = d_own[h];
      }
      if (!in_place) bundle.take_back(source, j, d_votes, d_children, d_weights, fresh);
    }
    if (in_place && job.p.grad_children.data) bundle.write_given();
    for (int g = 0; g < groups; ++g) write(rows[g], span, d_children + g * tile, d_activations[g]);
  }

  void write(const Rows<C::L>& rows, Span span, const Plain* d_tile, Tile d_activation) const {
    const Problem& p = job.p;
    const bool add = AdjointPlan<C>::adds(job);
    if (const View& view = p.grad_children; view.data && !job.given_votes()) {
      Cursor<C::L> at = rows.real_in(view, p, span);
      runs_of_children(view, span, job.E(), [&](int first, Run run) {
        write_run(static_cast<Scalar*>(view.data), at, run, add,
                  [from = d_tile + first](int e) { return from[e]; });
      });
    }
    if (const View& view = p.grad_activation; view.data) {
      Cursor<C::L> at = rows.real_in(view, p, span);
      for (int b = 0; b < span.count; ++b) {
        store_lanes(view.data, at, b * view.stride[3], result(d_activation[b]), add);
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

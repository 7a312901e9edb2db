// The CPU's loop nest for the last backward sweep.
#pragma once

#include <new>

#include "cpu/bundle.h"
#include "engine/adjoint.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct AdjointWorker {
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;

  const Job<C>& job;
  Bundle<C> bundle;
  Pairs<C>* pairs;               // [groups]
  InGroups<Plain> d_children;    // [groups, B, E]
  Tile* d_activations;           // [groups]
  InGroups<Tile> made, d_votes;  // [groups, one product's parents, H]

  AdjointWorker(const Job<C>& job, const Columns<C>& columns, Arena& arena)
      : job(job), bundle(job, columns, arena) {
    const Index groups = bundle.size(job);
    // A product reads whole vectors of columns.
    const Index step = ceil_div(Index(bundle.parents()) * job.H(), C::L) * C::L | 1;
    auto room = [&](bool apart) {
      return InGroups<Tile>{arena.take<Tile>(apart ? groups * step : step), apart * step};
    };
    pairs = arena.take<Pairs<C>>(groups);
    d_children = {arena.take<Plain>(groups * job.children_in_tile()), job.children_in_tile()};
    d_activations = arena.take<Tile>(groups);
    made = room(job.vectors() && !job.stores()), d_votes = room(!in_place());
  }

  // Takes one tile through every parent. `fresh`: these groups are the first to reach its weights.
  void operator()(Range groups, const Span& span, Scalar* d_weights, bool fresh) {
    const Range voters{0, job.voters()};
    const int each = bundle.parents();
    begin(groups, span);
    for (Index n = 0; n * each < voters.end; ++n) gather(voters.piece(n, each), d_weights, fresh);
    end();
  }

  void begin(Range groups, const Span& span) {
    bundle.choose(groups);
    bundle.load(span);
    for (Index e = 0; e < bundle.groups * d_children.step; ++e) d_children.first[e] = 0;
    for (int g = 0; g < bundle.groups; ++g) {
      new (pairs + g) Pairs<C>(job, bundle.rows[g], bundle.span);
      d_activations[g] = 0;
      for (int t = 1; job.p.grad_activation.data && t < job.p.iterations; ++t) {
        if (!pairs[g].remembers(t)) break;
        d_activations[g] = d_activations[g] + pairs[g].memo(t)[2 * job.p.J];
      }
    }
  }

  // For the parents of one product, or for all parents if they share one vote.
  void gather(Range voters, Scalar* d_weights, bool fresh) {
    const Index H = job.H();
    InGroups<Tile> votes = made;
    if (job.stores()) {
      votes = {job.stored_votes(bundle.rows[0].group, bundle.span) + voters.begin * H,
               job.stored_step};
    } else if (job.vectors() && job.adjoint_reads_votes()) {
      bundle.make(voters, votes);
    }
    Source source = bundle.source(0);
    const bool shared = job.p.shared_votes;
    const Range parents = shared ? Range{0, job.p.J} : voters;
    for (int g = 0; g < bundle.groups; ++g) {
      Tile *own = votes.first + g * votes.step, *d_own = d_votes.first + g * d_votes.step;
      if (!job.made_ahead()) {
        source.move_to(bundle.rows[g], bundle.children.first + g * bundle.children.step);
        source.make(voters.begin, own);
      }
      of_group(g, parents, own, d_own);
      for (Index h = 0; in_place() && h < H; ++h) own[h] = d_own[h];
    }
    if (!in_place()) bundle.take_back(voters, d_votes, d_children, d_weights, fresh);
  }

  CAPSULE_KERNEL void of_group(int g, Range parents, Tile* votes, Tile* d_votes) {
    const bool shared = job.p.shared_votes;
    const Index step = shared ? 0 : job.H();
    for (int j = parents.begin; j < parents.end; ++j, votes += step, d_votes += step) {
      // A memo for each group and iteration is too many streams for a processor's own prefetching.
      for (int t = 1; t < job.p.iterations && pairs[g].remembers(t); ++t) {
        fetch_soon(address<Tile>(pairs[g].memo(t), 2 * (j + Index(2))), 2 * sizeof(Tile));
      }
      d_activations[g] = d_activations[g] + vote_adjoint(pairs[g], j, votes, d_votes, shared && j);
    }
  }

  void end() const {
    const Problem& p = job.p;
    const Span& span = bundle.span;
    const bool add = AdjointPlan<C>::adds(job);
    if (in_place() && p.grad_children.data) {
      GivenVotes<C>{job, bundle.rows, bundle.groups, span}.write();
    }
    for (int g = 0; g < bundle.groups; ++g) {
      if (const View& view = p.grad_children; view.data && !job.given_votes()) {
        const Plain* d_tile = d_children.first + g * d_children.step;
        runs_of_children(view, span, job.E(), [&](int first, Run run) {
          write_run(static_cast<Scalar*>(view.data), bundle.d_children_at[g], run, add,
                    [from = d_tile + first](int e) { return from[e]; });
        });
      }
      if (const View& view = p.grad_activation; view.data) {
        const Cursor<C::L> at = bundle.rows[g].real_in(view, p, span);
        for (int b = 0; b < span.count; ++b) {
          store_lanes(view.data, at, b * view.stride[3], result(d_activations[g][b]), add);
        }
      }
    }
  }

  // Whether the gradient of given votes takes their place in the store.
  bool in_place() const { return job.stores() && job.given_votes(); }
};

}  // namespace capsule::CAPSULE_TARGET

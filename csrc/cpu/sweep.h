// The CPU's loop nest for every sweep but the last.
#pragma once

#include "cpu/bundle.h"
#include "cpu/team.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct SweepWorker {
  using Tile = typename C::Tile;

  // How many groups' votes are made together, if they are not stored.
  static Index groups_at_once(const Job<C>& job) {
    const Index bytes = Index(job.voters()) * job.H() * sizeof(Tile);
    return job.vectors() ? most<Index>(least<Index>(job.p.room / 8 / bytes, 4), 1) : 1;
  }

  Bundle<C> bundle;
  InGroups<Tile> votes;  // [groups, J, H]
  Tile* pairs;           // [J, 2]

  SweepWorker(const Job<C>& job, const Columns<C>& columns, Arena& arena)
      : bundle(job, columns, arena), pairs(arena.take<Tile>(Index(job.p.J) * 2)) {
    const Index step = Index(job.voters()) * job.H() | 1;
    const Index groups = job.stores() ? 0 : least(groups_at_once(job), job.groups.size());
    votes = {arena.take<Tile>(groups * step), step};
  }

  // For the groups that the bundle has chosen. `first`: these tiles begin the split.
  void operator()(auto pass, int split, const Span* spans, Range tiles, bool first) {
    const Job<C>& job = bundle.job;
    // Where no parent waits for another, they all reuse the first one's room for votes.
    const bool apart = !job.p.shared_votes && (job.made_ahead() || pass.revisits(job));
    Team<C> team{job.p.J, apart ? job.H() : 0, job.memo_width, job.sum_fields(job.H())};
    for (int g = 0; first && g < bundle.groups; ++g) {
      for (int j = 0; j < job.p.J; ++j) pass.start(job, job.sums(split, bundle.rows[g].group, j));
    }
    const int layer = pass.memo_layer(job);
    for (Index n = tiles.begin; n < tiles.end; ++n) {
      const Span& span = spans[n];
      if (!job.stores()) bundle.load(span);
      if (job.vectors() && !job.stores()) bundle.make({0, job.voters()}, votes);
      for (int g = 0; g < bundle.groups; ++g) {
        const Index group = bundle.rows[g].group;
        team.children = bundle.children.first + g * bundle.children.step;
        team.votes = job.stores() ? job.stored_votes(group, span) : votes.first + g * votes.step;
        team.pairs = layer < 0 ? pairs : job.memo_of(layer, group, span);
        team.sums = job.sums(split, group, 0).first;
        team.next_pairs = layer < 0 ? 0 : address<Tile>(team.pairs, job.memo_in_tile());
        pass(job, team, bundle.rows[g], span);
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

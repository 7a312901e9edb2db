// On a CPU one thread has all of a tile's parents, and keeps their votes in its cache.
#pragma once

#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

// The sweep's loop nest points this at each tile and group in turn.
template <class C>
struct Team {
  using N = typename C::N;
  using Tile = typename C::Tile;
  struct Own {
    Tile *votes, *pair;
    N* sums;
  };

  int J;
  Index vote_step, sum_step;  // from one parent to the next
  N* children;                // [B, E]
  Tile* votes;                // [J, H]
  Tile* pairs;                // [J, 2]
  N* sums;                    // [J, fields]

  CAPSULE_FN N* stage(const Rows<C::L>&, const Span&) const { return children; }

  CAPSULE_FN void parents(auto visit) const {
    Own own{votes, pairs, sums};
    for (int j = 0, count = J; j < count; ++j) {
      visit(j, own);
      own.votes += vote_step, own.pair += 2, own.sums += sum_step;
    }
  }

  // The last parents' votes are the likeliest to be still in the cache.
  CAPSULE_FN void parents_again(auto visit) const {
    Own own{votes + J * vote_step, pairs + 2 * Index(J), sums + J * sum_step};
    for (int j = J - 1; j >= 0; --j) {
      own.votes -= vote_step, own.pair -= 2, own.sums -= sum_step;
      visit(j, own);
    }
  }

  CAPSULE_FN Tile across(Tile x, auto) const { return x; }
  CAPSULE_FN bool leads() const { return true; }
};

}  // namespace capsule::CAPSULE_TARGET

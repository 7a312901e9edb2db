// On a CPU one thread has all of a tile's parents, and keeps their votes in its cache.
#pragma once

#include "cpu/lanes.h"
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
  Index vote_step, pair_step, sum_step;  // from one parent to the next
  N* children;                           // [B, E]
  Tile* votes;                           // [J, H]
  Tile* pairs;                           // [J, 1 or 2]
  N* sums;                               // [J, fields]
  std::uintptr_t next_pairs;  // the next tile's memo, which this one's first loop asks for; or 0

  CAPSULE_FN N* stage(const Rows<C::L>&, const Span&) const { return children; }

  CAPSULE_FN void parents(auto visit) { walk<1>(0, visit); }

  // The last parents' votes are the likeliest to be still in the cache.
  CAPSULE_FN void parents_again(auto visit) { walk<-1>(J - 1, visit); }

  template <int Way>
  CAPSULE_FN void walk(int j, auto visit) {
    Own own{votes + j * vote_step, pairs + j * pair_step, sums + j * sum_step};
    auto ahead = next_pairs;
    next_pairs = 0;
    for (int left = J;; j += Way) {
      if (ahead) ahead = fetch_soon(ahead, pair_step * sizeof(Tile));
      visit(j, own);
      if (!--left) return;
      own.votes += Way * vote_step, own.pair += Way * pair_step, own.sums += Way * sum_step;
    }
  }

  CAPSULE_FN Tile across(Tile x, auto) const { return x; }
  CAPSULE_FN bool leads() const { return true; }
};

}  // namespace capsule::CAPSULE_TARGET

// With many rows and nothing shared between them, each thread takes a few rows through every pass,
// and their state never leaves its cache.
#pragma once

#include "cpu/runs.h"
#include "cpu/threads.h"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct RowOwners {
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  // Odd, so that the packed votes' entries spread over the cache's sets.
  static constexpr int kMostGroups = 15;
  static constexpr Index kPackedBytes = 256 << 10;

  const Problem& p;
  Range groups;
  Index entries;  // of a row's given votes, if they are packed
  Index share;    // groups that a thread takes at a time

  explicit RowOwners(const Problem& p) : p(p), groups(all_groups<C>(p)) {
    entries = p.weight.data ? 0 : Index(p.C) * p.J * p.P * p.D;
    const Index fit = kPackedBytes / most<Index>(entries * sizeof(typename C::N), 1);
    if (!fit) entries = 0;
    share = fit ? least<Index>(kMostGroups, (fit - 1) | 1) : 1;
  }

  bool suits() const {
    return !p.saved && !p.grad_weight.data && p.over != Over::windows &&
           p.kernel[0] * p.kernel[1] == 1 && groups.size() >= 4 * share * p.workers;
  }

  std::size_t run(void* workspace, auto route) const {
    Problem alone = p;
    alone.workers = 1;
    const Index packed = entries * share * sizeof(typename C::N);
    const Index bytes = ceil_div(packed, 64) * 64 + route(alone, groups.piece(0, share), nullptr);
    if (!workspace) return p.workers * bytes;
    in_parallel(p.workers, ceil_div(groups.size(), share), [&](Index n, int worker) {
      Arena own{static_cast<char*>(workspace) + worker * bytes};
      const Range mine = groups.piece(n, share);
      Problem part = alone;
      if (entries) part.children = pack(mine, own.take<Plain>(packed / sizeof(Plain)));
      route(part, mine, own.take<char>(0));
    });
    return p.workers * bytes;
  }

  // Copies the given votes to [I, J, H, rows], where every sweep loads whole vectors.
  View pack(Range mine, Plain* to) const {
    const View& votes = p.children;
    const int H = p.P * p.D;
    Cursor<C::L> cursors[kMostGroups];
    for (int g = 0; g < mine.size(); ++g) cursors[g] = Rows<C::L>(p.rows, mine.begin + g).in(votes);
    auto copy = [&](const void* from, Plain* plane) -> void* {
      if (!from) return nullptr;
      for (int pair = 0; pair < p.C * p.J; ++pair) {
        const Run run{pair_offset(votes, pair / p.J, pair % p.J), votes.stride[5], H};
        for (int g = 0; g < mine.size(); ++g) {
          read_run(static_cast<const Scalar*>(from), cursors[g], run,
                   [first = plane + pair * H * share + g, step = share](int h, Plain x) {
                     first[h * step] = x;
                   });
        }
      }
      // The address that row 0 would have.
      const auto address = reinterpret_cast<std::uintptr_t>(plane) - mine.begin * sizeof(Plain);
      return reinterpret_cast<void*>(address);
    };
    const Index step = share * C::L;
    return {copy(votes.data, to),
            copy(votes.tangent, to + entries * share),
            {p.rows[1] * p.rows[2], p.rows[2], 1, p.J * H * step, H * step, step}};
  }
};

}  // namespace capsule::CAPSULE_TARGET

// One tile of children in several groups of rows. Their votes are made, and the gradient taken
// back, together: a loaded weight then serves every group, and a weight's gradient is written once.
#pragma once

#include "cpu/fold.h"
#include "cpu/given.h"
#include "cpu/long_lines.h"
#include "cpu/pose_gradient.h"
#include "cpu/vector_source.h"
#include "engine/pairs.h"

namespace capsule::CAPSULE_TARGET {

// Calls visit(first entry, run) for runs that cover a span's children [count, E] in a tensor, from
// a cursor at the first channel.
CAPSULE_FN void runs_of_children(const View& view, const Span& span, int E, auto visit) {
  // One long run fills whole vectors where a child alone is shorter than one.
  const int together = view.stride[3] == E * view.stride[4] ? span.count : 1;
  for (int b = 0; b < span.count; b += together) {
    visit(b * E, Run{(span.channel + b) * view.stride[3], view.stride[4], together * E});
  }
}

template <class C>
struct Bundle {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;

  static int size(const Job<C>& job) {
    if (job.given_votes()) return GivenVotes<C>::kGroups;
    // The last sweep reads all of a bundle's parents for each tile. A pose has rows of its own for
    // a weight to serve, so it can do with as few groups as keep them in L2.
    constexpr Index kMost = Columns<C>::kMostGroups, kBytes = 1536 << 10;
    if (job.p.P == 1 || job.folded) return kMost;
    return least(most<Index>(kBytes / job.bytes_of_parents(), 2), kMost);
  }

  const Job<C>& job;
  const VectorSource<C> vectors;
  const Rows<C::L>* rows = nullptr;          // [groups]
  Cursor<C::L>*children_at, *d_children_at;  // [groups]: at the span's position, in channel 0
  InGroups<N> children;                      // [groups, B, E]
  bool long_lines;                           // or else lanes' own weights go to a FoldedSource
  N* scratch;                                // for either
  int groups = 0;
  Span span;

  Bundle(const Job<C>& job, const Columns<C>& columns, Arena& arena)
      : job(job),
        vectors(job, columns, arena),
        children_at(arena.take<Cursor<C::L>>(size(job))),
        d_children_at(arena.take<Cursor<C::L>>(size(job))),
        children{arena.take<N>(size(job) * job.children_in_tile()), job.children_in_tile()},
        long_lines(LongLines<C>::suit(job)),
        scratch(arena.take<N>(long_lines ? job.groups.size() * LongLines<C>::room(job)
                                         : job.lane_weights * job.p.K * job.p.D)) {}

  // How many parents one product takes.
  int parents() const { return long_lines ? LongLines<C>::parents(job) : vectors.columns.parents; }

  void choose(Range range) {
    if (groups == range.size() && rows == &job.rows(range.begin)) return;
    rows = &job.rows(range.begin), groups = range.size();
    span.y = -1;
  }

  CAPSULE_KERNEL void load(const Span& next) {
    const bool moved = span.y != next.y || span.x != next.x || span.absent != next.absent;
    span = next;
    if (job.given_votes()) return;
    const Problem& p = job.p;
    const View& view = p.children;
    const int E = job.E();
    for (int g = 0; g < groups; ++g) {
      if (moved) {
        const Span corner{next.y, next.x, 0, 0, 0, next.absent, 0};
        children_at[g] = rows[g].in(view, p, corner);
        if (p.grad_children.data) d_children_at[g] = rows[g].real_in(p.grad_children, p, corner);
      }
      N* to = children.first + g * children.step;
      runs_of_children(view, next, E, [&](int first, Run run) {
        load_run<C>(view, children_at[g], run, [to = to + first](int e) -> N& { return to[e]; });
      });
      for (int e = next.count * E; e < C::B * E; ++e) to[e] = 0;
      if (view.stride[4] == 1) prefetch(children_at[g]);
    }
  }

  // Two tiles ahead. The rows of a bundle are too many streams for a processor's own prefetching.
  CAPSULE_FN void prefetch(const Cursor<C::L>& at) const {
    const View& view = job.p.children;
    const Index later = (span.channel + 2 * Index(C::B)) * view.stride[3];
    for (int e = 0; e < C::B * job.E(); e += kCacheLine / sizeof(Scalar)) {
      CAPSULE_UNROLL
      for (int l = 0; l < C::L; ++l)
        fetch_soon(address<Scalar>(view.data, at.offset[l] + later + e));
    }
  }

  Source<C, N*> source(int g) const {
    return {job, rows[g], span, children.first + g * children.step};
  }
  FoldedSource<C> folded_source() const { return {job, span, groups, children, scratch}; }
  void with_long_lines(auto use) const {
    if constexpr (Job<C>::kFolds && !C::kDual) {
      use(LongLines<C>{job, span, groups, children, {scratch, LongLines<C>::room(job)}});
    }
  }
  typename VectorSource<C>::Piece piece(Range parents) const {
    return {span.first % job.p.T, span.count, parents};
  }

  // Fills the job's stored votes and logits.
  void store() const {
    const Problem& p = job.p;
    const InGroups<Tile> votes{job.stored_votes(rows[0].group, span), job.stored_step};
    make({0, job.voters()}, votes);
    for (int g = 0; p.logits.data && g < groups; ++g) {
      const Pairs<C> pairs(job, rows[g], span);
      Tile* logits = votes.first + g * votes.step + Index(job.voters()) * job.H();
      for (int j = 0; j < p.J; ++j) {
        logits[j] = j && !p.logits.stride[4] ? logits[0] : pairs.load_logits(j);
      }
    }
  }

  // Fills votes [groups, parents, H]. Given votes come all at once, and only into the store.
  void make(Range parents, InGroups<Tile> votes) const {
    const Index H = job.H();
    auto at = [&](Index j) { return votes.first + (j - parents.begin) * H; };
    if (job.given_votes()) {
      GivenVotes<C>{job, rows, groups, span}.read();
    } else if (job.vectors() || long_lines) {
      for (Index n = 0, each = this->parents(); n * each < parents.size(); ++n) {
        const Range some = parents.piece(n, each);
        const InGroups<Tile> to{at(some.begin), votes.step};
        long_lines ? with_long_lines([&](const auto& source) { source.make(some, to); })
                   : vectors.make(piece(some), groups, children, to);
      }
    } else if (job.lane_weights) {
      if constexpr (Job<C>::kFolds) {
        for (Index j = parents.begin; j < parents.end; ++j)
          folded_source().make(j, {at(j), votes.step});
      }
    } else {
      Source from = source(0);
      for (Index j = parents.begin; j < parents.end; ++j) {
        for (int g = 0; g < groups; ++g) {
          from.children = children.first + g * children.step;
          from.multiply(j, at(j) + g * votes.step);
        }
      }
    }
    for (int g = 0; g < groups; ++g) {
      Tile* own = votes.first + g * votes.step;
      for (int b = span.count; b < C::B; ++b) {
        for (Index e = 0; e < parents.size() * H; ++e) own[e][b] = 0;
      }
      for (Index j = 0; job.p.coordinates.data && j < parents.size(); ++j) {
        add_coordinates(own + j * H);
      }
    }
  }

  void add_coordinates(Tile* votes) const {
    if constexpr (Job<C>::kFolds) {
      if (job.folded) return folded_source().add_coordinates(votes);
    }
    source(0).add_coordinates(votes);
  }

  // Takes the d_votes of one product's parents back to d_children [groups, B, E], and to the
  // weights. `fresh`: nothing has reached these weights' gradient yet.
  void take_back(Range parents, InGroups<Tile> d_votes, InGroups<Plain> d_children,
                 Scalar* d_weights, bool fresh) const {
    const bool to_children = job.p.grad_children.data;
    const int j = parents.begin;
    if (job.vectors()) {
      if (to_children) vectors.take_back(piece(parents), groups, d_votes, d_children);
      if (d_weights) {
        vectors.weight_gradient(piece(parents), groups, children, d_votes, d_weights, fresh);
      }
      return;
    }
    if (long_lines) {
      return with_long_lines([&](const auto& source) {
        source.take_back(parents, d_votes, d_children, d_weights, fresh);
      });
    }
    if constexpr (Job<C>::kFolds) {
      if (job.lane_weights) {
        if (to_children) folded_source().take_back(j, d_votes, d_children);
        if (d_weights) folded_source().weight_gradient(j, d_votes, d_weights, fresh);
        return;
      }
    }
    const Source from = source(0);
    for (int g = 0; to_children && g < groups; ++g) {
      from.take_back(rows[g], j, d_votes.first + g * d_votes.step,
                     d_children.first + g * d_children.step);
    }
    for (int b = 0; d_weights && b < span.count; ++b) {
      pose_gradient<C>(job.p, groups, {children.first + b * job.E(), children.step},
                       {&d_votes.first[0][b], d_votes.step * C::B},
                       d_weights + from.matrix(job.p.grad_weight, b, j), fresh);
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

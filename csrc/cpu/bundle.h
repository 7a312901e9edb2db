// One tile of children in several groups of rows. Their votes are made, and the gradient taken
// back, together: a loaded weight then serves every group, and the slow sum over lanes that a
// weight's gradient ends with is taken once.
#pragma once

#include "cpu/fold.h"
#include "cpu/team.h"
#include "cpu/weight_gradient.h"
#include "engine/adjoint.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct Bundle {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;
  static constexpr int kMost = 16;

  // Given votes may have their rows last, and are then read in runs as long as the bundle.
  static int size(const Job<C>& job) { return job.given_votes() ? kMost : 8; }

  const Job<C>& job;
  // From one group's children to the next, and so for the votes. Odd, to use all of a cache's sets.
  const Index tile, vote_step;
  Rows<C::L>* rows;  // [groups]
  N* children;       // [groups, B, E]
  N* scratch;        // for a FoldedSource or a WeightGradient
  int groups;
  Span span;

  Bundle(const Job<C>& job, Arena& arena)
      : job(job),
        tile(Index(C::B) * job.E() | 1),
        vote_step(job.H() | 1),
        rows(arena.take<Rows<C::L>>(size(job))),
        children(arena.take<N>(size(job) * tile)),
        scratch(arena.take<N>(job.is_folded() ? job.p.K * job.p.D : 2 * C::L * kMost)) {}

  void choose(Range range) {
    groups = range.size();
    for (int g = 0; g < groups; ++g) rows[g] = Rows<C::L>(job.p.rows, range.begin + g);
  }

  void load(Span of_children) {
    span = of_children;
    for (int g = 0; g < groups; ++g) stage_children(job, rows[g], span, children + g * tile);
  }

  Source<C, N*> source() const { return {job, rows[0], span, children}; }
  FoldedSource<C> folded_source() const {
    return {job, span, groups, children, tile, vote_step, scratch};
  }
  struct TwoVectors {
    static constexpr int rows = 2;
    Index child, vote;
  };

  // Calls multiply(first group, stack) until every group is covered. The vectors of several groups
  // multiply a matrix as the rows of one pose would.
  CAPSULE_FN void in_stacks(Index votes_apart, auto pose, auto multiply) const {
    int g = 0;
    if constexpr (!C::Shape::kFixed) {
      if (job.p.P == 1) return multiply(0, Stack{groups, tile, votes_apart});
    } else if constexpr (C::Shape::kP == 1 && !C::kDual) {
      for (; g + 2 <= groups; g += 2) multiply(g, TwoVectors{tile, votes_apart});
    }
    for (; g < groups; ++g) multiply(g, pose);
  }

  // Fills the job's stored votes and logits.
  void store() const {
    const Problem& p = job.p;
    const Index H = job.H(), step = job.stored_step;
    Tile* first = job.stored_votes(rows[0].group, span);
    if (job.given_votes()) {
      read_given();
    } else {
      make(first, step);
    }
    for (int g = 0; g < groups; ++g) {
      Tile* votes = first + g * step;
      for (int b = span.count; b < C::B; ++b) {
        for (Index e = 0; e < p.J * H; ++e) votes[e][b] = 0;
      }
      for (int j = 0; p.coordinates.data && j < p.J; ++j) add_coordinates(votes + j * H);
      if (!p.logits.data) continue;
      const Pairs<C> pairs(job, rows[g], span);
      Tile* logits = votes + p.J * H;
      for (int j = 0; j < p.J; ++j) {
        logits[j] = j && !p.logits.stride[4] ? logits[0] : pairs.load_logits(j);
      }
    }
  }

  void make(Tile* first, Index step) const {
    Source from = source();
    for (int j = 0; j < job.p.J; ++j) {
      Tile* votes = first + Index(j) * job.H();
      if constexpr (Job<C>::kFolds) {
        if (job.folded) {
          folded_source().make(j, votes, step);
          continue;
        }
      }
      in_stacks(step, from.pose(), [&](int g, auto stack) {
        from.children = children + g * tile;
        from.multiply(j, votes + g * step, stack);
      });
    }
  }

  void add_coordinates(Tile* votes) const {
    if constexpr (Job<C>::kFolds) {
      if (job.folded) return folded_source().add_coordinates(votes);
    }
    source().add_coordinates(votes);
  }

  // Takes one parent's d_votes [groups, H] back to d_children [groups, B, E], and to the weights.
  // `fresh`: nothing has reached these weights' gradient yet.
  void take_back(Source<C, N*>& from, int j, Tile* d_votes, Plain* d_children, Scalar* d_weights,
                 bool fresh) const {
    const bool to_children = job.p.grad_children.data;
    if constexpr (Job<C>::kFolds) {
      if (job.folded && !job.given_votes()) {
        if (to_children) folded_source().take_back(j, d_votes, d_children);
        if (d_weights) folded_source().weight_gradient(j, d_votes, d_weights, fresh);
        return;
      }
    }
    if (to_children && job.given_votes()) {
      for (int g = 0; g < groups; ++g) from.store_given(rows[g], j, d_votes + g * vote_step);
    } else if (to_children) {
      in_stacks(vote_step, from.pose(), [&](int g, auto stack) {
        from.multiply_back(j, d_votes + g * vote_step, d_children + g * tile, stack);
      });
    }
    for (int b = 0; d_weights && b < span.count; ++b) {
      Scalar* d_matrix = d_weights + from.matrix(job.p.grad_weight, b, j);
      WeightGradient<C>{
          job,      groups, children + b * job.E(), &d_votes[0][b], tile, vote_step * C::B,
          d_matrix, fresh}(scratch);
    }
  }

  CAPSULE_KERNEL void read_given() const {
    const View& view = job.p.children;
    each_run(
        view, [&](const Rows<C::L>& of) { return of.in(view, job.p, span); },
        [&](Index at, N& vote) {
          vote = number_from<C>(view, [&](auto* x) { return x ? Plain::load(x + at) : Plain(0); });
        },
        [&](const Cursor<C::L>& at, Run run, Tile* votes, int b) {
          load_run<C>(view, at, run, [=](int e) -> N& { return votes[e][b]; });
        });
  }

  // Writes out the given votes' gradient, which has taken their place in the store.
  CAPSULE_KERNEL void write_given() const {
    const View& view = job.p.grad_children;
    Scalar* data = static_cast<Scalar*>(view.data);
    each_run(
        view, [&](const Rows<C::L>& of) { return of.real_in(view, job.p, span); },
        [&](Index at, N& d_vote) { result(d_vote).store(data + at); },
        [&](const Cursor<C::L>& at, Run run, Tile* d_votes, int b) {
          write_run(data, at, run, false, [=](int e) { return result(d_votes[e][b]); });
        });
  }

  // Pairs the stored votes with a tensor [*rows, I, J, H], in that tensor's order in memory: as
  // move_vector(offset, number) where the rows are last, and otherwise as move_run.
  CAPSULE_FN void each_run(const View& view, auto cursor, auto move_vector, auto move_run) const {
    const int J = job.p.J, H = job.H();
    const Index step = job.stored_step;
    Tile* first = job.stored_votes(rows[0].group, span);
    Cursor<C::L> at[kMost];
    bool rows_last = true;
    for (int g = 0; g < groups; ++g) at[g] = cursor(rows[g]), rows_last &= side_by_side(at[g]);
    if (rows_last) {
      for (int j = 0; j < J; ++j) {
        for (int h = 0; h < H; ++h) {
          for (int b = 0; b < span.count; ++b) {
            const Index entry = pair_offset(view, b, j) + h * view.stride[5];
            for (int g = 0; g < groups; ++g) {
              move_vector(at[g].offset[0] + entry, first[g * step + Index(j) * H + h][b]);
            }
          }
        }
      }
      return;
    }
    const bool joined = view.stride[4] == H * view.stride[5] && Index(J) * H < 1 << 30;
    for (int g = 0; g < groups; ++g) {
      for (int b = 0; b < span.count; ++b) {
        for (int j = 0; j < (joined ? 1 : J); ++j) {
          const Run run{pair_offset(view, b, j), view.stride[5], joined ? J * H : H};
          move_run(at[g], run, first + g * step + Index(j) * H, b);
        }
      }
    }
  }
};

}  // namespace capsule::CAPSULE_TARGET

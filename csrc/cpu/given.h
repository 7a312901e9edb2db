// Copies given votes into the store, and their gradient out of it, for several groups at once.
#pragma once

#include "cpu/runs.h"
#include "engine/job.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct GivenVotes {
  using N = typename C::N;
  using Plain = typename C::Plain;
  using Scalar = typename C::Scalar;
  using Tile = typename C::Tile;
  // Votes may have their rows last, and are then read in runs as long as the groups together.
  static constexpr int kGroups = 16;

  const Job<C>& job;
  const Rows<C::L>* rows;
  int groups;
  Span span;

  CAPSULE_KERNEL void read() const {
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

  // The gradient has taken the votes' place in the store.
  CAPSULE_KERNEL void write() const {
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
    Cursor<C::L> at[kGroups];
    bool rows_last = true;
    for (int g = 0; g < groups; ++g) at[g] = cursor(rows[g]), rows_last &= side_by_side(at[g]);
    if (rows_last) {
      // Each run is a page or more from the last, so a processor's own prefetching never starts.

      for (int j = 0; j < J; ++j) {
        for (int h = 0; h < H; ++h) {
          for (int b = 0; b < span.count; ++b) {
            const Index entry = pair_offset(view, b, j) + h * view.stride[5];
            for (int g = 0; g < groups; ++g) {
              fetch_soon(address<Scalar>(view.data, at[g].offset[0] + entry + view.stride[5]));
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

// One call: the problem, its sizes, and the layout of the state that outlives a sweep.
#pragma once

#include "engine/rows.h"

namespace capsule::CAPSULE_TARGET {

// Hands out consecutive pieces of a buffer. On a null buffer it only counts.
struct Arena {
  void* base;
  std::size_t used = 0;

  template <class T>
  T* take(Index count) {
    std::size_t start = used;
    used += ceil_div(count * sizeof(T), 64) * 64;
    return base ? reinterpret_cast<T*>(static_cast<char*>(base) + start) : nullptr;
  }
};

struct Range {
  Index begin, end;

  CAPSULE_HOST_FN Index size() const { return end - begin; }
  // The n-th of `parts` nearly equal pieces.
  CAPSULE_HOST_FN Range part(Index n, Index parts) const {
    return {begin + size() * n / parts, begin + size() * (n + 1) / parts};
  }
  // The n-th piece of `length`; the last may be shorter.
  CAPSULE_HOST_FN Range piece(Index n, Index length) const {
    return {begin + n * length, least(begin + (n + 1) * length, end)};
  }
};

// [layers, groups, items, fields] of numbers, with each Step groups interleaved.
template <class C>
struct Table {
  typename C::N* data;
  Index first, groups, items, fields;

  Table() = default;
  Table(Arena& arena, Index layers, Range held, Index items, Index fields)
      : data(arena.take<typename C::N>(layers * held.size() * items * fields)),
        first(held.begin),
        groups(held.size()),
        items(items),
        fields(fields) {}

  CAPSULE_FN Slots<typename C::N, C::kStep> operator()(int layer, Index group, int item) const {
    Index lane = std::uint64_t(group) % C::kStep, block = layer * groups + group - lane - first;
    return {data + (block * items + Index(item) * C::kStep) * fields + lane};
  }
};

template <class C>
Range all_groups(const Problem& p) {
  return {0, ceil_div(p.rows[0] * p.rows[1] * p.rows[2], C::L * C::kStep) * C::kStep};
}

template <class C>
struct Job {
  using Algorithm = typename C::Algorithm;
  using Shape = typename C::Shape;

  Problem p;
  int I;
  Index weights;  // their count
  Range groups;   // all of them, or one thread's share

  // Saved by forward, with a layer for each iteration:
  Table<C> kept;   // the rule's state of each parent
  Table<C> norms;  // of each softmax: its largest score, and 1 / its total. Their sum as one
                   // logarithm would lose the total beside EM's scores of -1e9.
  // Scratch:
  int splits;       // how many parts of the children a sweep sums apart
  Table<C> sums;    // [splits]: the rule's sums or pulls, then a softmax over children's two
  Table<C> slopes;  // [iterations]: the rule's gradients of each parent
  Table<C> means;   // [iterations]: of each softmax, the sum of c * d c

  // Only a CPU sets these; see cpu/shares.h and cpu/fold.h.
  static constexpr bool kFolds = !C::kOnGpu && !Shape::kFixed;
  bool stored = false;              // the votes are made once, and wait in `votes`
  bool folded = false;              // the lanes of a group are children of one row
  bool continues = false;           // earlier groups have begun the weights' gradient
  unsigned absent = 0;              // the lanes that the last folded child lacks
  typename C::Tile* votes;          // [groups, tiles, (J, H) and then the J logits]
  Index first_stored, stored_step;  // the first group, and the distance between two

  Job(const Problem& problem, Range groups)
      : p(problem),
        I(p.kernel[0] * p.kernel[1] * p.C),
        weights(Index(p.T) * p.J * p.K * p.D),
        groups(groups) {}

  void reserve(Arena& arena, int child_splits, bool backward) {
    Arena saved{p.saved}, &home = p.saved ? saved : arena;
    const Range held = p.saved ? all_groups<C>(p) : groups;
    kept = {home, p.iterations, held, p.J, size(Algorithm::kKept)};
    norms = {home, p.iterations, held, softmaxes(), 2};
    if (saved.used > p.saved_bytes) refuse("the saved state is too small for this problem");
    splits = child_splits;
    sums = {arena, splits + is_folded(), groups, p.J, sum_fields(H())};
    slopes = {arena, backward ? p.iterations : 0, groups, p.J, size(Algorithm::kSlopes)};
    means = {arena, backward ? p.iterations : 0, groups, softmaxes(), 1};
    votes = arena.take<typename C::Tile>(stores() ? groups.size() * stored_in_group() : 0);
    first_stored = groups.begin, stored_step = stored_in_group();
  }

  static CAPSULE_HOST_FN constexpr int sum_fields(int H) {
    return most(length(Algorithm::kSums, H), length(Algorithm::kPulls, H)) +
           (Algorithm::kLinear ? 2 : 0);
  }

  CAPSULE_HOST_FN int H() const { return Shape::P(p) * Shape::D(p); }  // entries of a vote
  CAPSULE_HOST_FN int E() const { return Shape::P(p) * Shape::K(p); }  // entries of a child
  CAPSULE_HOST_FN int size(Fields fields) const { return length(fields, H()); }
  CAPSULE_HOST_FN bool given_votes() const { return !Shape::kFixed && !p.weight.data; }
  CAPSULE_HOST_FN bool over_children() const {
    return Algorithm::kLinear && p.over == Over::children;
  }
  CAPSULE_HOST_FN int softmaxes() const { return over_children() ? p.J : I; }
  CAPSULE_HOST_FN bool stores() const { return !C::kOnGpu && stored; }
  CAPSULE_HOST_FN bool is_folded() const { return kFolds && folded; }
  CAPSULE_FN typename C::Rule rule() const { return {p, H()}; }

  // With detached votes, only these three inputs get a gradient from before the last sum.
  CAPSULE_HOST_FN bool last_sum_only() const {
    return p.detach_votes &&
           !(p.grad_logits.data || p.grad_activation.data || p.grad_parameters.data);
  }

  CAPSULE_HOST_FN Index stored_in_tile() const { return Index(p.J) * (H() + !!p.logits.data); }
  // Odd, so that the groups' votes spread over the cache's sets.
  CAPSULE_HOST_FN Index stored_in_group() const { return tiles() * stored_in_tile() | 1; }
  CAPSULE_FN typename C::Tile* stored_votes(Index group, Span span) const {
    return votes + (group - first_stored) * stored_step + span.tile * stored_in_tile();
  }

  // A last child that lacks some lanes has a tile of its own.
  CAPSULE_HOST_FN bool ragged() const { return kFolds && absent; }
  CAPSULE_HOST_FN int tiles_of(int count) const {
    return (count - ragged() + C::B - 1) / C::B + ragged();
  }
  // A sweep's tiles start anew after this many children. Stored ones must be the last sweep's.
  CAPSULE_HOST_FN int period() const { return stores() ? least(p.T, p.C) : p.C; }
  CAPSULE_HOST_FN int tiles() const { return I / period() * tiles_of(period()); }
  CAPSULE_FN Span tile(int n) const {
    const int each = tiles_of(period()), repeats = stores() ? p.C / period() : 1, run = n / each;
    return span(run / repeats, run % repeats * period(), period(), n % each);
  }
  // The n-th tile of the `count` children at a position that begin with `channel`.
  CAPSULE_FN Span span(int position, int channel, int count, int n) const {
    const int whole = count - ragged(), skipped = ragged() ? least(n * C::B, whole) : n * C::B;
    const bool lacking = ragged() && skipped == whole;
    const int number = stores() ? (position * p.C + channel) / count * tiles_of(count) + n : 0;
    channel += skipped;
    return {position / p.kernel[1],
            position % p.kernel[1],
            channel,
            position * p.C + channel,
            lacking ? 1 : least(whole - skipped, C::B),
            lacking ? absent : 0,
            number};
  }
};

}  // namespace capsule::CAPSULE_TARGET

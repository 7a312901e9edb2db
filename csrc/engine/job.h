// One call: the problem, its sizes, and the layout of the state that outlives a sweep.
#pragma once

#include "engine/rows.h"

namespace capsule::CAPSULE_TARGET {

// Hands out consecutive pieces of a buffer. On a null buffer it only counts.
struct Arena {
  void* base;
  std::size_t alignment = 64, used = 0;

  template <class T>
  T* take(Index count) {
    std::size_t start = used;
    used += ceil_div(count * sizeof(T), alignment) * alignment;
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
  Index weights;               // their count
  typename C::Scalar uniform;  // a coupling, where the scores are all 0
  Range groups;                // all of them, or one thread's share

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
  bool stored = false;           // the votes are made once, and wait in `votes`
  bool remembered = false;       // a sweep leaves its pairs' numbers in `memo`, for the later ones
  int memo_width = 2;            // that many a pair: forward alone needs one
  bool folded = false;           // the lanes of a group are children of one row
  bool lane_weights = false;     // and each of those has weights of its own
  bool continues = false;        // earlier groups have begun the weights' gradient
  int places = C::B;             // how many children a tile of a folded job takes
  unsigned absent = 0;           // the lanes that the last folded child lacks
  typename C::Tile* votes;       // [groups, tiles, (J, H) and then the J logits]
  typename C::Tile* memo;        // [layers, groups, tiles, (J, width) and then one of each child]
  const Rows<C::L>* all_rows;    // [groups]
  Range held;                    // the groups of those three
  Index stored_step, memo_step;  // from one group to the next

  Job(const Problem& problem, Range groups)
      : p(problem),
        I(p.kernel[0] * p.kernel[1] * p.C),
        weights(Index(p.T) * voters() * p.K * p.D),
        uniform(p.initial_coupling < 0 ? 1. / (p.J + p.leaky) : p.initial_coupling),
        groups(groups) {}

  void reserve(Arena& arena, int child_splits, bool backward) {
    Arena saved{p.saved, sizeof(typename C::N)};  // with no gap, so only its end goes unwritten
    Arena& home = p.saved ? saved : arena;
    const Range rows = p.saved ? all_groups<C>(p) : groups;
    kept = {home, p.iterations, rows, p.J, size(Algorithm::kKept)};
    norms = {home, p.iterations - first_norm(), rows, softmaxes(), 2};
    if (saved.used > p.saved_bytes) refuse("the saved state is too small for this problem");
    splits = child_splits;
    sums = {arena, splits + is_folded(), groups, p.J, sum_fields(H())};
    slopes = {arena, backward ? p.iterations : 0, groups, p.J, size(Algorithm::kSlopes)};
    means = {arena, backward ? p.iterations : 0, groups, softmaxes(), 1};
    held = groups, stored_step = stored_in_group(), memo_step = memo_in_group();
    votes = arena.take<typename C::Tile>(stores() * groups.size() * stored_step);
    memo = arena.take<typename C::Tile>(remembers() * memo_layers(backward) * groups.size() *
                                        memo_step);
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
  // Whether a row has several positions, and so may share children with other rows.
  CAPSULE_HOST_FN bool windows() const { return I > p.C; }
  CAPSULE_HOST_FN int softmaxes() const { return over_children() ? p.J : I; }
  // The iteration of the first layer of `norms`. Before it, every coupling is `uniform`.
  CAPSULE_HOST_FN int first_norm() const { return p.over == Over::parents && !p.logits.data; }
  CAPSULE_HOST_FN bool stores() const { return !C::kOnGpu && stored; }
  CAPSULE_HOST_FN bool remembers() const { return !C::kOnGpu && remembered; }
  CAPSULE_HOST_FN bool holds_tiles() const { return stores() || remembers(); }
  // Whether a CPU's VectorSource makes the votes, and so whether they are made before a sweep asks.
  CAPSULE_HOST_FN bool vectors() const {
    return kFolds && p.P == 1 && p.weight.data && !lane_weights;
  }
  CAPSULE_HOST_FN bool made_ahead() const { return stores() || vectors(); }
  CAPSULE_HOST_FN int voters() const { return p.shared_votes ? 1 : p.J; }  // votes of a child
  CAPSULE_HOST_FN bool is_folded() const { return kFolds && folded; }
  CAPSULE_FN typename C::Rule rule() const { return {p, H()}; }

  // With detached votes, only these three inputs get a gradient from before the last sum.
  CAPSULE_HOST_FN bool last_sum_only() const {
    return p.detach_votes &&
           !(p.grad_logits.data || p.grad_activation.data || p.grad_parameters.data);
  }

  const Rows<C::L>& rows(Index group) const { return all_rows[group - held.begin]; }

  // A linear rule's gradient of a vote is made of its parent's state and the pair's two numbers.
  bool adjoint_reads_votes() const {
    if (!Algorithm::kLinear || p.grad_activation.data || p.grad_logits.data) return true;
    return last_sum_only() ? p.iterations > 1 : p.cosine || (!remembers() && p.iterations > 1);
  }

  // Steps between groups are odd, so that the groups spread over a cache's sets.
  CAPSULE_HOST_FN Index children_in_tile() const { return Index(C::B) * E() | 1; }
  CAPSULE_HOST_FN Index stored_in_tile() const {
    return Index(voters()) * H() + (p.logits.data ? p.J : 0);
  }
  CAPSULE_HOST_FN Index stored_in_group() const { return tiles() * stored_in_tile() | 1; }
  CAPSULE_FN typename C::Tile* stored_votes(Index group, const Span& span) const {
    return votes + (group - held.begin) * stored_step + span.tile * stored_in_tile();
  }

  // Backward has a layer for each iteration but the first. Forward needs one across windows.
  int memo_layers(bool backward) const {
    return backward && !last_sum_only() ? p.iterations - 1
                                        : p.over == Over::windows && p.iterations > 1;
  }
  CAPSULE_HOST_FN Index memo_in_tile() const { return memo_width * Index(p.J) + 1; }
  CAPSULE_HOST_FN Index memo_in_group() const { return tiles() * memo_in_tile() | 1; }
  CAPSULE_FN typename C::Tile* memo_of(int layer, Index group, const Span& span) const {
    return memo + (layer * held.size() + group - held.begin) * memo_step +
           span.tile * memo_in_tile();
  }

  // What backward reads of one group's parents.
  Index bytes_of_parents() const {
    return Index(p.iterations) * p.J * (size(Algorithm::kKept) + size(Algorithm::kSlopes)) *
           sizeof(typename C::N);
  }

  // A last child that lacks some lanes has a tile of its own.
  CAPSULE_HOST_FN bool ragged() const { return kFolds && absent; }
  CAPSULE_HOST_FN int tiles_of(int count) const {
    return (count - ragged() + fill() - 1) / fill() + ragged();
  }
  CAPSULE_HOST_FN int fill() const { return kFolds ? places : C::B; }
  // The last sweep's tiles hold each type once at most, unless that would leave them too empty and
  // the source allows more.
  CAPSULE_HOST_FN bool few_types() const { return p.T < least(p.C, 3 * C::B) && p.T % C::B; }
  CAPSULE_HOST_FN bool mixes_types() const { return vectors() && few_types(); }
  // A sweep's tiles start anew after this many children. Held ones must be the last sweep's.
  CAPSULE_HOST_FN int period() const {
    return holds_tiles() && !mixes_types() ? least(p.T, p.C) : p.C;
  }
  CAPSULE_HOST_FN int tiles() const { return I / period() * tiles_of(period()); }
  CAPSULE_FN Span tile(int n) const {
    const int each = tiles_of(period()), repeats = holds_tiles() ? p.C / period() : 1,
              run = n / each;
    return span(run / repeats, run % repeats * period(), period(), n % each);
  }
  // The n-th tile of the `count` children at a position that begin with `channel`.
  CAPSULE_FN Span span(int position, int channel, int count, int n) const {
    const int whole = count - ragged(), skipped = ragged() ? least(n * fill(), whole) : n * fill();
    const bool lacking = ragged() && skipped == whole;
    const int number = holds_tiles() ? (position * p.C + channel) / count * tiles_of(count) + n : 0;
    channel += skipped;
    return {position / p.kernel[1],
            position % p.kernel[1],
            channel,
            position * p.C + channel,
            lacking ? 1 : least(whole - skipped, fill()),
            lacking ? absent : 0,
            number};
  }
};

}  // namespace capsule::CAPSULE_TARGET

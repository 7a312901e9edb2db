// The stand-alone squash and votes. Compiled once for each CAPSULE_TARGET and CAPSULE_SCALAR.
#include "cpu/runs.h"
#include "cpu/threads.h"
#include "engine/job.h"
#include "engine/product.h"
#include "rules/squash.h"

namespace capsule::CAPSULE_TARGET {

template <class Scalar>
constexpr int kLanes = CAPSULE_VECTOR_BYTES / sizeof(Scalar);

// A Config for what has no rule.
template <class Scalar_, int L_, bool Dual_ = false>
struct Numbers {
  using Scalar = Scalar_;
  using Shape = AnyShape;
  static constexpr int L = L_;
  static constexpr bool kDual = Dual_, kOnGpu = false;
  using Plain = Lanes<Scalar, L>;
  using N = std::conditional_t<kDual, Dual<Plain>, Plain>;
};

// Where L vectors lie, from number `first` on.
template <int L>
CAPSULE_FN Cursor<L> vectors_from(const SquashProblem& p, Index first) {
  Cursor<L> at;
  at.valid = (1u << least<Index>(L, most<Index>(p.outer * p.inner - first, 0))) - 1;
  Index outer = first / p.inner, inner = first % p.inner;
  CAPSULE_UNROLL
  for (int l = 0; l < L; ++l) {
    at.offset[l] = outer * p.size * p.inner + inner;
    if (++inner == p.inner) inner = 0, ++outer;
  }
  return at;
}

// Squashes B groups of L vectors at once, since a single one would mostly wait for its divisions.
template <class C, int B>
CAPSULE_KERNEL void squash_tile(const SquashProblem& p, const Cursor<C::L> (&at)[B], Index shift,
                                Tile<typename C::N, B>* x) {
  using N = typename C::N;
  using Tile = Tile<N, B>;
  const Run run{shift, p.inner, p.size};
  auto read = [&](const View& view, Tile* to) {
    for (int b = 0; b < B; ++b)
      load_run<C>(view, at[b], run, [=](int h) -> N& { return to[h][b]; });
  };
  auto write = [&](void* data, const Tile* from) {
    for (int b = 0; b < B; ++b) {
      write_run(static_cast<typename C::Scalar*>(data), at[b], run, false,
                [=](int h) { return result(from[h][b]); });
    }
  };
  auto entry = [x](int h) { return x[h]; };
  read({p.x, p.tangent, {}}, x);
  const Scaling<Tile> scaling = squashing<Tile>(p.size, entry, p.offset, p.root_eps);
  if (p.grad) {
    Tile* grad = x + p.size;
    read({p.grad, nullptr, {}}, grad);
    scaling.adjoint(
        p.size, entry, [grad](int h) { return grad[h]; }, [grad](int h, Tile d) { grad[h] = d; });
    write(p.grad_x, grad);
  }
  if (p.output) {
    for (int h = 0; h < p.size; ++h) x[h] = scaling(x[h]);
    write(p.output, x);
  }
}

template <class C, int B>
std::size_t squash_as(const SquashProblem& p, void* workspace) {
  using Tile = Tile<typename C::N, B>;
  const Index tiles = ceil_div(p.outer * p.inner, B * C::L);
  const int workers = p.outer * p.size * p.inner < 1 << 15 ? 1 : least<Index>(p.workers, tiles);
  const Index each = 2 * Index(p.size) + 1;  // the spare one parts two threads' cache lines
  Arena arena{workspace};
  Tile* scratch = arena.take<Tile>(workers * each);
  if (!workspace) return arena.used;
  using Scalar = typename C::Scalar;
  constexpr Index kTile = B * C::L, kAhead = 4096;
  const Index bytes = p.inner > 1 ? 0 : least<Index>(kTile * p.size * sizeof(Scalar), kAhead);
  // One stretch each: two threads that fault on the same huge page both clear it.
  in_parallel(workers, workers, [&](Index part, int worker) {
    const Range mine = Range{0, tiles}.part(part, workers);
    Cursor<C::L> at[B];
    for (Index n = mine.begin, shift = 0; n < mine.end; ++n, shift += kTile * p.size) {
      // Along the last axis, each full tile lies like the one before.
      if (n == mine.begin || p.inner > 1 || n == tiles - 1) {
        for (int b = 0; b < B; ++b) at[b] = vectors_from<C::L>(p, n * kTile + b * C::L);
        shift = 0;
      }
      for (void* input : {p.x, p.tangent, p.grad}) {
        if (input) fetch_soon(address<Scalar>(input, n * kTile * p.size) + kAhead, bytes);
      }
      squash_tile<C>(p, at, shift, scratch + worker * each);
    }
  });
  return arena.used;
}

template <class Scalar>
std::size_t squash(const SquashProblem& p, void* workspace) {
  constexpr int L = kLanes<Scalar>;
  if (p.tangent) return squash_as<Numbers<Scalar, L, true>, 1>(p, workspace);
  // A few long vectors would fill the scratch with empty lanes.
  return p.size <= 256 ? squash_as<Numbers<Scalar, L>, 2>(p, workspace)
                       : squash_as<Numbers<Scalar, L>, 1>(p, workspace);
}

// One child's votes in some rows, from column `first` on. Here the lanes are Width columns of the
// weights; narrower lanes take what is left.
template <class Scalar, int Width>
CAPSULE_KERNEL void votes_of_child(const VotesProblem& p, Range rows, Index i, Index first) {
  using C = Numbers<Scalar, Width>;
  using N = typename C::N;
  const Index P = p.P, K = p.K, D = p.D, blocks = (D - first) / Width;
  const Index pose_step = p.I * P * K, vote_step = p.I * p.J * P * D;
  const Scalar* pose = static_cast<const Scalar*>(p.pose) + rows.begin * pose_step + i * P * K;
  const Scalar* weight = static_cast<const Scalar*>(p.weight) + i % p.T * p.J * K * D + first;
  Scalar* votes = static_cast<Scalar*>(p.votes) + rows.begin * vote_step + i * p.J * P * D + first;
  // The product's columns are the parents or the blocks of one parent, whichever are more.
  struct Axis {
    Index count, weight, vote;
  };
  const Axis parents{p.J, K * D, P * D}, entries{blocks, Width, Width};
  const Axis outer = p.J < blocks ? parents : entries, inner = p.J < blocks ? entries : parents;
  for (Index o = 0; o < outer.count; ++o) {
    for (Index r = 0; r < P; ++r) {
      const Scalar *child = pose + r * K, *w = weight + o * outer.weight;
      Scalar* to = votes + o * outer.vote + r * D;
      product<C>(
          rows.size(), inner.count, K, [=](int n, int k) { return N(child[n * pose_step + k]); },
          [=](int k, int c) { return N::load(w + c * inner.weight + k * D); },
          [=](int n, int c, N x) { x.store(to + n * vote_step + c * inner.vote); });
    }
  }
  if constexpr (Width > 1) {
    first += blocks * Width;
    if (first < D) votes_of_child<Scalar, (Width > 4 ? Width / 2 : 1)>(p, rows, i, first);
  }
}

template <class Scalar>
void votes(const VotesProblem& p) {
  // A task's weights stay in L2 for all of its rows, and a few rows' votes in L1.
  constexpr Index kRows = 4, kRowsInTask = 64;
  const Index children = most<Index>((1 << 14) / (p.J * p.K * p.D), 1);
  const Index across = ceil_div(p.I, children);
  const int workers = p.N * p.I * p.J * p.P * p.D < 1 << 15 ? 1 : p.workers;
  in_stretches(workers, ceil_div(p.N, kRowsInTask) * across, [&](Index task, int) {
    const Range rows = Range{0, p.N}.piece(task / across, kRowsInTask);
    const Range mine = Range{0, p.I}.piece(task % across, children);
    for (Index n = 0; n * kRows < rows.size(); ++n) {
      for (Index i = mine.begin; i < mine.end; ++i) {
        votes_of_child<Scalar, kLanes<Scalar>>(p, rows.piece(n, kRows), i, 0);
      }
    }
  });
}

template SquashEntry squash<CAPSULE_SCALAR>;
template VotesEntry votes<CAPSULE_SCALAR>;

}  // namespace capsule::CAPSULE_TARGET

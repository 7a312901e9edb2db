// Moves numbers between the caller's tensors, where a row's entries lie together, and lanes.
#pragma once

#include <utility>

#include "cpu/lanes.h"
#include "engine/rows.h"

namespace capsule::CAPSULE_TARGET {

// An array for each of several groups of rows.
template <class T>
struct InGroups {
  T* first;
  Index step;
};

template <class Number>
CAPSULE_FN auto* scalars(Number* numbers) {
  return reinterpret_cast<typename Number::Scalar*>(numbers);
}

// One stage of a transposition, which takes half of the lanes from each of a and b. Within four
// lanes those are the even (High: odd) ones, which is one instruction and twice over transposes
// them. Beyond, they are the first (High: second) Width of each 2 * Width.
template <int Width, bool High, class Scalar, int L>
CAPSULE_FN Lanes<Scalar, L> halves(Lanes<Scalar, L> a, Lanes<Scalar, L> b) {
  constexpr auto pick = [](int l) {
    if (Width < 4 && L >= 4) return l / 4 * 4 + (l & 2 ? L : 0) + l % 2 * 2 + High;
    return (l & Width ? L + l - Width : l) + High * Width;
  };
  return [&]<int... l>(std::integer_sequence<int, l...>) {
#ifdef __clang__
    return a.of(__builtin_shufflevector(a.lane, b.lane, pick(l)...));
#else
    return a.of(__builtin_shuffle(a.lane, b.lane, decltype(a.lane < b.lane){pick(l)...}));
#endif
  }(std::make_integer_sequence<int, L>{});
}

template <int Width, bool High, class Plain>
CAPSULE_FN Dual<Plain> halves(Dual<Plain> a, Dual<Plain> b) {
  return {halves<Width, High>(a.value, b.value), halves<Width, High>(a.tangent, b.tangent)};
}

// Reduces x[0] to x[count - 1] over their lanes with merge(x, spare), to the same bits in each.
template <int Width = 1, class N>
CAPSULE_FN void join_lanes(Slots<N> x, Slots<N> spare, int count, auto merge) {
  if constexpr (Width * sizeof(typename N::Scalar) < sizeof(result(x[0]))) {
    for (int f = 0; f < count; ++f) {
      spare[f] = halves<Width, true>(x[f], x[f]), x[f] = halves<Width, false>(x[f], x[f]);
    }
    merge(x, spare);
    join_lanes<2 * Width>(x, spare, count, merge);
  }
}

// Transposes each square of Size lanes.
template <int Size, int Width = 1, class N, int L>
CAPSULE_FN void transpose(N (&x)[L]) {
  if constexpr (Width < Size) {
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) {
      if (l & Width) continue;
      auto a = x[l], b = x[l + Width];
      x[l] = halves<Width, false>(a, b), x[l + Width] = halves<Width, true>(a, b);
    }
    transpose<Size, 2 * Width>(x);
  }
}

// Transposes all the lanes, for the first half of the results alone: with the widest stage first,
// the others have half the work.
template <class N, int L>
CAPSULE_FN void transpose_half(N (&x)[L]) {
  if constexpr (L >= 8) {
    CAPSULE_UNROLL
    for (int l = 0; l < L / 2; ++l) x[l] = halves<L / 2, false>(x[l], x[l + L / 2]);
  }
  transpose<L >= 8 ? L / 2 : L>(x);
}

// x[e] becomes entry e of each line(l).
template <class Scalar, int L>
CAPSULE_FN void load_transposed(Lanes<Scalar, L> (&x)[L], auto line) {
#ifdef __AVX2__
  if constexpr (sizeof(Scalar) == 4 && L == 8) {  // the loads do the slowest stage
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l)
      x[l].lane = _mm256_loadu2_m128(line(l % 4 + 4) + l / 4 * 4, line(l % 4) + l / 4 * 4);
    return transpose<4>(x);
  }
#endif
  CAPSULE_UNROLL
  for (int l = 0; l < L; ++l) x[l] = Lanes<Scalar, L>::load(line(l));
  transpose<L>(x);
}

// Lane l of the result is the sum of x[l]'s lanes.
template <class Scalar, int L, int Width = 1>
CAPSULE_FN Lanes<Scalar, L> sum_each(Lanes<Scalar, L> (&x)[L]) {
  if constexpr (Width < L) {
    CAPSULE_UNROLL
    for (int l = 0; l < L; l += 2 * Width) {
      x[l] = halves<Width, false>(x[l], x[l + Width]) + halves<Width, true>(x[l], x[l + Width]);
    }
    return sum_each<Scalar, L, 2 * Width>(x);
  } else {
    return x[0];
  }
}

// Whether the lanes' rows are neighbours in memory, as in a channels-first tensor.
template <int L>
CAPSULE_FN bool side_by_side(const Cursor<L>& at) {
  bool adjacent = at.valid == (1u << L) - 1;
  for (int l = 1; l < L; ++l) adjacent &= at.offset[l] == at.offset[0] + l;
  return adjacent;
}

// Calls move(first entry, how many of its first entries are already moved) for blocks of L entries
// that cover `count`, which is at least L. The last block may overlap the one before.
template <int L>
CAPSULE_FN void in_blocks(int count, auto move) {
  for (int e = 0; e + L <= count; e += L) move(e, 0);
  if (count % L) move(count - L, L - count % L);
}

constexpr int kShortestRun = 3;  // that is worth a transposition

// The run comes by reference: copying a struct that was just written waits for those stores.
template <class Scalar, int L>
CAPSULE_KERNEL void read_run(const Scalar* data, const Cursor<L>& at, const Run& run, auto put) {
  using Plain = Lanes<Scalar, L>;
  if (at.valid && run.stride == 1 && run.count >= kShortestRun) {
    // A lane that is not valid reads another's entries, and then drops them.
    const Scalar* line[L];
    const int spare = __builtin_ctz(at.valid);
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) line[l] = data + at.offset[at.has(l) ? l : spare] + run.offset;
    const bool all = at.valid == (1u << L) - 1;
    if (const int count = run.count; count < L) {
      Plain block[L];
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) block[l] = Plain::load(line[l], count);
      if (!all) {
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) block[l] = at.has(l) ? block[l] : Plain(0);
      }
      auto put_all = [&](int most) {
        CAPSULE_UNROLL
        for (int e = 0; e < most; ++e) {
          if (e < count) put(e, block[e]);
        }
      };
      if (count <= L / 2) return transpose_half(block), put_all(L / 2);
      return transpose<L>(block), put_all(L - 1);
    }
    auto read = [&](auto kept) {
      in_blocks<L>(run.count, [&](int e, int) {
        Plain block[L];
        load_transposed(block, [&](int l) { return line[l] + e; });
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) put(e + l, kept(block[l]));
      });
    };
    if (all) return read([](Plain x) { return x; });
    const Plain valid = Plain::each([&](int l) { return at.has(l); });
    return read([&](Plain x) { return if_less(Plain(0), valid, x, Plain(0)); });
  }
  const bool adjacent = side_by_side(at);
  for (int e = 0; e < run.count; ++e) {
    const Index entry = run.offset + e * run.stride;
    put(e, adjacent ? Plain::load(data + at.offset[0] + entry) : load_lanes(data, at, entry));
  }
}

template <class Scalar, int L>
CAPSULE_KERNEL void write_run(Scalar* data, const Cursor<L>& at, const Run& run, bool add,
                              auto get) {
  using Plain = Lanes<Scalar, L>;
  auto write = [](Scalar* to, Plain x, bool adds) { (adds ? Plain::load(to) + x : x).store(to); };
  if (run.stride == 1 && run.count >= L) {
    auto move = [&](unsigned valid, bool adds) {
      Scalar* line[L];
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) line[l] = data + (valid >> l & 1 ? at.offset[l] + run.offset : 0);
      in_blocks<L>(run.count, [&](int e, int moved) {
        Plain block[L];
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) block[l] = adds && l < moved ? Plain(0) : get(e + l);
        transpose<L>(block);
        CAPSULE_UNROLL
        for (int l = 0; l < L; ++l) {
          if (valid >> l & 1) write(line[l] + e, block[l], adds);
        }
      });
    };
    // The usual case has no test in its loop.
    return at.valid == (1u << L) - 1 && !add ? move(~0u, false) : move(at.valid, add);
  }
  if (const int count = run.count; run.stride == 1 && count >= kShortestRun) {
    auto move = [&](int most) {
      Plain block[L];
      CAPSULE_UNROLL
      for (int e = 0; e < L; ++e) block[e] = e < most ? get(least(e, count - 1)) : Plain(0);
      transpose<L>(block);
      CAPSULE_UNROLL
      for (int l = 0; l < L; ++l) {
        if (!at.has(l)) continue;
        Scalar* to = data + at.offset[l] + run.offset;
        (add ? Plain::load(to, count) + block[l] : block[l]).store(to, count);
      }
    };
    return count <= L / 2 ? move(L / 2) : move(L - 1);
  }
  const bool adjacent = side_by_side(at);
  for (int e = 0; e < run.count; ++e) {
    const Index entry = run.offset + e * run.stride;
    adjacent ? write(data + at.offset[0] + entry, get(e), add)
             : store_lanes(data, at, entry, get(e), add);
  }
}

}  // namespace capsule::CAPSULE_TARGET

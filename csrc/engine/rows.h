// Where the rows of a group and the children of a tile lie in the caller's tensors.
#pragma once

#include "engine/config.h"

namespace capsule::CAPSULE_TARGET {

// The children of one tile. They share a position in the window.
struct Span {
  int y, x;         // that position
  int channel;      // the first child's place among the C at a position,
  int first;        // and among the I in a window
  int count;        // the rest of the tile holds zero votes with zero activation,
  unsigned absent;  // and so do these lanes, at the end of a folded row
  int tile;         // its number among the held ones

  CAPSULE_FN unsigned present(int lanes) const { return ((1u << lanes) - 1) & ~absent; }
};

// Each lane's offset in one tensor. A lane that is not `valid` reads 0 and is never written.
template <int L>
struct Cursor {
  Index offset[L];
  unsigned valid;

  CAPSULE_FN bool has(int lane) const { return valid >> lane & 1; }
};

// Lanes past the last row repeat it, with no upstream gradient: so they are finite wherever the
// real rows are, and add exactly 0 to the weights' gradient.
template <int L>
struct Rows {
  Index group;
  Index index[L][3];
  unsigned real;

  Rows() = default;
  CAPSULE_FN Rows(const Index (&sizes)[3], Index g) : group(g), real(0) {
    Index count = sizes[0] * sizes[1] * sizes[2], row = least(g * L, count - 1);
    Index x = row % sizes[2], y = row / sizes[2] % sizes[1], n = row / sizes[2] / sizes[1];
    CAPSULE_EACH (l, L) {
      index[l][0] = n, index[l][1] = y, index[l][2] = x;
      real |= unsigned(g * L + l < count) << l;
      if (g * L + l + 1 >= count) continue;
      if (++x == sizes[2]) x = 0, ++y;
      if (y == sizes[1]) y = 0, ++n;
    }
  }

  // In an input with row axes.
  CAPSULE_FN Cursor<L> in(const View& view) const {
    Cursor<L> at;
    at.valid = (1u << L) - 1;
    CAPSULE_EACH (l, L) at.offset[l] = offset(view, index[l][0], index[l][1], index[l][2]);
    return at;
  }

  // In an input on the map, at the first child of a span.
  CAPSULE_FN Cursor<L> in(const View& view, const Problem& p, Span span) const {
    Cursor<L> at;
    at.valid = 0;
    CAPSULE_EACH (l, L) {
      Index y = index[l][1] * p.stride[0] - p.padding[0] + span.y;
      Index x = index[l][2] * p.stride[1] - p.padding[1] + span.x;
      at.valid |= unsigned(y >= 0 && y < p.map[0] && x >= 0 && x < p.map[1]) << l;
      at.offset[l] = offset(view, index[l][0], y, x) + span.channel * view.stride[3];
    }
    at.valid &= ~span.absent;
    return at;
  }

  // The same, in an output or a gradient.
  CAPSULE_FN Cursor<L> real_in(const auto&... where) const {
    Cursor<L> at = in(where...);
    at.valid &= real;
    return at;
  }

  static CAPSULE_FN Index offset(const View& view, Index n, Index y, Index x) {
    return n * view.stride[0] + y * view.stride[1] + x * view.stride[2];
  }
};

template <class Scalar, int L>
CAPSULE_FN Lanes<Scalar, L> load_lanes(const Scalar* data, const Cursor<L>& at, Index offset) {
  Lanes<Scalar, L> x = 0;
  if (data) {
    CAPSULE_UNROLL
    for (int l = 0; l < L; ++l) x.lane[l] = at.has(l) ? data[at.offset[l] + offset] : 0;
  }
  return x;
}

template <class Scalar, int L>
CAPSULE_FN void store_lanes(void* data, const Cursor<L>& at, Index offset, Lanes<Scalar, L> x,
                            bool add = false) {
  CAPSULE_EACH (l, L) {
    if (!at.has(l)) continue;
    Scalar& target = static_cast<Scalar*>(data)[at.offset[l] + offset];
    target = add ? target + x.lane[l] : x.lane[l];
  }
}

// A number from read(values), and in a dual pass read(tangents), which may be null.
template <class C>
CAPSULE_FN typename C::N number_from(const View& view, auto read) {
  using Pointer = const typename C::Scalar*;
  if constexpr (C::kDual) {
    return {read(static_cast<Pointer>(view.data)), read(static_cast<Pointer>(view.tangent))};
  } else {
    return read(static_cast<Pointer>(view.data));
  }
}

template <class C>
CAPSULE_FN typename C::N load(const View& view, const Cursor<C::L>& at, Index offset) {
  return number_from<C>(view, [&](auto* data) { return load_lanes(data, at, offset); });
}

// An entry of a tensor with no row axes; 0 if the tensor is absent.
template <class C>
CAPSULE_FN typename C::N load_constant(const View& view, Index offset) {
  return number_from<C>(view,
                        [&](auto* data) { return typename C::Plain(data ? data[offset] : 0); });
}

template <class C>
CAPSULE_FN void store(const View& view, const Cursor<C::L>& at, Index offset, typename C::N x) {
  if constexpr (C::kDual) {
    store_lanes(view.data, at, offset, x.value);
    store_lanes(view.tangent, at, offset, x.tangent);
  } else {
    store_lanes(view.data, at, offset, x);
  }
}

// The offset of a pair in a tensor [*rows, I, J].
CAPSULE_FN Index pair_offset(const View& view, int i, int j) {
  return i * view.stride[3] + j * view.stride[4];
}

// `count` entries a row, `stride` apart. Each device defines how it reads and writes a run.
struct Run {
  Index offset, stride;
  int count;
};

// Calls place(e), which must return a reference to a number, to read entry e of a run into it.
template <class C>
CAPSULE_FN void load_run(const View& view, const Cursor<C::L>& at, Run run, auto place) {
  using Plain = typename C::Plain;
  using Pointer = const typename C::Scalar*;
  auto values = static_cast<Pointer>(view.data), tangents = static_cast<Pointer>(view.tangent);
  if constexpr (C::kDual) {
    read_run(values, at, run, [&](int e, Plain x) { place(e) = x; });
    if (tangents) read_run(tangents, at, run, [&](int e, Plain x) { place(e).tangent = x; });
  } else {
    read_run(values, at, run, [&](int e, Plain x) { place(e) = x; });
  }
}

}  // namespace capsule::CAPSULE_TARGET

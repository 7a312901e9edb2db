// Joins a child's softmaxes, one in each window that holds it, into a single softmax.
#pragma once

#include "engine/pairs.h"

namespace capsule::CAPSULE_TARGET {

template <class C>
struct JoinWindows {
  using Scalar = typename C::Scalar;
  using One = typename C::template Number<1>;
  int t;
  bool backward;

  // One lane of a table. It is reached by a scalar pointer, as other workers write its neighbours.
  struct Cell {
    Scalar* lane;
    CAPSULE_FN One get() const {
      if constexpr (C::kDual) {
        return {lane[0], lane[C::L]};
      } else {
        return lane[0];
      }
    }
    CAPSULE_FN void set(One x) const {
      if constexpr (C::kDual) {
        lane[0] = x.value.lane[0], lane[C::L] = x.tangent.lane[0];
      } else {
        lane[0] = x.lane[0];
      }
    }
  };

  static CAPSULE_HOST_FN Index padded(const Problem& p, int axis) {
    return p.map[axis] + 2 * p.padding[axis];
  }
  static Index count(const Problem& p) { return p.rows[0] * padded(p, 0) * padded(p, 1) * p.C; }

  CAPSULE_FN void operator()(const Job<C>& job, Index child) const {
    const Problem& p = job.p;
    const Index place = child / p.C, line = place / padded(p, 1), image = line / padded(p, 0);
    const int channel = child - place * p.C;
    const int at[2] = {int(line - image * padded(p, 0)), int(place - line * padded(p, 1))};
    int first[2], last[2];  // the windows that hold the child
    CAPSULE_EACH (a, 2) {
      first[a] = most(at[a] - p.kernel[a] + p.stride[a], 0) / p.stride[a];
      last[a] = least<Index>(at[a] / p.stride[a], p.rows[a + 1] - 1);
    }
    auto each_window = [&](const Table<C>& table, auto act) {
      for (int y = first[0]; y <= last[0]; ++y) {
        for (int x = first[1]; x <= last[1]; ++x) {
          Index row = (image * p.rows[1] + y) * p.rows[2] + x;
          int position = (at[0] - y * p.stride[0]) * p.kernel[1] + at[1] - x * p.stride[1];
          auto fields = table(t, row / C::L, position * p.C + channel);
          act([&](int f) { return Cell{reinterpret_cast<Scalar*>(&fields[f]) + row % C::L}; });
        }
      }
    };

    One total = 0, top = Pairs<C>::kLowest;
    if (backward) {
      each_window(job.means, [&](auto mean) { total = total + mean(0).get(); });
      each_window(job.means, [&](auto mean) { mean(0).set(total); });
      return;
    }
    each_window(job.norms, [&](auto norm) { top = maximum(top, norm(0).get()); });
    each_window(job.norms, [&](auto norm) {
      total = fma(exp(norm(0).get() - top), inverse_or_zero(norm(1).get()), total);
    });
    One inverse = inverse_or_zero(total);
    each_window(job.norms, [&](auto norm) { norm(0).set(top), norm(1).set(inverse); });
  }
};

}  // namespace capsule::CAPSULE_TARGET

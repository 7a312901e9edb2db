// Joins a child's softmaxes, one in each window that holds it, into a single softmax.
#pragma once

#include "engine/pairs.h"

namespace capsule::CAPSULE_TARGET {

// Here the lanes are L neighbouring children of one position, since they share their windows.
template <class C>
struct JoinWindows {
  using N = typename C::N;
  using Scalar = typename C::Scalar;
  static constexpr int kScalarsInSlot = sizeof(N) / sizeof(Scalar) * C::kStep;

  int t;
  bool backward;
  int height, width, runs;  // of the padded map; runs of L children at a position
  Index first_image, count;

  // The job's groups must hold whole images.
  JoinWindows(const Job<C>& job, int t, bool backward) : t(t), backward(backward) {
    const Problem& p = job.p;
    height = p.map[0] + 2 * p.padding[0], width = p.map[1] + 2 * p.padding[1];
    runs = ceil_div(p.C, C::L);
    const Index windows = p.rows[1] * p.rows[2];
    first_image = job.groups.begin * C::L / windows;
    count =
        (least(job.groups.end * C::L / windows, p.rows[0]) - first_image) * height * width * runs;
  }

  CAPSULE_FN void operator()(const Job<C>& job, Index n) const {
    const Problem& p = job.p;
    const Index place = n / runs, line = place / width, image = line / height;
    const int channel = (n - place * runs) * C::L;
    const int at[2] = {int(line - image * height), int(place - line * width)};
    int first[2], last[2];  // the windows that hold these children
    CAPSULE_EACH (a, 2) {
      first[a] = most(at[a] - p.kernel[a] + p.stride[a], 0) / p.stride[a];
      last[a] = least<Index>(at[a] / p.stride[a], p.rows[a + 1] - 1);
    }
    const Table<C>& table = backward ? job.means : job.norms;
    Cursor<C::L> children;
    children.valid = (1u << least(C::L, p.C - channel)) - 1;
    CAPSULE_EACH (l, C::L) children.offset[l] = l * table.fields * kScalarsInSlot;
    // Calls act(view of one row's lane of the table).
    auto each_window = [&](auto act) {
      for (int y = first[0]; y <= last[0]; ++y) {
        for (int x = first[1]; x <= last[1]; ++x) {
          const Index row = ((first_image + image) * p.rows[1] + y) * p.rows[2] + x;
          const int position = (at[0] - y * p.stride[0]) * p.kernel[1] + at[1] - x * p.stride[1];
          auto* slot = &table(t, row / C::L, position * p.C + channel)[0];
          Scalar* lane = reinterpret_cast<Scalar*>(slot) + row % C::L;
          act(View{lane, C::kDual ? lane + C::L : nullptr, {}});
        }
      }
    };
    auto get = [&](const View& view, int f) { return load<C>(view, children, f * kScalarsInSlot); };
    auto set = [&](const View& view, int f, N x) {
      store<C>(view, children, f * kScalarsInSlot, x);
    };

    N total = 0, top = Pairs<C>::kLowest;
    if (backward) {
      each_window([&](const View& mean) { total = total + get(mean, 0); });
      each_window([&](const View& mean) { set(mean, 0, total); });
      return;
    }
    each_window([&](const View& norm) {
      const N own = get(norm, 0), higher = maximum(top, own);
      total = fma(exp(own - higher), inverse_or_zero(get(norm, 1)), total * exp(top - higher));
      top = higher;
    });
    const N inverse = inverse_or_zero(total);
    each_window([&](const View& norm) { set(norm, 0, top), set(norm, 1, inverse); });
  }
};

}  // namespace capsule::CAPSULE_TARGET

// What every pass needs to know about a tile's pairs: their scores, couplings and gradients.
#pragma once

#include "engine/votes.h"

namespace capsule::CAPSULE_TARGET {

// A softmax's largest score, and 1 / its total.
template <class T>
struct Norm {
  T top, inverse;
};

// Which half of a sweep runs. A softmax across windows is joined between the two.
enum class Half { both, normalise, gather };

template <class C>
struct Pairs {
  using N = typename C::N;
  using Tile = typename C::Tile;
  static constexpr double kLowest = -kHuge<typename C::Scalar>;

  const Job<C>& job;
  const Rows<C::L>& rows;
  Span span;
  Tile activation;

  CAPSULE_FN Pairs(const Job<C>& job, const Rows<C::L>& rows, const Span& span)
      : job(job), rows(rows), span(span) {
    const View& view = job.p.activation;
    if (view.data) {
      Cursor<C::L> at = rows.in(view, job.p, span);
      activation = each_child([&](int b) { return load<C>(view, at, b * view.stride[3]); });
    } else {
      activation = each_child([](int) { return N(1); });
    }
  }

  // get(b) for each real child, and `spare` for the rest of the tile.
  CAPSULE_FN Tile each_child(auto get, double spare = 0) const {
    return Tile::of([&](int b) { return b < span.count ? N(get(b)) : N(spare); });
  }

  CAPSULE_FN void for_each_child(auto act) const {
    CAPSULE_UNROLL
    for (int b = 0; b < C::B; ++b) {
      if (b < span.count) act(b);
    }
  }

  // One field of this tile's softmaxes: each child's own, or the parent's.
  CAPSULE_FN Tile of_softmax(const Table<C>& table, int t, int j, int field,
                             double spare = 0) const {
    if (job.over_children()) return table(t, rows.group, j)[field];
    auto first = table(t, rows.group, span.first);
    return each_child([&](int b) { return first[b * table.fields + field]; }, spare);
  }

  CAPSULE_FN void keep(const Table<C>& table, int t, int field, const Tile& x) const {
    auto first = table(t, rows.group, span.first);
    for_each_child([&](int b) { first[b * table.fields + field] = x[b]; });
  }

  CAPSULE_FN Norm<Tile> norm(int t, int j) const {
    const int layer = t - job.first_norm();
    if (layer < 0) return {0, job.uniform};
    // No score of a tile's spare places may pass their top, or its exponential could overflow.
    return {of_softmax(job.norms, layer, j, 0, -kLowest), of_softmax(job.norms, layer, j, 1)};
  }

  // The votes as a rule reads them. Detached ones have no tangent, except in the last sum.
  CAPSULE_FN auto reader(auto votes, bool last_sum = false) const {
    if constexpr (C::kDual) {
      typename C::Plain live = last_sum || !job.p.detach_votes;
      return [votes, live](int h) {
        return Tile::of([&](int b) { return N(votes[h][b].value, votes[h][b].tangent * live); });
      };
    } else {
      return [votes](int h) { return votes[h]; };
    }
  }

  // Whether every score is 0, so that there is no exponential to take.
  CAPSULE_FN bool flat(int t) const { return t == 0 && !job.p.logits.data; }

  // Backward recomputes this and needs the same bits, which is why every multiply-add is explicit.
  CAPSULE_FN Tile score(int t, int j, auto votes) const {
    const Problem& p = job.p;
    Tile score = t ? job.rule().score(job.kept(t - 1, rows.group, j), reader(votes)) : Tile(0);
    if (p.logits.data) {
      Tile logits = job.stores()
                        ? job.stored_votes(rows.group, span)[Index(job.voters()) * job.H() + j]
                        : load_logits(j);
      // Agreements that replace the logits leave only the removals.
      score = score + (t && !p.accumulate ? if_less(logits, kLowest, logits, 0) : logits);
    }
    if (job.over_children() && span.count < C::B) {
      score = Tile::of([&](int b) { return b < span.count ? score[b] : N(-__builtin_inf()); });
      if (job.ragged() && span.absent) {
        typename C::Plain removed = 0;
        for (int l = 0; l < C::L; ++l)
          removed.lane[l] = span.absent >> l & 1 ? -__builtin_inf() : 0;
        score[0] = score[0] + N(removed);
      }
    }
    return score;
  }

  CAPSULE_FN Tile coupling(int t, const Tile& score, const Norm<Tile>& norm) const {
    return flat(t) ? norm.inverse : exp(score - norm.top) * norm.inverse;
  }

  // Whether the backward sweep of iteration t leaves a memo: (w, d score) for each parent, and then
  // its part of the activations' gradient.
  CAPSULE_FN bool remembers(int t) const { return job.remembers() && t && !job.last_sum_only(); }
  CAPSULE_FN Tile* memo(int t) const { return job.memo_of(t - 1, rows.group, span); }

  // The gradient of w = coupling * activation.
  CAPSULE_FN Tile d_weight(int t, int j, auto votes) const {
    return job.rule().weight_adjoint(job.kept(t, rows.group, j), job.slopes(t, rows.group, j),
                                     reader(votes, t == job.p.iterations - 1));
  }

  CAPSULE_FN Tile d_coupling(int t, int j, const Tile& d_weight) const {
    const View& upstream = job.p.grad_couplings;
    Tile d = d_weight * activation;
    if (!upstream.data || t < job.p.iterations - 1) return d;
    return d + load_pairs(upstream, j);
  }

  static CAPSULE_FN bool same_for_all_rows(const View& view) {
    return !(view.stride[0] | view.stride[1] | view.stride[2]);
  }

  CAPSULE_FN Tile load_logits(int j) const {
    const View& view = job.p.logits;
    return same_for_all_rows(view) ? load_shared(view, j) : load_pairs(view, j);
  }

  // In a tensor [*rows, I, J].
  CAPSULE_FN Cursor<C::L> lanes_in(const View& view) const {
    Cursor<C::L> at = rows.real_in(view);
    at.valid &= ~span.absent;
    return at;
  }

  CAPSULE_FN Tile load_shared(const View& view, int j) const {
    return each_child(
        [&](int b) { return load_constant<C>(view, pair_offset(view, span.first + b, j)); });
  }

  CAPSULE_KERNEL Tile load_pairs(const View& view, int j) const {
    const Cursor<C::L> at = lanes_in(view);
    Tile x = 0;
    for_each_child([&](int b) { x[b] = load<C>(view, at, pair_offset(view, span.first + b, j)); });
    return x;
  }

  CAPSULE_KERNEL void store_couplings(int j, Tile x) const {
    const View& view = job.p.couplings;
    Cursor<C::L> at = lanes_in(view);
    for_each_child([&](int b) { store<C>(view, at, pair_offset(view, span.first + b, j), x[b]); });
  }

  CAPSULE_KERNEL void store_d_logits(int j, Tile x) const {
    const View& view = job.p.grad_logits;
    Cursor<C::L> at = lanes_in(view);
    for_each_child([&](int b) {
      write_run(static_cast<typename C::Scalar*>(view.data), at,
                Run{pair_offset(view, span.first + b, j), 0, 1}, false,
                [&](int) { return result(x[b]); });
    });
  }
};

}  // namespace capsule::CAPSULE_TARGET

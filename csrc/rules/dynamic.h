// Dynamic routing (Sabour, Frosst and Hinton, 2017). docs/architecture.md describes a rule.
//
// The logits are never stored: a pair's agreements so far are vote . query, where a parent's
// query is the sum of its earlier outputs.
#pragma once

#include "engine/config.h"
#include "rules/squash.h"

namespace capsule::CAPSULE_TARGET {

struct Dynamic {
  static constexpr Fields kParameters{1, 0};  // bias
  static constexpr Fields kOutputs{1, 0};     // the parent capsule
  static constexpr Fields kSums{1, 0};        // sum of w * vote
  static constexpr Fields kKept{2, 0};        // that sum, query
  static constexpr Fields kPulls{1, 0};       // d query, from one iteration's scores
  static constexpr Fields kSlopes{3, 0};      // d bias, d sum, d query
  static constexpr bool kLinear = true;
  using Tuned = Shape<1, 8, 16>;

  template <class N, class Tile>
  struct Rule;
};

template <class N, class Tile>
struct Dynamic::Rule {
  const Problem& p;
  const int H;

  CAPSULE_FN Tile score(auto before, auto vote) const {
    auto query = before + H;
    Tile agreement = dot_with(query, vote);
    return p.cosine ? agreement * normalising<Tile>(H, vote).factor() : agreement;
  }

  CAPSULE_FN void add(auto sums, Tile w, auto vote) const {
    CAPSULE_EACH (h, H) sums[h] = dot(w, vote(h), sums[h]);
  }

  CAPSULE_FN void merge(auto sums, auto more) const {
    CAPSULE_EACH (h, H) sums[h] = sums[h] + more[h];
  }

  CAPSULE_FN void finish(Iteration it, auto sums, auto bias, auto before, auto kept) const {
    auto query = kept + H;
    auto s = [&](int h) { return sums[h]; };
    CAPSULE_EACH (h, H) kept[h] = sums[h], sums[h] = sums[h] + bias(h);
    Scaling<N> squash = scaling(it, s);
    CAPSULE_EACH (h, H) {
      N v = sums[h] = squash(s(h));
      query[h] = p.accumulate && !it.first ? before[H + h] + v : v;
    }
  }

  CAPSULE_FN void finish_adjoint(Iteration it, auto pulls, auto bias, auto kept, auto after,
                                 auto slopes) const {
    auto d_sum = slopes + H, d_query = slopes + 2 * H;
    auto s = [&](int h) { return d_sum[h]; };  // each entry lasts until its gradient replaces it
    CAPSULE_EACH (h, H) {
      d_sum[h] = kept[h] + bias(h);
      if (!it.last && p.accumulate) pulls[h] = pulls[h] + after[2 * H + h];
      d_query[h] = it.last ? N(0) : pulls[h];
    }
    scaling(it, s).adjoint(
        H, s, [&](int h) { return pulls[h]; }, [&](int h, N d) { d_sum[h] = d; });
    CAPSULE_EACH (h, H) slopes[h] = it.last ? d_sum[h] : after[h] + d_sum[h];
  }

  CAPSULE_FN Tile weight_adjoint(auto /*kept*/, auto slopes, auto vote) const {
    return dot_with(slopes + H, vote);
  }

  // The sum of w * weight_adjoint over all children, which a linear rule knows with no sweep.
  CAPSULE_FN N total_weight_adjoint(auto kept, auto slopes) const {
    N total = 0;
    CAPSULE_EACH (h, H) total = fma(kept[h], slopes[H + h], total);
    return total;
  }

  CAPSULE_FN void pull(auto pulls, auto /*before*/, Tile d_score, auto vote) const {
    add(pulls, p.cosine ? d_score * normalising<Tile>(H, vote).factor() : d_score, vote);
  }

  CAPSULE_FN auto add_adjoint(auto /*kept*/, auto slopes, Tile w) const {
    return [w, d_sum = slopes + H](int h, Tile, Tile d_vote) { return fma(w, d_sum[h], d_vote); };
  }

  CAPSULE_FN auto score_adjoint(auto before, Tile d_score, auto vote) const {
    auto query = before + H;
    Tile stretch = 0, shrink = 0;  // a cosine's gradient has a part along the vote
    if (p.cosine) {
      const Scaling<Tile> unit = normalising<Tile>(H, vote);
      shrink = unit.shrink;
      stretch = d_score * shrink * (unit.slope * (dot_with(query, vote) * shrink));
      d_score = d_score * unit.factor();
    }
    return [=, cosine = p.cosine](int h, Tile v, Tile d_vote) {
      return fma(d_score, query[h], cosine ? fma(stretch, v * shrink, d_vote) : d_vote);
    };
  }

  CAPSULE_FN Tile dot_with(auto x, auto vote) const {
    return over_entries(H, Tile(0), [&](int h, Tile sum) { return fma(vote(h), x[h], sum); });
  }

  // What turns a sum into the output, or into the vector that the votes are to agree with.
  CAPSULE_FN Scaling<N> scaling(Iteration it, auto s) const {
    if (it.last && !p.squash_output) return {1, 1, 0};
    if (!it.last && p.cosine) return normalising<N>(H, s);
    return squashing<N>(H, s, p.offset, p.root_eps);
  }
};

}  // namespace capsule::CAPSULE_TARGET

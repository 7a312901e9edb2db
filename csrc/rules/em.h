// EM routing (Hinton, Sabour and Frosst, 2018). docs/architecture.md describes a rule.
//
// `score` is the E-step, in log space; `add` and `finish` are the M-step.
#pragma once

#include "engine/config.h"

namespace capsule::CAPSULE_TARGET {

struct Em {
  static constexpr Fields kParameters{1, 1};  // beta_u, beta_a
  static constexpr Fields kOutputs{1, 1};     // mean, activation
  static constexpr Fields kSums{3, 2};
  static constexpr Fields kKept{4, 4};
  static constexpr Fields kPulls{2, 1};  // sums of d score * (vote - mean)^n, for n = 1, 2 and 0
  static constexpr Fields kSlopes{4, 2};
  static constexpr bool kLinear = false;
  using Tuned = Shape<4, 4, 4>;

  template <class N, class Tile>
  struct Rule;
};

template <class N, class Tile>
struct Em::Rule {
  const Problem& p;
  const int H;

  // The sums of w * (vote - centre)^n, for n = 1, 2 and 0. Any centre gives the same moments, so it
  // is a constant. Nothing cancels as long as it is the weighted mean of a fair part of the mass:
  // it moves there whenever the mass passes `limit`.
  template <class S>
  struct Sums {
    S centre, first, second, mass, limit;
  };
  template <class S>
  CAPSULE_FN Sums<S> as_sums(S s) const {
    return {s, s + H, s + 2 * H, s + 3 * H, s + 3 * H + 1};
  }

  // `drift` and `scatter` are the sums of w * (vote - mean)^n / (mass + eps), for n = 1 and 2.
  // `base` is the part of the score that all children share.
  template <class S>
  struct Kept {
    S mean, precision, drift, scatter, base, mass, cost, logit;
  };
  template <class S>
  CAPSULE_FN Kept<S> as_kept(S s) const {
    S tail = s + 4 * H;
    return {s, s + H, s + 2 * H, s + 3 * H, tail, tail + 1, tail + 2, tail + 3};
  }

  // d w = constant + sum over h of (linear + square * delta) * delta, where delta = vote - mean.
  template <class S>
  struct Slopes {
    S d_beta_u, d_beta_a, constant, linear, square, d_mean;
  };
  template <class S>
  CAPSULE_FN Slopes<S> as_slopes(S s) const {
    return {s, s + H, s + H + 1, s + H + 2, s + 2 * H + 2, s + 3 * H + 2};
  }

  CAPSULE_FN Tile score(auto before, auto vote) const {
    auto parent = as_kept(before);
    Tile distance = 0;
    CAPSULE_EACH (h, H) {
      Tile delta = vote(h) - parent.mean[h];
      distance = fma(delta * parent.precision[h], delta, distance);
    }
    return fma(distance, -0.5, parent.base[0]);
  }

  CAPSULE_FN void add(auto sums, Tile w, auto vote) const {
    auto s = as_sums(sums);
    N mass = s.mass[0], limit = s.limit[0], grown = sum(w, mass);
    if (any_less(limit, grown)) {
      N inverse = inverse_or_zero(grown);
      CAPSULE_EACH (h, H) {
        N old = s.centre[h], total = dot(w, vote(h), fma(mass, old, s.first[h]));
        s.centre[h] = if_less(limit, grown, held(total * inverse), old);
        recentre(s.first[h], s.second[h], mass, old - s.centre[h]);
      }
      s.limit[0] = if_less(limit, grown, held(grown * 8), limit);  // so 3 bits at most are lost
    }
    add_moments(s.first, s.second, s.centre, w, vote);
    s.mass[0] = grown;
  }

  CAPSULE_FN void merge(auto sums, auto more) const {
    auto a = as_sums(sums), b = as_sums(more);
    N grown = a.mass[0] + b.mass[0], share = b.mass[0] * inverse_or_zero(grown);
    for (int h = 0; h < H; ++h) {
      N centre = held(fma(share, b.centre[h], (N(1) - share) * a.centre[h]));
      recentre(a.first[h], a.second[h], a.mass[0], a.centre[h] - centre);
      recentre(b.first[h], b.second[h], b.mass[0], b.centre[h] - centre);
      a.centre[h] = centre;
      a.first[h] = a.first[h] + b.first[h];
      a.second[h] = a.second[h] + b.second[h];
    }
    a.mass[0] = grown;
  }

  CAPSULE_FN void finish(Iteration it, auto sums, auto beta, auto before, auto kept) const {
    auto s = as_sums(sums);
    auto parent = as_kept(kept);
    N mass = s.mass[0], inverse = inverse_or_zero(mass + p.eps);
    // A true division: exactly 1 wherever eps is lost in the mass.
    N full = if_less(N(0), inverse, mass / (mass + p.eps), N(0));
    N cost = 0, log_volume = 0;
    for (int h = 0; h < H; ++h) {
      N mean = fma(s.first[h], inverse, s.centre[h] * full) * (1 - p.momentum);
      if (!it.first && p.momentum != 0) mean = fma(as_kept(before).mean[h], N(p.momentum), mean);
      recentre(s.first[h], s.second[h], mass, s.centre[h] - mean);
      N scatter = if_less(s.second[h], N(0), N(0), s.second[h]) * inverse;
      N variance = scatter + p.variance_floor, log_sigma = log(variance) * 0.5;
      log_volume = log_volume + log_sigma;
      cost = cost + (beta(h) + log_sigma);
      parent.drift[h] = s.first[h] * inverse;
      parent.scatter[h] = scatter;
      parent.precision[h] = N(1) / variance;
      sums[h] = parent.mean[h] = mean;
    }
    N logit = (beta(H) - mass * cost) * it.schedule, log_activation = log_sigmoid(logit);
    parent.base[0] = log_activation - log_volume;
    parent.mass[0] = mass;
    parent.cost[0] = cost;
    parent.logit[0] = logit;
    sums[H] = exp(log_activation);
  }

  CAPSULE_FN void finish_adjoint(Iteration it, auto pulls, auto /*beta*/, auto kept, auto after,
                                 auto slopes) const {
    auto parent = as_kept(kept);
    auto out = as_slopes(slopes), later = as_slopes(after);
    N logit = parent.logit[0], mass = parent.mass[0], inverse = inverse_or_zero(mass + p.eps);
    N d_base = it.last ? N(0) : pulls[2 * H];
    N d_log_activation = it.last ? pulls[H] * exp(log_sigmoid(logit)) : d_base;
    N d_beta_a = d_log_activation * exp(log_sigmoid(-logit)) * it.schedule;
    N d_cost = -mass * d_beta_a, constant = -parent.cost[0] * d_beta_a;
    for (int h = 0; h < H; ++h) {
      N precision = parent.precision[h], d_mean = pulls[h], d_log_sigma = d_cost - d_base;
      if (!it.last) {
        d_mean = fma(later.d_mean[h], N(p.momentum), d_mean * precision);
        d_log_sigma = fma(pulls[H + h], precision, d_log_sigma);
      }
      N d_variance = d_log_sigma * precision * 0.5;
      d_mean = d_mean - d_variance * parent.drift[h] * 2;
      N linear = d_mean * inverse * (1 - p.momentum), square = d_variance * inverse;
      N above_plain_mean = parent.mean[h] * (inverse * p.eps) - parent.drift[h];
      constant = constant + (linear * above_plain_mean - square * parent.scatter[h]);
      out.linear[h] = linear;
      out.square[h] = square;
      out.d_mean[h] = d_mean;
      out.d_beta_u[h] = it.last ? d_cost : later.d_beta_u[h] + d_cost;
    }
    out.constant[0] = constant;
    out.d_beta_a[0] = it.last ? d_beta_a : later.d_beta_a[0] + d_beta_a;
  }

  CAPSULE_FN Tile weight_adjoint(auto kept, auto slopes, auto vote) const {
    auto mean = as_kept(kept).mean;
    auto slope = as_slopes(slopes);
    Tile dw = slope.constant[0];
    CAPSULE_EACH (h, H) {
      Tile delta = vote(h) - mean[h];
      dw = fma(fma(delta, slope.square[h], slope.linear[h]), delta, dw);
    }
    return dw;
  }

  CAPSULE_FN void pull(auto pulls, auto before, Tile d_score, auto vote) const {
    add_moments(pulls, pulls + H, as_kept(before).mean, d_score, vote);
    pulls[2 * H] = sum(d_score, pulls[2 * H]);
  }

  CAPSULE_FN auto add_adjoint(auto kept, auto slopes, Tile w) const {
    return [w, mean = as_kept(kept).mean, slope = as_slopes(slopes)](int h, Tile v, Tile d_vote) {
      return fma(w, fma(v - mean[h], slope.square[h] + slope.square[h], slope.linear[h]), d_vote);
    };
  }

  CAPSULE_FN auto score_adjoint(auto before, Tile d_score, auto /*vote*/) const {
    return [repel = -d_score, parent = as_kept(before)](int h, Tile v, Tile d_vote) {
      return fma(repel, (v - parent.mean[h]) * parent.precision[h], d_vote);
    };
  }

  CAPSULE_FN void add_moments(auto first, auto second, auto centre, Tile w, auto vote) const {
    CAPSULE_EACH (h, H) {
      Tile delta = vote(h) - centre[h], weighted = w * delta;
      first[h] = sum(weighted, first[h]);
      second[h] = dot(weighted, delta, second[h]);
    }
  }

  // Moves the sums to a centre that lies `shift` below their present one.
  static CAPSULE_FN void recentre(N& first, N& second, N mass, N shift) {
    N moved = fma(mass, shift, first);
    second = fma(shift, first + moved, second);
    first = moved;
  }

  static CAPSULE_FN N log_sigmoid(N x) {
    return if_less(x, N(0), x, N(0)) - log(N(1) + exp(if_less(x, N(0), x, -x)));
  }
};

}  // namespace capsule::CAPSULE_TARGET

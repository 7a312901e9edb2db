"""Finds the options of dynamic routing that give a layer's output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice, product
from typing import Any

from .dynamic import ROLES, DynamicPlan, LastSquash
from .dynamic_layouts import Candidate, candidates, groups, leading
from .layout import arrange, orders
from .match import TOLERANCE, difference
from .plan import Key, Operand
from .probe import Probe
from .trace import Trace

CLOSE = 30 * TOLERANCE  # near enough that an epsilon may be all that is missing
LARGEST_EPS = 1e-2
# Bounds the search of a layer that will be refused: numbers in the votes, over all its tries.
BUDGET = 400_000_000
FEWEST_TRIES, MOST_TRIES = 40, 1500

Rule = dict[str, Any]  # fields of a DynamicPlan
_FIELDS = "batch_mean", "squash_input", "across_positions"  # the rest of a rule is `options`


class _Target:
    """One call of the original code, to hold plans against."""

    def __init__(self, probe: Probe, found: Candidate, plan: DynamicPlan, strength: float) -> None:
        self.probe, self.result = probe, found.result
        self.sample = probe.draw(probe.rows)
        plan.condition(self.sample, strength)
        self.expected = found.view.apply(probe.run(self.sample).leaves[found.leaf], probe.rows)

    def error(self, plan: DynamicPlan) -> float:
        got = self.probe.run_plan(plan, self.sample, [self.result])[self.result]
        return difference(self.expected, got)


def propose(probe: Probe) -> Iterator[DynamicPlan]:
    probe.module.eval()
    layouts = candidates(probe)
    if not layouts:
        return
    cost = probe.rows * layouts[0].plan.votes_per_row
    tries = min(max(BUDGET // cost, FEWEST_TRIES), MOST_TRIES)
    rules = _rules(probe.trace, probe.rows)
    readings = [
        (place, found, replace(found.plan, extras=extras))
        for place, found in enumerate(layouts[:24])
        for extras in islice(_assignments(probe, found.plan), 64)
    ]
    # A common rule in a less likely layout comes before a rare rule in the likeliest.
    queue = sorted(
        (rarity + math.log2(1 + place), n, r)
        for n, (place, _, plan) in enumerate(readings)
        for r, (rarity, rule) in enumerate(rules)
        if _allowed(plan, rule)
    )
    targets: dict[str, _Target] = {}
    for _, n, r in queue[:tries]:
        _, found, plan = readings[n]
        plan = replace(plan, **rules[r][1])
        # Layouts that scale the same tensors alike, and read the output alike, share one call.
        key = repr((plan.scaled, plan.extras.keys(), found.leaf, found.result, found.view))
        if key not in targets:
            targets[key] = _Target(probe, found, plan, 1.5)
        if targets[key].error(plan) <= CLOSE:
            for fitted in _with_epsilons(probe, found, plan):
                yield fitted
                yield replace(fitted, options=fitted.options | {"detach_votes": True})
            probe.module.eval()


def _rules(trace: Trace, rows: int) -> list[tuple[float, Rule]]:
    """Each rule that the layer's operations allow, with how unusual it is."""
    softmaxes = trace.count("_softmax", "_safe_softmax", "_log_softmax") or trace.count("exp")
    # A loop over the parents takes several softmaxes in each iteration.
    counts = {n: 1 if softmaxes >= 2 * n > 2 and softmaxes % n == 0 else 3 for n in range(1, 9)}
    counts |= {softmaxes + 1: 1, softmaxes - 1: 1, softmaxes: 0}
    added = {c for c in trace.constants("add") if c > LARGEST_EPS}
    offsets = {0.0, *added} - {1.0}
    changes: list[tuple[str, Any]] = [
        ("accumulate", False),
        ("squash_output", False),
        ("agreement", "cosine"),
        ("squash_input", True),
        ("across_positions", True),
        *(("squash_offset", offset) for offset in sorted(offsets)),
    ]
    if trace.count("cat", "constant_pad_nd", "exp", "copy"):
        changes.append(("leaky", True))
    variants = [dict(chosen) for size in range(4) for chosen in combinations(changes, size)]
    if trace.count("mean") or rows in trace.constants("div") or 1 / rows in trace.constants("mul"):
        for over in ({}, {"squash_over": "element"}, {"squash_over": "parents"}):
            variants.append({"batch_mean": True, **over})

    rules = []
    overs: tuple[Rule, ...] = {}, {"softmax_over": "children"}
    for iterations, variant, over in product(counts, variants, overs):
        rarity = counts[iterations] + (0.5 if "batch_mean" in variant else len(variant))
        if added and 1.0 not in added and "squash_offset" not in variant:
            rarity += 1.5  # an offset of 1.0001 must come before the 1 that nearly fits
        if 1 <= iterations <= 64 and rarity <= 4:
            options = {"iterations": iterations, **over, **variant}
            fields = {name: options.pop(name, False) for name in _FIELDS}
            rules.append((rarity, {"options": options, **fields}))
    return rules


def _allowed(plan: DynamicPlan, rule: Rule) -> bool:
    if plan.sizes["w"] != plan.sizes["j"] and "logits" not in plan.extras:
        return False
    if rule["across_positions"]:
        return plan.weight is None and plan.sizes["g"] > 1 and plan.extras.keys() <= {"bias"}
    if rule["batch_mean"]:
        plain = plan.extras.keys() <= {"bias", "vote bias", "input scale"}
        return plain and plan.weight is not None and plan.sizes["g"] == 1
    return True


def _assignments(probe: Probe, plan: DynamicPlan) -> Iterator[dict[str, Operand]]:
    """Each way to give the other tensors that the layer reads a role."""
    others: list[tuple[Key, ...]] = [(n,) for n in probe.arguments if n in probe.trace.read]
    others += groups(probe, plan.u.keys[0])
    taken = {*plan.keys, *plan.scaled, probe.main}
    choices = [list(_roles(probe, plan, keys)) for keys in others if taken.isdisjoint(keys)]
    for chosen in product(*(roles for roles in choices if roles)):
        keywords = [ROLES[role][0] or role for role, _ in chosen]
        if len(set(keywords)) == len(keywords):
            yield dict(chosen)


def _roles(probe: Probe, plan: DynamicPlan, keys: tuple[Key, ...]) -> Iterator[tuple[str, Operand]]:
    first, sizes = keys[0], plan.sizes
    rows = leading(sizes)
    if isinstance(first, int):
        shape, axis = list(probe.arguments[first].shape), probe.batch_axes.get(first)
        if axis is not None:
            shape[axis] = probe.rows
    else:
        shape, axis = list(probe.state[str(first)].shape), None
        shape = [len(keys), *shape] if len(keys) > 1 else shape
    # (role, the letters that the tensor has, the layout that the fused call takes)
    uses = [("bias", letters, "j d") for letters in ("jd", "j", "d")]
    uses += [("logits", letters, "i j") for letters in ("ij", "j", "i")]
    if plan.weight is not None:
        uses += [("vote bias", letters, "t w k d") for letters in ("twd", "wd")]
    if axis is not None:
        masks = [role for role in ROLES if role not in ("bias", "logits", "vote bias")]
        uses = [(role, "ngi", f"{rows} i") for role in masks]
        if probe.arguments[int(str(first))].is_floating_point():
            uses += [("logits", letters, f"{rows} i j") for letters in ("ngij", "ngi")]
    free = "i" if sizes["t"] == 1 else ""
    for role, letters, target in uses:
        if math.prod(sizes[c] for c in letters) == math.prod(shape):
            for order in orders(letters, sizes, math.prod(shape[: axis or 0])):
                yield role, Operand(keys, arrange(shape, order, sizes, target, free))


def _with_epsilons(probe: Probe, found: Candidate, plan: DynamicPlan) -> Iterator[DynamicPlan]:
    """Places the layer's small constants: the first way that is good enough, then the best."""
    small = [c for c in probe.trace.constants("add") if 0 < c <= LARGEST_EPS]
    if not small:
        yield plan
        return
    target = _Target(probe, found, plan, plan.faint)
    errors: list[tuple[float, DynamicPlan]] = []
    good = None
    for forms in (_fused_forms(plan, small), _other_forms(plan, small)):
        for form, length_eps in product(
            forms, [0.0, *small] if found.result == "lengths" else [0.0]
        ):
            form = replace(form, length_eps=length_eps)
            errors.append((target.error(form), form))
            if errors[-1][0] < 1e-11:
                break
        error, best = min(errors, key=lambda pair: pair[0])
        if error <= TOLERANCE / 3 and best is not good:
            good = best
            yield best
    if good is None:
        yield best


def _fused_forms(plan: DynamicPlan, small: list[float]) -> Iterator[DynamicPlan]:
    yield plan
    for eps in small:
        changes = [{"squash_eps": eps}, {"squash_eps": eps * plan.sizes["d"]}]
        if not plan.batch_mean:
            offset = {"squash_offset": plan.options.get("squash_offset", 1.0) + eps}
            changes += [offset, offset | {"squash_eps": eps}]
        for change in changes:
            yield replace(plan, options=plan.options | change)


def _other_forms(plan: DynamicPlan, small: list[float]) -> Iterator[DynamicPlan]:
    """Between iterations, such an epsilon moves a capsule by less than its own size."""
    if "squash_output" in plan.options:
        return
    offset = plan.options.get("squash_offset", 1.0)
    axis = {"vector": -1, "parents": -2, "element": None}[plan.options.get("squash_over", "vector")]
    for eps in small:
        yield replace(plan, last_squash=LastSquash(axis, offset, on_every_norm=eps))
        either = (0.0, eps)
        for more, *places in product(either, (*either, eps * plan.sizes["d"]), *[either] * 3):
            squash = LastSquash(axis, offset + more, *places)
            options = plan.options | ({"squash_eps": squash.in_root} if squash.in_root else {})
            yield replace(plan, options=options, last_squash=squash)

"""Finds which axis of a layer's tensors is which, before anything is known of its rule.

With tiny weights every variant routes uniformly, and each parent points along the plain sum of its
votes. So one call of the layer, and one matrix product a layout, sort the layouts out.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .dynamic import DynamicPlan
from .layout import View, aligned, arrange, orders, spans
from .plan import Key, Made, Operand, Tensors, gather
from .probe import Probe

TINY = 1e-4
LEAST_SCORE = 0.7


@dataclass
class Candidate:
    plan: DynamicPlan  # with no rule yet
    leaf: int  # the output that shows the parents
    result: str  # "capsules" or "lengths"
    view: View  # from that output to the plan's layout
    rank: tuple[bool, float, int]  # plausible, well matched, simply written


@dataclass
class _Source:
    """One guess at where the votes come from."""

    key: Key  # the children, or the votes themselves
    weight: tuple[Key, ...] = ()
    window: tuple[Any, ...] | None = None


def _makes(key: Key, source: Key) -> bool:
    """Whether the tensor belongs to the submodule that makes the source."""
    return isinstance(source, Made) and str(key).startswith(source.child + ".")


def groups(probe: Probe, source: Key) -> list[tuple[Key, ...]]:
    """The layer's tensors that routing reads, largest first. Those of one shape form a stack."""
    by_shape = defaultdict(list)
    for name, x in probe.state.items():
        if name in probe.trace.read and not _makes(name, source):
            by_shape[x.shape].append(name)
    ranked = sorted(by_shape.items(), key=lambda item: -item[0].numel() * len(item[1]))
    return [tuple(names) for _, names in ranked]


def candidates(probe: Probe) -> list[Candidate]:
    """The layouts that fit, best first."""
    sources = []
    if not probe.trace.objection():
        sources.append(_Source(probe.main))
        windows = {repr(s.arguments): s.arguments for s in probe.trace.steps if s.name == "im2col"}
        for weight, window in product(groups(probe, probe.main)[:3], [None, *windows.values()]):
            sources.append(_Source(probe.main, weight, window))
    for made, steps in probe.made.items():
        if probe.trace.objection(steps):
            continue
        sources.append(_Source(made))
        # A submodule that may route is better swapped itself.
        if all(probe.trace.steps[at].name != "_softmax" for at in steps):
            weights = [keys for keys in groups(probe, made) if keys[0] not in probe.trace.added]
            sources += [_Source(made, weight) for weight in weights[:2]]
    # Other arguments must let the children through, and a mask may do so with ones or with zeros.
    fills = (1, 0) if probe.masks else (1,)
    found = [c for source, fill in product(sources, fills) for c in _fitting(probe, source, fill)]
    found.sort(key=lambda c: c.rank, reverse=True)
    best: dict[str, Candidate] = {}
    for c in found:
        best.setdefault(repr((c.plan, c.result)), c)
    return list(best.values())


def _fitting(probe: Probe, source: _Source, fill: int) -> Iterator[Candidate]:
    rows, sample = probe.rows, probe.draw(probe.rows)
    scaled: list[Key] = list(source.weight or [source.key])
    if isinstance(source.key, Made) and not source.weight:
        scaled = [*probe.vote_scales(source.key.child)] or [probe.main]
    for key, x in sample.items():
        if key in scaled:
            x *= TINY
        elif key != probe.main and not _makes(key, source.key):
            x.fill_(fill if isinstance(key, int) else 0)
    leaves = probe.run(sample).leaves
    x = gather(probe.module, probe.load(sample), [source.key])[source.key]
    x = x if source.window is None else F.unfold(x, *source.window)
    axis = probe.batch_axes[probe.main] if source.key == probe.main else 0
    spread = 1.0 if source.weight and source.key == probe.main else x.std().item()
    if not 0 < spread < math.inf:
        return
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor) or leaf.numel() % rows or x.numel() % rows:
            continue
        if not (leaf.is_floating_point() and leaf.isfinite().all() and leaf.any()):
            continue
        result = "capsules" if leaf.min() < 0 else "lengths"
        every = list(_sizes(probe, source, sample, x, leaf, result))
        likely = [sizes for sizes in every if _plausible(probe, sizes)]
        # A large map factors in thousands of ways, too many to try on a second guess.
        unlikely = [] if source.weight and source.key != probe.main else every
        for sizes in likely or unlikely:
            factor = (sizes["k"] ** -0.5 if source.weight else TINY) / spread
            readings = _readings(leaf, result, sizes)
            for u, weight, sums in _sums(source, sample, x, axis, sizes):
                lengths = torch.linalg.vector_norm(sums, dim=-1, keepdim=True)
                squashed = _some(sums * lengths if result == "capsules" else lengths**2)
                scored = ((_score(y, squashed, result), view) for view, y in readings)
                score, view = max(scored, key=lambda pair: pair[0], default=(0.0, View()))
                if score >= LEAST_SCORE:
                    factors = dict.fromkeys(scaled, factor)
                    plan = DynamicPlan(sizes, u, weight, factors, source.window)
                    rank = bool(likely), round(score, 3), -len(u.code())
                    yield Candidate(plan, place, result, view, rank)


def _sizes(
    probe: Probe, source: _Source, sample: Tensors, x: Tensor, leaf: Tensor, result: str
) -> Iterator[dict[str, int]]:
    """Every way to factor the tensors with sizes that occur as an axis somewhere in the layer."""
    rows = probe.rows
    seen = sorted({1, *x.shape, *(size for step in probe.trace.steps for size in step.shape)} - {0})
    given, returned = x.numel() // rows, leaf.numel() // rows
    weights = sum(sample[key].numel() for key in source.weight)
    for g, j, d in product({1} | (spans(x.shape) & spans(leaf.shape)), seen, seen):
        if g * j * (d if result == "capsules" else 1) != returned:
            continue
        for k in seen if weights else [j * d]:
            i, rest = divmod(given, g * k)
            for w in {j, 1} if weights else {j}:  # the parents that have a matrix of their own
                t, remainder = divmod(weights, w * k * d) if weights else (1, 0)
                if not rest and not remainder and i % t == 0 and i > 1:
                    yield {"n": rows, "g": g, "i": i, "j": j, "k": k, "d": d, "t": t, "w": w}


def _sums(
    source: _Source, sample: Tensors, x: Tensor, axis: int, sizes: dict[str, int]
) -> Iterator[tuple[Operand, Operand | None, Tensor]]:
    """Each layout of the children and the weight, with the sums [N, (G,) J, D] of its votes."""
    rows, t = sizes["n"], sizes["t"]
    inputs = [Operand((source.key,), view) for view in _input_views(source, x, axis, sizes)]
    if not source.weight:
        for u in inputs:
            yield u, None, u.view.apply(x, rows).sum(-3)
        return
    shape = tuple(sample[source.weight[0]].shape)
    shape = (len(source.weight), *shape) if len(source.weight) > 1 else shape
    for order in orders("twkd", sizes):
        if aligned(shape, order, sizes, divisible="t"):
            weight = Operand(source.weight, arrange(shape, order, sizes, "t w k d"))
            matrix = weight.read(sample, rows).transpose(1, 2).reshape(t * sizes["k"], -1)
            for u in inputs:
                pooled = u.view.apply(x, rows).unflatten(-2, (-1, t)).sum(-3).flatten(-2)
                sums = (pooled @ matrix).unflatten(-1, (sizes["w"], -1))
                yield u, weight, sums.expand(*sums.shape[:-2], sizes["j"], -1)


def _input_views(source: _Source, x: Tensor, axis: int, sizes: dict[str, int]) -> Iterator[View]:
    own = "k" if source.weight else "j d"
    letters, before = "ng" + own.replace(" ", ""), math.prod(x.shape[:axis])
    free = "i" if sizes["t"] == 1 else ""
    for order in orders(letters[:2] + "i" + letters[2:], sizes, before):
        yield arrange(x.shape, order, sizes, f"{leading(sizes)} i {own}", free)
    # In a map, the children are types by positions, and the capsule's axis may lie between them.
    others = [size for at, size in enumerate(x.shape) if at != axis and size > 1]
    parts = spans(others) if len(others) > 2 or 1 < sizes["t"] < sizes["i"] else set()
    if source.window is not None:
        parts = {math.prod(source.window[0])}
    children = sizes["i"]
    parts = {part for part in parts if 1 < part < children and children % part == 0}
    for part in sorted(parts | {children // part for part in parts}) if source.weight else ():
        split = sizes | {"a": children // part, "b": part}
        for order in orders(letters + "ab", split, before):
            if "ab" not in order:
                yield arrange(x.shape, order, split, f"{leading(sizes)} ab k")


def leading(sizes: dict[str, int]) -> str:
    return "n g" if sizes["g"] > 1 else "n"


def _readings(leaf: Tensor, result: str, sizes: dict[str, int]) -> list[tuple[View, Tensor]]:
    """The output in the plan's layout, for each order that its axes may have."""
    target = leading(sizes) + (" j d" if result == "capsules" else " j")
    ahead = sorted({math.prod(leaf.shape[:axis]) for axis in range(leaf.dim() + 1)})
    found = (order for size in ahead for order in orders(target.replace(" ", ""), sizes, size))
    views = [arrange(leaf.shape, order, sizes, target) for order in found]
    return [(view, _some(view.apply(leaf, sizes["n"]))) for view in views]


def _some(x: Tensor) -> Tensor:
    """A few thousand entries from all over the tensor: plenty to tell layouts apart."""
    return x.flatten()[:: x.numel() // 4096 | 1]


def _score(output: Tensor, squashed: Tensor, result: str) -> float:
    """How closely the output follows the squashed sums, up to 1."""
    signs = (output * squashed > 0).double().mean().item()  # every squash keeps them
    if result == "capsules" and signs < LEAST_SCORE:
        return 0.0
    correlation = torch.corrcoef(torch.stack([output, squashed]))[0, 1].nan_to_num().item()
    return 0.8 * signs + 0.2 * correlation if result == "capsules" else correlation


def _plausible(probe: Probe, sizes: dict[str, int]) -> bool:
    """Whether the layer takes a softmax of one logit a pair. Sums cannot tell I from K."""
    i, j, rows = sizes["i"], sizes["j"], sizes["n"] * sizes["g"]
    pairs = product((i * j, i * (j + 1), (i + 1) * j, i), (1, rows, rows * sizes["d"]))
    taken = {math.prod(s.shape) for s in probe.trace.steps if s.name in ("_softmax", "exp")}
    return any(a * b in taken for a, b in pairs)

"""What the EM families share: the fused call, and the search for its settings.

A family's adapter says only how its layers hold poses and activations.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import functional
from .match import explain
from .plan import Key, Refusal, Tensors, spell, spell_call
from .probe import Probe
from .trace import Trace


class Capsules(Protocol):
    """An adapter: one family's way to hold a map of matrix capsules."""

    @property
    def keys(self) -> tuple[Key, ...]: ...

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """H, W, T and P."""

    def read(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """Poses [N, H, W, T, P, P] and activations [N, H, W, T], as views."""

    def code(self) -> tuple[str, str]:
        """The same, as source."""


@dataclass(frozen=True)
class EmPlan:
    capsules: Capsules
    parameters: tuple[str, str, str]  # weight, beta_a, beta_u
    weight_shape: tuple[int, ...]  # [kh, kw, T, J, P, P], or [T, J, P, P] in a class layer
    positions: int  # of the output
    coordinates: bool  # whether row / H and column / W are added to a vote's first two entries
    cancelling_eps: float | None  # activations a become a / (a + eps)
    options: dict[str, Any]
    scrambled: tuple[int, int] | None = None  # the stride and padding of windows that get mixed up

    faint = 0.01
    varying_size = None

    @property
    def keys(self) -> tuple[Key, ...]:
        return (*self.capsules.keys, *self.parameters)

    @property
    def votes_per_row(self) -> int:
        height, width, _, _ = self.capsules.shape
        return math.prod(self.weight_shape) * (height * width if self._dense else self.positions)

    @property
    def extremes(self) -> dict[str, tuple[Key, float]]:
        """An epsilon under the log of an activation shows only where that nearly vanishes."""
        return {"where activations are tiny": (self.parameters[2], 10.0)}

    @property
    def _dense(self) -> bool:
        return len(self.weight_shape) == 4

    def condition(self, sample: Tensors, strength: float) -> None:
        _, activation = self.capsules.read(sample)
        activation.sigmoid_()
        sample[self.parameters[0]] *= strength / math.sqrt(self.weight_shape[-1])

    def results(self, tensors: Tensors, rows: int, wanted: Collection[str] | None) -> dict:
        pose, a = self.capsules.read(tensors)
        weight, beta_a, beta_u = [tensors[name] for name in self.parameters]
        if self.cancelling_eps is not None:
            a = a / (a + self.cancelling_eps)
        parents = self.weight_shape[-3]
        beta_u = beta_u.reshape(parents, -1).squeeze(1)
        operands = weight.reshape(self.weight_shape), beta_a.reshape(parents), beta_u
        if self._dense:
            added = _coordinates(pose) if self.coordinates else None
            pose, a = functional.em_routing(
                pose.flatten(1, 3), a.flatten(1), *operands, coordinates=added, **self.options
            )
        elif self.scrambled:
            pose, a = [_scramble(x, self.weight_shape[0], *self.scrambled) for x in (pose, a)]
            matrices = operands[0].flatten(0, 2)
            pose, a = functional.em_routing(pose, a, matrices, *operands[1:], **self.options)
        else:
            pose, a = functional.em_routing_conv2d(pose, a, *operands, **self.options)
        pose, a = pose.reshape(rows, self.positions, -1), a.reshape(rows, self.positions, -1)
        results = {"pose": pose, "activation": a}
        if wanted is None or "both" in wanted:
            results["both"] = torch.cat([pose, a], -1)
        return results

    def summary(self) -> str:
        *window, types, parents, size, _ = self.weight_shape
        kind = "class layer" if self._dense else f"{window[0]}x{window[1]} windows"
        return (
            f"EM routing, {kind}, {types} types to {parents}, {size}x{size} poses, "
            f"{self.options['iterations']} iterations"
        )

    def quirks(self) -> list[str]:
        quirks = {
            "its children's activations cancel out, and have almost no effect": self.cancelling_eps,
            "its first couplings are 1, not 1 / parents": "initial_coupling" in self.options,
            "a child is shared within each window alone; the paper shares it among all": (
                self.positions > 1 and self.weight_shape[0] > self.options.get("stride", math.inf)
            ),
            "its windows are mixed up: a parent's children are not its neighbours": self.scrambled,
        }
        return [quirk for quirk, present in quirks.items() if present]

    def call(self) -> str:
        pose, a = self.capsules.code()
        if self.cancelling_eps is not None:
            a = f"(a := {a}) / (a + {self.cancelling_eps})"
        weight, beta_a, beta_u = map(spell, self.parameters)
        parents = self.weight_shape[-3]
        operands = [
            f"{weight}.reshape{self.weight_shape}",
            f"{beta_a}.flatten()",
            f"{beta_u}.reshape({parents}, -1).squeeze(1)",
        ]
        if self.scrambled:
            operands[0] += ".flatten(0, 2)"
            windows = [f"mixed_windows({x})" for x in (pose, a)]
            return spell_call("em_routing", windows + operands, self.options)
        if not self._dense:
            return spell_call("em_routing_conv2d", [pose, a, *operands], self.options)
        operands += ["coordinates=row_and_column"] * self.coordinates
        children = [f"{pose}.flatten(1, 3)", f"({a}).flatten(1)"]
        return spell_call("em_routing", children + operands, self.options)


def _scramble(x: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """[N, H, W, T, ...] -> [N, positions, children, ...], as many copies of one project do it.

    They gather [N, kh, kw, H', W', T], and view that memory as [N, H', W', kh, kw, T].
    """
    if padding:
        x = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 3) + (padding,) * 4)
    windows = x.unfold(1, kernel, stride).unfold(2, kernel, stride).movedim((-2, -1), (1, 2))
    return windows.reshape(x.shape[0], -1, kernel * kernel * x.shape[3], *x.shape[4:])


def _coordinates(pose: Tensor) -> Tensor:
    _, height, width, types, size, _ = pose.shape
    dtype = torch.promote_types(pose.dtype, torch.float32)
    row, column = [torch.arange(n, dtype=dtype, device=pose.device) / n for n in (height, width)]
    grid = torch.stack(torch.meshgrid(row, column, indexing="ij"), -1)  # [H, W, 2]
    added = torch.nn.functional.pad(grid, (0, size * size - 2)).to(pose.dtype)
    return added[:, :, None].expand(-1, -1, types, -1).reshape(-1, size, size)


def pose_size(probe: Probe) -> int | None:
    """P, if the layer could be EM routing: it has a sigmoid and square matrices."""
    state = _state(probe)
    shape = list(probe.state[state[0]].shape) if len(state) >= 3 else []
    square = len(shape) >= 3 and shape[-1] == shape[-2] > 1
    return shape[-1] if square and probe.trace.count("sigmoid") else None


def fit(probe: Probe, capsules: Capsules, cancels: bool, first_coupling: float | None) -> Iterator:
    """The plans that give the layer's output; the family's usual habits are tried first."""
    probe.module.eval()
    sample, run = probe.draw(probe.rows), None
    returned = {x.numel() // probe.rows for x in probe.run(sample).leaves if isinstance(x, Tensor)}
    weight, *small = _state(probe)
    epsilons = [c for c in probe.trace.constants("add") if 0 < c <= 0.01]
    schedule = _schedule(probe.trace)
    for cancel, first, eps, floor, (beta_a, beta_u) in product(
        (cancels, not cancels),
        (first_coupling, None if first_coupling else 1.0),
        [*epsilons, 0.0] if len(epsilons) != 1 else epsilons,
        epsilons or [0.0],
        permutations(small[:3], 2),
    ):
        parents = probe.state[beta_a].numel()
        if probe.state[beta_u].numel() not in (parents, parents * capsules.shape[3] ** 2):
            continue
        options = {
            "iterations": len(schedule),
            "inverse_temperature": schedule[0] if len(set(schedule)) == 1 else schedule,
            "variance_floor": floor,
            "eps": eps,
            **({"initial_coupling": first} if first else {}),
        }
        count = probe.state[weight].numel()
        for shape, positions, coordinates, window, scrambled in _geometries(
            capsules, count, parents, returned
        ):
            plan = EmPlan(
                capsules,
                (weight, beta_a, beta_u),
                shape,
                positions,
                coordinates,
                eps if cancel else None,
                options | window,
                scrambled,
            )
            if run is None:
                plan.condition(sample, 1.0)
                run = probe.run(sample)
            with suppress(Refusal):
                explain(run, run, probe.run_plan(plan, sample))
                yield plan
                probe.module.eval()


def _state(probe: Probe) -> list[str]:
    read = [name for name in probe.state if name in probe.trace.read]
    return sorted(read, key=lambda name: -probe.state[name].numel())


def _schedule(trace: Trace) -> list[float]:
    """The inverse temperature of each iteration: the factor just ahead of its sigmoid."""
    return [
        float(f"{before.arguments[0]:.12g}") if before.name == "mul" and before.arguments else 1.0
        for before, step in zip(trace.steps, trace.steps[1:], strict=False)
        if step.name == "sigmoid"
    ]


def _geometries(
    capsules: Capsules, weights: int, parents: int, returned: set[int]
) -> Iterator[tuple[tuple[int, ...], int, bool, dict[str, Any], tuple[int, int] | None]]:
    """Each window that fits the number of weights and the size of the outputs."""
    height, width, types, size = capsules.shape
    matrices = (types, parents, size, size)
    kernel = math.isqrt(weights // math.prod(matrices))
    if kernel**2 * math.prod(matrices) != weights:
        return
    outputs = [parents * numbers for numbers in (1, size**2, size**2 + 1)]
    if kernel == 1 and returned.intersection(outputs):
        yield matrices, 1, True, {}, None
        yield matrices, 1, False, {}, None
    for padding, stride in product(range(kernel), range(1, 5)):
        down, across = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
        positions = max(down, 0) * max(across, 0)
        if any(positions * n in returned for n in outputs) and (positions > 1 or stride == 1):
            window = {"stride": stride, "padding": padding, "compete": "window"}
            yield (kernel, kernel, *matrices), positions, False, window, None
            if positions > 1 and kernel > 1:
                yield (kernel, kernel, *matrices), positions, False, {}, (stride, padding)

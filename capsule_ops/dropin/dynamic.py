"""The plan for dynamic routing and its batch-mean variant."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .plan import Key, Operand, Tensors, spell, spell_call

# What a further tensor may be, as (the keyword that takes it, what is done to it first).
ROLES = {
    "bias": ("bias", ""),
    "logits": ("logits", ""),
    "vote bias": ("", ""),
    "activation": ("activation", ""),
    "activation where set": ("activation", " != 0"),
    "activation where unset": ("activation", " == 0"),
    "mask": ("mask", " != 0"),
    "inverted mask": ("mask", " == 0"),
    "input scale": ("", ""),
}
_QUIRKS = {
    ("softmax_over", "children"): "its softmax runs over the children; the paper's is over parents",
    ("detach_votes", True): "its votes carry a gradient only in the last iteration",
    ("accumulate", False): "each agreement replaces the logits, where the paper adds to them",
    ("squash_over", "element"): "it squashes each number alone, not each capsule",
    ("squash_over", "parents"): "its squash takes the norm across capsules, not within each",
    ("squash_offset", 0.0): "its capsules all have length 1",
    ("iterations", 1): "with one iteration, no agreement is ever used",
}


@dataclass(frozen=True)
class LastSquash:
    """A squash with epsilons where the fused one has none. They matter in short capsules."""

    axis: int | None  # of the norm; None squashes each number alone
    offset: float
    on_square: float = 0.0
    in_root: float = 0.0
    on_norm: float = 0.0  # where it divides
    on_divisor: float = 0.0
    on_every_norm: float = 0.0

    def apply(self, s: Tensor) -> Tensor:
        s = s if s.dtype == torch.float64 else s.float()
        alone = self.axis is None
        norm = s.abs() if alone else torch.linalg.vector_norm(s, dim=self.axis, keepdim=True)
        norm = norm + self.on_every_norm
        q = norm * norm + self.on_square
        if self.on_square or self.in_root:
            norm = (q + self.in_root).sqrt()
        divisor = (self.offset + q) * (norm + self.on_norm) + self.on_divisor
        return s * (q / divisor.clamp_min(torch.finfo(s.dtype).tiny ** 0.5))


@dataclass(frozen=True)
class DynamicPlan:
    sizes: dict[str, int]  # g (positions routed apart), i, j, k, d; t by w distinct matrices
    u: Operand  # children [N, (G,) I, K], or without a weight the votes [N, (G,) I, J, D]
    weight: Operand | None
    scaled: dict[Key, float]  # the tensors that set the votes' size, and what brings it to 1
    window: tuple[Any, ...] | None = None  # the arguments of an unfold that comes first
    extras: dict[str, Operand] = field(default_factory=dict)  # by role
    options: dict[str, Any] = field(default_factory=dict)  # of the fused function
    batch_mean: bool = False
    squash_input: bool = False
    last_squash: LastSquash | None = None
    length_eps: float = 0.0
    across_positions: bool = False  # a child is shared among the parents of every position

    @property
    def keys(self) -> tuple[Key, ...]:
        operands = [self.u, self.weight, *self.extras.values()]
        return tuple([key for x in operands if x is not None for key in x.keys])

    @property
    def votes_per_row(self) -> int:
        return math.prod(self.sizes[c] for c in "gijd")

    @property
    def faint(self) -> float:
        """Gives sums about 0.002 long, as in a CapsNet before training."""
        children, parents, size = (self.sizes[c] for c in "ijd")
        parents *= self.sizes["g"] if self.across_positions else 1
        share = children if self.options.get("softmax_over") == "children" else parents
        return 2e-3 * share / math.sqrt(children * size)

    @property
    def varying_size(self) -> int | None:
        return self.sizes["i"] if self.sizes["t"] == 1 and self.window is None else None

    @property
    def extremes(self) -> dict[str, tuple[Key, float]]:
        return {}

    def condition(self, sample: Tensors, strength: float) -> None:
        for key, factor in self.scaled.items():
            sample[key] *= strength * factor
        for role in self.extras.keys() & {"bias", "vote bias"}:
            for key in self.extras[role].keys:
                sample[key] *= 0.5 * min(strength / (500 * self.faint), strength, 1)

    def results(self, tensors: Tensors, rows: int, wanted: Collection[str] | None) -> dict:
        if self.window is not None:
            key = self.u.keys[0]
            tensors = {**tensors, key: F.unfold(tensors[key], *self.window)}
        u = self.u.read(tensors, rows)
        weight = None if self.weight is None else self.weight.read(tensors, rows)
        if self.squash_input:
            u = functional.squash(u)
        options = dict(self.options)
        for role, operand in self.extras.items():
            x, (keyword, test) = operand.read(tensors, rows), ROLES[role]
            if test:
                x = x != 0 if test == " != 0" else x == 0
            if role == "bias":
                options[role] = x.expand(self.sizes["j"], self.sizes["d"])
            elif keyword:
                options[keyword] = x.to(u.dtype) if keyword == "activation" else x
            elif role == "input scale":
                u = u * x.to(u.dtype)[(..., *[None] * (u.dim() - x.dim()))]
            elif weight is not None:  # a bias on the votes is one more row of the matrix
                u = F.pad(u, (0, 1), value=1.0)
                weight = torch.cat([weight, x.expand_as(weight[:, :, :1])], 2)
        if self.last_squash is not None:
            options["squash_output"] = False

        results = {}
        if weight is not None and (wanted is None or "votes" in wanted):
            results["votes"] = functional.vector_votes(u, weight)
        if self.batch_mean and weight is not None:
            v = functional.batch_mean_routing(u, weight, **options)
        elif self.across_positions:
            if "bias" in options:
                options["bias"] = options["bias"].repeat(self.sizes["g"], 1)
            v = functional.dynamic_routing(u.transpose(1, 2).flatten(2, 3), None, **options)
            v = v.unflatten(1, (self.sizes["g"], -1))
        elif wanted is None or "couplings" in wanted:
            v, c = functional.dynamic_routing(u, weight, return_couplings=True, **options)
            results["couplings"] = c
        else:
            v = functional.dynamic_routing(u, weight, **options)
        results["capsules"] = v = v if self.last_squash is None else self.last_squash.apply(v)
        if wanted is None or "lengths" in wanted:
            length = torch.linalg.vector_norm(v, dim=-1)
            results["lengths"] = (length**2 + self.length_eps).sqrt() if self.length_eps else length
        return results

    def summary(self) -> str:
        size = self.sizes
        rule = "batch-mean routing" if self.batch_mean else "dynamic routing"
        votes = f"size {size['k']} to" if self.weight else "given votes of size"
        where = f" at {size['g']} positions" if size["g"] > 1 else ""
        return (
            f"{rule}{where}, {size['i']} children to {size['j']} parents, {votes} {size['d']}, "
            f"{self.options['iterations']} iterations"
        )

    def quirks(self) -> list[str]:
        return list(self._quirks())

    def _quirks(self) -> Iterator[str]:
        if self.batch_mean:
            yield "it averages agreement over the batch, so a sample's result depends on its batch"
        yield from (_QUIRKS[option] for option in self.options.items() if option in _QUIRKS)
        over_children = self.options.get("softmax_over") == "children"
        if self.across_positions:
            yield "its softmax runs over the parents of all positions together"
        elif self.sizes["j"] == 1 and not (over_children or self.options.get("leaky")):
            yield "with one parent every coupling is 1, so it does not route"
        if over_children and any(role.startswith("activation") for role in self.extras):
            yield "its mask comes after the softmax, so padded children still take a share"
        if self.last_squash is not None:
            yield "its last squash has epsilons that the direct call lacks; the swap keeps them"

    def call(self) -> str:
        u, size = self.u.code(), self.sizes
        if self.window is not None:
            u = self.u.view.code(f"F.unfold({spell(self.u.keys[0])}, {str(self.window)[1:]}")
        if self.squash_input:
            u = f"capsule_ops.squash({u})"
        if self.across_positions:
            u += ".transpose(1, 2).flatten(2, 3)"
        weight = "None" if self.weight is None else self.weight.code()
        keywords = []
        for role, operand in self.extras.items():
            keyword, test = ROLES[role]
            code = operand.code() + test
            if role == "bias":
                code += f".expand({size['j']}, {size['d']})"
                code += f".repeat({size['g']}, 1)" if self.across_positions else ""
            if keyword:
                cast = keyword == "activation"
                keywords.append(f"{keyword}=({code}).float()" if cast else f"{keyword}={code}")
            elif role == "input scale":
                u = f"{u} * {code}[..., None{'' if self.weight else ', None'}]"
            else:
                code += f".expand({size['t']}, {size['w']}, 1, {size['d']})"
                u, weight = f"F.pad({u}, (0, 1), value=1)", f"torch.cat([{weight}, {code}], 2)"
        function = "batch_mean_routing" if self.batch_mean else "dynamic_routing"
        return spell_call(function, [u, weight, *keywords], self.options)

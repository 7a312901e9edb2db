"""What a workload is: its inputs, our call, its baselines and its arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import capsule_ops
from capsule_ops import nn, reference

from .baselines import dynamic, em

Inputs = dict[str, Tensor]
Form = Callable[..., Any]  # takes the inputs as keywords

ITERATIONS = 3
BATCHED = ("u", "x", "pose", "activation", "mask", "logits")  # inputs whose first axis is the batch


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    batch: int
    cpu_batch: int | None = None  # smaller, where the baselines would take minutes or not fit
    modes: tuple[str, ...] = ("train",)
    # The forms that can win on a CPU. "name/8" runs the batch in slices of 8.
    eager: tuple[str, ...]
    compiled: tuple[str, ...]
    typical: str = "broadcast"

    @property
    def usual_mode(self) -> str:
        return "train" if "train" in self.modes else self.modes[0]

    def interfaces(self) -> tuple[str, ...]:
        """Those besides the function: "layer" and "accelerate"."""
        return ()

    def layer(self) -> nn.CapsuleModule:
        """A layer whose parameters have the inputs' names, and which takes the other inputs."""
        raise NotImplementedError

    def inputs(self, batch: int) -> Inputs:
        """Random float32 inputs on the CPU, with weights large enough to route."""
        raise NotImplementedError

    def ours(self, inputs: Inputs, plain: bool = False) -> Callable[[], Any]:
        """Our call on these inputs; with `plain`, the reference's."""
        raise NotImplementedError

    def forms(self) -> dict[str, Form]:
        """Every baseline that can compute this workload."""
        raise NotImplementedError

    def votes(self) -> int:
        """The numbers in one sample's votes."""
        raise NotImplementedError

    def multiply_adds(self) -> int:
        """For one sample, in a forward pass that makes each vote once."""
        raise NotImplementedError


def _named(*functions: Callable, call: Callable = partial, **options: Any) -> dict[str, Form]:
    return {function.__name__: call(function, **options) for function in functions}


@dataclass(frozen=True, kw_only=True)
class Dense(Workload):
    """`dynamic_routing` from children and weights."""

    sizes: tuple[int, int, int, int]  # I, J, K, D
    options: dict[str, Any] = field(default_factory=dict)
    masked: bool = False
    one_matrix: bool = False  # and given logits
    eager: tuple[str, ...] = ("bmm", "no_votes")
    compiled: tuple[str, ...] = ("bmm", "no_votes")

    def interfaces(self) -> tuple[str, ...]:
        # `accelerate` runs typical code many times, and that copies the weights for every row.
        return ("layer",) if math.prod(self.sizes) > 2**22 else ("layer", "accelerate")

    def layer(self) -> nn.CapsuleModule:
        I, J, K, D = self.sizes
        shared: dict[str, Any] = {"in_types": 1, "share_parents": True} if self.one_matrix else {}
        return nn.DenseCapsules(I, K, J, D, **shared, **self.options)

    def inputs(self, batch: int) -> Inputs:
        I, J, K, D = self.sizes
        inputs = {"u": reference.squash(torch.randn(batch, I, K))}
        if self.one_matrix:
            inputs["weight"] = torch.randn(1, 1, K, D) / math.sqrt(K)
            inputs["logits"] = torch.randn(batch, I, J)
        else:
            inputs["weight"] = self.layer().get_parameter("weight").detach()
        if self.masked:
            inputs["mask"] = torch.arange(I) <= torch.randint(I, (batch, 1))
        return inputs

    def ours(self, inputs: Inputs, plain: bool = False) -> Callable[[], Any]:
        return partial(
            (reference if plain else capsule_ops).dynamic_routing, **inputs, **self.options
        )

    def forms(self) -> dict[str, Form]:
        if self.one_matrix:
            return _named(dynamic.broadcast, dynamic.child_space, **self.options)
        forms = dynamic.einsum, dynamic.rows_last, dynamic.bmm, dynamic.no_votes
        return _named(dynamic.broadcast, *forms, **self.options)

    def votes(self) -> int:
        I, J, _, D = self.sizes
        return I * J * D

    def multiply_adds(self) -> int:
        I, J, K, D = self.sizes
        passes = 2 * ITERATIONS - 1  # sums and agreements
        if self.one_matrix:
            return passes * J * K * (I + D)
        return self.votes() * (K + passes)


@dataclass(frozen=True, kw_only=True)
class GivenVotes(Workload):
    """`dynamic_routing` on votes that a convolution left as [batch, I, J, D, positions]."""

    sizes: tuple[int, int, int, int]  # I, J, D, positions
    options: dict[str, Any] = field(default_factory=dict)
    bias: bool = False
    typical: str = "channels_first"
    eager: tuple[str, ...] = ("channels_first/1",)
    compiled: tuple[str, ...] = ("channels_first/1",)

    def inputs(self, batch: int) -> Inputs:
        inputs = {"u": torch.randn(batch, *self.sizes) / 2}
        return inputs | {"bias": torch.randn(self.sizes[1:3]) / 10} if self.bias else inputs

    def ours(self, inputs: Inputs, plain: bool = False) -> Callable[[], Any]:
        route = partial((reference if plain else capsule_ops).dynamic_routing, **self.options)
        return lambda: route(inputs["u"].movedim(-1, 1), bias=inputs.get("bias"))

    def forms(self) -> dict[str, Form]:
        return _named(dynamic.channels_first, **self.options)

    def votes(self) -> int:
        return math.prod(self.sizes)

    def multiply_adds(self) -> int:
        return self.votes() * (2 * ITERATIONS - 1)


@dataclass(frozen=True, kw_only=True)
class Matrix(Workload):
    """A matrix-capsule layer on a square map of 4×4 poses; with no `kernel`, the class layer."""

    side: int
    types: int
    parents: int
    kernel: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # stride and compete
    eager: tuple[str, ...] = ("parents_last/1",)
    compiled: tuple[str, ...] = ("parents_last/1",)

    def interfaces(self) -> tuple[str, ...]:
        # The public families that `accelerate` knows share a child within each window alone.
        return ("layer", "accelerate") if self.options.get("compete") == "window" else ("layer",)

    def layer(self) -> nn.CapsuleModule:
        if self.kernel is None:
            return nn.ClassMatrixCapsules(self.types, self.parents)
        return nn.ConvMatrixCapsules(self.types, self.parents, self.kernel, **self.options)

    def inputs(self, batch: int) -> Inputs:
        shape = batch, self.side, self.side, self.types
        parameters = {name: torch.randn_like(p) / 2 for name, p in self.layer().named_parameters()}
        return {"pose": torch.randn(*shape, 4, 4), "activation": torch.rand(shape), **parameters}

    def ours(self, inputs: Inputs, plain: bool = False) -> Callable[[], Any]:
        ops = reference if plain else capsule_ops
        if self.kernel is not None:
            return partial(ops.em_routing_conv2d, **inputs, **self.options)
        layer = nn.ClassMatrixCapsules(self.types, self.parents).to(inputs["pose"])
        added = layer.coordinates(self.side, self.side).flatten(0, 1)
        route = partial(
            ops.em_routing, **inputs, coordinates=added.repeat_interleave(self.types, 0)
        )
        return lambda: route(
            pose=inputs["pose"].flatten(1, 3), activation=inputs["activation"].flatten(1)
        )

    def forms(self) -> dict[str, Form]:
        route = partial(partial, em.classes if self.kernel is None else em.convolutional)
        forms = em.parents_last, em.products_parents_last, em.products_children_last
        return _named(em.broadcast, *forms, call=route, **self.options)

    def votes(self) -> int:
        if self.kernel is None:
            return self.side**2 * self.types * self.parents * 16
        windows = (self.side - self.kernel) // self.options["stride"] + 1
        return (windows * self.kernel) ** 2 * self.types * self.parents * 16

    def multiply_adds(self) -> int:
        # For each entry: 4 to make it; a mean, a square and a variance an iteration; an E-step.
        return self.votes() * (4 + 3 * ITERATIONS + ITERATIONS - 1)


@dataclass(frozen=True, kw_only=True)
class Primitive(Workload):
    """A stand-alone function, whose speed is that of memory."""

    shapes: dict[str, tuple[int, ...]]  # with no batch axis
    plain: Form
    modes: tuple[str, ...] = ("forward",)
    typical: str = "plain"
    eager: tuple[str, ...] = ()
    compiled: tuple[str, ...] = ("plain",)

    def inputs(self, batch: int) -> Inputs:
        return {
            name: torch.randn((batch, *shape) if name in BATCHED else shape)
            for name, shape in self.shapes.items()
        }

    def ours(self, inputs: Inputs, plain: bool = False) -> Callable[[], Any]:
        function = getattr(reference if plain else capsule_ops, self.name.replace("-", "_"))
        return partial(function, **inputs)

    def forms(self) -> dict[str, Form]:
        return {"plain": self.plain}

    def votes(self) -> int:
        children, *weight = self.shapes.values()
        _, J, K, D = weight[0] if weight else (1, 1, 1, 1)
        return math.prod(children) // K * J * D

    def multiply_adds(self) -> int:
        return self.votes() * (self.shapes["weight"][2] if "weight" in self.shapes else 2)

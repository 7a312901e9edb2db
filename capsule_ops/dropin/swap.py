"""Runs a proven plan in place of a layer's `forward`, for the calls that the proof covers.

The layer's class becomes a subclass that overrides `forward` alone. Its parameters, attributes and
hooks stay where they are, and any shallow or deep copy routes with its own weights.
"""

import functools
import pickle
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .facts import Fact, is_plain
from .layout import ROWS
from .plan import Plan, fetch, gather
from .results import Output
from .tree import Skeleton, flatten, unflatten

ANY = -1  # in a shape, any number of children from 2 up
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# Raise it with any change to the classes that a Swap holds, or to what their fields mean.
FORMAT = 2

Setting = tuple[Any, ...]


def setting(tensors: list[Tensor]) -> Setting:
    """The dtypes of a call, and the autocast that it runs under."""
    kind = tensors[0].device.type
    lowered = kind != "meta" and torch.is_autocast_enabled(kind)
    autocast = (kind, torch.get_autocast_dtype(kind)) if lowered else None
    return autocast, *[x.dtype for x in tensors]


@dataclass(frozen=True)
class Argument:
    shape: tuple[int, ...] | None  # None if it is no tensor
    value: Any = None


@dataclass(frozen=True)
class Route:
    """A proven plan, and the calls that it was proven for."""

    plan: Plan
    call: Skeleton
    arguments: tuple[Argument, ...]
    rows: tuple[int, int | None]  # the smallest batch, and the largest if there is one
    state: tuple[tuple[str, tuple[int, ...]], ...]  # names and shapes
    returned: Skeleton
    outputs: tuple[Output, ...]
    dtypes: dict[Setting, tuple[torch.dtype | None, ...]]  # of the outputs
    difference: float

    def admit(self, layer: nn.Module, call: Skeleton, values: list[Any]) -> tuple[int, Any] | None:
        """The batch size and the outputs' dtypes, if the proof covers this call."""
        if call != self.call:
            return None
        tensors, rows, children = [], [], []
        for place, argument in enumerate(self.arguments):
            x = values[place]
            if argument.shape is None:
                if not is_plain(x) or x != argument.value:
                    return None
                continue
            if not isinstance(x, Tensor) or x.dim() != len(argument.shape):
                return None
            for axis, size in enumerate(argument.shape):
                if size == ROWS:
                    rows.append(x.shape[axis])
                elif size == ANY:
                    children.append(x.shape[axis])
                elif size != x.shape[axis]:
                    return None
            tensors.append(x)
        for name, shape in self.state:
            x = fetch(layer, name)
            if not isinstance(x, Tensor) or x.shape != shape:
                return None
            tensors.append(x)
        fewest, most = self.rows
        if any(n != rows[0] for n in rows) or rows[0] < fewest or (most and rows[0] > most):
            return None
        if any(n != children[0] or n < 2 for n in children):
            return None
        if any(x.device != tensors[0].device for x in tensors):
            return None
        dtypes = self.dtypes.get(setting(tensors))
        return None if dtypes is None else (rows[0], dtypes)

    def run(self, layer: nn.Module, values: list[Any], rows: int, dtypes: Any) -> Any:
        wanted = [output.result or "" for output in self.outputs]
        results = self.plan.results(gather(layer, values, self.plan.keys), rows, wanted)
        leaves = [output.build(results, rows, dtypes[n]) for n, output in enumerate(self.outputs)]
        returned, stored = unflatten(self.returned, iter(leaves))
        for name, value in stored.items():
            setattr(layer, name, value)
        return returned


@dataclass(frozen=True)
class Swap:
    routes: tuple[Route, ...] = ()
    facts: tuple[Fact, ...] = ()
    inner: tuple[str, ...] = ()  # the submodules that the routes bypass

    def broken_fact(self, layer: nn.Module) -> Fact | None:
        for fact in self.facts:
            if not fact.holds(layer):
                return fact
        return None

    def hooked(self, layer: nn.Module) -> str | None:
        """A bypassed submodule whose hooks would miss the call."""
        for name in self.inner:
            child = fetch(layer, name)
            for hooks in HOOKS:
                if getattr(child, hooks) or getattr(torch_module, "_global" + hooks):
                    return name
        return None

    def __deepcopy__(self, memo: dict) -> "Swap":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Nested as bytes, so that a version with other classes can still open the model.
        return load_swap, (FORMAT, pickle.dumps((self.routes, self.facts, self.inner)))


def load_swap(version: int, content: bytes) -> Swap:
    """Saved models name this function and `load_layer`: neither may move."""
    if version == FORMAT:
        return Swap(*pickle.loads(content))
    warnings.warn(
        "this model was accelerated by another version of capsule_ops, and runs its original code; "
        "call capsule_ops.accelerate on it again",
        stacklevel=2,
    )
    return Swap()


def load_layer(original: type) -> nn.Module:
    return object.__new__(_subclass(original))


def swap_of(layer: nn.Module) -> Swap | None:
    return vars(layer).get("_capsule_swap")


def install(layer: nn.Module, swap: Swap) -> None:
    unswap(layer)
    original: Any = type(layer)
    layer.__class__ = _subclass(original)
    vars(layer)["_capsule_swap"] = swap


def unswap(layer: nn.Module) -> None:
    if vars(layer).pop("_capsule_swap", None) is not None:
        layer.__class__ = vars(type(layer)).get("_capsule_original", type(layer))


def restore(model: nn.Module) -> None:
    """Gives every layer of the model its original code back."""
    for layer in model.modules():
        unswap(layer)


@functools.cache
def _subclass(original: Any) -> type:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        swap = getattr(self, "_capsule_swap", None)
        if swap is not None and not torch.jit.is_tracing():
            values: list[Any] = []
            call = flatten((args, kwargs), values)
            broken = swap.broken_fact(self)
            if broken is None and swap.hooked(self) is None:
                for route in swap.routes:
                    admitted = route.admit(self, call, values)
                    if admitted is not None:
                        return route.run(self, values, *admitted)
            if broken is not None and not torch.compiler.is_compiling():
                warnings.warn(
                    f"{broken} has changed since {original.__name__} was accelerated, so it runs "
                    "its original code; call capsule_ops.accelerate again",
                    stacklevel=2,
                )
        return original.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return load_layer, (original,), *object.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {"forward": forward, "__reduce_ex__": reduce, "_capsule_original": original}
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original)(original.__name__, (original,), members | names)

"""What a family of layers proposes: a fused call, and where its operands come from."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .layout import View


class Refusal(Exception):
    """Why a layer keeps its own code, in words for the report."""


@dataclass(frozen=True)
class Made:
    """What a submodule returns for an argument of the layer: the children, or their votes."""

    child: str
    argument: int
    shape: tuple[int, ...] | None  # the argument is reshaped to this first


# The place of an argument among the call's leaves, or the dotted name of a tensor of the layer.
Key = int | str | Made
Tensors = dict[Key, Tensor]


class Plan(Protocol):
    """Holds plain data only, since it is copied and saved with the model."""

    @property
    def keys(self) -> tuple[Key, ...]:
        """The tensors that `results` reads."""

    @property
    def votes_per_row(self) -> int:
        """How many numbers one sample's votes hold: the cost of a trial."""

    @property
    def faint(self) -> float:
        """A strength at which the layer's epsilons show."""

    @property
    def varying_size(self) -> int | None:
        """The number of children, if the plan would serve for any other number too."""

    @property
    def extremes(self) -> dict[str, tuple[Key, float]]:
        """Further trials, by their description: a tensor, and a number to add to it."""

    def results(self, tensors: Tensors, rows: int, wanted: Collection[str] | None) -> dict:
        """Tensors that the layer may return, by name: the wanted ones, or all for None."""

    def condition(self, sample: Tensors, strength: float) -> None:
        """Rescales standard normal draws so that the votes have about this deviation."""

    def summary(self) -> str: ...

    def quirks(self) -> list[str]: ...

    def call(self) -> str:
        """The direct call that does the same."""


@dataclass(frozen=True)
class Operand:
    """One tensor, or a stack of several, in the layout that the fused function takes."""

    keys: tuple[Key, ...]
    view: View

    def read(self, tensors: Tensors, rows: int) -> Tensor:
        parts = [tensors[key] for key in self.keys]
        return self.view.apply(parts[0] if len(parts) == 1 else torch.stack(parts), rows)

    def code(self) -> str:
        first, last = spell(self.keys[0]), spell(self.keys[-1])
        return self.view.code(first if first == last else f"torch.stack([{first}, ..., {last}])")


def fetch(module: nn.Module, name: str) -> Any:
    value: Any = module
    for part in name.split("."):
        value = getattr(value, part)
    return value


def gather(module: nn.Module, values: Sequence[Any], keys: Iterable[Key]) -> Tensors:
    tensors: Tensors = {}
    for key in keys:
        if isinstance(key, int):
            tensors[key] = values[key]
        elif isinstance(key, str):
            tensors[key] = fetch(module, key)
        else:
            x = values[key.argument]
            tensors[key] = fetch(module, key.child)(x.reshape(key.shape) if key.shape else x)
    return tensors


def spell(key: Key) -> str:
    """The key as it would be written inside `forward(self, x, x1, ...)`."""
    if isinstance(key, int):
        return f"x{key or ''}"
    if isinstance(key, str):
        return "self" + "".join(f"[{p}]" if p.isdigit() else f".{p}" for p in key.split("."))
    argument = spell(key.argument) + (f".reshape{key.shape}" if key.shape else "")
    return f"{spell(key.child)}({argument})"


def spell_call(function: str, arguments: Iterable[str], options: dict[str, Any]) -> str:
    keywords = [f"{name}={value!r}" for name, value in options.items()]
    return f"capsule_ops.{function}({', '.join([*arguments, *keywords])})"

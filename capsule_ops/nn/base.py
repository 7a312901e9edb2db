"""What every layer shares: the switch to the reference, its printed form, and argument checks."""

import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _checks, functional, reference

Size = int | Sequence[int]
Device = torch.device | str | int | None
Model = TypeVar("Model", bound=nn.Module)


class CapsuleModule(nn.Module):
    """A module that calls the fused functions, or their plain twins where `reference` is True.

    Each constructor argument is kept as an attribute of the same name.
    """

    reference: bool = False

    @property
    def ops(self) -> ModuleType:
        """The module whose functions this layer calls."""
        return reference if self.reference else functional

    def options(self, names: Sequence[str]) -> dict[str, Any]:
        """Attributes as keyword arguments. They are read at each call, so users may change them."""
        return {name: getattr(self, name) for name in names}

    def check_input(self, name: str, x: Tensor, *axes: int | str) -> None:
        """Require a shape. An int is a size, a str any size, and a first "..." any leading axes."""
        if isinstance(x, torch.fx.Proxy):  # symbolic tracing has no shapes to compare
            return
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{type(self).__name__}: {name} must be a tensor, got {type(x).__name__}"
            )
        open_ended = axes[0] == "..."
        last = axes[1:] if open_ended else axes
        fits = x.dim() >= len(last) if open_ended else x.dim() == len(last)
        if not fits or any(
            isinstance(want, int) and want != got
            for want, got in zip(last, x.shape[-len(last) :], strict=True)
        ):
            raise ValueError(
                f"{type(self).__name__}: {name} must have shape [{', '.join(map(str, axes))}], "
                f"got {list(x.shape)}"
            )

    def extra_repr(self) -> str:
        """The required arguments, and those that differ from their defaults."""
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(__package__))
        shown = []
        for name, argument in inspect.signature(ours).parameters.items():
            if name in ("device", "dtype") or not hasattr(self, name):
                continue
            value = getattr(self, name)
            if name == "bias" and not isinstance(value, bool):
                value = value is not None
            if argument.default is argument.empty:
                shown.append(repr(value))
            elif not _is_default(value, argument.default):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown + ["reference=True"] * self.reference)


def _is_default(value: Any, default: Any) -> bool:
    values = value if isinstance(value, tuple) else (value,)  # stride (1, 1) is stride 1
    return all(not isinstance(v, Tensor) and v == default for v in values)


def use_reference(model: Model, enabled: bool = True) -> Model:
    """Make every capsule layer and loss in `model` call `capsule_ops.reference`; return `model`.

    `use_reference(model, False)` goes back to the fused functions.
    """
    for module in model.modules():
        if isinstance(module, CapsuleModule):
            module.reference = enabled
    return model


def count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int of at least `least`."""
    _checks.integer(name, value, least)
    return int(value)


def counts(name: str, value: Size, axes: int, least: int = 1) -> tuple[int, ...]:
    """One int for each axis, from a number or a sequence."""
    values = value if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ValueError(f"{name} must be an integer or {axes} of them, got {value!r}")
    return tuple(count(name, v, least) for v in values)


def choice(name: str, value: str, *allowed: str) -> str:
    """`value`, if it is among `allowed`."""
    _checks.choice(name, value, *allowed)
    return value


def parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    """A contiguous parameter for `reset_parameters` to fill."""
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

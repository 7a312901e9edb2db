"""Runs a copy of the model on the example, and keeps the calls that may be routing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .isolate import replica
from .tree import Skeleton, flatten, unflatten

MOST_CALLS = 4  # different calls of one layer that get examined


@dataclass
class Call:
    skeleton: Skeleton  # of (args, kwargs)
    values: list[Any]

    def outline(self) -> tuple[Any, ...]:
        leaves = [(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in self.values]
        return self.skeleton, leaves


class _Softmaxes(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "") in ("softmax", "log_softmax", "exp", "exp_")
        return func(*args, **(kwargs or {}))


def record(model: nn.Module, names: list[str], args: Any, kwargs: Any) -> dict[str, list[Call]]:
    """For each named module that ran, its different calls in which it took a softmax."""
    try:
        return _record(replica(model), names, args, kwargs)
    except Exception:
        # Hooks are left out at first, so that they see no extra call. Some models need theirs.
        return _record(replica(model, hooks=True), names, args, kwargs)


def _record(model: nn.Module, names: list[str], args: Any, kwargs: Any) -> dict[str, list[Call]]:
    calls: dict[str, list[Call]] = {}
    softmaxes = _Softmaxes()

    def watched(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            call, before = _copied(args, kwargs), softmaxes.count
            result = forward(*args, **kwargs)
            kept = calls.setdefault(name, [])
            new = all(call.outline() != other.outline() for other in kept)
            if softmaxes.count > before and new and len(kept) < MOST_CALLS:
                kept.append(call)
            return result

        return run

    for name in names:
        module = model.get_submodule(name)
        vars(module)["forward"] = watched(name, module.forward)
    example = _copied(args, kwargs)
    args, kwargs = unflatten(example.skeleton, iter(example.values))
    with torch.no_grad(), softmaxes:
        model(*args, **kwargs)
    return calls


def _copied(args: Any, kwargs: Any) -> Call:
    values: list[Any] = []
    skeleton = flatten((args, kwargs), values)
    return Call(skeleton, [x.detach().clone() if isinstance(x, Tensor) else x for x in values])

"""Typical code as the layers that `accelerate` finds in a user's model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

import capsule_ops

from .workloads import BATCHED, Form, Inputs, Matrix, Workload


class _Layer(nn.Module):
    """Holds the inputs that have no batch axis, and takes the others."""

    def __init__(self, form: Form, inputs: Inputs) -> None:
        super().__init__()
        self.form = form
        for name, x in inputs.items():
            if name not in BATCHED:
                setattr(self, name, x)

    def forward(self, **batched: Tensor) -> Any:
        return self.form(**batched, **dict(self.named_parameters()))


class _Planes(_Layer):
    """An EM layer with its channels first, as one public family has them."""

    def forward(self, **batched: Tensor) -> Any:
        pose, activation = (batched[name].movedim(1, -1) for name in ("pose", "activation"))
        parents = super().forward(pose=pose.unflatten(-1, (-1, 4, 4)), activation=activation)
        return _as_planes(*parents)


def _as_planes(pose: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
    return pose.flatten(3).movedim(-1, 1), activation.movedim(-1, 1)


def _swapped(layer: _Layer, batched: Inputs) -> _Layer:
    report = capsule_ops.accelerate(layer, **{name: x[:2].detach() for name, x in batched.items()})
    assert report.replaced, f"accelerate swapped nothing:\n{report}"
    return layer


def accelerated(workload: Workload, inputs: Inputs) -> Callable[[], Any]:
    """The forward pass of the workload's typical code, after the swap."""
    form = workload.forms()[workload.typical]
    batched = {name: x for name, x in inputs.items() if name in BATCHED}
    if not isinstance(workload, Matrix):
        return partial(_swapped(_Layer(form, inputs), batched), **batched)

    def planes() -> Inputs:
        return dict(zip(("pose", "activation"), _as_planes(**batched), strict=True))

    # Public code takes the log of a sigmoid in two steps.
    form = partial(form, log_sigmoid=lambda x: x.sigmoid().log())
    layer = _swapped(_Planes(form, inputs), planes())

    def call() -> tuple[Tensor, Tensor]:
        pose, activation = (x.movedim(1, -1) for x in layer(**planes()))
        return pose.unflatten(-1, (-1, 4, 4)), activation

    return call

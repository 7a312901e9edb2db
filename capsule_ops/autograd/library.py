"""Registers a kernel as a torch op."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("capsule_ops", "DEF")


def register(schema: str, function: Any, kernel: Callable, fake: Callable) -> Callable:
    """Defines the op, with the derivative of the autograd Function `function`."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for device in "CPU", "CUDA":
        _LIBRARY.impl(name, kernel, device)
    op = getattr(torch.ops.capsule_ops, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_autograd(
        op, function.backward, setup_context=function.setup_context, lib=_LIBRARY
    )
    return op

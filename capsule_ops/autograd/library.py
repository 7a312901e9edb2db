"""Registers a kernel as a torch op."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels.backends import needs_dispatcher

_LIBRARY = torch.library.Library("capsule_ops", "DEF")


def _with_empties(kernel: Callable) -> Callable:
    def op(*arguments: Any) -> Any:
        results = kernel(*arguments)
        if isinstance(results, torch.Tensor):
            return results
        like = next(x for x in arguments if isinstance(x, torch.Tensor))
        return tuple(like.new_empty(0) if x is None else x for x in results)

    return op


def register(schema: str, function: Any, kernel: Callable, fake: Callable) -> Callable:
    """Defines the op, with the derivative of the autograd Function `function`.

    The result calls that op wherever something traces or transforms the call. Otherwise it goes
    straight to the kernel, which saves a small layer a quarter of its time. Where the kernel
    returns None among its results, the op has an empty tensor.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for device in "CPU", "CUDA":
        _LIBRARY.impl(name, _with_empties(kernel), device)
    op = getattr(torch.ops.capsule_ops, name).default
    torch.library.register_fake(op, _with_empties(fake), lib=_LIBRARY)
    torch.library.register_autograd(
        op, function.backward, setup_context=function.setup_context, lib=_LIBRARY
    )

    # With a `setup_context` of its own, `apply` would inspect the signature on every call.
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = kernel(*arguments)
        function.setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    direct: Any = type(function.__name__, (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if needs_dispatcher(tensors):
            return op(*arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return direct.apply(*arguments)
        return kernel(*arguments)

    return call

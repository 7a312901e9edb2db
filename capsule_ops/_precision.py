"""Which dtype a call computes in, and which it returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def autocasting(like: Tensor) -> bool:
    kind = like.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def no_autocast(like: Tensor) -> AbstractContextManager:
    """Routing sums thousands of votes, so autocast must not lower its products."""
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else nullcontext()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(dtype: torch.dtype, *tensors: Tensor | None) -> list:
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]


def saturate_float16(gradient: Tensor) -> Tensor:
    """Clamps finite values to float16's range; infinities pass, so loss scalers still see them.

    EM routing divides by `mass + eps`, so the true derivative at a parent with no mass is of the
    order of 1 / eps, which float16 cannot hold.
    """
    limit = torch.finfo(torch.float16).max
    return torch.where(gradient.isfinite(), gradient.clamp(-limit, limit), gradient)


def widen(dtype: torch.dtype, *tensors: Tensor | None) -> list:
    """Casts to the working dtype of a call that returns `dtype`; float16 gradients saturate."""
    wide = cast(working_dtype(dtype), *tensors)
    for x, y in zip(tensors, wide, strict=True):
        if x is not None and x.dtype == torch.float16:
            _hook(y, saturate_float16)
    return wide


def narrow(dtype: torch.dtype, *tensors: Tensor) -> list:
    """Casts results back. A second derivative passes through this cast too, and saturates."""
    if dtype == torch.float16:
        for x in tensors:
            _hook(x, lambda gradient: _hook(gradient.clone(), saturate_float16))
    return cast(dtype, *tensors)


def _hook(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if x.requires_grad and not torch.compiler.is_compiling():
        x.register_hook(lambda gradient: None if gradient is None else change(gradient))
    return x

"""Calls the stand-alone squash and vote kernels: Triton on a GPU, C++ and BLAS on a CPU."""

import torch
from torch import Tensor

from .._precision import working_dtype
from ..reference import primitives
from . import backends
from .calls import Call, three_axes


def squash(x: Tensor, dim: int, offset: float, eps: float, grad: Tensor | None = None) -> Tensor:
    """The squash of x or, given the gradient of that, the gradient of x."""
    if backends.uses_triton(x):
        from .. import triton_kernels  # Triton is slow to import, and exists only on Linux

        if grad is None:
            return triton_kernels.squash_forward(x, dim, offset, eps)
        return triton_kernels.squash_backward(grad, x, dim, offset, eps)

    dtype, backend = working_dtype(x.dtype), backends.cpu
    result = x.new_empty(x.shape, dtype=dtype)
    call = Call(backend, x.device, dtype)
    for name, tensor in ("x", x), ("grad", grad), ("result", result):
        if tensor is None:
            continue
        if x.dim() > 4:
            outer, inner = x.shape[:dim].numel(), x.shape[dim + 1 :].numel()
            rows = tensor.to(dtype).reshape(outer, x.shape[dim], inner).mT
        else:
            rows = tensor.to(dtype).movedim(dim, -1)
        call.view(name, rows, rows.dim() - 1)
    call.fields.update(
        rows=three_axes(rows.shape[:-1]), size=x.shape[dim], offset=offset, root_eps=eps**0.5
    )
    if x.numel():
        backend.module.squash(backend.target, call.fields, call.allocate)
    return result.to(x.dtype)


def votes(pose: Tensor, weight: Tensor) -> Tensor:
    """[N, I, P, K] and [T, J, K, D] -> contiguous [N, I, J, P, D]."""
    if backends.uses_triton(pose):
        from .. import triton_kernels

        return triton_kernels.votes_forward(pose, weight)

    (N, I, P, K), (T, J, _, D) = pose.shape, weight.shape
    if P > 1:
        return primitives.votes(pose, weight).contiguous()
    # A vector's votes for every parent are one row of a product, which BLAS can write in place.
    result = pose.new_empty(N, I, J, P, D)
    torch.bmm(
        pose.reshape(N * I // T, T, K).transpose(0, 1),
        weight.transpose(1, 2).reshape(T, K, J * D),
        out=result.view(N * I // T, T, J * D).transpose(0, 1),
    )
    return result

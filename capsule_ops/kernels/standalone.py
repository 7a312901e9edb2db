"""Calls the stand-alone squash and vote kernels: Triton on a GPU, C++ on a CPU."""

import math

import torch
from torch import Tensor

from .._precision import working_dtype
from . import backends
from .memory import converted, fresh, packed


def squash(x: Tensor, dim: int, offset: float, eps: float, grad: Tensor | None = None) -> Tensor:
    """The squash of x or, given the gradient of that, the gradient of x."""
    if not backends.uses_triton(x):
        return _squash_on_cpu(x, dim, offset, eps, grad, None)[0]
    from .. import triton_kernels  # Triton is slow to import, and exists only on Linux

    if grad is None:
        return triton_kernels.squash_forward(x, dim, offset, eps)
    return triton_kernels.squash_backward(grad, x, dim, offset, eps)


def squash_tangents(
    x: Tensor, dim: int, offset: float, eps: float, grad: Tensor, tangent: Tensor
) -> list[Tensor]:
    """On a CPU: how the gradient of x, and the squash, change as x moves along `tangent`."""
    return _squash_on_cpu(x, dim, offset, eps, grad, tangent)


def _squash_on_cpu(
    x: Tensor, dim: int, offset: float, eps: float, grad: Tensor | None, tangent: Tensor | None
) -> list[Tensor]:
    backend, dtype, shape = backends.cpu, working_dtype(x.dtype), tuple(x.shape)
    wide = packed(x, dtype)
    grad = None if grad is None else packed(grad, dtype)
    tangent = None if tangent is None else packed(tangent, dtype)
    grad_x = None if grad is None else fresh(torch.empty_like(wide))
    output = fresh(torch.empty_like(wide)) if grad is None or tangent is not None else None
    addresses = [0 if y is None else y.data_ptr() for y in (wide, tangent, grad, grad_x, output)]
    results = [y for y in (grad_x, output) if y is not None]
    if 0 not in shape:
        backend.module.squash(
            backend.target, dtype == torch.float64, backend.worker_count(),
            math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]), offset, eps**0.5,
            *addresses,
        )  # fmt: skip
    return [converted(result, x.dtype) for result in results]


def votes(pose: Tensor, weight: Tensor) -> Tensor:
    """[N, I, P, K] and [T, J, K, D] -> contiguous [N, I, J, P, D]."""
    if backends.uses_triton(pose):
        from .. import triton_kernels

        return triton_kernels.votes_forward(pose, weight)

    backend, dtype = backends.cpu, working_dtype(pose.dtype)
    (N, I, P, K), (T, J, _, D) = pose.shape, weight.shape
    wide, weight = packed(pose, dtype), packed(weight, dtype)
    result = fresh(wide.new_empty((N, I, J, P, D)))
    backend.module.votes(
        backend.target, dtype == torch.float64, backend.worker_count(),
        N, I, T, J, P, K, D, wide.data_ptr(), weight.data_ptr(), result.data_ptr(),
    )  # fmt: skip
    return converted(result, pose.dtype)

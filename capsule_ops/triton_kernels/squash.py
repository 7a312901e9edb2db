"""Squash and its derivative, in one pass over memory."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import block, blocks, launch

# Entries for each program: 16 a thread, so that several 16-byte loads are in flight at once.
TILE = 2048


@triton.jit
def _load(
    vectors: tl.tensor, step: tl.tensor, d: tl.tensor, live: tl.tensor,
    D: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return tl.load(vectors + d * step, live & (d < D), other=0.0).to(WIDE)


@triton.jit
def _kernel(
    out: tl.tensor, x: tl.tensor, grad: tl.tensor, outer: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_d: tl.tensor, x_inner: tl.tensor,
    grad_outer: tl.tensor, grad_d: tl.tensor, grad_inner: tl.tensor,
    D: tl.constexpr, X_DENSE: tl.constexpr, GRAD_DENSE: tl.constexpr,
    OFFSET: tl.constexpr, ROOT_EPS: tl.constexpr, TINY: tl.constexpr,
    BLOCK_OUTER: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_INNER: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The tensors are [outer, D, inner], and out is contiguous. With no grad, the forward pass."""
    program, across = tl.program_id(0), tl.cdiv(inner, BLOCK_INNER)
    o = (program // across).to(tl.int64) * BLOCK_OUTER + tl.arange(0, BLOCK_OUTER)[:, None, None]
    i = (program % across).to(tl.int64) * BLOCK_INNER + tl.arange(0, BLOCK_INNER)[None, None, :]
    d = tl.arange(0, BLOCK_D)[None, :, None].to(tl.int64)
    live = (o < outer) & (i < inner)
    # Triton widens a load only where it can prove the alignment. It learns that from the constant
    # D, but not from a run-time stride of 4 or 8.
    dense = o * D * inner + i
    x += dense if X_DENSE else o * x_outer + i * x_inner
    x_step = inner if X_DENSE else x_d

    # The first BLOCK_D entries stay in registers. The loops are for longer vectors only.
    head = _load(x, x_step, d, live, D, WIDE)
    unit = tl.max(tl.abs(head), 1, keep_dims=True)
    for start in range(BLOCK_D, D, BLOCK_D):
        tail = _load(x, x_step, start + d, live, D, WIDE)
        unit = tl.maximum(unit, tl.max(tl.abs(tail), 1, keep_dims=True))
    # y = x / unit has entries of at most 1, so no square overflows.
    root_eps = tl.full([], ROOT_EPS, WIDE)
    unit = tl.maximum(unit, root_eps)
    unit = tl.where(unit < tl.full([], TINY, WIDE), 1.0, unit)
    head /= unit
    q = tl.sum(head * head, 1, keep_dims=True)
    if grad is not None:
        grad += dense if GRAD_DENSE else o * grad_outer + i * grad_inner
        grad_step = inner if GRAD_DENSE else grad_d
        grad_head = _load(grad, grad_step, d, live, D, WIDE)
        along = tl.sum(grad_head * head, 1, keep_dims=True)
    for start in range(BLOCK_D, D, BLOCK_D):
        tail = _load(x, x_step, start + d, live, D, WIDE) / unit
        q += tl.sum(tail * tail, 1, keep_dims=True)
        if grad is not None:
            grad_tail = _load(grad, grad_step, start + d, live, D, WIDE)
            along += tl.sum(grad_tail * tail, 1, keep_dims=True)

    # squash(x) = y length / norm. Its derivative, applied to g, is of_grad g + of_y y.
    padded = q + (root_eps / unit) * (root_eps / unit)
    inverse_norm = tl.where(padded == 0, 0.0, 1 / tl.sqrt(padded))
    if OFFSET == 0:
        of_y, of_grad, growth = inverse_norm, inverse_norm / unit, 0.0
    else:
        offset = tl.full([], OFFSET, WIDE) / unit
        length = q / (offset / unit + q)
        slope = inverse_norm / (offset + q * unit)  # holds its precision where `length` underflows
        of_y, of_grad, growth = length * inverse_norm, q * slope, 2 * (1 - length) * slope
    if grad is not None:
        of_y = (growth - of_grad * inverse_norm * inverse_norm) * along

    out += dense
    result = of_y * head
    if grad is not None:
        result += of_grad * grad_head
    tl.store(out + d * inner, result, live & (d < D))
    for start in range(BLOCK_D, D, BLOCK_D):
        result = of_y * (_load(x, x_step, start + d, live, D, WIDE) / unit)
        if grad is not None:
            result += of_grad * _load(grad, grad_step, start + d, live, D, WIDE)
        tl.store(out + (start + d) * inner, result, live & (start + d < D))


def _run(x: Tensor, grad: Tensor | None, dim: int, offset: float, eps: float) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return out
    outer, D, inner = shape = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])
    x = x.reshape(shape)  # a copy only where three strides cannot describe it
    grad = None if grad is None else grad.reshape(shape)
    like_grad = x if grad is None else grad
    block_d = block(D, TILE // block(inner, 32))  # leaves room for a coalesced run along inner
    block_inner = block(inner, TILE // block_d)
    block_outer = TILE // (block_d * block_inner)
    launch(
        _kernel, blocks(outer, block_outer) * blocks(inner, block_inner),
        out, x, grad, outer, inner, *x.stride(), *like_grad.stride(),
        D=D, X_DENSE=x.is_contiguous(), GRAD_DENSE=like_grad.is_contiguous(),
        OFFSET=float(offset), ROOT_EPS=math.sqrt(eps),
        TINY=torch.finfo(torch.promote_types(x.dtype, torch.float32)).tiny,
        BLOCK_OUTER=block_outer, BLOCK_D=block_d, BLOCK_INNER=block_inner,
    )  # fmt: skip
    return out


def squash_forward(x: Tensor, dim: int, offset: float, eps: float) -> Tensor:
    """`squash(x, dim)`, contiguous. `dim` is not negative."""
    return _run(x, None, dim, offset, eps)


def squash_backward(grad: Tensor, x: Tensor, dim: int, offset: float, eps: float) -> Tensor:
    """The gradient for x, given `grad` for `squash(x, dim)`; contiguous."""
    return _run(x, grad, dim, offset, eps)

"""Dynamic routing where matrix products beat a kernel."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.settings import CHILDREN, Settings
from ..reference.primitives import softmax
from .lowering import few_rows, route_pairs
from .primitives import squash

# Below this I * K * D, a row's products are too small for BLAS.
_LEAST_WORK = 1024
# On a CPU, child space pays from these entries in a matrix and multiply-adds in the votes.
_LEAST_MATRIX, _LEAST_PRODUCTS = 128, 2**26
# Up to this many numbers in the votes, the 70 calls of a route in child space outweigh its savings.
_FEW_VOTES = 2**17
_SLICE = 2**20  # numbers in the children that a CPU routes in child space at once


def shortcut(
    weight: Tensor, pairs: tuple[int, ...], uniform: bool, settings: Settings
) -> Callable | None:
    """One of the functions below, if it applies. `uniform`: every first coupling is 1 / J."""
    (T, _, K, D), I = weight.shape, pairs[-2]
    if uniform and len(settings.schedule) == 1 and not settings.return_couplings:
        return single_product
    if T > 1 or I == 1 or settings.cosine or I * K * D < _LEAST_WORK:
        return None
    if weight.is_cpu and _cpu_kernel_wins(weight, pairs):
        return None
    # A compiled graph has no such calls, and its batch may be dynamic.
    few = not torch.compiler.is_compiling() and math.prod(pairs) * D <= _FEW_VOTES
    return route_stored_votes if few else route_in_child_space


def _cpu_kernel_wins(weight: Tensor, pairs: tuple[int, ...]) -> bool:
    """For weights that all children share. The bounds were timed on two cores."""
    _, J, K, D = weight.shape
    if pairs[-1] > J:  # it makes a vote that every parent gets only once
        return True
    products = math.prod(pairs) * K * D
    if few_rows(pairs[:-2]):  # it folds them only if it can store their votes
        return products < _LEAST_PRODUCTS // 16
    small = not torch.compiler.is_compiling() and products < _LEAST_PRODUCTS
    return small or K * D < _LEAST_MATRIX


def rows_at_once(u: Tensor) -> int | None:
    """How to slice u's first axis, if at all, so that its five gradients stay in the cache."""
    if torch.compiler.is_compiling() or not u.is_cpu or u.dim() < 3 or u.numel() <= 2 * _SLICE:
        return None
    return max(_SLICE // u[0].numel(), 1)


def route_stored_votes(
    tensors: list, pairs: tuple[int, ...], settings: Settings
) -> tuple[Tensor, Tensor]:
    """For weights that all children share, the votes are one product."""
    u, weight, *rest = tensors
    _, J, K, D = weight.shape
    votes = (u @ weight.transpose(1, 2).reshape(K, J * D)).unflatten(-1, (J, D))
    return route_pairs([votes.expand(*pairs, D), None, *rest], pairs, settings)


def single_product(
    tensors: list, pairs: tuple[int, ...], settings: Settings
) -> tuple[Tensor, None]:
    """One sum with equal couplings is a linear layer."""
    u, weight, activation, _, bias = tensors
    T, J, K, D = weight.shape
    if activation is not None:
        u = u * activation[..., None]
    if pairs[-2] != T:
        u = u.unflatten(-2, (pairs[-2] // T, T)).sum(-3)
    s = (u.flatten(-2) @ weight.transpose(1, 2).reshape(T * K, J * D)).unflatten(-1, (J, D)) / J
    return _output(s if bias is None else s + bias, settings), None


def route_in_child_space(
    tensors: list, pairs: tuple[int, ...], settings: Settings
) -> tuple[Tensor, Tensor]:
    """The output, and the couplings before the activation, for weights that all children share.

    They factor out of both sums: `s = (Σ c u) W` and `vote · v = u · (W v)`. So a pair costs 2K
    multiply-adds an iteration in place of K * D.
    """
    u, weight, activation, logits, bias = tensors  # the weight is [1, J or 1, K, D]
    live = u, weight[0]
    held = (u.detach(), weight[0].detach()) if settings.detach_votes else live
    axis = -1 if settings.over == CHILDREN else -2
    b = (u.new_zeros(()) if logits is None else logits).expand(pairs).mT  # [..., J, I]
    empty = None
    if logits is not None and not settings.leaky:  # torch's softmax of nothing is NaN, not 0
        empty = b.detach().amax(axis, keepdim=True) == -math.inf
        b = b.contiguous().masked_fill(empty, 0)
    start = b if settings.accumulate else torch.zeros_like(b).masked_fill(b == -math.inf, -math.inf)
    # What multiplies the couplings: [..., 1, I], or [..., J, 1] for a softmax over children.
    gains = [] if empty is None else [(~empty).to(u.dtype)]
    if activation is not None:
        gains.append(activation.expand(pairs[:-1])[..., None, :])
    query = None  # [..., J, K]
    for t in range(len(settings.schedule)):
        last = t == len(settings.schedule) - 1
        children, matrices = live if last else held
        c = softmax(b, axis, leaky=True) if settings.leaky else b.softmax(axis)
        s = _each_parent(functools.reduce(torch.mul, gains, c) @ children, matrices)
        if bias is not None:
            s = s + bias
        if not last:
            pulled = _each_parent(_squash(s, settings), matrices.mT)
            query = pulled if query is None or not settings.accumulate else query + pulled
            b = start + query @ children.mT
    if settings.return_couplings:
        c = (c if empty is None else c * gains[0]).mT.contiguous()
    return _output(s, settings), c


def _each_parent(x: Tensor, matrices: Tensor) -> Tensor:
    """[..., J, K] and [J or 1, K, D] -> [..., J, D]."""
    return x @ matrices[0] if len(matrices) == 1 else torch.einsum("...jk,jkd->...jd", x, matrices)


def _squash(s: Tensor, settings: Settings) -> Tensor:
    return squash(s, offset=settings.offset, eps=settings.root_eps**2)


def _output(s: Tensor, settings: Settings) -> Tensor:
    return _squash(s, settings) if settings.squash_output else s.contiguous()

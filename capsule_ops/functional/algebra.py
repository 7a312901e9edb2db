"""Dynamic routing where matrix products beat a kernel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.settings import CHILDREN, Settings
from ..reference.primitives import softmax
from .primitives import squash

# Below this I * K * D, a row's products are mostly too small for BLAS. The kernel took 0.2 of their
# time at 320, 1.3 at 512, 0.5 at 576 and the same at 1,024.
_LEAST_WORK = 1024


def shortcut(weight: Tensor, I: int, uniform: bool, settings: Settings) -> Callable | None:
    """One of the functions below, if it applies. `uniform`: every first coupling is 1 / J."""
    T, _, K, D = weight.shape
    if uniform and len(settings.schedule) == 1 and not settings.return_couplings:
        return single_product
    if T == 1 and I > 1 and not settings.cosine and I * K * D >= _LEAST_WORK:
        return route_in_child_space
    return None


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
    b = (u.new_zeros(()) if logits is None else logits).expand(pairs).mT  # [..., J, I]
    start = b if settings.accumulate else torch.zeros_like(b).masked_fill(b == -math.inf, -math.inf)
    query = None  # [..., J, K]
    for t in range(len(settings.schedule)):
        last = t == len(settings.schedule) - 1
        children, matrices = live if last else held
        c = softmax(b, -1 if settings.over == CHILDREN else -2, bool(settings.leaky))
        w = c if activation is None else c * activation.expand(pairs[:-1])[..., None, :]
        s = torch.einsum("...jk,jkd->...jd", w @ children, matrices)
        if bias is not None:
            s = s + bias
        if not last:
            pulled = torch.einsum("...jd,jkd->...jk", _squash(s, settings), matrices)
            query = pulled if query is None or not settings.accumulate else query + pulled
            b = start + query @ children.mT
    return _output(s, settings), c.mT.contiguous() if settings.return_couplings else c


def _squash(s: Tensor, settings: Settings) -> Tensor:
    return squash(s, offset=settings.offset, eps=settings.root_eps**2)


def _output(s: Tensor, settings: Settings) -> Tensor:
    return _squash(s, settings) if settings.squash_output else s.contiguous()

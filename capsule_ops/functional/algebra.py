"""Dynamic routing with weights that all children share, where algebra beats a kernel.

With T = 1 the weights factor out of both sums: `s = (Σ c u) W` and `vote · v = u · (W v)`. So a
pair costs 2K multiply-adds an iteration in place of K * D, and all of it is matrix products.
"""

import math

import torch
from torch import Tensor

from ..kernels.settings import CHILDREN, Settings
from ..reference.primitives import softmax
from .primitives import squash


def beats_kernel(weight: Tensor, pairs: tuple[int, ...], settings: Settings) -> bool:
    return weight.shape[0] == 1 and pairs[-2] > 1 and not settings.cosine


def route_in_child_space(
    tensors: list, pairs: tuple[int, ...], settings: Settings
) -> tuple[Tensor, Tensor]:
    """The output, and the couplings before the activation."""
    u, weight, activation, logits, bias = tensors  # the weight is [1, J or 1, K, D]
    live = u, weight[0]
    held = (u.detach(), weight[0].detach()) if settings.detach_votes else live
    b = (u.new_zeros(()) if logits is None else logits).expand(pairs).mT  # [..., J, I]
    start = b if settings.accumulate else torch.zeros_like(b).masked_fill(b == -math.inf, -math.inf)
    offset, eps = settings.offset, settings.root_eps**2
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
            pulled = torch.einsum("...jd,jkd->...jk", squash(s, offset=offset, eps=eps), matrices)
            query = pulled if query is None or not settings.accumulate else query + pulled
            b = start + query @ children.mT
    output = squash(s, offset=offset, eps=eps) if settings.squash_output else s.contiguous()
    return output, c.mT.contiguous() if settings.return_couplings else c

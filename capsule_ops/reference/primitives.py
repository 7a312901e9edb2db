"""Squash, votes and the softmax."""

import torch
from torch import Tensor

from .. import _checks
from .._precision import working_dtype
from .._tracing import fx_leaf


@fx_leaf
def squash(x: Tensor, dim: int = -1, *, offset: float = 1.0, eps: float = 0.0) -> Tensor:
    _checks.squash(x, dim, offset, eps)
    if x.shape[dim] == 0:
        return x.clone()
    wide = x.to(working_dtype(x.dtype))
    # Work in units of the largest entry, so that no square overflows.
    unit = wide.detach().abs().amax(dim, keepdim=True).clamp_min(eps**0.5)
    unit = torch.where(unit < torch.finfo(wide.dtype).tiny, 1, unit)
    y, floor = wide / unit, (eps**0.5 / unit) ** 2
    q = (y * y).sum(dim, keepdim=True)
    zero = q + floor == 0
    q = torch.where(zero, 1, q)  # keeps 0 / 0 out of the derivatives
    length = q / (offset / unit / unit + q) if offset else 1
    return (y * torch.where(zero, 0, length * (q + floor).rsqrt())).to(x.dtype)


@fx_leaf
def vector_votes(u: Tensor, weight: Tensor) -> Tensor:
    dtype = _checks.votes("u", u, "I K", weight)
    return votes(u.to(dtype).unsqueeze(-2), weight.to(dtype)).squeeze(-2)


@fx_leaf
def matrix_votes(pose: Tensor, weight: Tensor) -> Tensor:
    dtype = _checks.votes("pose", pose, "I P K", weight)
    return votes(pose.to(dtype), weight.to(dtype))


def votes(pose: Tensor, weight: Tensor) -> Tensor:
    """[..., I, P, K] and [T, J, K, D] -> [..., I, J, P, D]; child i uses weight[i % T]."""
    types = weight.shape[0]
    repeats = pose.unflatten(-3, (pose.shape[-3] // types, types))
    return torch.einsum("...tpk,tjkd->...tjpd", repeats, weight).flatten(-5, -4)


def softmax(logits: Tensor, dim: int, leaky: bool = False) -> Tensor:
    """Gives 0 where every logit is -inf. A leaky one has one more entry, whose logit is 0."""
    lowest = 0 if leaky else torch.finfo(logits.dtype).min
    top = logits.detach().amax(dim, keepdim=True).clamp_min(lowest)
    odds = (logits - top).exp()
    total = odds.sum(dim, keepdim=True) + ((-top).exp() if leaky else 0)
    return odds / torch.where(total == 0, 1, total)

"""Dynamic routing (Sabour, Frosst and Hinton, 2017), and its batch-mean variant."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._precision import cast, no_autocast, working_dtype
from .._tracing import fx_leaf
from .primitives import softmax, squash, vector_votes


@fx_leaf
def dynamic_routing(
    u: Tensor,
    weight: Tensor | None = None,
    iterations: int = 3,
    *,
    softmax_over: str = "parents",
    detach_votes: bool = False,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
    activation: Tensor | None = None,
    leaky: bool = False,
    agreement: str = "dot",
    accumulate: bool = True,
    squash_offset: float = 1.0,
    squash_eps: float = 0.0,
    squash_output: bool = True,
    return_couplings: bool = False,
) -> Any:
    dtype, pairs = _checks.dynamic_routing(
        u, weight, iterations, softmax_over, bias, logits, mask, activation, agreement,
        squash_offset, squash_eps,
    )  # fmt: skip
    u, weight, bias, logits, activation = cast(
        working_dtype(dtype), u, weight, bias, logits, activation
    )
    if mask is not None:
        u = clear_children(mask, u, weight is None)
        logits, activation = remove_couplings(mask, u, logits, activation)
    with no_autocast(u):
        votes = u if weight is None else vector_votes(u, weight)  # [..., I, J, D]
        held = votes.detach() if detach_votes else votes
        b = u.new_zeros(pairs) if logits is None else logits.expand(pairs)  # [..., I, J]
        removed = b == -math.inf
        for t in range(iterations):
            last = t == iterations - 1
            c = softmax(b, -1 if softmax_over == "parents" else -2, leaky)
            if activation is not None:
                c = c * activation[..., None]
            s = (c[..., None] * (votes if last else held)).sum(-3)  # [..., J, D]
            if bias is not None:
                s = s + bias
            v = squash(s, offset=squash_offset, eps=squash_eps)
            if not last:
                x, y = (held, v) if agreement == "dot" else (_direction(held), _direction(s))
                agreed = (x * y.unsqueeze(-3)).sum(-1)
                b = b + agreed if accumulate else torch.where(removed, -math.inf, agreed)
    output = (v if squash_output else s).to(dtype)
    return (output, c.to(dtype)) if return_couplings else output


@fx_leaf
def batch_mean_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    softmax_over: str = "parents",
    squash_over: str = "vector",
    detach_votes: bool = False,
    bias: Tensor | None = None,
    squash_eps: float = 0.0,
    squash_output: bool = True,
) -> Tensor:
    dtype = _checks.batch_mean_routing(
        u, weight, iterations, softmax_over, squash_over, bias, squash_eps
    )
    with no_autocast(u):
        votes = vector_votes(*cast(working_dtype(dtype), u, weight))  # [N, I, J, D]
        held = votes.detach() if detach_votes else votes
        b = votes.new_zeros(votes.shape[1:3])  # [I, J], for the whole batch
        for t in range(iterations):
            c = b.softmax(1 if softmax_over == "parents" else 0)
            s = (c[..., None] * (votes if t == iterations - 1 else held)).sum(1)
            if bias is not None:
                s = s + bias
            if squash_over == "element":
                v = squash(s[..., None], eps=squash_eps)[..., 0]
            else:
                v = squash(s, -1 if squash_over == "vector" else -2, eps=squash_eps)
            b = b + (held * v[:, None]).sum(-1).mean(0)
    return (v if squash_output else s).to(dtype)


def clear_children(mask: Tensor, u: Tensor, given_votes: bool) -> Tensor:
    """Half of what a mask means: zeros in place of whatever a removed child holds."""
    return torch.where(mask[..., None, None] if given_votes else mask[..., None], u, 0)


def remove_couplings(
    mask: Tensor, u: Tensor, logits: Tensor | None, activation: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The other half: logits of -inf, and no activation."""
    logits = torch.where(mask[..., None], u.new_zeros(()) if logits is None else logits, -math.inf)
    return logits, None if activation is None else torch.where(mask, activation, 0)


def _direction(x: Tensor) -> Tensor:
    y = x / x.detach().abs().amax(-1, keepdim=True).clamp_min(1)  # so that no square overflows
    return y * (y * y).sum(-1, keepdim=True).clamp_min(1e-16).rsqrt()

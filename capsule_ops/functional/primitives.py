"""The stand-alone squash and votes."""

import math

from torch import Tensor

from .. import _checks, reference
from .._precision import cast
from .._tracing import fx_leaf
from ..autograd import standalone
from ..kernels.backends import fused


@fx_leaf
def squash(x: Tensor, dim: int = -1, *, offset: float = 1.0, eps: float = 0.0) -> Tensor:
    """Shortens each vector along `dim`: `x * q / (offset + q) / sqrt(q + eps)`, with `q = |x|²`.

    `offset=0` gives unit length. At x = 0 the value is 0, and a derivative is its limit, or 0
    where it has none.
    """
    _checks.squash(x, dim, offset, eps)
    if not fused(x):
        return reference.squash(x, dim, offset=offset, eps=eps)
    return standalone.squash(x, dim % x.dim(), float(offset), float(eps))


@fx_leaf
def vector_votes(u: Tensor, weight: Tensor) -> Tensor:
    """Each child's vote for each parent: u [..., I, K] -> [..., I, J, D].

    Routing does not need this: given `u` and `weight`, it makes a few votes at a time.
    """
    dtype = _checks.votes("u", u, "I K", weight)
    return _votes(*cast(dtype, u.unsqueeze(-2), weight)).squeeze(-2)


@fx_leaf
def matrix_votes(pose: Tensor, weight: Tensor) -> Tensor:
    """Each pose times each weight: pose [..., I, P, K] -> [..., I, J, P, D]."""
    dtype = _checks.votes("pose", pose, "I P K", weight)
    return _votes(*cast(dtype, pose, weight))


def _votes(pose: Tensor, weight: Tensor) -> Tensor:
    if not fused(pose):
        return reference.primitives.votes(pose, weight)
    rows = pose.shape[:-3]
    if len(rows) == 1:
        return standalone.votes(pose, weight)
    votes = standalone.votes(pose.reshape(math.prod(rows), *pose.shape[-3:]), weight)
    return votes.view(*rows, *votes.shape[1:])

"""Batch-mean routing. Its couplings are shared by the batch, so it needs only matrix products."""

from torch import Tensor

from .. import _checks
from .._precision import cast, no_autocast, working_dtype
from .._tracing import fx_leaf
from .primitives import squash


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
    """Dynamic routing with the agreement averaged over the batch: u [N, I, K] -> [N, J, D].

    This is not the paper's algorithm, and a sample's result depends on its batch. It is here for
    the checkpoints of the public code that routes this way.

    `squash_over` is "vector", "element" (each number alone) or "parents" (the norm runs across
    J). The other arguments are those of `dynamic_routing`.
    """
    dtype = _checks.batch_mean_routing(
        u, weight, iterations, softmax_over, squash_over, bias, squash_eps
    )
    u, weight, bias = cast(working_dtype(dtype), u, weight, bias)
    (N, I, K), (T, J, _, D) = u.shape, weight.shape
    # [I, K, J, D], so that a sum over children is one product with the rows of u
    matrices = weight.transpose(1, 2).expand(I // T, T, K, J, D).reshape(I, K, J, D).contiguous()
    live = u.reshape(N, I * K), matrices
    held = (live[0].detach(), matrices.detach()) if detach_votes else live
    b = u.new_zeros(I, J)
    with no_autocast(u):
        for t in range(iterations):
            last = t == iterations - 1
            rows, matrices = live if last else held
            c = b.softmax(1 if softmax_over == "parents" else 0)
            s = (rows @ (matrices * c[:, None, :, None]).view(I * K, J * D)).view(N, J, D)
            if bias is not None:
                s = s + bias
            if last and not squash_output:
                return s.to(dtype)
            if squash_over == "element":
                v = squash(s[..., None], eps=squash_eps)[..., 0]
            else:
                v = squash(s, -1 if squash_over == "vector" else -2, eps=squash_eps)
            if not last:
                moments = (rows.mT @ (v / N).reshape(N, J * D)).view(I, K, J, D)
                b = b + (moments * matrices).sum((1, 3))
    return v.to(dtype)

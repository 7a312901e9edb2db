"""Dynamic routing."""

from typing import Any

from torch import Tensor

from .. import _checks, reference
from .._precision import cast, no_autocast, working_dtype
from .._tracing import fx_leaf
from ..kernels.backends import fused
from ..kernels.routing import Inputs
from ..kernels.settings import CHILDREN, DYNAMIC, PARENTS, Settings
from ..reference.dynamic import remove_children
from . import algebra
from .lowering import route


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
    """Routing by agreement (Sabour, Frosst and Hinton, 2017), without storing the votes.

    Each iteration is `c = softmax(b) * activation`, `s = Σ_i c * vote + bias`, `v = squash(s)`;
    between two, `b += agreement`. A row's result never depends on the other rows.

    Args:
        u: the children [..., I, K], or with no weight the votes [..., I, J, D].
        weight: [T, J, K, D]; child i uses `weight[i % T]`. J may be 1 where `logits` gives J.
        iterations: the number of weighted sums.
        softmax_over: "parents", as in the paper, or "children".
        detach_votes: whether the votes carry a gradient only in the last sum.
        bias: [J, D], added to every sum.
        logits: the starting b, broadcast to [..., I, J]; -inf removes a pair.
        mask: bool [..., I]; False removes the child, whatever it holds.
        activation: [..., I], multiplies the couplings after the softmax.
        leaky: whether the softmax has one more entry, whose logit is always 0.
        agreement: "dot" for `vote · v`, or "cosine" for the cosine between the vote and `s`.
        accumulate: if False, each agreement replaces the logits; removed pairs stay removed.
        squash_offset: `offset` of `squash`.
        squash_eps: `eps` of `squash`.
        squash_output: if False, the result is the last `s`.
        return_couplings: whether to return the last `c` [..., I, J] too.

    Returns:
        The parents [..., J, D], or a pair of them and the couplings.
    """
    dtype, pairs = _checks.dynamic_routing(
        u, weight, iterations, softmax_over, bias, logits, mask, activation, agreement,
        squash_offset, squash_eps,
    )  # fmt: skip
    if not fused(u, routing=True):
        return reference.dynamic_routing(
            u, weight, iterations, softmax_over=softmax_over, detach_votes=detach_votes, bias=bias,
            logits=logits, mask=mask, activation=activation, leaky=leaky, agreement=agreement,
            accumulate=accumulate, squash_offset=squash_offset, squash_eps=squash_eps,
            squash_output=squash_output, return_couplings=return_couplings,
        )  # fmt: skip

    over = PARENTS if softmax_over == "parents" else CHILDREN
    plain_softmax = over == PARENTS and logits is None and not leaky
    if plain_softmax and pairs[-1] == 1:  # every coupling is 1, whatever the agreement
        iterations = 1
    settings = Settings(
        DYNAMIC, [0.0] * iterations, over, bool(return_couplings), bool(leaky), bool(detach_votes),
        bool(accumulate), agreement == "cosine", bool(squash_output),
        offset=squash_offset, root_eps=squash_eps**0.5,
    )  # fmt: skip
    if mask is not None:
        u, removed, activation = remove_children(mask, u, weight is None, logits, activation)
        # Among parents, a child that votes 0 changes nothing but its own couplings.
        if over == CHILDREN or return_couplings or logits is not None:
            logits = removed

    shortcut = (
        None if weight is None else algebra.shortcut(weight, pairs[-2], plain_softmax, settings)
    )
    if shortcut is not None:
        with no_autocast(u):
            tensors = cast(working_dtype(dtype), u, weight, activation, logits, bias)
            output, couplings = shortcut(tensors, pairs, settings)
    else:
        if weight is not None and weight.shape[1] != pairs[-1]:
            weight = weight.expand(-1, pairs[-1], -1, -1)
        activations, logits = _broadcast(activation, pairs[:-1]), _broadcast(logits, pairs)
        output, couplings = route(Inputs(u, weight, activations, logits, bias, None), settings)
    if not return_couplings:
        return cast(dtype, output)[0]
    if activation is not None:
        couplings = couplings * activation[..., None]
    return tuple(cast(dtype, output, couplings))


def _broadcast(x: Any, sizes: tuple[int, ...]) -> Any:
    return None if x is None else x.expand(sizes)

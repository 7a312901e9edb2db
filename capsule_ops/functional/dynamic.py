"""Dynamic routing."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .. import _checks, reference
from .._precision import cast, no_autocast, working_dtype
from .._tracing import fx_leaf
from ..kernels.backends import fused, needs_dispatcher
from ..kernels.settings import CHILDREN, DYNAMIC, PARENTS, Settings
from ..reference.dynamic import clear_children, remove_couplings
from . import algebra
from .lowering import broadcast, route_pairs

_HARMLESS = 2.0**30  # no product of a few such numbers overflows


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
    shortcut = None if weight is None else algebra.shortcut(weight, pairs, plain_softmax, settings)
    route_rows = partial(_route, weight, bias, shortcut, settings, dtype)
    size = algebra.rows_at_once(u) if shortcut is algebra.route_in_child_space else None
    if size is None:
        return route_rows(pairs, u, logits, mask, activation)
    whole = u, broadcast(logits, pairs), *(broadcast(x, pairs[:-1]) for x in (mask, activation))
    slices = zip(*(repeat(None) if x is None else x.split(size) for x in whole), strict=False)
    parts = [route_rows((len(part[0]), *pairs[1:]), *part) for part in slices]
    return tuple(map(torch.cat, zip(*parts, strict=True))) if return_couplings else torch.cat(parts)


def _route(
    weight: Tensor | None,
    bias: Tensor | None,
    shortcut: Callable | None,
    settings: Settings,
    dtype: torch.dtype,
    pairs: tuple[int, ...],
    u: Any,
    logits: Tensor | None,
    mask: Tensor | None,
    activation: Tensor | None,
) -> Any:
    if mask is not None:
        # Among parents, a child that votes 0 changes nothing but its own couplings.
        by_logits = settings.over == CHILDREN or settings.return_couplings or logits is not None
        if not (by_logits and _harmless(u)):
            u = clear_children(mask, u, weight is None)
        removed, activation = remove_couplings(mask, u, logits, activation)
        logits = removed if by_logits else None

    if shortcut is not None:
        with no_autocast(u):
            tensors = cast(working_dtype(dtype), u, weight, activation, logits, bias)
            output, couplings = shortcut(tensors, pairs, settings)
    else:
        output, couplings = route_pairs([u, weight, activation, logits, bias], pairs, settings)
    if not settings.return_couplings:
        return cast(dtype, output)[0]
    if activation is not None:
        couplings = couplings * activation[..., None]
    return tuple(cast(dtype, output, couplings))


def _harmless(u: Tensor) -> bool:
    """Whether a coupling of 0 is sure to cancel every child. Looking costs less than clearing."""
    if torch.compiler.is_compiling() or not u.is_cpu or not u.numel() or needs_dispatcher([u]):
        return False
    least, most = u.detach().aminmax()
    return least.item() > -_HARMLESS and most.item() < _HARMLESS

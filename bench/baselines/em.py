"""EM routing with the default options of `capsule_ops.em_routing`.

Axes: n rows (batch × windows), i children, j parents, p pose rows, k and d pose columns.
Every form centres its variances: E[V²] − mean² would be another, unstable, computation.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import arrange

# Makes votes from children [N, I, P, K] and weights [I, J, K, D], and gives their layout.
Votes = Callable[[Tensor, Tensor], tuple[Tensor, str]]


def broadcast(pose: Tensor, weight: Tensor) -> tuple[Tensor, str]:
    """Most public code: one 4×4 product for each pair."""
    return pose[:, :, None] @ weight, "nijpd"


def parents_last(pose: Tensor, weight: Tensor) -> tuple[Tensor, str]:
    """Straight from one `bmm`, with the parents along the SIMD lanes."""
    N, I, P, _ = pose.shape
    votes = pose.transpose(0, 1).flatten(1, 2) @ weight.permute(0, 2, 3, 1).flatten(2)
    return votes.view(I, N, P, -1, weight.shape[1]), "inpdj"


def _products(pose: Tensor, weight: Tensor, layout: str) -> tuple[Tensor, str]:
    """A sum of K products, which torch.compile may recompute and not store."""
    pose = arrange(pose, "nipk", "k" + layout).contiguous()
    weight = arrange(weight, "ijkd", "k" + layout).contiguous()
    votes = pose[0] * weight[0]
    for k in range(1, len(weight)):
        votes = votes + pose[k] * weight[k]
    return votes, layout


def products_parents_last(pose: Tensor, weight: Tensor) -> tuple[Tensor, str]:
    return _products(pose, weight, "nipdj")


def products_children_last(pose: Tensor, weight: Tensor) -> tuple[Tensor, str]:
    return _products(pose, weight, "njpdi")


def _iterate(
    V: Tensor,
    layout: str,
    activation: Tensor,  # [N, I]
    beta_a: Tensor,
    beta_u: Tensor,
    share: Callable[[Tensor], Tensor],  # scores -> couplings
    first: Tensor | float,  # the couplings before the first iteration
    log_sigmoid: Callable[[Tensor], Tensor] = F.logsigmoid,
    iterations: int = 3,
) -> tuple[Tensor, Tensor]:
    i, h = layout.index("i"), [layout.index("p"), layout.index("d")]
    a = arrange(activation, "ni", layout).float().contiguous()  # widens half-precision votes too
    beta_a, beta_u = (arrange(beta, "j", layout) for beta in (beta_a, beta_u))
    R = first
    for t in range(iterations):
        w = R * a
        m = w.sum(i, keepdim=True)
        portion = w / (m + 1e-7)
        mean = (portion * V).sum(i, keepdim=True)
        squares = (V - mean) ** 2
        var = (portion * squares).sum(i, keepdim=True) + 5e-4
        half_log = var.log() / 2
        cost = m * (beta_u + half_log).sum(h, keepdim=True)
        logit = 0.01 * (1 - 0.95 ** (t + 1)) * (beta_a - cost)
        if t < iterations - 1:
            prior = log_sigmoid(logit) - half_log.sum(h, keepdim=True)
            R = share(prior - (squares * (0.5 / var)).sum(h, keepdim=True))
    active = logit.sigmoid()
    return arrange(mean, layout, "njpd"), arrange(active, layout, "nj")


def convolutional(
    votes: Votes,
    pose: Tensor,  # [batch, H, W, T, P, K]
    activation: Tensor,
    weight: Tensor,  # [k, k, T, J, K, D]
    beta_a: Tensor,
    beta_u: Tensor,
    *,
    stride: int,
    compete: str,
    **options: Any,
) -> tuple[Tensor, ...]:
    (batch, size), (k, _, _, J) = pose.shape[:2], weight.shape[:4]
    out = (size - k) // stride + 1
    span = (out - 1) * stride + 1
    taps = [(y, x) for y in range(k) for x in range(k)]

    def windows(x: Tensor) -> Tensor:  # [batch, H, W, T, ...] -> [N, I, ...]
        shifted = [x[:, y : y + span : stride, z : z + span : stride] for y, z in taps]
        return torch.cat(shifted, 3).flatten(0, 2)

    def pooled(x: Tensor, reduce: str) -> Tensor:
        """Reduce [N, I] over the windows that hold the same child."""
        x = x.reshape(batch, -1)
        index = windows(
            torch.arange(activation[0].numel(), device=x.device).view_as(activation[:1])
        )
        index = index.view(1, -1).expand_as(x)
        blank = x.new_zeros(batch, activation[0].numel())
        if reduce == "sum":
            result = blank.scatter_add(1, index, x)
        else:
            result = blank.scatter_reduce(1, index, x, reduce, include_self=False)
        return arrange(windows(result.view_as(activation)), "ni", layout)

    def share(scores: Tensor) -> Tensor:
        j = layout.index("j")
        if compete == "window":
            return scores.softmax(j)
        top = pooled(arrange(scores.detach().amax(j, keepdim=True), layout, "ni"), "amax")
        odds = (scores - top).exp()
        return odds / pooled(arrange(odds.sum(j, keepdim=True), layout, "ni"), "sum")

    V, layout = votes(windows(pose), weight.flatten(0, 2))
    a = windows(activation)
    first = 1 / J if compete == "window" else 1 / (J * pooled(torch.ones_like(a), "sum"))
    parents = _iterate(V, layout, a, beta_a, beta_u, share, first, **options)
    return tuple(x.unflatten(0, (batch, out, out)) for x in parents)


def classes(
    votes: Votes,
    pose: Tensor,  # [N, H, W, T, P, K]
    activation: Tensor,
    weight: Tensor,  # [T, J, K, D]
    beta_a: Tensor,
    beta_u: Tensor,
) -> tuple[Tensor, ...]:
    _, H, W, T, P, _ = pose.shape
    V, layout = votes(pose.flatten(1, 3), weight.repeat(H * W, 1, 1, 1))
    added = V.new_zeros(H, W, T, P, weight.shape[-1])
    added[..., 0, -1] = (torch.arange(H, device=V.device)[:, None, None] + 0.5) / H
    added[..., 1, -1] = (torch.arange(W, device=V.device)[:, None] + 0.5) / W
    V = V + arrange(added.flatten(0, 2), "ipd", layout).contiguous()
    j = layout.index("j")
    return _iterate(
        V, layout, activation.flatten(1), beta_a, beta_u, lambda x: x.softmax(j), 1 / V.shape[j]
    )

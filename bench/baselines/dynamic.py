"""Dynamic routing. Axes: n rows, i children, j parents, k child size, d parent size."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import arrange

# Σ_i c vote, from the couplings and whether the votes carry a gradient; and vote · v.
Total = Callable[[Tensor, bool], Tensor]
Agree = Callable[[Tensor], Tensor]


def squash(x: Tensor, dim: int = -1) -> Tensor:
    q = (x * x).sum(dim, keepdim=True)
    return x * (q.sqrt() / (1 + q))


def _iterate(
    total: Total,
    agree: Agree,
    layout: str,
    zeros: Tensor,  # [I, J]
    *,
    iterations: int = 3,
    softmax_over: str = "parents",
    detach_votes: bool = False,
    leaky: bool = False,
    agreement: str = "dot",
    squash_output: bool = True,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The parents, in `layout`. Logits have no row axis until they need one."""
    d, over = layout.index("d"), layout.index("j" if softmax_over == "parents" else "i")
    b = arrange(zeros, "ij", layout) if logits is None else arrange(logits, "nij", layout)
    b = b.contiguous()
    for t in range(iterations):
        last = t == iterations - 1
        if mask is not None and softmax_over == "children":
            b = torch.where(arrange(mask, "ni", layout), b, -torch.inf)
        if leaky:
            leak = torch.zeros_like(b.narrow(over, 0, 1))
            c = torch.cat([leak, b], over).softmax(over).narrow(over, 1, b.shape[over])
        else:
            c = b.softmax(over)
        if mask is not None and softmax_over == "parents":
            c = c * arrange(mask, "ni", layout)
        s = total(c, last or not detach_votes)
        if bias is not None:
            s = s + arrange(bias, "jd", layout)
        if not last:
            b = agree(squash(s, d) if agreement == "dot" else F.normalize(s, dim=d)) + b
    return squash(s, d) if squash_output else s


def _on_votes(votes: Tensor, layout: str, **options: Any) -> Tensor:
    """Multiply and sum, which is what torch.compile fuses best."""
    i, j, d = map(layout.index, "ijd")
    held = votes.detach() if options.get("detach_votes") else votes
    compared = F.normalize(held, dim=d) if options.get("agreement") == "cosine" else held
    return _iterate(
        lambda c, live: (c * (votes if live else held)).sum(i, keepdim=True),
        lambda v: (compared * v).sum(d, keepdim=True),
        layout,
        votes.new_zeros(votes.shape[i], votes.shape[j]),
        **options,
    )


def broadcast(u: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Most public code: `matmul` copies the weights for every row."""
    votes = (u[:, :, None, None, :] @ weight).squeeze(-2)
    if options.get("logits") is not None:
        votes = votes.expand(-1, -1, options["logits"].shape[-1], -1)
    return _on_votes(votes, "nijd", **options).squeeze(1)


def einsum(u: Tensor, weight: Tensor, **options: Any) -> Tensor:
    votes = torch.einsum("nik,ijkd->nijd", u, weight)
    return _on_votes(votes, "nijd", **options).squeeze(1)


def rows_last(u: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Votes straight from one `bmm`, with the rows along the SIMD lanes."""
    votes = weight.mT.flatten(1, 2) @ u.permute(1, 2, 0).contiguous()
    votes = votes.unflatten(1, (weight.shape[1], -1))
    return arrange(_on_votes(votes, "ijdn", **options), "ijdn", "njd")


def bmm(u: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Sums and agreements as matrix products, so that no temporary is as large as the votes."""
    votes = torch.einsum("nik,ijkd->njid", u, weight).contiguous()
    held = votes.detach() if options.get("detach_votes") else votes
    return _iterate(
        lambda c, live: (c @ (votes if live else held)).mT,
        lambda v: v.mT @ held.mT,
        "njdi",
        u.new_zeros(weight.shape[:2]),
        **options,
    ).squeeze(-1)


def no_votes(u: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """s = (c u) W and b = u · (W v): large matrix products, with temporaries of K a pair, not D."""
    I, J, K, _ = weight.shape
    live = u.mT.contiguous(), weight.permute(1, 2, 0, 3).contiguous()  # [N, K, I], [J, K, I, D]
    held = tuple(x.detach() for x in live) if options.get("detach_votes") else live

    def total(c: Tensor, is_live: bool) -> Tensor:
        x, w = live if is_live else held
        if c.shape[1] == 1:  # the same couplings for every row: scale the weights
            return (x.flatten(1) @ (w * c.permute(0, 2, 3, 1)).flatten(1, 2))[..., None]
        return ((c * x).flatten(2) @ w.flatten(1, 2))[..., None]

    def agree(v: Tensor) -> Tensor:
        back = v.squeeze(-1) @ held[1].flatten(1, 2).mT
        return (back.unflatten(2, (K, I)) * held[0]).sum(2, keepdim=True)

    return arrange(_iterate(total, agree, "jndi", u.new_zeros(I, J), **options), "jndi", "njd")


def child_space(u: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """For one shared matrix and given logits: s = (Σ c u) W and b = u · (W v)."""
    w = weight[0, 0]
    return _iterate(
        lambda c, _: (c.squeeze(2) @ u @ w)[..., None],
        lambda v: (v.squeeze(-1) @ w.T @ u.mT)[:, :, None],
        "njdi",
        u.new_zeros(()),
        **options,
    ).squeeze(-1)


def channels_first(u: Tensor, **options: Any) -> Tensor:
    """Given votes [batch, I, J, D, positions], routed where they lie."""
    return arrange(_on_votes(u, "bijdn", **options), "bijdn", "bnjd")

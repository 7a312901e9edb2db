"""The two capsule losses. They are too small to gain from a kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._precision import autocasting, working_dtype
from ._tracing import fx_leaf


@fx_leaf
def margin_loss(
    lengths: Tensor,
    target: Tensor,
    *,
    positive: float = 0.9,
    negative: float = 0.1,
    down_weight: float = 0.5,
    reduction: str = "mean",
) -> Tensor:
    """The loss of Sabour et al. (2017), summed over classes and then reduced over the batch.

    Args:
        lengths: [..., J], the length of each class capsule.
        target: class indices [...], or multi-hot [..., J].
        positive: the length below which a present class is penalised.
        negative: the length above which an absent class is penalised.
        down_weight: the weight of the absent classes.
        reduction: "mean", "sum" or "none".
    """
    x = _scores("lengths", lengths, target, reduction)
    _checks.number("positive", positive)
    _checks.number("negative", negative)
    _checks.number("down_weight", down_weight)
    multi_hot = target.dim() == x.dim()
    if multi_hot:
        _checks.shape("a multi-hot target", target, "[..., J]", x.shape)
    present = target.to(x.dtype) if multi_hot else _one_hot(target, x)
    too_short, too_long = F.relu(positive - x), F.relu(x - negative)
    losses = present * too_short**2 + down_weight * (1 - present) * too_long**2
    return _reduce(losses, reduction, lengths)


@fx_leaf
def spread_loss(
    activation: Tensor, target: Tensor, margin: float | Tensor, *, reduction: str = "mean"
) -> Tensor:
    """The loss of Hinton et al. (2018): the sum of `max(0, margin - (a_target - a_j))²` over
    the wrong classes j, reduced over the batch.

    Args:
        activation: [..., J].
        target: class indices [...].
        margin: a number, or a tensor with no axes.
        reduction: "mean", "sum" or "none".
    """
    x = _scores("activation", activation, target, reduction)
    if isinstance(margin, Tensor):
        _checks.shape("margin", margin, "one number", ())
    else:
        _checks.number("margin", margin)
    right = _one_hot(target, x)
    lead = (x * right).sum(-1, keepdim=True) - x
    return _reduce((1 - right) * F.relu(margin - lead) ** 2, reduction, activation)


def _scores(name: str, scores: Tensor, target: Tensor, reduction: str) -> Tensor:
    dtype = _checks.floating({name: scores})
    _checks.axes(name, scores, "J")
    _checks.choice("reduction", reduction, "mean", "sum", "none")
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, got {type(target).__name__}")
    _checks.same_device("target", target, name, scores)
    return scores.to(working_dtype(dtype))


def _one_hot(target: Tensor, scores: Tensor) -> Tensor:
    classes = scores.shape[-1]
    _checks.shape("target", target, "class indices [...]", scores.shape[:-1])
    if target.is_floating_point() or target.dtype == torch.bool:
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    try:
        return F.one_hot(target.long(), classes).to(scores.dtype)
    except RuntimeError as error:
        raise ValueError(
            f"target must hold class indices from 0 to {classes - 1}, "
            f"got {int(target.min())} to {int(target.max())}"
        ) from error


def _reduce(losses: Tensor, reduction: str, like: Tensor) -> Tensor:
    loss = losses.sum(-1)
    if reduction != "none":
        loss = loss.mean() if reduction == "mean" else loss.sum()
    # As torch's own losses do, stay in float32 under autocast.
    return loss if autocasting(like) else loss.to(like.dtype)

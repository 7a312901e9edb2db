"""EM routing (Hinton, Sabour and Frosst, 2018)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks
from .._checks import Pair, Temperature
from .._precision import narrow, no_autocast, widen
from .._tracing import fx_leaf
from .primitives import softmax, votes


@fx_leaf
def em_routing(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor | None,
    beta_a: Tensor,
    beta_u: Tensor,
    iterations: int = 3,
    *,
    coordinates: Tensor | None = None,
    inverse_temperature: Temperature = None,
    variance_floor: float = 5e-4,
    eps: float = 1e-7,
    momentum: float = 0.0,
    initial_coupling: float | None = None,
    return_couplings: bool = False,
) -> tuple[Tensor, ...]:
    options = variance_floor, eps, momentum, initial_coupling
    schedule = _checks.em_options(iterations, inverse_temperature, *options)
    dtype = _checks.em_routing(pose, activation, weight, beta_a, beta_u, coordinates)
    pose, activation, weight, beta_a, beta_u, coordinates = widen(
        dtype, pose, activation, weight, beta_a, beta_u, coordinates
    )
    with no_autocast(pose):
        V = pose if weight is None else votes(pose, weight)
        if coordinates is not None:
            V = V + coordinates[:, None]
        results = _route(V, activation, beta_a, beta_u, _among_parents, schedule, *options)
    return tuple(narrow(dtype, *results[: 3 if return_couplings else 2]))


@fx_leaf
def em_routing_conv2d(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor,
    beta_a: Tensor,
    beta_u: Tensor,
    iterations: int = 3,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    compete: str = "all",
    inverse_temperature: Temperature = None,
    variance_floor: float = 5e-4,
    eps: float = 1e-7,
    momentum: float = 0.0,
    initial_coupling: float | None = None,
    return_couplings: bool = False,
) -> tuple[Tensor, ...]:
    options = variance_floor, eps, momentum, initial_coupling
    schedule = _checks.em_options(iterations, inverse_temperature, *options)
    dtype, (sy, sx), (py, px) = _checks.em_routing_conv2d(
        pose, activation, weight, beta_a, beta_u, stride, padding, compete
    )
    pose, activation, weight, beta_a, beta_u = widen(
        dtype, pose, activation, weight, beta_a, beta_u
    )
    pose = F.pad(pose, (0, 0, 0, 0, 0, 0, px, px, py, py))
    activation = F.pad(activation, (0, 0, px, px, py, py))
    kh, kw, types = weight.shape[:3]
    children = math.prod(activation.shape[1:])
    number = torch.arange(children, device=pose.device).view(activation.shape[1:])
    child = number.unfold(0, kh, sy).unfold(1, kw, sx).movedim(2, -1).flatten(2)  # [H', W', I]

    def among_windows(scores: Tensor) -> Tensor:  # [N, H', W', I, J]
        index = child.flatten().expand(scores.shape[0], -1)
        blank = scores.new_zeros(scores.shape[0], children)
        tops = scores.detach().amax(-1).flatten(1)
        top = (blank + torch.finfo(scores.dtype).min).scatter_reduce(1, index, tops, "amax")
        odds = (scores - top[:, child, None]).exp()
        total = blank.scatter_add(1, index, odds.sum(-1).flatten(1))[:, child, None]
        return odds / torch.where(total == 0, 1, total)

    with no_autocast(pose):
        V = votes(pose.flatten(1, 3)[:, child], weight.flatten(0, 2))
        share = among_windows if compete == "all" else _among_parents
        a = activation.flatten(1)[:, child]
        mean, a, R = narrow(dtype, *_route(V, a, beta_a, beta_u, share, schedule, *options))
    return (mean, a, R.unflatten(3, (kh, kw, types))) if return_couplings else (mean, a)


def _route(
    V: Tensor,  # [..., I, J, P, D]
    activation: Tensor,  # [..., I]
    beta_a: Tensor,
    beta_u: Tensor,
    share: Callable[[Tensor], Tensor],  # scores [..., I, J] -> couplings
    schedule: list[float],
    variance_floor: float,
    eps: float,
    momentum: float,
    initial_coupling: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    pose_shape, V = V.shape[-2:], V.flatten(-2)  # [..., I, J, H]
    beta_u = beta_u[:, None] if beta_u.dim() == 1 else beta_u
    zeros = V.new_zeros(V.shape[:-1])
    R = share(zeros) if initial_coupling is None else zeros + initial_coupling
    mean = V.new_zeros(())
    for t, inverse_temperature in enumerate(schedule):
        w = (R * activation[..., None])[..., None]  # [..., I, J, 1]
        m = w.sum(-3, keepdim=True)
        portion = w / torch.where(m + eps == 0, 1, m + eps)
        mean = (1 - momentum) * (portion * V).sum(-3, keepdim=True) + momentum * mean
        squares = (V - mean) ** 2
        var = (portion * squares).sum(-3, keepdim=True) + variance_floor
        cost = (m * (beta_u + var.log() / 2)).sum(-1)
        logit = inverse_temperature * (beta_a - cost)  # [..., 1, J]
        if t < len(schedule) - 1:
            R = share(F.logsigmoid(logit) - (squares / var + var.log()).sum(-1) / 2)
    return mean.squeeze(-3).unflatten(-1, pose_shape), logit.squeeze(-2).sigmoid(), R.detach()


def _among_parents(scores: Tensor) -> Tensor:
    return softmax(scores, -1)

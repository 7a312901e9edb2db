"""EM routing for matrix capsules."""

import torch
from torch import Tensor

from .. import _checks, reference
from .._checks import Pair, Temperature
from .._precision import cast, working_dtype
from .._tracing import fx_leaf
from ..kernels.backends import fused
from ..kernels.layout import Inputs
from ..kernels.settings import EM, PARENTS, WINDOWS, Settings
from .lowering import route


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
    """EM routing (Hinton, Sabour and Frosst, 2018), without storing the votes.

    Args:
        pose: [..., I, P, K], or with no weight the votes [..., I, J, P, D].
        activation: [..., I].
        weight: [T, J, K, D]; child i uses `weight[i % T]`.
        beta_a: [J].
        beta_u: [J] or [J, P*D].
        iterations: the number of M-steps.
        coordinates: [I, P, D], added to every vote of child i.
        inverse_temperature: a number, or one for each iteration; None is
            `0.01 * (1 - 0.95 ** (t + 1))`.
        variance_floor: added to every variance.
        eps: added to a parent's mass wherever it divides.
        momentum: the share of the previous mean that is kept; the first previous mean is 0.
        initial_coupling: R before the first iteration; None is uniform over the parents that
            compete for the child.
        return_couplings: whether to return the last R [..., I, J] too. It carries no gradient.

    Returns:
        The parents' poses [..., J, P, D] and activations [..., J].
    """
    options = inverse_temperature, variance_floor, eps, momentum, initial_coupling
    settings = _settings(iterations, *options, return_couplings)
    dtype = _checks.em_routing(pose, activation, weight, beta_a, beta_u, coordinates)
    if not fused(pose, routing=True):
        return reference.em_routing(
            pose, activation, weight, beta_a, beta_u, iterations, coordinates=coordinates,
            inverse_temperature=inverse_temperature, variance_floor=variance_floor, eps=eps,
            momentum=momentum, initial_coupling=initial_coupling, return_couplings=return_couplings,
        )  # fmt: skip
    if coordinates is not None and coordinates.requires_grad and torch.is_grad_enabled():
        pose, weight = _absorb(coordinates.to(working_dtype(dtype)), pose, weight)
        coordinates = None
    return _route(pose, activation, weight, beta_a, beta_u, coordinates, settings, dtype)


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
    """EM routing from each window of a capsule map, without storing the votes or the windows.

    Args:
        pose: [N, H, W, T, P, K].
        activation: [N, H, W, T].
        weight: [kh, kw, T, J, K, D].
        stride: a number or a pair.
        padding: a number or a pair; padded children have activation 0.
        compete: "all" shares a child among the parents of every window that holds it, as in the
            paper; "window" among one window's parents, as in most PyTorch code.

    The other arguments are those of `em_routing`; the couplings are [N, H', W', kh, kw, T, J].

    Returns:
        The parents' poses [N, H', W', J, P, D] and activations [N, H', W', J].
    """
    options = inverse_temperature, variance_floor, eps, momentum, initial_coupling
    settings = _settings(iterations, *options, return_couplings)
    dtype, strides, pads = _checks.em_routing_conv2d(
        pose, activation, weight, beta_a, beta_u, stride, padding, compete
    )
    if not fused(pose, routing=True):
        return reference.em_routing_conv2d(
            pose, activation, weight, beta_a, beta_u, iterations, stride=stride, padding=padding,
            compete=compete, inverse_temperature=inverse_temperature, variance_floor=variance_floor,
            eps=eps, momentum=momentum, initial_coupling=initial_coupling,
            return_couplings=return_couplings,
        )  # fmt: skip
    kh, kw, types = weight.shape[:3]
    overlap = kh > strides[0] or kw > strides[1]
    over = WINDOWS if compete == "all" and overlap else PARENTS
    settings = settings._replace(over=over, window=(kh, kw, *strides, *pads))
    results = _route(pose, activation, weight.flatten(0, 2), beta_a, beta_u, None, settings, dtype)
    return (*results[:2], results[2].unflatten(3, (kh, kw, types))) if return_couplings else results


def _settings(
    iterations: int,
    inverse_temperature: Temperature,
    variance_floor: float,
    eps: float,
    momentum: float,
    initial_coupling: float | None,
    return_couplings: bool,
) -> Settings:
    schedule = _checks.em_options(
        iterations, inverse_temperature, variance_floor, eps, momentum, initial_coupling
    )
    return Settings(
        EM, schedule, return_couplings=bool(return_couplings), eps=eps, momentum=momentum,
        initial_coupling=-1.0 if initial_coupling is None else initial_coupling,
        variance_floor=variance_floor,
    )  # fmt: skip


def _route(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor | None,
    beta_a: Tensor,
    beta_u: Tensor,
    coordinates: Tensor | None,
    settings: Settings,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    J, P, D = beta_a.shape[0], pose.shape[-2], (pose if weight is None else weight).shape[-1]
    beta_a, beta_u = cast(working_dtype(dtype), beta_a, beta_u)
    betas = torch.cat([beta_u.reshape(J, -1).expand(J, P * D), beta_a[:, None]], 1)
    constant = None if coordinates is None else coordinates.detach().flatten(1)
    inputs = Inputs(pose.flatten(-2), weight, activation, None, betas, constant)
    output, couplings = route(inputs, settings)
    mean, activation = output.to(dtype).split((P * D, 1), -1)
    parents = mean.unflatten(-1, (P, D)).contiguous(), activation.squeeze(-1).contiguous()
    return (*parents, couplings.detach().to(dtype)) if settings.return_couplings else parents


def _absorb(
    coordinates: Tensor, pose: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Gives learned coordinates a gradient: `pose @ W + c` is `[pose, c] @ [W; identity]`."""
    if weight is None:
        return pose + coordinates[:, None], None
    T, J, _, D = weight.shape
    identity = torch.eye(D, dtype=weight.dtype, device=weight.device).expand(T, J, D, D)
    coordinates = coordinates.expand(*pose.shape[:-1], D)
    return torch.cat([pose.to(coordinates.dtype), coordinates], -1), torch.cat(
        [weight, identity], 2
    )

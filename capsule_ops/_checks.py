"""Argument checks, shared by the fused functions and their reference twins.

The kernels trust their caller: whatever passes here must be safe to hand them.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from ._precision import autocasting

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
Pair = int | Sequence[int]
Temperature = float | Sequence[float] | None


def floating(required: dict[str, Tensor], **optional: Tensor | None) -> torch.dtype:
    """Checks that the tensors can be used together, and returns the dtype of the result."""
    first, like = next(iter(required.items()))
    for name, x in (required | optional).items():
        if x is None and name in optional:
            continue
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.dtype not in FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
        if x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got layout {x.layout}")
        if name == first:
            dtype = x.dtype
            continue
        same_device(name, x, first, like)
        if x.dtype != like.dtype:
            if not autocasting(like):
                raise TypeError(f"{name} must be {like.dtype} like {first}, got {x.dtype}")
            dtype = torch.promote_types(dtype, x.dtype)
    return dtype


def same_device(name: str, x: Tensor, other: str, like: Tensor) -> None:
    if x.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like {other}, got {x.device}")


def axes(name: str, x: Tensor, letters: str, *, leading: bool = True) -> Sequence[int]:
    """The sizes of the last axes of x, one for each of the space-separated letters."""
    count = letters.count(" ") + 1
    if x.dim() < count or (not leading and x.dim() > count) or 0 in x.shape[-count:]:
        wanted = ("..., " if leading else "") + letters.replace(" ", ", ")
        raise ValueError(f"{name} must be [{wanted}] with no size 0, got {list(x.shape)}")
    return x.shape[-count:]


def shape(name: str, x: Tensor | None, letters: str, *allowed: Sequence[int]) -> None:
    if x is not None and not any(tuple(x.shape) == tuple(sizes) for sizes in allowed):
        wanted = " or ".join(str(list(sizes)) for sizes in allowed)
        raise ValueError(f"{name} must be {letters} = {wanted}, got {list(x.shape)}")


def broadcasts(name: str, x: Tensor | None, letters: str, sizes: Sequence[int]) -> None:
    if x is not None and (
        x.dim() > len(sizes)
        or any(a != b and a != 1 for a, b in zip(x.shape[::-1], sizes[::-1], strict=False))
    ):
        raise ValueError(f"{name} must broadcast to {letters} = {list(sizes)}, got {list(x.shape)}")


def choice(name: str, value: object, *options: str) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}")


def integer(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def number(name: str, value: float, least: float = 0.0, most: float = math.inf) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (least <= value <= most and -math.inf < value < math.inf):
        raise ValueError(f"{name} must be finite and in [{least}, {most}], got {value}")


def pair(name: str, value: Pair, least: int) -> tuple[int, int]:
    both = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} must be a number or a pair, got {value!r}")
    for one in both:
        integer(name, one, least)
    return int(both[0]), int(both[1])


def weight_for(weight: Tensor, children: int, size: int) -> tuple[int, int]:
    """J and D of a weight for I = children capsules of K = size."""
    T, J, K, D = axes("weight", weight, "T J K D", leading=False)
    if size != K or children % T:
        raise ValueError(
            f"weight must be [T, J, K, D] with K = {size} and T dividing I = {children}, "
            f"got {list(weight.shape)}"
        )
    return J, D


def squash(x: Tensor, dim: int, offset: float, eps: float) -> None:
    floating({"x": x})
    integer("dim", dim, -x.dim())
    if dim >= x.dim():
        raise ValueError(f"dim must be an axis of x, which has {x.dim()}, got {dim}")
    number("offset", offset)
    number("eps", eps)


def votes(name: str, children: Tensor, letters: str, weight: Tensor) -> torch.dtype:
    dtype = floating({name: children, "weight": weight})
    sizes = axes(name, children, letters)
    weight_for(weight, sizes[0], sizes[-1])
    if autocasting(children) and dtype != torch.float64:  # a product, so it follows matmul
        return torch.get_autocast_dtype(children.device.type)
    return dtype


def dynamic_routing(
    u: Tensor,
    weight: Tensor | None,
    iterations: int,
    softmax_over: str,
    bias: Tensor | None,
    logits: Tensor | None,
    mask: Tensor | None,
    activation: Tensor | None,
    agreement: str,
    squash_offset: float,
    squash_eps: float,
) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype of the result, and the shape [..., I, J] of the couplings."""
    dtype = floating({"u": u}, weight=weight, bias=bias, logits=logits, activation=activation)
    if weight is None:
        _, J, D = axes("u (the votes, as weight is None)", u, "I J D")
        children = tuple(u.shape[:-2])
    else:
        J, D = weight_for(weight, *axes("u", u, "I K"))
        children = tuple(u.shape[:-1])
        if J == 1 and logits is not None and logits.dim():
            (J,) = axes("logits", logits, "J")
    integer("iterations", iterations, 1)
    choice("softmax_over", softmax_over, "parents", "children")
    choice("agreement", agreement, "dot", "cosine")
    number("squash_offset", squash_offset)
    number("squash_eps", squash_eps)
    shape("bias", bias, "[J, D]", (J, D))
    broadcasts("logits", logits, "[..., I, J]", (*children, J))
    broadcasts("activation", activation, "[..., I]", children)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise TypeError(f"mask must be a bool tensor, got {getattr(mask, 'dtype', type(mask))}")
        same_device("mask", mask, "u", u)
        broadcasts("mask", mask, "[..., I]", children)
    return dtype, (*children, J)


def batch_mean_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int,
    softmax_over: str,
    squash_over: str,
    bias: Tensor | None,
    squash_eps: float,
) -> torch.dtype:
    dtype = floating({"u": u, "weight": weight}, bias=bias)
    if u.dim() != 3:
        raise ValueError(f"u must be [N, I, K], got {list(u.shape)}")
    shape("bias", bias, "[J, D]", weight_for(weight, *axes("u", u, "I K")))
    number("squash_eps", squash_eps)
    integer("iterations", iterations, 1)
    choice("softmax_over", softmax_over, "parents", "children")
    choice("squash_over", squash_over, "vector", "element", "parents")
    return dtype


def em_options(
    iterations: int,
    inverse_temperature: Temperature,
    variance_floor: float,
    eps: float,
    momentum: float,
    initial_coupling: float | None,
) -> list[float]:
    """The inverse temperature of each iteration."""
    integer("iterations", iterations, 1)
    number("variance_floor", variance_floor)
    number("eps", eps)
    number("momentum", momentum, most=1.0)
    if initial_coupling is not None:
        number("initial_coupling", initial_coupling)
    if inverse_temperature is None:
        return [0.01 * (1 - 0.95 ** (t + 1)) for t in range(iterations)]
    if isinstance(inverse_temperature, (list, tuple)):
        schedule = list(inverse_temperature)
    else:
        schedule = [inverse_temperature] * iterations
    if len(schedule) != iterations:
        raise ValueError(
            f"inverse_temperature must have one number for each of the {iterations} iterations, "
            f"got {len(schedule)}"
        )
    for value in schedule:
        number("inverse_temperature", value, -math.inf)
    return schedule


def em_routing(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor | None,
    beta_a: Tensor,
    beta_u: Tensor,
    coordinates: Tensor | None,
) -> torch.dtype:
    required = {"pose": pose, "activation": activation, "beta_a": beta_a, "beta_u": beta_u}
    dtype = floating(required, weight=weight, coordinates=coordinates)
    if weight is None:
        I, J, P, D = axes("pose (the votes, as weight is None)", pose, "I J P D")
    else:
        I, P, K = axes("pose", pose, "I P K")
        J, D = weight_for(weight, I, K)
    shape("activation", activation, "[..., I]", pose.shape[: -3 if weight is None else -2])
    shape("coordinates", coordinates, "[I, P, D]", (I, P, D))
    _betas(beta_a, beta_u, J, P * D)
    return dtype


def em_routing_conv2d(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor,
    beta_a: Tensor,
    beta_u: Tensor,
    stride: Pair,
    padding: Pair,
    compete: str,
) -> tuple[torch.dtype, tuple[int, int], tuple[int, int]]:
    """The dtype of the result, and stride and padding as pairs."""
    required = {"pose": pose, "activation": activation, "beta_a": beta_a, "beta_u": beta_u}
    dtype = floating(required | {"weight": weight})
    if pose.dim() != 6:
        raise ValueError(f"pose must be [N, H, W, T, P, K], got {list(pose.shape)}")
    H, W, T, P, K = axes("pose", pose, "H W T P K")
    kh, kw, _, J, _, D = axes("weight", weight, "kh kw T J K D", leading=False)
    shape("weight", weight, "[kh, kw, T, J, K, D]", (kh, kw, T, J, K, D))
    shape("activation", activation, "[N, H, W, T]", pose.shape[:-2])
    _betas(beta_a, beta_u, J, P * D)
    choice("compete", compete, "all", "window")
    strides, pads = pair("stride", stride, 1), pair("padding", padding, 0)
    if kh > H + 2 * pads[0] or kw > W + 2 * pads[1]:
        raise ValueError(
            f"weight's {kh}x{kw} kernel must fit in pose's {H}x{W} map with padding {pads}"
        )
    return dtype, strides, pads


def _betas(beta_a: Tensor, beta_u: Tensor, J: int, entries: int) -> None:
    shape("beta_a", beta_a, "[J]", (J,))
    shape("beta_u", beta_u, "[J] or [J, P*D]", (J,), (J, entries))

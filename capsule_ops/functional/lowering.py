"""The last step from a routing function's arguments to its op."""

import math

import torch
from torch import Tensor

from ..autograd import routing
from ..kernels.backends import INTERFACE
from ..kernels.layout import FEW_ROWS, Inputs
from ..kernels.settings import Settings

# The saved state is about 6 / I of the votes. With fewer children than this, a CPU routes given
# votes again in backward: that is faster below 16, and costs under a tenth of the time above.
_FEW_CHILDREN = 64


def route(inputs: Inputs, settings: Settings) -> tuple[Tensor, Tensor]:
    """The output, and the couplings if they are asked for."""
    children, weight = inputs.children, inputs.weight
    # A GPU needs packed weights, and a CPU at least packed rows or columns. Copied here, they
    # serve backward too.
    if weight is not None and (weight.is_cuda or (weight.stride(2) != 1 and weight.stride(3) != 1)):
        weight = weight.contiguous()
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    cheap_to_redo = weight is None and children.is_cpu and children.shape[-3] < _FEW_CHILDREN
    rows = children.shape[: -3 if weight is None else -2]
    cheap_to_redo |= children.is_cpu and not settings.window and few_rows(rows)
    # torch.compile's cache on disk knows an op by its arguments, but holds the size of the saved
    # state. So the interface's number stands for True, and an upgrade finds no stale graph.
    settings = settings._replace(save=INTERFACE if trains and not cheap_to_redo else 0)
    return routing.route(children, weight, *inputs[2:], *settings.pack())[:2]


def route_pairs(tensors: list, pairs: tuple[int, ...], settings: Settings) -> tuple[Tensor, Tensor]:
    """`route` for dynamic routing's tensors, which need only broadcast to `pairs` [..., I, J]."""
    u, weight, activation, logits, bias = tensors
    activation, logits = broadcast(activation, pairs[:-1]), broadcast(logits, pairs)
    return route(Inputs(u, weight, activation, logits, bias, None), settings)


def broadcast(x: Tensor | None, sizes: tuple[int, ...]) -> Tensor | None:
    return None if x is None else x.expand(sizes)


def few_rows(rows: tuple[int, ...]) -> bool:
    """Whether the CPU kernels should fold each row across the SIMD lanes, which saves no state."""
    # In a compiled graph the batch may be dynamic.
    return not torch.compiler.is_compiling() and math.prod(rows) <= FEW_ROWS

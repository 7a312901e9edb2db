"""What the dense and convolutional dynamic-routing layers share."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .base import CapsuleModule, Device, choice, count, parameter

Routed = Tensor | tuple[Tensor, Tensor]  # parents, or (parents, couplings)

_OPTIONS = (
    "softmax_over",
    "detach_votes",
    "leaky",
    "agreement",
    "accumulate",
    "squash_offset",
    "squash_eps",
    "squash_output",
)


def weight_std(children: int, parents: int, size: int, softmax_over: str, leaky: bool) -> float:
    """The deviation of initial weights under which a layer neither saturates nor fades.

    With first couplings c, I unrelated children of length l give a sum of length
    c l std sqrt(I D). Squash maps length 1 to 1/2, so l = 1/2 should give 1. Each agreement then
    adds about c I (l std)^2 times the output to the sum, and above 1 that feeds on itself.
    """
    coupling = 1 / ((parents if softmax_over == "parents" else children) + leaky)
    return min(2 / (coupling * math.sqrt(children * size)), 1 / math.sqrt(coupling * children))


class DynamicRoutingModule(CapsuleModule):
    """The options, bias and learned logits of `dynamic_routing`. A subclass adds `weight`."""

    weight: nn.Parameter
    bias: nn.Parameter | None  # [J, D]
    logits: nn.Parameter | None  # [I, J]

    def __init__(
        self,
        children: int,
        parents: int,
        size: int,
        iterations: int,
        *,
        bias: bool,
        learn_logits: bool,
        softmax_over: str,
        detach_votes: bool,
        leaky: bool,
        agreement: str,
        accumulate: bool,
        squash_offset: float,
        squash_eps: float,
        squash_output: bool,
        weight_shape: tuple[int, ...],
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.iterations = count("iterations", iterations)
        self.learn_logits = learn_logits
        self.softmax_over = choice("softmax_over", softmax_over, "parents", "children")
        self.detach_votes = detach_votes
        self.leaky = leaky
        self.agreement = choice("agreement", agreement, "dot", "cosine")
        self.accumulate = accumulate
        self.squash_offset = squash_offset
        self.squash_eps = squash_eps
        self.squash_output = squash_output
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight = parameter(*weight_shape, **factory)
        self.register_parameter("bias", parameter(parents, size, **factory) if bias else None)
        self.register_parameter(
            "logits", parameter(children, parents, **factory) if learn_logits else None
        )
        self.reset_parameters()

    def initial_std(self) -> float:
        """The standard deviation that `reset_parameters` gives `weight`."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Draw weights scaled to the fan-in; zero the bias and the logits."""
        nn.init.normal_(self.weight, std=self.initial_std())
        for optional in (self.bias, self.logits):
            if optional is not None:
                nn.init.zeros_(optional)

    def route(self, u: Tensor, weight: Tensor | None, logits: Tensor | None, **call: Any) -> Routed:
        """`dynamic_routing` with this layer's options. Given logits add to the learned ones."""
        if self.logits is not None:
            logits = self.logits if logits is None else self.logits + logits
        routed: Routed = self.ops.dynamic_routing(
            u,
            weight,
            self.iterations,
            bias=self.bias,
            logits=logits,
            **self.options(_OPTIONS),
            **call,
        )
        return routed

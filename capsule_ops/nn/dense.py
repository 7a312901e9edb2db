"""Fully connected vector capsules."""

from functools import partial

import torch
from torch import Tensor, nn

from .base import CapsuleModule, Device, choice, count, parameter
from .dynamic import DynamicRoutingModule, Routed, weight_std

_BATCH_MEAN_OPTIONS = (
    "iterations",
    "softmax_over",
    "squash_over",
    "bias",
    "detach_votes",
    "squash_eps",
    "squash_output",
)


class DenseCapsules(DynamicRoutingModule):
    """Route every child to every parent: `[..., I, K]` -> `[..., J, D]`.

    Args:
        in_capsules, in_size, out_capsules, out_size: I, K, J and D.
        in_types: share weights, so that child i uses `weight[i % in_types]`. The layer then takes
            any multiple of `in_types` children, and `in_capsules` sets only the initial scale.
        share_parents: one matrix serves every parent. Only logits tell the parents apart, so pass
            `logits` to each call or set `learn_logits`.
        bias: learn a `[J, D]` term of every sum.
        learn_logits: learn the starting logits `[I, J]`.

    The other options are those of `capsule_ops.dynamic_routing`. `weight` is `[T, J, K, D]`.
    """

    def __init__(
        self,
        in_capsules: int,
        in_size: int,
        out_capsules: int,
        out_size: int,
        iterations: int = 3,
        *,
        in_types: int | None = None,
        share_parents: bool = False,
        bias: bool = False,
        learn_logits: bool = False,
        softmax_over: str = "parents",
        detach_votes: bool = False,
        leaky: bool = False,
        agreement: str = "dot",
        accumulate: bool = True,
        squash_offset: float = 1.0,
        squash_eps: float = 0.0,
        squash_output: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.in_capsules = count("in_capsules", in_capsules)
        self.in_size = count("in_size", in_size)
        self.out_capsules = count("out_capsules", out_capsules)
        self.out_size = count("out_size", out_size)
        self.in_types = None if in_types is None else count("in_types", in_types)
        self.share_parents = share_parents
        types = self.in_types or self.in_capsules
        if in_capsules % types:
            raise ValueError(f"in_types must divide in_capsules ({in_capsules}), got {in_types}")
        super().__init__(
            in_capsules, out_capsules, out_size, iterations,
            bias=bias, learn_logits=learn_logits, softmax_over=softmax_over,
            detach_votes=detach_votes, leaky=leaky, agreement=agreement, accumulate=accumulate,
            squash_offset=squash_offset, squash_eps=squash_eps, squash_output=squash_output,
            weight_shape=(types, 1 if share_parents else out_capsules, in_size, out_size),
            device=device, dtype=dtype,
        )  # fmt: skip

    def initial_std(self) -> float:
        return weight_std(
            self.in_capsules, self.out_capsules, self.out_size, self.softmax_over, self.leaky
        )

    def reset_parameters(self) -> None:
        """As the base class, but parents that share a matrix start from different logits."""
        super().reset_parameters()
        if self.share_parents and self.logits is not None:
            nn.init.normal_(self.logits)

    def forward(
        self,
        u: Tensor,
        mask: Tensor | None = None,
        *,
        activation: Tensor | None = None,
        logits: Tensor | None = None,
        return_couplings: bool = False,
    ) -> Routed:
        """`mask` and `activation` are `[..., I]`; `logits` broadcast to `[..., I, J]`."""
        any_length = self.in_types is not None and self.logits is None
        self.check_input("u", u, "...", "I" if any_length else self.in_capsules, self.in_size)
        if self.share_parents and self.logits is None:
            if logits is None:
                raise ValueError(
                    "DenseCapsules: with share_parents=True every parent would be the same; "
                    "pass logits, or build the layer with learn_logits=True"
                )
            self.check_input("logits", logits, "...", self.out_capsules)
        return self.route(
            u,
            self.weight,
            logits,
            mask=mask,
            activation=activation,
            return_couplings=return_couplings,
        )


class BatchMeanCapsules(CapsuleModule):
    """`capsule_ops.batch_mean_routing` as a layer: `[N, I, K]` -> `[N, J, D]`.

    This is not the paper's algorithm: a sample's result depends on its batch. It is for
    checkpoints that were trained that way. `weight` is `[I, J, K, D]`.
    """

    bias: nn.Parameter | None  # [J, D]

    def __init__(
        self,
        in_capsules: int,
        in_size: int,
        out_capsules: int,
        out_size: int,
        iterations: int = 3,
        *,
        softmax_over: str = "parents",
        squash_over: str = "vector",
        bias: bool = False,
        detach_votes: bool = False,
        squash_eps: float = 0.0,
        squash_output: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_capsules = count("in_capsules", in_capsules)
        self.in_size = count("in_size", in_size)
        self.out_capsules = count("out_capsules", out_capsules)
        self.out_size = count("out_size", out_size)
        self.iterations = count("iterations", iterations)
        self.softmax_over = choice("softmax_over", softmax_over, "parents", "children")
        self.squash_over = choice("squash_over", squash_over, "vector", "element", "parents")
        self.detach_votes = detach_votes
        self.squash_eps = squash_eps
        self.squash_output = squash_output
        new = partial(parameter, device=device, dtype=dtype)
        self.weight = new(in_capsules, out_capsules, in_size, out_size)
        self.register_parameter("bias", new(out_capsules, out_size) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw weights scaled to the fan-in; zero the bias."""
        sizes = self.in_capsules, self.out_capsules, self.out_size
        nn.init.normal_(self.weight, std=weight_std(*sizes, self.softmax_over, leaky=False))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, u: Tensor) -> Tensor:
        self.check_input("u", u, "N", self.in_capsules, self.in_size)
        options = self.options(_BATCH_MEAN_OPTIONS)
        parents: Tensor = self.ops.batch_mean_routing(u, self.weight, **options)
        return parents

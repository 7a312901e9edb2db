"""The two capsule losses."""

from torch import Tensor

from .base import CapsuleModule, choice

_REDUCTIONS = ("mean", "sum", "none")


class MarginLoss(CapsuleModule):
    """`capsule_ops.margin_loss`: lengths `[N, J]` against class indices or a multi-hot target."""

    def __init__(
        self,
        *,
        positive: float = 0.9,
        negative: float = 0.1,
        down_weight: float = 0.5,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.positive = positive
        self.negative = negative
        self.down_weight = down_weight
        self.reduction = choice("reduction", reduction, *_REDUCTIONS)

    def forward(self, lengths: Tensor, target: Tensor) -> Tensor:
        options = self.options(("positive", "negative", "down_weight", "reduction"))
        loss: Tensor = self.ops.margin_loss(lengths, target, **options)
        return loss


class SpreadLoss(CapsuleModule):
    """`capsule_ops.spread_loss`: activations `[N, J]` against class indices.

    The paper raises the margin from 0.2 to 0.9 during training: set `margin`, or pass it to a call.
    """

    def __init__(self, margin: float = 0.2, *, reduction: str = "mean") -> None:
        super().__init__()
        self.margin = margin
        self.reduction = choice("reduction", reduction, *_REDUCTIONS)

    def forward(
        self, activation: Tensor, target: Tensor, margin: float | Tensor | None = None
    ) -> Tensor:
        margin = self.margin if margin is None else margin
        loss: Tensor = self.ops.spread_loss(activation, target, margin, reduction=self.reduction)
        return loss

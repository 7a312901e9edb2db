"""Capsule layers and losses, as `torch.nn` modules."""

from .base import CapsuleModule, use_reference
from .conv import (
    ConvCapsules2d,
    ConvCapsules3d,
    ConvTransposeCapsules2d,
    ConvTransposeCapsules3d,
)
from .dense import BatchMeanCapsules, DenseCapsules
from .losses import MarginLoss, SpreadLoss
from .matrix import ClassMatrixCapsules, ConvMatrixCapsules
from .primary import (
    CapsuleLength,
    FlattenCapsules,
    PrimaryCapsules,
    PrimaryMatrixCapsules,
    Squash,
)

__all__ = [
    "BatchMeanCapsules",
    "CapsuleLength",
    "CapsuleModule",
    "ClassMatrixCapsules",
    "ConvCapsules2d",
    "ConvCapsules3d",
    "ConvMatrixCapsules",
    "ConvTransposeCapsules2d",
    "ConvTransposeCapsules3d",
    "DenseCapsules",
    "FlattenCapsules",
    "MarginLoss",
    "PrimaryCapsules",
    "PrimaryMatrixCapsules",
    "SpreadLoss",
    "Squash",
    "use_reference",
]

"""Fused CPU and GPU kernels for capsule networks."""

from . import autograd, nn, reference
from .dropin import Report, accelerate, restore
from .functional import (
    batch_mean_routing,
    dynamic_routing,
    em_routing,
    em_routing_conv2d,
    margin_loss,
    matrix_votes,
    spread_loss,
    squash,
    vector_votes,
)

__version__ = "0.3.0"

__all__ = [
    "Report",
    "accelerate",
    "autograd",
    "batch_mean_routing",
    "dynamic_routing",
    "em_routing",
    "em_routing_conv2d",
    "margin_loss",
    "matrix_votes",
    "nn",
    "reference",
    "restore",
    "spread_loss",
    "squash",
    "vector_votes",
]

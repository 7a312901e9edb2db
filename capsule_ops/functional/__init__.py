"""The public functions. Each checks its arguments, lowers its options and calls a kernel.

Letters: `...` any leading axes, I children, J parents, K child size, D parent size, P pose rows.
A weight is [T, J, K, D], where T divides I and child i uses `weight[i % T]`.
"""

from ..losses import margin_loss, spread_loss
from .batch_mean import batch_mean_routing
from .dynamic import dynamic_routing
from .em import em_routing, em_routing_conv2d
from .primitives import matrix_votes, squash, vector_votes

__all__ = [
    "batch_mean_routing",
    "dynamic_routing",
    "em_routing",
    "em_routing_conv2d",
    "margin_loss",
    "matrix_votes",
    "spread_loss",
    "squash",
    "vector_votes",
]

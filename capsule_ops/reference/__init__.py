"""Every public function in plain PyTorch, short enough to hold against the papers.

The signatures and meanings are those of the functions in `capsule_ops`, which document them.
These twins store the votes, so they are slow, but they run wherever PyTorch does.
"""

from ..losses import margin_loss, spread_loss
from .dynamic import batch_mean_routing, dynamic_routing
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

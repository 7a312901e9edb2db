"""The autograd Function behind each kernel. Each is also the derivative of a `torch.library` op.

They do not check their arguments: the functions in `capsule_ops` do, and then call the ops.
"""

from .routing import Routing, RoutingBackward, RoutingDoubleBackward
from .standalone import Squash, SquashBackward, Votes

__all__ = [
    "Routing",
    "RoutingBackward",
    "RoutingDoubleBackward",
    "Squash",
    "SquashBackward",
    "Votes",
]

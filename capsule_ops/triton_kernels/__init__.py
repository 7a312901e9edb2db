"""Stand-alone squash and votes on the GPU. The callers check the arguments.

Importing this package imports Triton. With `TRITON_INTERPRET=1` the kernels run on CPU tensors.
"""

from .squash import squash_backward, squash_forward
from .votes import votes_forward

__all__ = ["squash_backward", "squash_forward", "votes_forward"]

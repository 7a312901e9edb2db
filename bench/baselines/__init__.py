"""The fastest plain PyTorch that we can write, and the code that most people do write.

Speed here depends mostly on the order of the axes in memory. So each algorithm is written once,
over a *layout*: a string with one letter for each axis, outermost first.
"""

from torch import Tensor


def arrange(x: Tensor, axes: str, layout: str) -> Tensor:
    """View x, whose axes are `axes`, in `layout`. Axes of size 1 come and go as needed."""
    x = x.squeeze([n for n, axis in enumerate(axes) if axis not in layout])
    kept = [axis for axis in axes if axis in layout]
    x = x.permute([kept.index(axis) for axis in layout if axis in kept])
    return x[tuple(slice(None) if axis in kept else None for axis in layout)]

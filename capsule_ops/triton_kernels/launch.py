"""What the kernels' launchers share."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

WARPS = 4


def launch(kernel: Any, programs: int, out: Tensor, *args: Any, **constants: Any) -> None:
    """Run `kernel(out, *args)` on out's device and its current stream, in a grid with x only."""
    wide = tl.float64 if out.dtype == torch.float64 else tl.float32
    with torch.cuda.device_of(out):
        kernel[(programs,)](out, *args, **constants, WIDE=wide, num_warps=WARPS)


def block(size: int, most: int) -> int:
    """The least power of two that holds `size`, or `most` if that is smaller."""
    return min(1 << (size - 1).bit_length(), max(most, 1))


def blocks(size: int, each: int) -> int:
    return -(-size // each)

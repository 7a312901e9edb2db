"""Large buffers on a CPU."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_LARGE = 4 << 20  # bytes; NumPy's bound for the same advice

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fresh(x: Tensor) -> Tensor:
    """Asks for huge pages for a new, unwritten x.

    The allocator maps a large buffer afresh on every call, and its faults on small pages take
    longer than the kernel that fills it.
    """
    if sys.platform == "linux" and x.nbytes >= _LARGE and x.is_cpu:
        skipped = -x.data_ptr() % mmap.PAGESIZE
        _madvise(x.data_ptr() + skipped, x.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return x


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, outside autograd."""
    return x if x.dtype == dtype else fresh(torch.empty_like(x, dtype=dtype)).copy_(x)


def packed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same, and contiguous."""
    if x.dtype == dtype and x.is_contiguous():
        return x
    return fresh(x.new_empty(x.shape, dtype=dtype)).copy_(x)

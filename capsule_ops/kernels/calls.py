"""What every call of a compiled kernel needs: views of tensors, scratch memory and workers."""

import torch
from torch import Tensor

from .backends import Backend


class Call:
    """Collects a kernel's arguments, and keeps alive the tensors that they point into."""

    def __init__(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.alive: list[Tensor | None] = []
        self.fields: dict[str, object] = {
            "float64": dtype == torch.float64,
            "workers": backend.worker_count(),
            "room": backend.room,
        }

    def view(
        self, name: str, x: Tensor | None, row_axes: int = 3, tangent: Tensor | None = None
    ) -> None:
        """Passes x, whose first `row_axes` axes are made three."""
        if x is None:
            return
        if row_axes > 3:  # outputs are laid out so that this never copies one
            x = x.flatten(2, row_axes - 1)
            tangent = None if tangent is None else tangent.flatten(2, row_axes - 1)
        if tangent is not None and tangent.stride() != x.stride():
            x, tangent = x.contiguous(), tangent.contiguous()
        self.alive += x, tangent
        strides = (0,) * (3 - row_axes) + x.stride()
        self.fields[name] = x.data_ptr(), 0 if tangent is None else tangent.data_ptr(), strides

    def allocate(self, size: int) -> int:
        """Scratch comes from torch, whose allocator knows about streams and CUDA graphs."""
        self.alive.append(scratch := torch.empty(size, dtype=torch.uint8, device=self.device))
        return scratch.data_ptr()


def three_axes(rows: torch.Size) -> tuple[int, ...]:
    """The sizes that go with `Call.view`."""
    if len(rows) > 3:
        return rows[0], rows[1], rows[2:].numel()
    return (1,) * (3 - len(rows)) + tuple(rows)

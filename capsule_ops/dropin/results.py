"""Turns a plan's results into what the layer returned: the same shapes and strides."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Output:
    """How to make one leaf of what the layer returns or stores."""

    result: str | None = None  # the name of a plan's result, or "rows" for the batch size
    order: tuple[int, ...] | None = None
    shape: tuple[int, ...] = ()
    memory: tuple[int, ...] | None = None  # axes by falling stride: later `.view` calls rely on it
    detached: bool = False
    constant: Any = None

    def build(self, results: dict[str, Tensor], rows: int, dtype: torch.dtype | None) -> Any:
        if self.result is None:
            return self.constant
        if self.result == "rows":
            return rows
        x = results[self.result]
        if self.order is not None:
            x = x.permute(self.order)
        x = x.reshape(self.shape)
        if self.detached:
            x = x.detach()
        if dtype is not None and x.dtype != dtype:
            x = x.to(dtype)
        if self.memory is None:
            return x.contiguous()
        back = [self.memory.index(axis) for axis in range(len(self.memory))]
        return x.permute(self.memory).contiguous().permute(back)

"""Batch norm that works with the trainer: across its processes, and for its averaged weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm2d):
    """With `shared`, over the batch of all processes. `nn.SyncBatchNorm` is for GPUs only."""

    shared = False

    def forward(self, x: Tensor) -> Tensor:
        if not (self.shared and self.training):
            return super().forward(x)

        def mean(values: Tensor) -> Tensor:
            count = values.new_full((1,), values[:, 0].numel())
            sums = _SumOverProcesses.apply(torch.cat([values.sum((0, 2, 3)), count]))
            return (sums[:-1] / sums[-1])[:, None, None]

        centred = x.float() - mean(x.float())
        normal = centred * (mean(centred.square()) + self.eps).rsqrt()
        return (normal * self.weight[:, None, None] + self.bias[:, None, None]).to(x.dtype)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(*gradient)


def norms_in(network: nn.Module) -> list[BatchNorm]:
    return [module for module in network.modules() if isinstance(module, BatchNorm)]


@torch.no_grad()
def calibrate(network: nn.Module, batches: Iterable[Sequence[Tensor]]) -> None:
    """Measure the statistics anew. Those of the training weights do not fit the averaged ones."""
    norms = norms_in(network)
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    for inputs in batches if norms else ():
        network(*inputs)
    network.eval()

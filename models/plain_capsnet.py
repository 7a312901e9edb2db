"""A CapsNet as public PyTorch code usually writes it, for the demo to accelerate.

It uses nothing of `capsule_ops`, on purpose.
"""

import torch
from torch import Tensor, nn


def squash(x: Tensor) -> Tensor:
    squared = (x**2).sum(dim=-1, keepdim=True)
    return squared / (1 + squared) * x / torch.sqrt(squared + 1e-8)


class DigitCaps(nn.Module):
    def __init__(self, children: int, parents: int, iterations: int) -> None:
        super().__init__()
        self.iterations = iterations
        self.W = nn.Parameter(0.05 * torch.randn(1, children, parents, 16, 8))

    def forward(self, u: Tensor) -> Tensor:
        u_hat = torch.matmul(self.W, u[:, :, None, :, None]).squeeze(-1)  # [N, I, J, 16]
        b = u_hat.new_zeros(*u_hat.shape[:3], 1)
        for i in range(self.iterations):
            c = torch.softmax(b, dim=2)
            v = squash((c * u_hat).sum(dim=1, keepdim=True))
            if i < self.iterations - 1:
                b = b + (u_hat * v).sum(dim=-1, keepdim=True)
        return v.squeeze(1)


class PlainCapsNet(nn.Module):
    """Takes the arguments of `CapsNet`, but has no decoder."""

    def __init__(
        self,
        in_channels: int,
        size: int,
        classes: int,
        *,
        channels: int,
        primary_types: int,
        kernel: int,
        stride: int,
        iterations: int,
    ) -> None:
        super().__init__()
        side = ((size - kernel) // stride + 1 - kernel) // 2 + 1
        self.conv = nn.Conv2d(in_channels, channels, kernel, stride)
        self.primary = nn.Conv2d(channels, primary_types * 8, kernel, 2)
        self.digits = DigitCaps(side * side * primary_types, classes, iterations)

    def forward(self, images: Tensor) -> Tensor:
        x = self.primary(torch.relu(self.conv(images)))
        u = squash(x.permute(0, 2, 3, 1).reshape(len(x), -1, 8))
        return self.digits(u).norm(dim=-1)

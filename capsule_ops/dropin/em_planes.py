"""EM layers that take activations [N, T, H, W] and poses [N, T * P * P, H, W], in either order.

The layout of coder3000/SR-CapsNet and its copies.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from . import em
from .plan import Key, Tensors, spell
from .probe import Probe


@dataclass(frozen=True)
class Planes:
    keys: tuple[Key, Key]  # the poses, the activations
    shape: tuple[int, int, int, int]

    def read(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        pose, activation = [tensors[key].movedim(1, -1) for key in self.keys]
        _, _, types, size = self.shape
        return pose.unflatten(-1, (types, size, size)), activation

    def code(self) -> tuple[str, str]:
        pose, activation = (f"{spell(key)}.movedim(1, -1)" for key in self.keys)
        _, _, types, size = self.shape
        return f"{pose}.unflatten(-1, {(types, size, size)})", activation


def propose(probe: Probe) -> Iterator[em.EmPlan]:
    size, pose = em.pose_size(probe), probe.arguments[probe.main]
    if not size or pose.dim() != 4:
        return
    rows, channels, height, width = pose.shape
    types, rest = divmod(channels, size * size)
    for n, activation in probe.arguments.items():
        if not rest and activation.shape == (rows, types, height, width):
            planes = Planes((probe.main, n), (height, width, types, size))
            yield from em.fit(probe, planes, cancels=False, first_coupling=1.0)

"""EM layers that take one tensor [N, H, W, T * (P * P + 1)]: every pose, then every activation.

The layout of yl-1993/Matrix-Capsules-EM-PyTorch and its copies.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from . import em
from .plan import Key, Tensors, spell
from .probe import Probe


@dataclass(frozen=True)
class Packed:
    keys: tuple[Key]
    shape: tuple[int, int, int, int]

    def read(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        x, (_, _, types, size) = tensors[self.keys[0]], self.shape
        pose, activation = x.split([types * size * size, types], -1)
        return pose.unflatten(-1, (types, size, size)), activation

    def code(self) -> tuple[str, str]:
        x, (_, _, types, size) = spell(self.keys[0]), self.shape
        return f"{x}[..., :-{types}].unflatten(-1, {(types, size, size)})", f"{x}[..., -{types}:]"


def propose(probe: Probe) -> Iterator[em.EmPlan]:
    size, x = em.pose_size(probe), probe.arguments[probe.main]
    if size and x.dim() == 4 and x.shape[3] % (size * size + 1) == 0:
        shape = x.shape[1], x.shape[2], x.shape[3] // (size * size + 1), size
        yield from em.fit(probe, Packed((probe.main,), shape), cancels=True, first_coupling=None)

"""A routing call's options, in the form that the kernels read: see csrc/problem.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

DYNAMIC, EM = range(2)  # RuleName
PARENTS, CHILDREN, WINDOWS = range(3)  # Over


class Fields(NamedTuple):
    """What a rule's header declares, for votes of H entries."""

    outputs: int
    kept: int


def rule_fields(rule: int, H: int) -> Fields:
    return Fields(H + 1, 4 * H + 4) if rule == EM else Fields(H, 2 * H)


class Settings(NamedTuple):
    rule: int
    schedule: Sequence[float]  # a number for each iteration
    # Integers:
    over: int = PARENTS
    return_couplings: int = False
    leaky: int = False
    detach_votes: int = False
    accumulate: int = True
    cosine: int = False
    squash_output: int = True
    save: int = True  # whether forward keeps its state; if not, a backward runs it again
    # Numbers:
    initial_coupling: float = -1.0
    offset: float = 1.0
    root_eps: float = 0.0
    eps: float = 0.0
    variance_floor: float = 0.0
    momentum: float = 0.0
    window: Sequence[int] = ()  # kernel, stride and padding, each a pair; empty for a dense layer

    def pack(self) -> tuple[list[int], list[float]]:
        """A torch op takes only plain lists."""
        values: tuple[Any, ...] = self
        integers = [self.rule, *values[_INTEGERS], *self.window]
        return [int(x) for x in integers], [float(x) for x in (*values[_NUMBERS], *self.schedule)]

    @staticmethod
    def unpack(integers: Sequence[int], numbers: Sequence[float]) -> "Settings":
        i, n = 1 + _INTEGERS.stop - _INTEGERS.start, _NUMBERS.stop - _NUMBERS.start
        return Settings._make(
            (integers[0], numbers[n:], *integers[1:i], *numbers[:n], integers[i:])
        )


_INTEGERS, _NUMBERS = slice(2, 10), slice(10, 16)

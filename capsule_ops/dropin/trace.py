"""Watches a layer run: which operations, on which tensors, with which constants.

Random trials show that two analytic functions are equal. They say nothing about a clamp or a
branch that only acts on values the trials did not reach, so every operation on the data must be on
a list of smooth ones.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .plan import Key
from .tree import flatten

CONSTANT, MASK, DATA = range(3)  # what a tensor's values depend on
LARGEST_FLOOR = 1e-6  # a clamp of a length from below, up to this, only guards a division

_SMOOTH = """
    _to_copy copy clone _unsafe_view cat stack repeat repeat_interleave index index_select
    index_put constant_pad_nd im2col unsafe_split fill zero where masked_fill squeeze unsqueeze
    transpose t add sub rsub mul div neg reciprocal pow sqrt rsqrt exp log sigmoid addcmul
    mm bmm mv dot addmm baddbmm _trilinear sum mean linalg_vector_norm norm
    _softmax _safe_softmax _log_softmax logsumexp
"""
SMOOTH = frozenset(_SMOOTH.split())
_SIZES = frozenset({"linalg_vector_norm", "norm", "sqrt", "exp"})
_MASK_TESTS = frozenset({"eq", "ne", "gt", "logical_not", "bitwise_not"})
_NOISE = "draws random numbers (dropout or noise), so no other code gives the same result"
_BRANCH = "reads a tensor's values in Python, so it may act differently on other data"


@dataclass(frozen=True)
class Step:
    name: str
    arguments: tuple[Any, ...]  # the positional ones that are not tensors
    shape: tuple[int, ...]  # of the result


class Trace(TorchDispatchMode):
    """Also turns the float32 tensors that a layer makes for itself into float64."""

    def __init__(self, sample: Mapping[Key, Tensor], masks: set[int]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.objections: list[tuple[int, str]] = []  # with the number of the step
        self.random = False
        self.read: set[Key] = set()
        self.added: set[Key] = set()  # as they are: a bias, never a weight
        self._keys = {_storage(x): key for key, x in sample.items()}
        self._levels = {at: MASK if key in masks else DATA for at, key in self._keys.items()}
        self._origins: dict[int, str] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes seconds

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Escapes(self), self:
            yield

    def count(self, *names: str) -> int:
        return sum(step.name in names for step in self.steps)

    def constants(self, *names: str) -> list[float]:
        """The numbers that these operations were given, smallest first."""
        given = (x for step in self.steps if step.name in names for x in step.arguments)
        return sorted({float(x) for x in given if type(x) in (int, float)})

    def objection(self, outside: range = range(0), excused: Collection[str] = ()) -> str | None:
        """The first reason, outside the given steps, why trials would prove nothing."""
        reasons = (why for at, why in self.objections if at not in outside and why not in excused)
        return _NOISE if self.random else next(reasons, None)

    def object(self, reason: str) -> None:
        self.objections.append((len(self.steps), reason))

    def level(self, x: Tensor) -> int:
        return self._levels.get(_storage(x), DATA)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = func.overloadpacket.__name__.rstrip("_")
        if kwargs.get("dtype") == torch.float32:
            kwargs["dtype"] = torch.float64
        makes = name.startswith("new_") or name.endswith("_like") or name == "lift_fresh"
        inputs = [] if makes else _tensors((args, kwargs))
        level = max(map(self.level, inputs), default=CONSTANT)
        plain = tuple(x for x in args if not _tensors(x))
        if name in ("eq", "ne") and any(type(x) is float and math.isnan(x) for x in plain):
            level = CONSTANT  # nothing equals NaN, so this guard never acts
        keys = {self._keys[at] for at in map(_storage, inputs) if at in self._keys}
        self.read |= keys
        if name == "add":
            self.added |= keys
        self.random |= torch.Tag.nondeterministic_seeded in func.tags
        if any(_storage(x) not in self._levels for x in inputs):
            self.object("reads a tensor that is no argument or floating-point attribute of it")
        elif level != CONSTANT and name in ("_local_scalar_dense", "equal", "allclose"):
            self.object(_BRANCH)
        elif level != CONSTANT and not (func.is_view or self._harmless(name, level, args, plain)):
            self.object(f"applies {name}, which is no part of a known routing rule")

        result = func(*args, **kwargs)
        if name == "lift_fresh" and result.dtype == torch.float32:
            result = result.double()
        outputs = _tensors(result)
        whole = kwargs.get("rounding_mode") or any(not x.is_floating_point() for x in outputs[:1])
        if level == DATA and whole:
            self.object("rounds its data to whole numbers")
        if not func.is_view or makes:
            origin = self._origin(name, inputs, plain)
            for at in map(_storage, outputs):
                self._levels[at], self._origins[at] = level, origin
        if name in ("add", "mul"):  # an epsilon may be written as a tensor
            plain += tuple(x.item() for x in inputs if x.numel() == 1 and not self.level(x))
        self.steps.append(Step(name, plain, tuple(outputs[0].shape) if outputs else ()))
        return result

    def _harmless(self, name: str, level: int, args: Any, plain: tuple[Any, ...]) -> bool:
        if name in _MASK_TESTS:
            return level == MASK and len(plain) == len(args) - 1 and set(plain) <= {0, 1}
        if name == "convolution":  # a 1x1 kernel is a matrix product
            return args[1].shape[2:].numel() == 1
        if name in ("max", "amax"):  # steadies a hand-written softmax; of a stack, it is a clamp
            return self._origins.get(_storage(args[0])) != "joined"
        if name == "nan_to_num":  # finite logits give no NaN, and the trials cover masked ones
            return self._origins.get(_storage(args[0])) == "shares" and not any(plain[:1])
        if name in ("clamp", "clamp_min", "maximum"):
            x, floor, *ceiling = args
            if isinstance(floor, Tensor) and floor.numel() == 1 and self.level(floor) == CONSTANT:
                floor = floor.item()
            small = type(floor) in (int, float) and floor <= LARGEST_FLOOR
            return small and ceiling in ([], [None]) and self._is_size(x)
        return name in SMOOTH

    def _is_size(self, x: Tensor) -> bool:
        return self._origins.get(_storage(x)) in ("size", "shares")

    def _origin(self, name: str, inputs: list[Tensor], plain: tuple[Any, ...]) -> str:
        """The result may be a "size" (never negative), a softmax's "shares", or "joined"."""
        if name == "_softmax":
            return "shares"
        if name in ("cat", "stack", "constant_pad_nd"):
            return "joined"
        square = (name, plain) == ("pow", (2,)) or (
            name == "mul" and inputs[1:] and inputs[0] is inputs[1]
        )
        sizes = all(map(self._is_size, inputs))
        kept = name in ("sum", "mean", "clone", "_to_copy") and sizes
        return "size" if square or kept or name in _SIZES else ""


class _Escapes(TorchFunctionMode):
    """Sees the ways out of PyTorch that never reach the dispatcher."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__") and self.trace.level(args[0]):
            self.trace.object(_BRANCH)
        if name in ("register_hook", "retain_grad"):
            self.trace.object("watches the gradient of a tensor that fused routing never makes")
        return func(*args, **(kwargs or {}))


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def _tensors(nested: Any) -> list[Tensor]:
    leaves: list[Any] = []
    flatten(nested, leaves)
    return [x for x in leaves if isinstance(x, Tensor)]

"""What a proof rests on besides tensors: the layer's code, and the settings that it reads.

A fact is a path from the layer to a value, so it stays true of a copy, or of a saved model that is
loaded later, unless something was really changed: `layer.num_iterations`, a global, the source.
"""

import dis
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .plan import Refusal

_PLAIN: tuple[type, ...] = type(None), bool, int, float, str, torch.device, torch.dtype, torch.Size
_PLAIN += np.generic, Enum
_LIBRARIES = {"torch", "numpy", "capsule_ops", "einops", *sys.stdlib_module_names}
_MACHINERY = {*dir(nn.Module())} - {"forward"}
_DEEPEST = 4  # objects within objects: self.config.model.routing.iterations

Path = tuple[str | tuple[Any], ...]  # attribute names, and items as (key,)


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


@dataclass(frozen=True)
class Fact:
    path: Path
    measure: str  # "value", "length", "name", "code", or a tensor's "identity"
    value: Any

    def holds(self, layer: nn.Module) -> bool:
        value: Any = layer
        try:
            for step in self.path:
                value = getattr(value, step) if isinstance(step, str) else value[step[0]]
            if self.measure == "value":
                return is_plain(value) and value == self.value
            return _measure(self.measure, value) == self.value
        except (AttributeError, LookupError, TypeError):
            return False

    def __str__(self) -> str:
        names = [s if isinstance(s, str) else s[0] for s in self.path]
        if "__globals__" in names:
            names = names[len(names) - names[::-1].index("__globals__") :]
        elif "__mro__" in names:
            names = names[names.index("__mro__") + 2 :]
        return ".".join(str(name) for name in names if name != "__func__")


def collect(layer: nn.Module, stored: Collection[str]) -> tuple[Fact, ...]:
    """The facts that `forward` can reach by the names in its code, less those it sets itself."""
    names = {"forward"}
    while True:  # a helper's names may be attributes of an object that was passed by earlier
        count = len(names)
        facts = tuple(_Walk(names, layer, stored).visit(layer, (), 0))
        if len(names) == count:
            return facts


class _Walk:
    def __init__(self, names: set[str], layer: nn.Module, stored: Collection[str]) -> None:
        self.names, self.layer, self.stored = names, layer, stored
        self.seen: set[int] = set()

    def visit(self, value: Any, path: Path, depth: int) -> Iterator[Fact]:
        if is_plain(value):
            yield Fact(path, "value", value)
            return
        if isinstance(value, MethodType):
            value, path = value.__func__, (*path, "__func__")
        if isinstance(value, Tensor):
            yield Fact(path, "identity", id(value))
            return
        if id(value) in self.seen or depth > _DEEPEST:
            return
        self.seen.add(id(value))
        if isinstance(value, FunctionType):
            yield from self._function(value, path)
        elif isinstance(value, nn.Module):
            yield from self._module(value, path)
        elif isinstance(value, (list, tuple, dict)):
            yield Fact(path, "length", len(value))
            keys = list(value) if isinstance(value, dict) else range(len(value))
            for key in keys:
                if len(value) <= 64 or key in self.names:
                    yield from self.visit(value[key], (*path, (key,)), depth + 1)
        elif isinstance(value, np.ndarray):
            raise Refusal(f"reads the array {Fact(path, '', None)}, whose changes cannot be seen")
        elif not (isinstance(value, (ModuleType, type)) and _from_library(value)):
            yield Fact(path, "name", _measure("name", value))
            for name in (
                ("func", "args", "keywords") if type(value) is partial else sorted(self.names)
            ):
                if not name.startswith("__") and hasattr(value, name):
                    yield from self.visit(getattr(value, name), (*path, name), depth + 1)

    def _function(self, function: FunctionType, path: Path) -> Iterator[Fact]:
        if _from_library(function):
            yield Fact(path, "name", function.__name__)
            return
        yield Fact(path, "code", _digest(function.__code__))
        for place, default in enumerate(function.__defaults__ or ()):
            yield from self.visit(default, (*path, "__defaults__", (place,)), 0)
        self.names.update(_names(function.__code__))
        for name in sorted(function.__globals__.keys() & _globals(function.__code__)):
            yield from self.visit(function.__globals__[name], (*path, "__globals__", (name,)), 0)
        for place, cell in enumerate(function.__closure__ or ()):
            if function.__code__.co_freevars[place] != "__class__":
                at = (*path, "__closure__", (place,), "cell_contents")
                yield from self.visit(cell.cell_contents, at, 0)

    def _module(self, module: nn.Module, path: Path) -> Iterator[Fact]:
        names = self.names
        if path:
            yield Fact(path, "name", _measure("name", module))
        if _from_library(type(module)):  # Softmax.dim, Dropout.p
            names = {name for name in vars(module) if not name.startswith("_")}
            names |= {name for name, x in module._parameters.items() if x is None}
            if isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
                yield Fact(path, "length", len(module._modules))
                names = set(module._modules)
        for name in sorted(names - _MACHINERY):
            if module is self.layer and (name == "forward" or name in self.stored):
                continue
            known = not name.startswith("__") and hasattr(module, name)
            if known and not isinstance(value := getattr(module, name), Tensor):
                yield from self.visit(value, (*path, name), 0)
        # Counted from the end, a class keeps its place when the swap adds a subclass.
        for place, kind in enumerate(reversed(type(module).__mro__), 1):
            for name in () if _from_library(kind) else sorted(self.names & vars(kind).keys()):
                member, at = getattr(kind, name), (*path, "__class__", "__mro__", (-place,), name)
                if isinstance(member, property):
                    yield from self.visit(member.fget, (*at, "fget"), 0)
                elif isinstance(member, FunctionType):
                    yield from self.visit(member, at, 0)


def _from_library(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    # Code run through exec() may claim to be "builtins", and a user's own "code.py" is no library.
    if isinstance(value, type) and name == "builtins":
        return value is object
    return str(name).split(".")[0] in _LIBRARIES - {"builtins", "code"}


def _measure(measure: str, value: Any) -> Any:
    if measure == "code":
        return _digest(value.__code__)
    if measure == "identity":
        return id(value)
    if measure == "length":
        return len(value)
    named = isinstance(value, (FunctionType, BuiltinFunctionType))
    return value.__name__ if named else type(value).__name__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _globals(code: CodeType) -> Iterator[str]:
    """Not every name: `x.data` must not tie a layer to a script's own `data`."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)


def _digest(code: CodeType) -> int:
    return _checksum(code)


# What torch.compiler.assume_constant_result does, without the seconds spent importing the compiler.
_digest._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=1024)
def _checksum(code: CodeType) -> int:
    """The same in every process, and wherever in its file the function stands."""
    constants = [
        _digest(x)
        if isinstance(x, CodeType)
        else sorted(map(repr, x))
        if type(x) is frozenset
        else x
        for x in code.co_consts
    ]
    return zlib.crc32(code.co_code + repr((constants, code.co_names)).encode())

"""Lets the copy of a layer that is built for one batch size run at another.

Probing at a batch of 128 costs sixty times what it does at 2. A wrong guess here costs only time,
since the proof ends with the unchanged code at its own batch size.
"""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import nn

CHEAP_ROWS = 8  # such a number may as well be a count of iterations, or an axis


def holders(layer: nn.Module, rows: int) -> Iterator[dict[str, Any]]:
    """Guesses at the attributes and methods that hold the batch size, the narrowest first."""
    builtin = dir(nn.Module())
    attributes = {name: x for name, x in vars(layer).items() if name not in builtin}
    yield from ({name: x} for name, x in attributes.items() if type(x) is int and x == rows)
    if rows > CHEAP_ROWS:
        methods = {
            name: MethodType(x, layer)
            for name, x in inspect.getmembers(type(layer), inspect.isfunction)
            if (name == "forward" or name not in builtin)
            and inspect.isfunction(inspect.getattr_static(layer, name))
        }
        yield methods
        yield methods | {name: x for name, x in attributes.items() if renumber(x, rows, 2) is not x}


def renumber(value: Any, old: int, new: int) -> Any:
    """A copy with `new` for `old`: as a literal, a global, or a field of a configuration."""
    if old == new:
        return value
    if type(value) is int:
        return new if value == old else value
    if type(value) is tuple:
        return tuple(renumber(x, old, new) for x in value)
    if isinstance(value, CodeType):
        return value.replace(co_consts=renumber(value.co_consts, old, new))
    if isinstance(value, MethodType) and isinstance(f := value.__func__, FunctionType):
        read = f.__globals__.keys() & f.__code__.co_names
        scope = f.__globals__ | {name: _settings(f.__globals__[name], old, new) for name in read}
        code, defaults = renumber((f.__code__, f.__defaults__), old, new)
        return MethodType(FunctionType(code, scope, None, defaults, f.__closure__), value.__self__)
    return _settings(value, old, new)


def _settings(value: Any, old: int, new: int) -> Any:
    if type(value) is int:
        return renumber(value, old, new)
    fields = value if type(value) is dict else getattr(value, "__dict__", {})
    changed = {name: new for name, x in fields.items() if type(x) is int and x == old}
    if not changed:
        return value
    return value | changed if fields is value else SimpleNamespace(**{**fields, **changed})

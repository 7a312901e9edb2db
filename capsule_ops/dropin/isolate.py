"""Keeps the user's model and random state out of reach of the probing."""

import copy
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .swap import HOOKS, unswap


def replica(model: nn.Module, *, hooks: bool = False) -> nn.Module:
    """A copy that runs the original code of every layer.

    A plain `deepcopy` fails on what models often hold: a lock, a logger, the last call's output.
    """
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    memo: dict[int, Any] = {id(m): object.__new__(type(m)) for m in modules}
    for module in modules:
        for x in (*vars(module).values(), *module._buffers.values()):
            if isinstance(x, Tensor) and not x.is_leaf:
                memo[id(x)] = x.detach().clone().requires_grad_()
    for module in modules:
        twin = memo[id(module)]
        for name, value in vars(module).items():
            if name in HOOKS and not hooks:
                value = type(value)()
            elif name in ("_parameters", "_buffers", "_modules"):
                value = copy.deepcopy(value, memo)
            elif not _is_wrapper(module):
                with suppress(Exception):  # what cannot be copied is shared
                    value = copy.deepcopy(value, memo)
            vars(twin)[name] = value
        unswap(twin)
        vars(twin).pop("_compiled_call_impl", None)
        if _is_wrapper(module):  # its own forward would reach the user's module
            vars(twin)["forward"] = next(twin.children())
    return copy.deepcopy(model, memo)


def _is_wrapper(module: nn.Module) -> bool:
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    return isinstance(module, parallel) or "_orig_mod" in module._modules  # from torch.compile


def host_random_state() -> tuple[Any, ...]:
    """The state of Python's and NumPy's generators, in a form that `==` compares."""
    kind, keys, *rest = np.random.get_state()
    return random.getstate(), (kind, tuple(keys.tolist()), *rest)  # type: ignore[attr-defined]


@contextmanager
def sandbox() -> Iterator[None]:
    """Restores every random generator on leaving, and hides the layers' deprecation warnings."""
    python, numpy = host_random_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

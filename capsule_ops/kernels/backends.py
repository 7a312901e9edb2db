"""Loads the compiled modules, and decides which kernels serve a tensor.

The binaries are top-level modules, so that a checkout's source folder finds the installed ones.
"""

import functools
import importlib
import importlib.util
import os
import warnings
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd import forward_ad

INTERFACE = 4  # kInterface in csrc/problem.h
REINSTALL = "run `pip install .` in the capsule-ops checkout"


@dataclass(frozen=True)
class Backend:
    module: ModuleType  # holds the routing kernels
    target: str
    workers: int | None = None  # None: torch's thread count
    triton: bool = False  # whether Triton holds the stand-alone squash and votes
    # For the votes of a few rows on a CPU. glibc maps 32 MiB or more afresh on every call, and
    # those page faults cost more than making the votes again.
    room: int = 24 << 20
    narrow: str | None = None  # a target with 8 lanes, for calls that would leave half of 16 idle

    def worker_count(self) -> int:
        return self.workers or torch.get_num_threads()


def _load(name: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"the compiled module {name} is not installed ({error})") from error
    if module.interface != INTERFACE:
        raise ImportError(f"{module.__file__} was built from another version of the source")
    return module


def _cpu_backend() -> Backend:
    try:
        module = _load("_capsule_ops_cpu")
    except ImportError as error:
        raise ImportError(f"capsule_ops: {error}; {REINSTALL}") from error
    available = module.instruction_sets
    target = os.environ.get("CAPSULE_OPS_ISA") or available[-1]
    if target not in available:
        raise ValueError(
            f"CAPSULE_OPS_ISA must be one of {available} on this processor, got {target!r}"
        )
    return Backend(module, target, narrow="avx2" if target == "avx512" else None)


cpu = _cpu_backend()  # the tests put each other back end in its place


@functools.cache
def cuda(index: int) -> Backend | str:
    """The routing kernels for one GPU, or why there are none."""
    try:
        module = _load("_capsule_ops_cuda")
    except ImportError as error:
        return str(error)
    if not torch.cuda.is_available():
        return "they are built, but torch sees no GPU"
    with torch.cuda.device(index):
        problem = module.problem_with(index)
    if problem:
        return f"they are built, but CUDA says: {problem}"
    return Backend(module, "cuda", torch.cuda.get_device_properties(index).multi_processor_count)


def for_routing(x: Tensor) -> Backend:
    backend = cuda(x.device.index) if x.is_cuda else cpu
    if isinstance(backend, str):  # an exported program, on a machine that lacks the kernels
        raise RuntimeError(f"capsule_ops has no CUDA kernels for {x.device}: {backend}")
    return backend


def uses_triton(x: Tensor) -> bool:
    return x.is_cuda or cpu.triton


@functools.cache
def _routes_on_gpu(index: int) -> bool:
    backend = cuda(index)
    if isinstance(backend, str):
        warnings.warn(
            f"capsule_ops routes on cuda:{index} in plain PyTorch, which is much slower, as it has "
            f"no CUDA kernels: {backend}. To build them, {REINSTALL} with this GPU visible, or "
            "with TORCH_CUDA_ARCH_LIST set; CUDA 13 needs driver 580 or newer.",
            stacklevel=2,
        )
    return not isinstance(backend, str)


@torch.compiler.assume_constant_result
def _gpu_has_kernels(index: int, routing: bool) -> bool:
    return torch.version.hip is None and (_routes_on_gpu(index) if routing else HAS_TRITON)


HAS_TRITON = importlib.util.find_spec("triton") is not None


def fused(x: Tensor, *, routing: bool = False) -> bool:
    """Whether a call on x goes to a kernel rather than to the reference."""
    # A registered op gives zeros, with no error, under forward-mode AD. Both tests are private
    # torch API: tests/ops/test_torch.py fails if either changes.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()):
        return False
    return x.is_cpu or (x.is_cuda and _gpu_has_kernels(x.device.index, routing))


def _plain_keys(device: str) -> set[int]:
    """What the dispatcher sees in an ordinary tensor, made in inference mode or outside it."""

    def keys(name: str) -> torch._C.DispatchKeySet:
        return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))

    inference = keys(device) | keys(f"Autocast{device}")
    tracked = inference | keys(f"Autograd{device}") | keys("ADInplaceOrView")
    return {inference.raw_repr(), tracked.raw_repr()}


_PLAIN_KEYS = _plain_keys("CPU") | _plain_keys("CUDA")


def needs_dispatcher(tensors: list[Tensor]) -> bool:
    """Whether a mode, a transform, a profiler or a special tensor has to see a call as an op.

    This is private torch API too, and tested in the same place.
    """
    keys = torch._C._dispatch_keys
    for x in tensors:
        if keys(x).raw_repr() not in _PLAIN_KEYS:
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function(tensors)
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
    )

"""Reruns a copy of one layer, in float64, on drawn inputs and weights."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from .facts import is_plain
from .isolate import default_dtype, host_random_state, replica
from .plan import Made, Plan, Refusal, Tensors, gather, spell
from .rebatch import holders, renumber
from .record import Call
from .trace import Trace
from .tree import Skeleton, flatten, unflatten

_NORMALISATIONS = _NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm


@dataclass
class Run:
    """What one call of the original code gave."""

    rows: int
    skeleton: Skeleton  # of (the return value, {attribute that forward set: its value})
    leaves: list[Any]


class Probe:
    def __init__(self, layer: nn.Module, call: Call) -> None:
        if not all(isinstance(x, Tensor) or is_plain(x) for x in call.values):
            raise Refusal("takes an argument that is neither a tensor nor a plain value")
        self.call = call
        self.arguments = {n: x for n, x in enumerate(call.values) if isinstance(x, Tensor)}
        floats = [n for n, x in self.arguments.items() if x.is_floating_point() and x.dim() > 1]
        if not floats:
            raise Refusal("takes no capsules")
        self.main = max(floats, key=lambda n: self.arguments[n].numel())
        self.device = self.arguments[self.main].device
        self.masks = {n for n, x in self.arguments.items() if n != self.main and _is_mask(x)}
        self.module = replica(layer)
        self.state = dict(_floating_state(self.module))
        self.fixed = {  # buffers and constants, whose gradients nobody asks for
            name
            for name, x in self.state.items()
            if not (x.requires_grad or isinstance(x, nn.Parameter))
        }
        self.statistics = {  # a normalisation's running ones, which its own code keeps updating
            f"{path}.{name}"
            for path, module in self.module.named_modules()
            if isinstance(module, _NormBase)
            for name in ("running_mean", "running_var")
        }
        self.stored: dict[str, Any] = {}
        self._note_stores()
        self._generator = torch.Generator().manual_seed(0)
        # A layer built for one batch size is probed at others, by changing what holds that number.
        self.batch_holders: dict[str, Any] = {}
        self.fixed_batch = not self._find_batch_axes()
        self.example_rows = self.arguments[self.main].shape[self.batch_axes[self.main]]
        self.rows = self.example_rows if self.fixed_batch else 2
        self.made: dict[Made, range] = {}  # with the steps of the trace that make each
        self.inspected: set[str] = set()  # the objections that `inspect` has met
        self.trace = self.inspect(training=False)
        self.state = {name: x for name, x in self.state.items() if name not in self.stored}

    def draw(self, rows: int, resized: Mapping[tuple[int, int], int] | None = None) -> Tensors:
        """Standard normal arguments and state; `resized` maps (argument, axis) to another size."""
        sizes = dict.fromkeys(self.batch_axes.items(), rows) | dict(resized or {})
        sample: Tensors = {}
        for n, x in self.arguments.items():
            values = self.normal([sizes.get((n, axis), size) for axis, size in enumerate(x.shape)])
            if n in self.masks:  # 0, 1 and 2, since `* mask` and `mask != 0` differ
                within = [axis for axis in range(x.dim()) if axis != self.batch_axes.get(n)]
                values -= values.mean(within, keepdim=True)  # so that no sample loses every child
                values = (values > 0).double() + (values > 0.8)
            sample[n] = values if x.is_floating_point() else values.to(x.dtype)
        for name, x in self.state.items():
            values = self.normal(x.shape)
            positive = x.numel() == 1 or name in self.statistics  # under a log, or a root
            sample[name] = values.exp() if positive else values
        return sample

    def example(self, rows: int) -> Tensors:
        """The layer's own weights, and the first rows of the recorded call."""
        sample: Tensors = {}
        for n, x in self.arguments.items():
            x = x.narrow(self.batch_axes[n], 0, rows) if n in self.batch_axes else x
            sample[n] = x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
        return sample | {name: x.detach().double() for name, x in self.state.items()}

    def load(self, sample: Tensors) -> list[Any]:
        """Puts the sample's state into the copy, and returns the leaves of its call."""
        for name in self.state:
            path, _, last = name.rpartition(".")
            owner = self.module.get_submodule(path)
            homes: Any = owner._parameters, owner._buffers
            x = sample[name].detach().clone() if name in self.statistics else sample[name]
            next((home for home in homes if last in home), vars(owner))[last] = x
        built_for = len(self.arguments[self.main])
        for name, value in self.batch_holders.items():
            vars(self.module)[name] = renumber(value, built_for, self.rows_of(sample))
        return [sample.get(n, x) for n, x in enumerate(self.call.values)]

    def run(self, sample: Tensors, trace: Trace | None = None) -> Run:
        """The original code, in float64 whichever dtype it asks for."""
        with default_dtype(torch.float64), (trace or Trace(sample, self.masks)).watching():
            return self.run_as_is(sample)

    def run_as_is(self, sample: Tensors) -> Run:
        args, kwargs = unflatten(self.call.skeleton, iter(self.load(sample)))
        self.stored.clear()
        returned = self.module.forward(*args, **kwargs)
        leaves: list[Any] = []
        return Run(self.rows_of(sample), flatten((returned, self.stored), leaves), leaves)

    def run_plan(self, plan: Plan, sample: Tensors, wanted: Collection[str] | None = None) -> dict:
        tensors = gather(self.module, self.load(sample), plan.keys)
        return plan.results(tensors, self.rows_of(sample), wanted)

    def rows_of(self, sample: Tensors) -> int:
        return sample[self.main].shape[self.batch_axes[self.main]]

    def inspect(self, training: bool) -> Trace:
        """Traces one call, and refuses a layer that does more than return and store results."""
        sample = self.draw(self.rows)
        kept = {key: x.clone() for key, x in sample.items()}
        for x in sample.values():
            x.requires_grad_(x.is_floating_point())
        trace, random_state = Trace(sample, self.masks), host_random_state()
        self.module.train(training)
        for name in self.stored:  # a layer that reads what its last call stored now fails
            vars(self.module).pop(name, None)
        try:
            with torch.enable_grad(), self._noting_children(sample, trace):
                self.run(sample, trace)
        except Refusal:
            raise
        except Exception as error:
            if isinstance(error, AttributeError) and "has no attribute" in str(error):
                raise Refusal("carries state from one call to the next") from error
            raise Refusal(f"does not run on drawn inputs: {error!r}") from error
        trace.random |= host_random_state() != random_state
        self.inspected.update(reason for _, reason in trace.objections)
        for key, x in sample.items():
            if not torch.equal(x, kept[key]) or (key in self.stored and key in trace.read):
                raise Refusal(f"changes {spell(key)} as it runs")
        return trace

    def vote_scales(self, child: str) -> list[str]:
        """The tensors of a submodule that its output grows with."""
        names = [name for name in self.state if name.startswith(child + ".")]
        owners = [name.rpartition(".")[0] for name in names]
        if names and isinstance(self.module.get_submodule(owners[-1]), _NORMALISATIONS):
            names = [name for name in names if name.startswith(owners[-1] + ".")]
        return [name for name in names if name not in self.statistics]

    def normal(self, shape: Any) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.to(self.device, torch.float64)

    def _note_stores(self) -> None:
        """Makes `self.name = value` inside forward one more result of the call."""

        def store(module: nn.Module, name: str, value: Any) -> None:
            if name != "training":
                if module is not self.module:
                    raise Refusal(f"an inner module stores {name} as it runs")
                self.stored[name] = value
            nn.Module.__setattr__(module, name, value)

        for module in self.module.modules():
            kind = type(module)
            if not kind.__module__.startswith("torch."):
                members = {"__setattr__": store, "__module__": kind.__module__}
                module.__class__ = type(kind.__name__, (kind,), members)

    def _find_batch_axes(self) -> bool:
        """Sets the batch axis of each argument, and says whether its size may change."""
        main = self.arguments[self.main]

        def axes_like(axis: int) -> dict[int, int]:
            size = main.shape[axis]
            return {
                n: axis if x.shape[axis : axis + 1] == (size,) else x.shape.index(size)
                for n, x in self.arguments.items()
                if size in x.shape
            }

        self.module.eval()
        free: list[tuple[int, dict]] = [(axis, {}) for axis in range(main.dim() - 1)]
        held = ((0, guess) for guess in holders(self.module, len(main)))
        for axis, guess in chain(free, held):
            self.batch_axes, self.batch_holders = axes_like(axis), guess
            with suppress(Exception), torch.no_grad():
                two, three = (self.run(self.draw(n)).leaves for n in (2, 3))
                pairs = zip(two, three, strict=True)
                if any(isinstance(x, Tensor) and 3 * x.numel() == 2 * y.numel() for x, y in pairs):
                    return True
            vars(self.module).update(guess)
        self.batch_axes, self.batch_holders = axes_like(0), {}
        return False

    @contextmanager
    def _noting_children(self, sample: Tensors, trace: Trace) -> Iterator[None]:
        """Notes each submodule that is handed the main argument, reshaped at most."""
        main = sample[self.main]
        starts: list[int] = []

        def after(name: str, child: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            steps = range(starts.pop(), len(trace.steps))
            x = args[0] if len(args) == 1 and not kwargs else None
            if not (isinstance(x, Tensor) and isinstance(output, Tensor)):
                return
            if x.data_ptr() == main.data_ptr() and x.numel() == main.numel() and x.is_contiguous():
                shape = None if x.shape == main.shape else (-1, *x.shape[1:])
                self.made[Made(name, self.main, shape)] = steps

        handles = []
        for name, child in self.module.named_children():
            handles += [
                child.register_forward_pre_hook(lambda *_: starts.append(len(trace.steps))),
                child.register_forward_hook(partial(after, name), with_kwargs=True),
            ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()


def _is_mask(x: Tensor) -> bool:
    return not x.is_floating_point() or bool(((x == 0) | (x == 1)).all())


def _floating_state(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and tensor attributes alike: any of them may hold other values later."""
    for path, module in layer.named_modules():
        for name, x in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(x, Tensor) and x.is_floating_point():
                yield f"{path}.{name}".lstrip("."), x

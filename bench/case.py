"""One workload in one mode: its tensors, the step that is timed, and the right answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from .plain_layers import accelerated
from .workloads import BATCHED, Form, Inputs, Workload

MODES = {"forward": "forward", "train": "forward + backward", "penalty": "gradient penalty"}
# The largest error in any result or gradient, over that tensor's largest entry.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
REFERENCE_VOTES = 2**21  # the float64 reference takes slices of the batch with this many numbers


def _tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _leaves(inputs: Inputs) -> Inputs:
    return {name: x for name, x in inputs.items() if x.requires_grad}


def _moved(inputs: Inputs, device: str, dtype: torch.dtype) -> Inputs:
    """Fresh leaves. Given logits are noise that no model learns, so they take no gradient."""
    return {
        name: nn.Parameter(x.detach().to(device, dtype), requires_grad=name != "logits")
        if x.is_floating_point()
        else x.to(device)
        for name, x in inputs.items()
    }


def _slices(inputs: Inputs, size: int) -> list[Inputs]:
    parts = {name: x.split(size) for name, x in inputs.items() if name in BATCHED}
    return [inputs | dict(zip(parts, xs, strict=True)) for xs in zip(*parts.values(), strict=True)]


def _in_slices(form: Form, size: int, **inputs: Tensor) -> tuple[Tensor, ...]:
    """Small temporaries stay in the cache, and the allocator reuses their pages."""
    parts = [_tuple(form(**part)) for part in _slices(inputs, size)]
    return tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))


def _in_float32(form: Form, dtype: torch.dtype, **inputs: Tensor) -> tuple[Tensor, ...]:
    """Most CPUs have no half-precision products, and torch's stand-ins are many times slower."""
    wide = {name: x.float() if x.dtype == dtype else x for name, x in inputs.items()}
    return tuple(y.to(dtype) for y in _tuple(form(**wide)))


@dataclass
class Case:
    workload: Workload
    mode: str
    batch: int
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    @cached_property
    def inputs(self) -> Inputs:
        torch.manual_seed(0)
        return _moved(self.workload.inputs(self.batch), self.device, self.dtype)

    @cached_property
    def upstream(self) -> list[Tensor]:
        """Random gradients for the outputs."""
        sample = _moved(_slices(self.inputs, 1)[0], self.device, self.dtype)
        with torch.no_grad():
            outputs = _tuple(self.workload.ours(sample, plain=True)())
        torch.manual_seed(1)
        return [torch.randn(self.batch, *y.shape[1:]).to(y) for y in outputs]

    def step(self, call: Callable[[], Any]) -> Callable[[], Inputs]:
        """What is timed. It returns the outputs and the gradients, by name."""
        upstream = [] if self.mode == "forward" else self.upstream
        return partial(self._step, call, _leaves(self.inputs), upstream)

    def _step(self, call: Callable[[], Any], leaves: Inputs, upstream: list[Tensor]) -> Inputs:
        with torch.set_grad_enabled(self.mode != "forward"):
            outputs = _tuple(call())
        results = {f"output {n}": y.detach() for n, y in enumerate(outputs)}
        if self.mode == "forward":
            return results
        wrt = list(leaves.values())
        if self.mode == "penalty":  # a critic's score, and the penalty on each sample's slope
            (slope,) = torch.autograd.grad(outputs, wrt[0], upstream, create_graph=True)
            penalty = 10 * (slope.flatten(1).norm(dim=1) - 1).square().sum()
            outputs, upstream = (*outputs, penalty), [*upstream, torch.ones_like(penalty)]
        return results | dict(zip(leaves, torch.autograd.grad(outputs, wrt, upstream), strict=True))

    def call(self, contender: str, form: str = "") -> Callable[[], Any]:
        """The forward pass of an interface of ours, or a "typical", "eager" or "compiled" form."""
        if contender == "ours":
            return self.workload.ours(self.inputs)
        if contender == "layer":
            module, arguments = self.workload.layer(), dict(self.inputs)
            for name, _ in list(module.named_parameters()):
                setattr(module, name, arguments.pop(name))
            return partial(module, **arguments)
        if contender == "accelerate":
            return accelerated(self.workload, self.inputs)
        name, _, size = form.partition("/")
        function = self.workload.forms()[name]
        if contender == "compiled":
            torch.compiler.reset()  # forms share code, and would reach the limit on recompilations
            threads = {"cpp.threads": torch.get_num_threads()}  # makes it part of the cache's key
            function = torch.compile(function, fullgraph=True, dynamic=False, options={**threads})
        if size and int(size) < self.batch:
            function = partial(_in_slices, function, int(size))
        if self.device == "cpu" and self.dtype != torch.float32:
            function = partial(_in_float32, function, self.dtype)
        return partial(function, **self.inputs)

    @cached_property
    def expected(self) -> Inputs:
        """The step's results from the reference in float64, a slice of the batch at a time."""
        size = max(1, REFERENCE_VOTES // self.workload.votes())
        total: Inputs = {}
        pieces: dict[str, list[Tensor]] = {}
        for n, part in enumerate(_slices(self.inputs, size)):
            part = _moved(part, self.device, torch.float64)
            upstream = [g[n * size : (n + 1) * size].double() for g in self.upstream]
            results = self._step(self.workload.ours(part, plain=True), _leaves(part), upstream)
            for name, x in results.items():
                if name in BATCHED or name not in part:
                    pieces.setdefault(name, []).append(x.float())
                else:
                    total[name] = total[name].add_(x) if n else x.clone()
        whole = total | {name: torch.cat(xs) for name, xs in pieces.items()}
        return {name: x.float() for name, x in whole.items()}

    def errors(self, results: Inputs) -> dict[str, float]:
        """For each output and gradient, the largest error over the largest entry."""
        errors = {}
        for name, want in self.expected.items():
            assert results[name].shape == want.shape, f"{name} is {list(results[name].shape)}"
            error = (results[name] - want).abs_().max() / want.abs().max()
            errors[name] = error.nan_to_num(torch.inf).item()
        return errors

    def votes_bytes(self) -> int:
        return self.batch * self.workload.votes() * self.dtype.itemsize

    def gradient_bytes(self) -> int:
        return 0 if self.mode == "forward" else sum(x.nbytes for x in _leaves(self.inputs).values())

    def least_traffic(self) -> int:
        """The bytes of every input, output and gradient, each moved once."""
        outputs = sum(g.nbytes for g in self.upstream) * (1 if self.mode == "forward" else 2)
        return sum(x.nbytes for x in self.inputs.values()) + outputs + self.gradient_bytes()

    def multiply_adds(self) -> int:
        """The step's arithmetic, if it stored its votes."""
        # A product's derivative is two products. The penalty differentiates a forward pass and
        # the half of a backward pass that gives the slope.
        passes = {"forward": 1, "train": 3, "penalty": 6}[self.mode]
        return passes * self.batch * self.workload.multiply_adds()

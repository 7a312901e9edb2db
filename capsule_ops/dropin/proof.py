"""Accepts a plan only if it agrees with the original code in every trial."""

from contextlib import suppress

import torch
from torch import Tensor

from .facts import is_plain
from .layout import ROWS
from .match import TOLERANCE, difference, explain
from .plan import Key, Made, Plan, Refusal, Tensors, spell
from .probe import Probe
from .swap import ANY, Argument, Route, Setting, setting
from .trace import Trace

LARGE_BATCH = 1025
LARGE_VOTES = 4_000_000, 32_000_000  # numbers in the votes of the large batch: the aim, the limit


class Mismatch(Refusal):
    """This plan is wrong; another may be right."""


def prove(probe: Probe, plan: Plan) -> Route:
    trials = _Trials(probe, plan)
    rows, other = probe.rows, probe.rows + (not probe.fixed_batch)
    trials.compare(trials.draw(other, 2.0), "at another batch size", training=False)
    trials.compare(trials.draw(rows, 8.0), "on large values", optional=True)
    trials.compare(trials.draw(rows, plan.faint), "on small values", training=False)
    for when, (key, shift) in plan.extremes.items():
        sample = trials.draw(rows, 1.0)
        sample[key] += shift
        trials.compare(sample, when, optional=True)
    own = probe.example(min(other, probe.example_rows))
    if probe.rows_of(own) > 1:
        trials.compare(own, "on the example", gradients=False, optional=True)
    for value in (0, 1) if probe.masks else ():
        sample = trials.draw(rows, 1.0)
        for n in probe.masks:
            sample[n].select(probe.batch_axes.get(n, 0), 0).fill_(value)
        trials.compare(sample, f"where a sample's mask is all {value}", optional=True)

    fewest, most = rows, None
    if probe.fixed_batch:
        most = rows
    elif probe.batch_holders:  # only now does its code run unchanged
        fewest = most = probe.example_rows
        when = f"at batch size {most}"
        trials.compare(trials.draw(most, 2.0), when)
        trials.compare(trials.draw(most, 2.0), when, training=False, gradients=False)
    else:
        aim, limit = (votes // plan.votes_per_row for votes in LARGE_VOTES)
        for size in {min(aim, LARGE_BATCH), min(limit, probe.example_rows)}:
            if size > other:
                trials.compare(trials.draw(size, 2.0), f"at batch size {size}", gradients=False)
        with suppress(Refusal):  # a bare `squeeze()` drops the batch axis of a single sample
            trials.compare(trials.draw(1, 1.0), "on one sample")
            fewest = 1
    arguments = _arguments(probe, trials.varying_axes())
    return Route(
        plan=plan,
        call=probe.call.skeleton,
        arguments=arguments,
        rows=(fewest, most),
        state=tuple((key, tuple(probe.state[key].shape)) for key in trials.state_read),
        returned=trials.skeleton,
        outputs=trials.outputs,
        dtypes=trials.dtypes(min(rows, fewest)),
        difference=trials.worst,
    )


class _Trials:
    """Starts with the trial that finds each of the layer's outputs among the plan's results."""

    def __init__(self, probe: Probe, plan: Plan) -> None:
        self.probe, self.plan, self.worst = probe, plan, 0.0
        used = probe.trace.read - probe.fixed | {*plan.keys}
        self.state_read = [name for name in probe.state if name in used]
        sample = self.draw(probe.rows, 1.0)
        _require_gradients(probe, sample)
        probe.module.eval()
        with torch.enable_grad():
            run = probe.run(sample)
        with torch.no_grad():
            other = run if probe.fixed_batch else probe.run(self.draw(probe.rows + 1, 1.0))
            self.outputs = explain(run, other, probe.run_plan(plan, sample))
        self.skeleton = run.skeleton
        self.compare(sample, "in training mode")

    def draw(self, rows: int, strength: float, resized: dict | None = None) -> Tensors:
        sample = self.probe.draw(rows, resized)
        self.plan.condition(sample, strength)
        return sample

    def compare(
        self,
        sample: Tensors,
        when: str,
        *,
        training: bool = True,
        gradients: bool = True,
        optional: bool = False,  # proves nothing, and passes, if the original is not finite
    ) -> None:
        probe = self.probe
        probe.module.train(training)
        leaves = _require_gradients(probe, sample)
        trace = Trace(sample, probe.masks)
        with torch.set_grad_enabled(gradients):
            try:
                run = probe.run(sample, trace)
                results = probe.run_plan(self.plan, sample, [o.result or "" for o in self.outputs])
                built = [output.build(results, run.rows, None) for output in self.outputs]
            except Exception as error:
                raise Mismatch(f"fails {when}: {error!r}") from error
            if reason := trace.objection(excused=probe.inspected):
                raise Refusal(f"{when}, it {reason}")
            if run.skeleton != self.skeleton:
                raise Mismatch(f"returns or stores other things {when}")
            pairs = []
            for theirs, ours in zip(run.leaves, built, strict=True):
                if isinstance(theirs, Tensor) and isinstance(ours, Tensor):
                    if theirs.shape != ours.shape or theirs.requires_grad != ours.requires_grad:
                        raise Mismatch(f"its output has another shape or no gradient {when}")
                    pairs.append(("output", theirs, ours))
                elif not (is_plain(theirs) and is_plain(ours) and theirs == ours):
                    raise Mismatch("carries state from one call to the next")
            count = len(pairs)
            if gradients:
                pairs += _gradients(probe, [p[1:] for p in pairs if p[1].requires_grad], leaves)
        if optional and not all(theirs.isfinite().all() for _, theirs, _ in pairs):
            return
        # A gradient that is 0 in theory holds only rounding errors of the larger ones.
        floor = 1e-9 * max((theirs.abs().max().item() for _, theirs, _ in pairs[count:]), default=0)
        worst = self.worst
        for place, (what, theirs, ours) in enumerate(pairs):
            gap = difference(theirs, ours, 1e-300 + (floor if place >= count else 0))
            if gap > TOLERANCE:
                raise Mismatch(f"its {what} differs by {gap:.0e} {when}")
            worst = max(worst, gap)
        self.worst = worst

    def varying_axes(self) -> set[tuple[int, int]]:
        """The (argument, axis) pairs that count children, if their number may change."""
        size, probe = self.plan.varying_size, self.probe
        for axis, length in enumerate(probe.arguments[probe.main].shape):
            if length == size and axis != probe.batch_axes[probe.main]:
                axes = {(probe.main, axis)} | {
                    (n, at)
                    for n, x in probe.arguments.items()
                    for at, other in enumerate(x.shape)
                    if n != probe.main and other == size and at != probe.batch_axes.get(n)
                }
                with suppress(Refusal):
                    for other in (2 * length + 1, max(2, length // 3)):
                        sample = self.draw(probe.rows, 2.0, dict.fromkeys(axes, other))
                        self.compare(sample, "with another number of children")
                    return axes
        return set()

    def dtypes(self, rows: int) -> dict[Setting, tuple[torch.dtype | None, ...]]:
        """The dtypes of the original's outputs, which hang on its float32 zeros and on autocast."""
        probe, sample = self.probe, self.draw(rows, 1.0)
        seen = {key: x.dtype for key, x in (probe.arguments | probe.state).items()}
        floats = [key for key in seen if seen[key].is_floating_point]
        halves = torch.bfloat16, torch.float16
        cases: list[tuple[dict, torch.dtype | None]] = [(seen, None)]
        for dtype in (torch.float32, torch.float64, *halves):
            cases.append((seen | dict.fromkeys(floats, dtype), None))
        for low in halves:
            single = seen | dict.fromkeys(floats, torch.float32)
            for lowered in ([], [probe.main], [key for key in floats if isinstance(key, int)]):
                cases.append((single | dict.fromkeys(lowered, low), low))

        used: list[Key] = [*probe.arguments, *self.state_read]
        table: dict[Setting, tuple[torch.dtype | None, ...]] = {}
        for dtypes, half in cases:
            cast = {key: x.to(dtypes[key]) for key, x in sample.items()}
            with torch.autocast(probe.device.type, half, half is not None), torch.no_grad():
                key = setting([cast[name] for name in used])
                alike = {dtypes[name] for name in floats}
                if key in table:
                    continue
                try:
                    leaves = probe.run_as_is(cast).leaves
                    found = tuple(x.dtype if isinstance(x, Tensor) else None for x in leaves)
                except Exception:  # its own float32 zeros, most likely; the fused call has none
                    if len(alike) > 1:
                        continue
                    found = (None,) * len(self.outputs)
                with suppress(TypeError):  # a mix of dtypes that the fused call rejects
                    if len(alike) > 1 and half is None:
                        probe.run_plan(self.plan, cast)
                    table[key] = found
        return table


def made_steps(probe: Probe, plan: Plan) -> range:
    """The steps of the trace that the plan leaves to a submodule."""
    return next((probe.made[key] for key in plan.keys if isinstance(key, Made)), range(0))


def _arguments(probe: Probe, varying: set[tuple[int, int]]) -> tuple[Argument, ...]:
    marks = dict.fromkeys(probe.batch_axes.items(), ROWS) | dict.fromkeys(varying, ANY)
    return tuple(
        Argument(tuple(marks.get((n, axis), size) for axis, size in enumerate(x.shape)))
        if isinstance(x, Tensor)
        else Argument(None, x)
        for n, x in enumerate(probe.call.values)
    )


def _require_gradients(probe: Probe, sample: Tensors) -> Tensors:
    keys = [key for key, x in sample.items() if x.is_floating_point() and key not in probe.fixed]
    return {key: sample[key].requires_grad_() for key in keys}


def _gradients(
    probe: Probe, outputs: list[tuple], leaves: Tensors
) -> list[tuple[str, Tensor, Tensor]]:
    if not outputs:
        return []
    upstream = [probe.normal(theirs.shape) for theirs, _ in outputs]
    try:
        both = [
            torch.autograd.grad(side, list(leaves.values()), upstream, allow_unused=True)
            for side in zip(*outputs, strict=True)
        ]
    except RuntimeError as error:
        raise Mismatch(f"its backward pass fails: {error!r}") from error
    pairs = []
    for key, theirs, ours in zip(leaves, *both, strict=True):
        # None and zeros are not the same to an optimiser, or to DistributedDataParallel.
        if (theirs is None) != (ours is None):
            raise Mismatch(f"only one of the two gives {spell(key)} a gradient")
        if theirs is not None:
            pairs.append((f"gradient for {spell(key)}", theirs, ours))
    return pairs

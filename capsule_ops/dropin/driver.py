"""Decides which modules to examine, and swaps those that a plan is proven for."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import nn

from . import dynamic_search, em_packed, em_planes, facts
from .isolate import replica, sandbox
from .plan import Refusal
from .probe import Probe
from .proof import Mismatch, made_steps, prove
from .record import Call, record
from .report import NO_ROUTING, NOT_CALLED, Replacement, Report
from .swap import Route, Swap, install, swap_of, unswap

FAMILIES: list[Callable[[Probe], Iterator[Any]]] = [
    em_packed.propose,
    em_planes.propose,
    dynamic_search.propose,
]
MOST_PROOFS = 12


def accelerate(model: nn.Module, /, *example_inputs: Any, **example_kwargs: Any) -> Report:
    """Swaps the model's routing layers, in place, for fused calls that give the same results.

    A copy of the model is run once as `model(*example_inputs, **example_kwargs)`. A layer is
    recognised by what it computes, and swapped only if its outputs and gradients are reproduced on
    random inputs and weights. It keeps its parameters, state-dict keys, hooks and quirks. Every
    other layer, and every call unlike the example, runs the original code.

    Returns a report that prints as a table. `report.undo()` reverses the swap.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not example_inputs and not example_kwargs:
        raise TypeError("accelerate needs an example input: accelerate(model, x)")
    layers = {name: m for name, m in model.named_modules() if not _is_builtin(m)}
    swaps: dict[str, Swap] = {}
    reasons: dict[str, str] = {}
    with sandbox(), torch.no_grad():
        calls = record(model, list(layers), example_inputs, example_kwargs)
        for name in _order(layers):
            within = [swap for other, swap in swaps.items() if _inside(other, name)]
            # Around a swapped layer, only a module that makes its votes has more to gain.
            if any(_inside(name, other) for other in swaps) or not all(map(_takes_votes, within)):
                continue
            try:
                swaps[name] = _examine(layers[name], calls.get(name))
            except Refusal as refusal:
                reasons[name] = str(refusal)
            except Exception as error:  # a layer that cannot be probed must not stop the others
                reasons[name] = f"could not be probed: {error!r}"

    report = Report()
    for name, layer in layers.items():
        if any(_inside(name, other) for other in swaps):
            continue
        if name in swaps:
            install(layer, swaps[name])
            report.replaced[name] = Replacement.of(swaps[name].routes)
            report._layers.append(layer)
        elif not any(_inside(other, name) for other in swaps):
            unswap(layer)  # an earlier swap whose proof no longer holds
            report.skipped[name] = reasons[name]
    return report


def _order(layers: dict[str, nn.Module]) -> list[str]:
    """Modules with parameters of their own, outermost first; then the rest, innermost first.

    So a layer comes before the submodule that it hands its votes to, and before its wrappers.
    """
    owners = [name for name, layer in layers.items() if list(layer.parameters(recurse=False))]
    return owners + [name for name in reversed(layers) if name not in owners]


def _inside(name: str, outer: str) -> bool:
    return name != outer and name.startswith(f"{outer}." if outer else "")


def _is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.", "capsule_ops."))


def _takes_votes(swap: Swap) -> bool:
    return any(getattr(route.plan, "weight", True) is None for route in swap.routes)


def _examine(layer: nn.Module, calls: list[Call] | None) -> Swap:
    earlier = swap_of(layer)
    routes = list(earlier.routes) if earlier and not earlier.broken_fact(layer) else []
    known = len(routes)
    refusal = Refusal(NOT_CALLED if calls is None else NO_ROUTING)
    if calls and "forward" in vars(layer):
        raise Refusal("its forward has been replaced on the instance")
    for call in calls or ():
        if all(route.admit(layer, call.skeleton, call.values) is None for route in routes):
            try:
                routes.append(_recognise(Probe(layer, call)))
            except Refusal as error:
                refusal = error
    if not routes:
        raise refusal
    if earlier and len(routes) == known:
        return earlier
    stored = [name for route in routes for name in route.returned[2][1][1]]
    inner = tuple(name for name, _ in layer.named_modules() if name)
    lasting = tuple(f for f in facts.collect(replica(layer), stored) if f.measure != "identity")
    swap = Swap(tuple(routes), lasting, inner)
    if hooked := swap.hooked(layer):
        raise Refusal(f"its submodule {hooked} has hooks, which a fused call would bypass")
    if broken := swap.broken_fact(layer):
        raise Refusal(f"it reads {broken}, which does not keep its value")
    return swap


def _recognise(probe: Probe) -> Route:
    before = facts.collect(probe.module, probe.stored)
    training = probe.inspect(training=True)
    for fact in before:
        if not fact.holds(probe.module):
            raise Refusal(f"changes {fact} as it runs")
    objection = probe.trace.objection() or training.objection()
    if objection:  # unless it lies in a submodule that makes the votes, and will still be called
        others = [training.objection(steps) for steps in probe.made.values()]
        if all(others):
            raise Refusal(others[0] if others else objection)

    refusal = None
    for plan in islice(chain.from_iterable(family(probe) for family in FAMILIES), MOST_PROOFS):
        steps = made_steps(probe, plan)
        try:
            if reason := probe.trace.objection(steps) or training.objection(steps):
                raise Refusal(reason)
            return prove(probe, plan)
        except Mismatch as mismatch:
            refusal = refusal or Refusal(f"is close to a known rule, but {mismatch}")
        except Refusal as error:
            refusal = refusal or error
    makers = " or ".join(made.child for made in probe.made)
    given = f" from what {makers} returns" if objection else ""
    raise refusal or Refusal(f"no known routing rule gives its output{given}")

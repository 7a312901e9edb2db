"""Holds a swapped layer against its original."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from capsule_ops import accelerate, functional

ROUTINGS = "dynamic_routing", "batch_mean_routing", "em_routing", "em_routing_conv2d"


@contextmanager
def fused_calls():
    """The names of the fused functions that get called."""
    calls = []

    def counted(name, function):
        def call(*args, **kwargs):
            calls.append(name)
            return function(*args, **kwargs)

        return call

    spies = {name: counted(name, getattr(functional, name)) for name in ROUTINGS}
    with mock.patch.multiple(functional, **spies):
        yield calls


def enliven(model, std=0.5):
    """Weights large enough to route."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, std)
    return model


def outcome(model, *inputs):
    """The outputs, and the gradients of the inputs and parameters."""
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = [y for y in tree_leaves(model(*inputs)) if isinstance(y, torch.Tensor)]
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True)]


def assert_same(model, original, *inputs, fused=True, tolerance=2e-3):
    with fused_calls() as calls:
        got = outcome(model, *inputs)
    assert bool(calls) == fused
    for ours, theirs in zip(got, outcome(original, *inputs), strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            atol = tolerance * theirs.abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)


def swapped(model, *inputs):
    """Accelerates the model, and returns a copy from before and the report."""
    original = copy.deepcopy(model)
    report = accelerate(model, *inputs)
    assert report.replaced, report
    return original, report

"""What must keep working around a swapped layer, and when the original code must run."""

import copy
import inspect
import io
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from capsule_ops import accelerate
from capsule_ops.dropin import restore, swap
from capsule_ops.dropin.probe import Probe

from . import layers
from .em_layers import Packed
from .layers import Dense, variant
from .support import assert_same, enliven, fused_calls, outcome, swapped

ROUNDS = 3


class Net(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 48, bias=False), nn.BatchNorm1d(48))
        self.digits = layer or layers.Delegating()
        self.spare = Dense()

    def forward(self, x):
        return self.digits(self.stem(x).view(-1, 12, 4)).norm(dim=-1).softmax(-1)


@pytest.fixture
def net():
    """The swapped model, its original, and an input."""
    model, x = enliven(Net()), torch.randn(6, 3)
    original, _ = swapped(model, x)
    return model, original, x


def test_report():
    report = accelerate(Net(layers.BatchMean()), torch.randn(4, 3))
    found = report.replaced["digits"]
    assert found.difference < 1e-9
    assert any("depends on its batch" in quirk for quirk in found.quirks)
    assert report.skipped == {"spare": "was not called on the example input"}
    header, _, row, *rest = str(report).splitlines()
    assert header.split() == ["layer", "recognised", "difference", "direct", "call"]
    assert row.startswith("digits  batch-mean routing") and "batch_mean_routing(x," in row
    assert any("depends on its batch" in line for line in rest)


def test_probing_touches_nothing():
    model, x = Net(), torch.randn(6, 3)
    model.stem.append(nn.Dropout())
    model.digits.eval()
    model.lock, model.last = threading.Lock(), model(x)  # neither survives a deepcopy
    model.last.square().sum().backward()
    seen = []
    model.digits.register_forward_hook(lambda *_: seen.append(1))

    def state():
        tensors = [*model.state_dict().values(), x, torch.get_rng_state()]
        tensors += [p.grad for p in model.parameters() if p.grad is not None]
        modes = [m.training for m in model.modules()], torch.get_default_dtype()
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return [t.tolist() for t in tensors], list(model.state_dict()), modes, generators

    before, parameters = state(), list(model.parameters())
    assert accelerate(model, x).replaced
    assert state() == before and not seen
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_an_earlier_optimiser_trains_alike():
    model, x = enliven(Net()), torch.randn(6, 3)
    original = copy.deepcopy(model)
    optimisers = {m: torch.optim.SGD(m.parameters(), 1.0) for m in (model, original)}
    start = model.digits.weights.detach().clone()
    assert accelerate(model, x).replaced
    for m, optimiser in optimisers.items():
        for _ in range(3):
            optimiser.zero_grad()
            m(x)[:, 0].log().mean().neg().backward()
            optimiser.step()
    assert not torch.allclose(model.digits.weights, start, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=1e-4, rtol=1e-3)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_routes_with_its_own_weights(net, duplicate):
    model, original, x = net
    twin = duplicate(model)
    enliven(model)
    assert isinstance(twin.digits, layers.Delegating) and repr(twin) == repr(original)
    assert_same(twin, original, x)


def test_a_model_saved_by_another_version_opens_with_its_original_code(net, monkeypatch):
    model, original, x = net
    file = io.BytesIO()
    torch.save(model, file)
    monkeypatch.setattr(swap, "FORMAT", swap.FORMAT + 1)
    with pytest.warns(UserWarning, match="another version"):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(loaded, original, x, fused=False)
    assert accelerate(loaded, x).replaced
    assert_same(loaded, original, x)


def test_undo_and_a_second_call():
    model, x = enliven(Net()), torch.randn(6, 3)
    attributes = set(vars(model.digits))
    original, report = swapped(model, x)
    kind, installed = type(model.digits), swap.swap_of(model.digits)
    assert inspect.signature(model.digits.forward) == inspect.signature(original.digits.forward)
    assert accelerate(model, x) == report
    assert type(model.digits) is kind and swap.swap_of(model.digits) is installed
    assert swap.swap_of(model.digits.routing_module) is None
    twin = copy.deepcopy(model)
    report.undo()
    restore(twin)
    for m in (model, twin):
        assert type(m.digits) is layers.Delegating and set(vars(m.digits)) == attributes
        assert_same(m, original, x, fused=False, tolerance=0)


def test_hooks(net):
    model, original, x = net
    for m in (model, original):
        m.digits.register_forward_pre_hook(lambda _, args: args[0] * 2)
        m.digits.register_forward_hook(lambda _, args, v: v.mul_(3))
    assert_same(model, original, x)
    handles = [
        m.digits.routing_module.softmax.register_forward_hook(lambda _, args, c: c / 2)
        for m in (model, original)
    ]
    assert_same(model, original, x, fused=False)
    assert "has hooks" in accelerate(copy.deepcopy(original), x).skipped["digits"]
    for handle in handles:
        handle.remove()
    assert_same(model, original, x)


def test_a_pruned_weight():
    layer, original, x = enliven(Dense()), Dense(), torch.randn(3, 12, 4)
    original.load_state_dict(layer.state_dict())
    for m in (layer, original):
        prune.l1_unstructured(m, "W", 0.5)
    assert accelerate(layer, x).replaced
    assert_same(layer, original, x)


class Configured(Dense):
    def __init__(self):
        super().__init__()
        self.config, self.bias = SimpleNamespace(extra=0), None
        self.softmax, self.dropout = nn.Softmax(2), nn.Dropout(0.0)
        self.first, self.last = torch.clone, partial(torch.mul, other=1)

    def share(self, b):
        return self.softmax(b)

    def forward(self, x):
        self.rounds = ROUNDS + self.config.extra
        v = self.last(super().forward(self.first(self.dropout(x))))
        return v if self.bias is None else v + self.bias


CHANGES = {
    "attribute": lambda m: setattr(m, "detach", True),
    "library function": lambda m: setattr(m, "first", torch.tanh),
    "partial": lambda m: setattr(m, "last", partial(torch.mul, other=2)),
    "config": lambda m: setattr(m.config, "extra", 2),
    "submodule's setting": lambda m: setattr(m.softmax, "dim", 1),
    "dropout": lambda m: setattr(m.dropout, "p", 1e-12),
    "submodule": lambda m: setattr(m, "softmax", nn.Sigmoid()),
    "new parameter": lambda m: setattr(m, "bias", nn.Parameter(torch.ones(6))),
    "method": lambda m: setattr(m, "agree", lambda votes, v: votes.sum(-1)),
}


@pytest.fixture(scope="module")
def configured():
    layer, x = enliven(Configured()), torch.randn(3, 12, 4)
    return layer, swapped(layer, x)[0], x


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_swap_brings_the_original_code_back(configured, name):
    layer, original, x = copy.deepcopy(configured)
    layer.note = "unrelated"
    assert_same(layer, original, x)
    for m in (layer, original):
        CHANGES[name](m)
    with pytest.warns(UserWarning, match="has changed"):
        assert_same(layer, original, x, fused=False, tolerance=0)


def test_a_changed_global_or_helper(configured, monkeypatch):
    layer, original, x = copy.deepcopy(configured)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="squash has changed"):
        patch.setattr(layers, "squash", lambda s, form: s.tanh())
        assert_same(layer, original, x, fused=False, tolerance=0)
    monkeypatch.setitem(globals(), "ROUNDS", 5)
    with pytest.warns(UserWarning, match="ROUNDS has changed"):
        assert_same(layer, original, x, fused=False, tolerance=0)
    assert "iterations=5" in accelerate(layer, x).replaced[""].call
    assert_same(layer, original, x)


class Indirect(Dense):
    """Reaches its helpers through its class, a Python module and a stored method."""

    def __init__(self):
        super().__init__()
        self.step = self.route

    @staticmethod
    def shorten(s):
        return layers.squash(s)

    def activate(self, s, last):
        return Indirect.shorten(s)

    def forward(self, x):
        return self.step(self.votes(x).contiguous())[0]


def test_a_global_that_only_shares_a_name_with_a_method(monkeypatch):
    monkeypatch.setitem(globals(), "contiguous", 1)
    layer, x = enliven(Indirect()), torch.randn(3, 12, 4)
    original, _ = swapped(layer, x)
    monkeypatch.setitem(globals(), "contiguous", 2)
    assert_same(saved_and_loaded(layer), original, x)


def test_other_arguments_keep_the_original_code():
    kind = variant(forward=lambda self, x, scale=1.0: Dense.forward(self, x) * scale)
    layer, x = enliven(kind()), torch.randn(3, 12, 4)
    original = copy.deepcopy(layer)
    assert accelerate(layer, x, scale=1.0).replaced
    with fused_calls() as calls:
        assert torch.equal(layer(x, scale=2.0), original(x, scale=2.0))
        assert torch.equal(layer(x), original(x))
        assert layer(x[:0], scale=1.0).shape == (0, 5, 6)
        with pytest.raises(RuntimeError, match="einsum"):
            layer(x[:, :5], scale=1.0)
        assert not calls
        layer(x, scale=1.0)
        assert calls


def test_a_shared_layer_with_any_number_of_children():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = Dense(axes="jkd")

        def forward(self, x):
            return self.first(x) + self.second(x[:, :7])

    model = enliven(Twice())
    original, report = swapped(model, torch.randn(3, 12, 4))
    assert list(report.replaced) == ["first"]
    with fused_calls() as calls:
        assert_same(model, original, torch.randn(1, 31, 4))
    assert len(calls) == 2


def test_a_squeeze_that_drops_a_single_sample_and_the_strides_it_leaves():
    kind = variant(
        layers.ParentsFirst,
        forward=lambda s, x: layers.ParentsFirst.forward(s, x).squeeze().transpose(0, 1),
    )
    layer, x = enliven(kind()), torch.randn(3, 12, 4)
    original, _ = swapped(layer, x)
    assert layer(x).stride() == original(x).stride()
    assert_same(layer, original, x)
    assert_same(layer, original, x[:1], fused=False)


@pytest.mark.parametrize("rows", [lambda self: 8, lambda self: self.batch])
def test_a_fixed_batch_size(rows):
    layer = enliven(variant(start=lambda self, votes: torch.zeros(rows(self), 12, 5))())
    layer.other, layer.batch = 8, 8
    original, report = swapped(layer, torch.randn(8, 12, 4))
    assert "only takes batches of 8" in str(report)
    assert_same(layer, original, torch.randn(8, 12, 4))
    with pytest.raises(RuntimeError, match="must match"):
        layer(torch.randn(4, 12, 4))


BATCH = 32
CONFIG = SimpleNamespace(batch=32)
BUILT_FOR_32 = {
    "a literal": lambda self, votes: torch.zeros(32, 12, 5),
    "a global": lambda self, votes: torch.zeros(BATCH, 12, 5),
    "a global's field": lambda self, votes: torch.zeros(CONFIG.batch, 12, 5),
    "a dict of its own": lambda self, votes: torch.zeros(self.settings["batch"], 12, 5),
}


@pytest.mark.parametrize("name", BUILT_FOR_32)
def test_a_large_fixed_batch_is_probed_at_a_small_one(name, monkeypatch):
    layer, x = enliven(variant(start=BUILT_FOR_32[name])()), torch.randn(32, 12, 4)
    layer.settings = {"batch": 32}
    sizes, run = [], Probe.run_as_is
    monkeypatch.setattr(Probe, "run_as_is", lambda p, s: sizes.append(p.rows_of(s)) or run(p, s))
    original, report = swapped(layer, x)
    assert sizes.count(32) == 2 and "only takes batches of 32" in str(report)
    assert (BATCH, CONFIG.batch, layer.settings) == (32, 32, {"batch": 32})
    assert_same(layer, original, x)


def test_a_constant_that_only_equals_the_batch_size_is_no_batch_size():
    def start(self, votes):
        return torch.zeros(32, 12, 5)

    def share(self, b):  # the paper's rule only if 32 is replaced by the size of a small batch
        return b.softmax(2) * (BATCH // 4 + 1)

    layer = variant(start=start, share=share)()
    assert "at batch size 32" in accelerate(layer, torch.randn(32, 12, 4)).skipped[""]


def test_what_forward_stores_is_still_stored():
    def forward(self, x):
        self.batch_size = len(x)
        v, c = self.route(self.votes(x))
        self.couplings = c.detach()
        return v

    layer, x = enliven(variant(forward=forward)()), torch.randn(7, 12, 4)
    original, _ = swapped(layer, x[:4])
    assert not hasattr(layer, "couplings")
    assert_same(layer, original, x)
    assert layer.batch_size == 7 and not layer.couplings.requires_grad
    torch.testing.assert_close(layer.couplings, original.couplings)


def test_frozen_parameters_and_inference_mode():
    model, x = enliven(Net()).eval(), torch.randn(6, 3)
    model.digits.requires_grad_(False)
    original = copy.deepcopy(model)
    with torch.inference_mode():
        assert accelerate(model, x.clone()).replaced
    assert_same(model, original, x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(net, dtype):
    model, original, x = net
    layer, original = model.digits.to(dtype), original.digits.to(dtype)
    x = torch.randn(3, 12, 4, dtype=dtype)
    assert_same(layer, original, x, tolerance=1e-9 if dtype == torch.float64 else 0.15)


@pytest.mark.parametrize("make", [Dense, layers.Biased, layers.BatchMean])
def test_autocast_gives_the_originals_dtype(make):
    model, x = enliven(Net(make())), torch.randn(6, 3)
    original, _ = swapped(model, x)
    with torch.autocast("cpu", torch.bfloat16), fused_calls() as calls:
        torch.testing.assert_close(model(x), original(x), atol=0.02, rtol=0)
    assert calls


def test_a_gradient_penalty_and_checkpointing(net):
    model, original, x = net
    penalties = []
    for m in (model, original):
        y = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(m(y)[:, 0].sum(), y, create_graph=True)
        penalties.append(torch.autograd.grad(slope.square().sum(), m.digits.weights))
    torch.testing.assert_close(*penalties, atol=1e-5, rtol=1e-3)
    y = x.clone().requires_grad_()
    (again,) = torch.autograd.grad(checkpoint(model, y, use_reentrant=False)[:, 0].sum(), y)
    torch.testing.assert_close(again, slope, atol=1e-5, rtol=1e-3)


@pytest.mark.skipif(not dist.is_available(), reason="torch was built without torch.distributed")
def test_distributed_data_parallel():
    model, x = enliven(nn.Sequential(layers.Delegating())), torch.randn(3, 12, 4)
    expected = copy.deepcopy(model)
    expected(x).sum().backward()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        assert list(accelerate(wrapped, x).replaced) == ["module.0"]
        for _ in range(2):  # a parameter with no gradient fails the second step
            model.zero_grad()
            with fused_calls() as calls:
                wrapped(x).sum().backward()
    finally:
        dist.destroy_process_group()
    assert calls
    torch.testing.assert_close(model[0].weights.grad, expected[0].weights.grad, atol=1e-4, rtol=0)


COMPILED = {
    "dynamic": (layers.Delegating, lambda n: torch.randn(n, 12, 4)),
    "indirect": (Indirect, lambda n: torch.randn(n, 12, 4)),
    "batch mean": (layers.BatchMean, lambda n: torch.randn(n, 12, 4)),
    "em": (lambda: Packed(kernel=1, classes=True), lambda n: torch.rand(n, 4, 4, 68)),
}


@pytest.mark.parametrize("name", COMPILED)
def test_compile_in_one_graph(name):
    make, draw = COMPILED[name]
    model = enliven(nn.Sequential(make()))
    swapped(model, draw(3))
    torch.compiler.reset()
    sources = []

    def backend(graph, inputs):
        sources.append(str([node.meta.get("stack_trace") for node in graph.graph.nodes]))
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for x in (draw(3), draw(5)):
        torch.testing.assert_close(outcome(compiled, x), outcome(model, x), atol=1e-4, rtol=1e-3)
    assert sources and all("in results" in source for source in sources)


def test_a_compiled_model_notices_a_changed_attribute():
    model, x = enliven(nn.Sequential(Dense())), torch.randn(3, 12, 4)
    original = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert list(accelerate(compiled, x).replaced) == ["_orig_mod.0"]
    torch.testing.assert_close(compiled(x), original(x))
    model[0].rounds = original[0].rounds = 5
    assert torch.equal(compiled(x), original(x))


def test_export(net):
    model, original, x = net
    shapes = ({0: torch.export.Dim("batch", min=2)},)
    exported = torch.export.export(model.eval(), (x,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(x[:4]), original.eval()(x[:4]))

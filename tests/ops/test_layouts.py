"""Strides, extreme sizes, streams and repeatability."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import capsule_ops
from capsule_ops import dynamic_routing, reference

from .contract import (
    EVERY_PASS,
    as_tuple,
    check,
    conv_inputs,
    derivatives,
    dynamic_inputs,
    em_inputs,
)

EXTRAS = "bias", "logits", "activation", "mask"
TUNED = {"P": 4, "K": 4, "D": 4}
CALLS = pytest.mark.parametrize(
    ("name", "make"),
    [
        ("dynamic_routing", lambda n: dynamic_inputs((n,), K=8, D=16, T=3, extras=EXTRAS)),
        ("dynamic_routing", lambda n: dynamic_inputs((n, 2), I=3, J=2, D=17, given=True)),
        ("em_routing", lambda n: em_inputs((n,), **TUNED)),
        ("em_routing_conv2d", lambda n: conv_inputs(n, H=2, W=3, kernel=(2, 2))),
        ("squash", lambda n: {"x": torch.randn(n, 2, 17)}),
        ("vector_votes", lambda n: dynamic_inputs((n,), T=3)),
    ],
    ids=["dynamic", "given", "em", "conv", "squash", "votes"],
)


def reversed_axes(x):
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def sliced(x):
    return torch.stack([x, x], -1)[..., 1]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@CALLS
@pytest.mark.parametrize("layout", [reversed_axes, sliced, misaligned])
def test_strides(backend, name, make, layout):
    def prepare(inputs):
        return {key: layout(x) if torch.is_tensor(x) else x for key, x in inputs.items()}

    check(backend, name, make(18), passes=EVERY_PASS if "routing" in name else (), prepare=prepare)


@CALLS
def test_expanded_inputs_and_gradients(backend, name, make):
    inputs = {
        key: x[:1].expand_as(x) if torch.is_tensor(x) else x
        for key, x in backend.move(make(3), torch.float64).items()
    }
    leaves = [x for x in inputs.values() if getattr(x, "requires_grad", False)]

    def run(ops):
        output = as_tuple(getattr(ops, name)(**inputs))[0]
        return output, torch.autograd.grad(output.sum(), leaves)

    assert_close(run(capsule_ops), run(reference))


@CALLS
def test_no_rows(backend, name, make):
    found = derivatives(getattr(capsule_ops, name), backend.move(make(0)))
    assert found["output 0"].shape[0] == 0
    assert not any(x.any() for x in found.values())


def test_no_rows_by_algebra():
    for function, iterations in (
        (dynamic_routing, 1),
        (dynamic_routing, 3),
        (capsule_ops.batch_mean_routing, 3),
    ):
        weight = torch.randn(1, 3, 4, 5, requires_grad=True)
        function(torch.randn(0, 53, 4), weight, iterations).sum().backward()
        assert not weight.grad.any()


@pytest.mark.parametrize("order", ["jikd", "ijdk", "ikjd", "jidk", "kdij"])
@pytest.mark.parametrize("sizes", [{"K": 8, "D": 16}, {"K": 9, "D": 11}], ids=str)
def test_other_codes_weight_layouts(backend, order, sizes):
    def prepare(inputs):
        stored = torch.einsum(f"ijkd->{order}", inputs["weight"]).contiguous()
        return inputs | {"weight": torch.einsum(f"{order}->ijkd", stored)}

    check(backend, "dynamic_routing", dynamic_inputs((18,), T=3, **sizes), prepare=prepare)


@pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512", "cuda"], indirect=True)
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("over", ["parents", "children"])
def test_a_grid_of_given_votes(backend, channels_first, over):
    """Enough rows for each CPU thread to take its own through every pass."""

    def prepare(inputs):
        stored = inputs["u"].movedim((-3, -2, -1), (1, 2, 3)).contiguous()
        return inputs | {"u": stored.movedim((1, 2, 3), (-3, -2, -1))}

    inputs = dynamic_inputs((3, 7, 11, 13), I=3, J=2, D=9, given=True, extras=EXTRAS)
    inputs |= {"softmax_over": over, "return_couplings": True}
    check(backend, "dynamic_routing", inputs, prepare=prepare if channels_first else None)


def test_many_rows(backend):
    if backend.name == "emulated":
        pytest.skip("too slow to emulate")
    check(backend, "dynamic_routing", dynamic_inputs((70_000,), I=2, J=2, K=2, D=2))


@CALLS
def test_the_same_bits_from_any_thread(backend, name, make):
    if backend.name == "emulated" and "routing" not in name:
        pytest.skip("Triton's interpreter is not thread-safe")
    inputs = backend.move(make(20 if backend.name == "emulated" else 300))
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: derivatives(getattr(capsule_ops, name), inputs), range(3)))
    for run in runs[1:]:
        assert_close(run, runs[0], atol=0, rtol=0)


def test_denormals_work_again_after_a_kernel(backend):
    dynamic_routing(**backend.move(dynamic_inputs()))
    assert torch.tensor(1e-30) * 1e-10 > 0


@CALLS
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_side_stream_and_graph_capture(backend, name, make):
    inputs = backend.move(make(40))
    leaves = [x for x in inputs.values() if getattr(x, "requires_grad", False)]

    def step():
        output = as_tuple(getattr(capsule_ops, name)(**inputs))[0]
        return output.detach(), torch.autograd.grad(output.square().sum(), leaves)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        aside = step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = step()
    assert_close(aside, step())
    leaves[0].detach().mul_(0.5)
    graph.replay()
    assert_close(captured, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    inputs = dynamic_inputs()
    got = dynamic_routing(**{name: x.to("cuda:1") for name, x in inputs.items()})
    assert_close(got.cpu(), dynamic_routing(**inputs))
    assert torch.cuda.current_device() == 0


def peak_bytes(step, device):
    """The most that torch's allocator holds during `step`, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize("backend", ["avx2", "avx512", "cuda"], indirect=True)
@pytest.mark.parametrize("I", [4608, pytest.param(346_112, marks=pytest.mark.huge)])
def test_no_votes_are_stored(backend, I):
    u, weight = backend.move(dynamic_inputs((16,), I, J=10, K=8, D=16)).values()
    peak = peak_bytes(lambda: dynamic_routing(u, weight).sum().backward(), backend.device)
    assert 0 < peak - u.nbytes - weight.nbytes < 16 * I * 10 * 16 * 4 / 5


@pytest.mark.huge
@pytest.mark.parametrize("backend", ["avx2", "cuda"], indirect=True)
def test_offsets_past_32_bits(backend):
    votes = torch.zeros(2**11 + 1, 2**10, 2**4, 2**6, device=backend.device)
    votes[-1] = torch.randn_like(votes[-1]) * 0.1
    output = dynamic_routing(votes.requires_grad_())
    last = votes[-1].detach().requires_grad_()
    want = reference.dynamic_routing(last)
    assert not output[:-1].any()
    assert_close(output[-1], want, atol=1e-4, rtol=0)
    (gradient,) = torch.autograd.grad(output[-1].sum(), votes)
    assert_close(gradient[-1], torch.autograd.grad(want.sum(), last)[0], atol=1e-4, rtol=0)

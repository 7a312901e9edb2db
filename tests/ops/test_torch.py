"""The functions under each of torch's tools."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import capsule_ops
from capsule_ops import reference
from capsule_ops.functional import lowering
from capsule_ops.kernels.backends import needs_dispatcher
from capsule_ops.kernels.settings import DYNAMIC, Settings

from .contract import as_tuple, conv_inputs, convert, derivatives, dynamic_inputs, em_inputs

EXTRAS = "bias", "logits", "activation"
INPUTS = {
    "dynamic_routing": lambda: (
        dynamic_inputs((2,), 3, 2, 2, 3, extras=EXTRAS) | {"return_couplings": True}
    ),
    "em_routing": lambda: em_inputs((2,), I=3, J=2) | {"coordinates": torch.randn(3, 2, 2)},
    "em_routing_conv2d": lambda: conv_inputs(2, 2, 3, T=1, J=2, P=1, K=2, kernel=(2, 2)),
    "batch_mean_routing": lambda: dynamic_inputs((2,), 3, 2, 2, 3),
    "squash": lambda: {"x": torch.randn(2, 3)},
    "vector_votes": lambda: dynamic_inputs((2,), 4, 2, 2, 3, T=2),
}
EACH = pytest.mark.parametrize("name", INPUTS)
REAL = pytest.mark.parametrize("backend", ["baseline", "cuda"], indirect=True)
BATCHED = "u", "x", "pose", "activation", "logits"


def positional(name, inputs, ops=capsule_ops):
    """A function of the tensors alone, and those tensors."""
    keys = [key for key, x in inputs.items() if torch.is_tensor(x)]
    options = {key: x for key, x in inputs.items() if key not in keys}
    function = getattr(ops, name)

    class Call(torch.nn.Module):
        def forward(self, *tensors):
            return as_tuple(function(**{key: tensors[n] for n, key in enumerate(keys)}, **options))

    return Call(), tuple(inputs[key] for key in keys)


@EACH
def test_gradcheck(backend, name):
    call, tensors = positional(name, backend.move(INPUTS[name](), torch.float64))
    assert gradcheck(call, tensors, fast_mode=True)
    assert gradgradcheck(call, tensors, fast_mode=True)


@pytest.mark.parametrize("name", ["dynamic_routing", "em_routing_conv2d", "squash", "vector_votes"])
def test_opcheck(backend, name):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "capsule_ops":
                calls.setdefault(op, args)
            return op(*args, **(kwargs or {}))

    with Record():
        derivatives(getattr(capsule_ops, name), backend.move(INPUTS[name]()))
    assert len(calls) == {"squash": 2, "vector_votes": 1}.get(name, 3)
    for op, args in calls.items():
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        args = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in args]
        if "backward" not in op.name():
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(op, tuple(args), test_utils=checks)


@EACH
@REAL
def test_compile(backend, name):
    call, tensors = positional(name, backend.move(INPUTS[name]()))

    def run(function):
        outputs = function(*tensors)
        return outputs, torch.autograd.grad(sum(y.square().sum() for y in outputs), tensors)

    want = run(call)
    ran, backend.ran = backend.ran, []
    torch.compiler.reset()
    compiler = "inductor" if name == "dynamic_routing" else "aot_eager"
    assert_close(run(torch.compile(call, fullgraph=True, backend=compiler)), want)
    assert backend.ran == ran


def test_compile_with_a_mask_and_one_matrix(backend):
    inputs = dynamic_inputs(I=7, T=1, J=1, extras=["mask"]) | {"logits": torch.randn(7, 3)}
    call, tensors = positional("dynamic_routing", backend.move(inputs))
    leaves = [x for x in tensors if x.requires_grad]
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    got, want = (
        torch.autograd.grad(f(*tensors)[0].square().sum(), leaves) for f in (compiled, call)
    )
    assert_close(got, want)


def test_a_new_interface_changes_the_compiled_graph(monkeypatch):
    """torch.compile's cache outlives an upgrade, and its graphs hold the saved state's size."""
    inputs, graphs = convert(dynamic_inputs(), torch.float32, "cpu"), []
    for interface in lowering.INTERFACE, lowering.INTERFACE + 1:
        monkeypatch.setattr(lowering, "INTERFACE", interface)
        call, tensors = positional("dynamic_routing", inputs)
        torch.compiler.reset()
        torch.compile(call, backend=lambda graph, _: graphs.append(graph.code) or graph)(*tensors)
    assert graphs[0] != graphs[1]


@EACH
@REAL
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_batch(backend, name, strict):
    inputs = backend.move(INPUTS[name]())
    call, tensors = positional(name, inputs)
    batched = [key in BATCHED for key, x in inputs.items() if torch.is_tensor(x)]
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} if b else None for b in batched),)
    program = torch.export.export(call, tensors, dynamic_shapes=shapes, strict=strict)
    assert "torch.ops.capsule_ops." in program.graph_module.code
    for rows in [0], [0, 1, 1, 0, 1]:
        resized = [x[rows] if b else x for x, b in zip(tensors, batched, strict=True)]
        assert_close(program.module()(*resized), call(*resized))


@EACH
@REAL
def test_func_and_forward_mode(backend, name):
    call, tensors = positional(name, backend.move(INPUTS[name](), torch.float64))
    x, rest = tensors[0], tensors[1:]

    def loss(x):
        return call(x, *rest)[0].square().sum()

    (want,) = torch.autograd.grad(loss(x), x)
    direction = torch.randn_like(x)
    assert_close(torch.func.grad(loss)(x), want)
    assert_close(torch.func.jvp(loss, (x,), (direction,))[1], (want * direction).sum())
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, direction))).tangent
    assert_close(tangent, (want * direction).sum())
    both = torch.stack([x, direction])
    assert_close(torch.func.vmap(loss)(both), torch.stack([loss(x), loss(direction)]))


@EACH
@pytest.mark.parametrize("ops", [capsule_ops, reference], ids=["fused", "reference"])
def test_tracing(name, ops):
    inputs = INPUTS[name]()
    call, tensors = positional(name, inputs, ops)
    other = tensors[0] * 0.5, *tensors[1:]
    traced = torch.fx.symbolic_trace(lambda x: call.forward(x, *tensors[1:]))
    assert_close(as_tuple(traced(other[0])[0]), call(*other))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = torch.jit.trace(call, tensors)
    assert "capsule_ops::" not in str(script.graph)
    assert_close(script(*other), call(*other))


@EACH
def test_meta_tensors(name):
    inputs, function = INPUTS[name](), getattr(capsule_ops, name)
    found = as_tuple(function(**convert(inputs, torch.float32, "meta")))
    assert [y.shape for y in found] == [y.shape for y in as_tuple(function(**inputs))]


@EACH
def test_autocast(backend, name):
    inputs = backend.move(INPUTS[name]())
    first = next(key for key in inputs if key in BATCHED)
    inputs[first] = inputs[first].detach().bfloat16().requires_grad_()
    call, tensors = positional(name, inputs)
    with torch.autocast(backend.device, torch.bfloat16):
        output = call(*tensors)[0]
    gradients = torch.autograd.grad(output.sum(), tensors)
    assert [g.dtype for g in gradients] == [x.dtype for x in tensors]
    want = call(*(x.float() for x in tensors))[0]
    if "routing" in name:  # nothing inside is rounded
        assert_close(output, want)
    else:
        assert_close(output, want.bfloat16(), atol=2e-2, rtol=2e-2)


@EACH
@REAL
def test_checkpointing_and_inference_mode(backend, name):
    call, tensors = positional(name, backend.move(INPUTS[name]()))
    outputs = [checkpoint(call, *tensors, use_reentrant=False)[0], call(*tensors)[0]]
    assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in outputs))
    with torch.inference_mode():
        assert_close(call(*tensors)[0], outputs[1])


def test_the_output_may_be_changed_in_place(backend):
    inputs = backend.move(dynamic_inputs())
    capsule_ops.dynamic_routing(**inputs).mul_(2).sum().backward()
    (want,) = torch.autograd.grad(2 * reference.dynamic_routing(**inputs).sum(), inputs["u"])
    assert_close(inputs["u"].grad, want)


@EACH
def test_hessian_vector_products(backend, name):
    inputs = backend.move(INPUTS[name](), torch.float64)
    directions = tuple(torch.randn_like(x) for x in positional(name, inputs)[1])

    def product(ops):
        call, tensors = positional(name, inputs, ops)
        return torch.autograd.functional.hvp(
            lambda *xs: sum(y.sin().sum() for y in call(*xs)), tensors, directions
        )

    assert_close(product(capsule_ops), product(reference))


def test_a_third_derivative_raises(backend):
    u = backend.move(dynamic_inputs(given=True))["u"]
    total = capsule_ops.dynamic_routing(u).sum()
    for _ in range(2):
        total = torch.autograd.grad(total, u, create_graph=True)[0].square().sum()
    with pytest.raises(NotImplementedError, match="third"):
        total.backward()


def test_the_functions_work_alone():
    u, weight = convert(dynamic_inputs(), torch.float64, "cpu").values()
    lists = Settings(DYNAMIC, [0, 0, 0]).pack()

    def route(u, weight):
        return capsule_ops.autograd.Routing.apply(u, weight, None, None, None, None, *lists)[0]

    assert_close(route(u, weight), reference.dynamic_routing(u, weight))
    assert gradgradcheck(route, (u, weight), fast_mode=True)
    assert gradgradcheck(lambda x: capsule_ops.autograd.Squash.apply(x, 2, 1.0, 0.0), u[:1])
    assert gradcheck(capsule_ops.autograd.Votes.apply, (u[:1, :, None], weight), fast_mode=True)


def test_only_plain_calls_skip_the_dispatcher():
    x = torch.randn(3, 4)
    with torch.inference_mode():
        assert not needs_dispatcher([x, x + 1, torch.nn.Parameter(x)])
    negated = torch.complex(x, x).conj().imag  # its memory holds x
    assert_close(capsule_ops.squash(negated), -capsule_ops.squash(x))
    assert needs_dispatcher([torch._efficientzerotensor(3)])
    with torch.profiler.profile() as profile:
        capsule_ops.squash(x)
    assert "capsule_ops::squash" in {event.name for event in profile.events()}


@EACH
def test_batched_gradients(name):
    call, tensors = positional(name, convert(INPUTS[name](), torch.float64, "cpu"))
    output = call(*tensors)[0]
    upstream = torch.randn(2, *output.shape, dtype=torch.float64)
    each = [torch.autograd.grad(output, tensors[0], g, retain_graph=True)[0] for g in upstream]
    (both,) = torch.autograd.grad(output, tensors[0], upstream, is_grads_batched=True)
    assert_close(both, torch.stack(each))

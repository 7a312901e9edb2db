"""What users expect of any torch.nn module."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

from capsule_ops import functional, nn, reference

from .layers import EXAMPLES, results


@pytest.fixture(params=EXAMPLES, ids=lambda example: example.layer.__name__)
def example(request):
    return request.param


def test_state_dict_keys_and_shapes_never_change(example):
    state = example.build().state_dict()
    assert {key: tuple(value.shape) for key, value in state.items()} == example.state
    assert all(value.is_contiguous() for value in state.values())


def test_built_on_meta_then_reset_equals_built_directly(example):
    layers = example.build(device="meta"), example.build()
    assert all(p.is_meta for p in layers[0].parameters())
    for layer in layers:
        layer.to_empty(device="cpu")
        for parameter in layer.parameters():
            torch.nn.init.constant_(parameter, torch.nan)
        torch.manual_seed(1)
        layer.reset_parameters()
    assert_close(layers[0].state_dict(), layers[1].state_dict())  # also fails on a NaN left over


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtype(example, dtype):
    layer = example.build(dtype=dtype)
    outputs = results(layer(*example.inputs(dtype=dtype)))
    assert {x.dtype for x in (*layer.parameters(), *outputs)} == {dtype}


@pytest.mark.parametrize("autocast", [False, True])
def test_every_parameter_gets_a_gradient(example, autocast):
    layer = example.build()
    with torch.autocast("cpu", enabled=autocast):
        outputs = results(layer(*example.inputs()))
    sum((y * torch.randn_like(y)).sum() for y in outputs).backward()
    for name, parameter in layer.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


def test_empty_batch(example):
    layer = example.build()
    empty, full = (results(layer(*example.inputs(batch))) for batch in (0, 2))
    assert [y.shape for y in empty] == [y[:0].shape for y in full]


def test_copies_and_saved_modules_give_the_same_result(example):
    layer, x, file = example.build(), example.inputs(), io.BytesIO()
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (loaded, copy.deepcopy(layer)):
        assert_close(twin(*x), layer(*x), rtol=0, atol=0)


def test_compiles_as_one_graph(example):
    torch.compiler.reset()
    layer, x = example.build(), example.inputs()
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(*x), layer(*x))


def test_reference_path_agrees_and_calls_no_fused_function(example, monkeypatch):
    layer, x = example.build(dtype=torch.float64), example.inputs(dtype=torch.float64)
    fused = layer(*x)
    for name in reference.__all__:
        monkeypatch.delattr(functional, name)
    assert_close(nn.use_reference(layer)(*x), fused)


def test_use_reference_reaches_nested_layers_and_can_be_undone():
    inner = nn.DenseCapsules(6, 4, 3, 5)
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Sequential(inner))
    assert inner.ops is functional
    assert nn.use_reference(model) is model
    assert inner.ops is reference and nn.Squash().ops is functional
    nn.use_reference(model, False)
    assert inner.ops is functional


def test_wrong_input_names_the_layer_and_both_shapes(example):
    x = example.inputs()
    x[0] = torch.rand(7)
    with pytest.raises(ValueError, match=rf"{example.layer.__name__}: \w+ must .*\], got \[7\]"):
        example.build()(*x)


@pytest.mark.parametrize(
    "layer, text",
    [
        (nn.DenseCapsules(6, 4, 3, 5), "DenseCapsules(6, 4, 3, 5)"),
        (nn.DenseCapsules(6, 4, 3, 5, 2, bias=True), "(6, 4, 3, 5, iterations=2, bias=True)"),
        (nn.ConvMatrixCapsules(2, 3, 3, 2), "(2, 3, (3, 3), stride=(2, 2))"),
        (nn.use_reference(nn.SpreadLoss(0.5)), "(margin=0.5, reference=True)"),
    ],
)
def test_repr(layer, text):
    assert repr(layer).endswith(text)


def test_repr_of_a_subclass_with_its_own_arguments():
    class Digits(nn.DenseCapsules):
        def __init__(self):
            super().__init__(6, 4, 10, 5)

    assert repr(Digits()) == "Digits(6, 4, 10, 5)"


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: nn.DenseCapsules(0, 4, 3, 5), ValueError, "in_capsules must be at least 1"),
        (lambda: nn.DenseCapsules(6, 4.0, 3, 5), TypeError, "in_size must be an integer"),
        (lambda: nn.DenseCapsules(6, 4, 3, 5, 0), ValueError, "iterations"),
        (lambda: nn.DenseCapsules(6, 4, 3, 5, in_types=4), ValueError, "in_types must divide"),
        (lambda: nn.DenseCapsules(6, 4, 3, 5, softmax_over="parent"), ValueError, "'parents'"),
        (lambda: nn.ConvCapsules3d(2, 4, 3, 5, (3, 3)), ValueError, "kernel_size .* 3 of them"),
        (lambda: nn.ConvCapsules2d(2, 4, 3, 5, 3, output_padding=1), ValueError, "transposed"),
        (lambda: nn.PrimaryCapsules(3, 2, 4, (1,) * 4), ValueError, "kernel_size"),
        (lambda: nn.ConvMatrixCapsules(2, 3, 3, padding=-1), ValueError, "padding"),
        (lambda: nn.ConvMatrixCapsules(2, 3, 3, compete="windows"), ValueError, "compete"),
        (lambda: nn.ConvMatrixCapsules(2, 3, 3, variance_floor=-1), ValueError, "variance_floor"),
        (lambda: nn.ClassMatrixCapsules(2, 3, pose_shape=1), ValueError, "two entries"),
        (lambda: nn.MarginLoss(reduction="avg"), ValueError, "reduction"),
    ],
)
def test_bad_arguments_fail_at_construction(build, error, message):
    with pytest.raises(error, match=message):
        build()

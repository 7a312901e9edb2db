"""Routing by any rule, and its first and second derivatives.

Each op's arguments end with the six `Inputs` and the two lists of `Settings.pack`.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.layout import GRADIENTS, Inputs, Layout, outline
from ..kernels.routing import Passes
from ..kernels.settings import Settings
from .library import register

_CALL = (
    "Tensor children, Tensor? weight, Tensor? activation, Tensor? logits, Tensor? parameters, "
    "Tensor? coordinates, int[] integers, float[] numbers"
)
_UPSTREAM = "bool[] wanted, Tensor grad_output, Tensor? grad_couplings"
_GRADIENTS = ", ".join(["Tensor"] * GRADIENTS)  # one that is not wanted is empty
_NO_THIRD = "fused routing has no third derivative: use capsule_ops.reference, or torch.func"
_CONSTANTS = (None, None, None)  # the gradients of coordinates and the two lists


class Routing(torch.autograd.Function):
    """-> output [..., J, F], couplings [..., I, J], and the state saved for backward.

    The last two are None or empty unless the settings ask for them.
    """

    @staticmethod
    def forward(*call: Any) -> tuple:
        return route(*call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.lists = inputs[-2:]
        ctx.output_shape, ctx.output_dtype = output[0].shape, output[0].dtype
        ctx.save_for_backward(*output[1:], *inputs[:-2])
        if output[2] is not None:
            ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple:
        couplings, saved, *inputs = ctx.saved_tensors
        grad_output, grad_couplings, _ = upstream
        if grad_output is None:
            grad_output = inputs[0].new_zeros(ctx.output_shape, dtype=ctx.output_dtype)
        if grad_couplings is not None and not Settings.unpack(*ctx.lists).return_couplings:
            grad_couplings = None
        couplings = None if grad_couplings is None else couplings.detach()
        wanted = list(ctx.needs_input_grad[:GRADIENTS])
        gradients = route_backward(
            wanted, grad_output, grad_couplings, couplings, saved, *inputs, *ctx.lists
        )
        return *_only(wanted, gradients), *_CONSTANTS


class RoutingBackward(torch.autograd.Function):
    """-> the gradients of the inputs.

    Its own backward runs both passes on dual numbers, whose tangents are the gradients that come
    in. The outputs' tangents are then the gradients of `grad_output` and `grad_couplings`, and the
    gradients' tangents are the Hessian-vector products.
    """

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return route_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.wanted, grad_output, grad_couplings, _, _, *call = inputs
        ctx.lists = call[-2:]
        ctx.save_for_backward(grad_output, grad_couplings, *call[:-2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple:
        grad_output, grad_couplings, *inputs = map(_Fence.around, ctx.saved_tensors)
        wanted = list(ctx.needs_input_grad[5 : 5 + GRADIENTS])
        output, couplings, *gradients = route_double_backward(
            *_only(ctx.wanted, tangents), wanted, grad_output, grad_couplings, *inputs, *ctx.lists
        )
        upstream = output, None if grad_couplings is None else couplings
        return None, *upstream, None, None, *_only(wanted, gradients), *_CONSTANTS


class RoutingDoubleBackward(torch.autograd.Function):
    """-> the tangents of the output, the couplings and the gradients.

    It is linear in the tangents that come in, and that is the one derivative it has: enough for
    `torch.autograd.functional.hvp`. Any other would be a third derivative, and raises.
    """

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return route_double_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.wanted, *tensors = inputs[GRADIENTS:-2]
        ctx.lists = inputs[-2:]
        ctx.fenced = all(map(_Fence.guards, tensors))
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple:
        if not ctx.fenced:
            raise NotImplementedError(_NO_THIRD)
        grad_output, grad_couplings, *inputs = ctx.saved_tensors
        wanted, call = list(ctx.needs_input_grad[:GRADIENTS]), (*inputs, *ctx.lists)
        of_outputs = upstream[0], None if grad_couplings is None else upstream[1]
        by_jacobian = route_backward(wanted, *of_outputs, None, None, *call)
        by_hessian = route_double_backward(
            *_only(ctx.wanted, upstream[2:]), wanted, grad_output, grad_couplings, *call
        )[2:]
        totals = [
            a + b if want else None
            for a, b, want in zip(by_jacobian, by_hessian, wanted, strict=True)
        ]
        return *totals, *[None] * (len(ctx.needs_input_grad) - GRADIENTS)


class _Fence(torch.autograd.Function):
    """An identity that raises in backward, which autograd runs only if that gradient is needed."""

    @staticmethod
    def around(x: Tensor | None) -> Any:
        builds_graph = x is not None and x.requires_grad and torch.is_grad_enabled()
        return _Fence.apply(x) if builds_graph else x

    @staticmethod
    def guards(x: Tensor | None) -> bool:
        return x is None or not x.requires_grad or hasattr(x.grad_fn, "is_fence")

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.is_fence = True
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        raise NotImplementedError(_NO_THIRD)


def _only(wanted: list[bool], tensors: Any) -> list[Tensor | None]:
    return [x if want else None for x, want in zip(tensors, wanted, strict=True)]


def _passes(arguments: Any, tangents: Any = None) -> Passes:
    return Passes(Inputs._make(arguments[-8:-2]), arguments[-2], arguments[-1], tangents)


def _layout(arguments: Any) -> tuple[Inputs, Layout]:
    inputs = Inputs._make(arguments[-8:-2])
    return inputs, Layout(outline(inputs), Settings.unpack(*arguments[-2:]))


def _fake_forward(*call: Any) -> tuple[Tensor | None, ...]:
    inputs, layout = _layout(call)
    return tuple(
        None if sizes is None else inputs.children.new_empty(sizes, dtype=layout.dtype)
        for sizes in (layout.output, layout.couplings, layout.state)
    )


def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(_passes(arguments).backward(*arguments[:5]))


def _fake_backward(wanted: list[bool], *arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, layout = _layout(arguments)
    return tuple(
        None if x is None else layout.gradient(name, x, x.dtype)
        for name, x in zip(Inputs._fields, _only(wanted, inputs[:GRADIENTS]), strict=False)
    )


def _double_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    passes = _passes(arguments, arguments[:GRADIENTS])
    return tuple(passes.double_backward(*arguments[GRADIENTS : GRADIENTS + 3]))


def _fake_double_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    return *_fake_forward(*arguments)[:2], *_fake_backward(*arguments[GRADIENTS:])


route = register(
    f"route({_CALL}) -> (Tensor, Tensor, Tensor)",
    Routing,
    lambda *call: _passes(call).forward(),
    _fake_forward,
)
route_backward = register(
    f"route_backward({_UPSTREAM}, Tensor? couplings, Tensor? saved, {_CALL}) -> ({_GRADIENTS})",
    RoutingBackward,
    _backward,
    _fake_backward,
)
_TANGENTS = ", ".join(f"Tensor? tangent_{name}" for name in Inputs._fields[:GRADIENTS])
route_double_backward = register(
    f"route_double_backward({_TANGENTS}, {_UPSTREAM}, {_CALL}) -> (Tensor, Tensor, {_GRADIENTS})",
    RoutingDoubleBackward,
    _double_backward,
    _fake_double_backward,
)

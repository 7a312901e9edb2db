"""Routing by any rule, and its first and second derivatives.

Each op's arguments end with the six `Inputs` and the two lists of `Settings.pack`.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.routing import GRADIENTS, Inputs, Layout, Passes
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
    """-> output [..., J, F], couplings [..., I, J] or empty, and the state saved for backward."""

    @staticmethod
    def forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
        return route(*call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.lists = inputs[-2:]
        ctx.output_shape = output[0].shape
        ctx.save_for_backward(*output[1:], *inputs[:-2])
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple:
        couplings, saved, *inputs = ctx.saved_tensors
        grad_output, grad_couplings, _ = upstream
        if grad_output is None:
            grad_output = saved.new_zeros(ctx.output_shape)
        if not Settings.unpack(*ctx.lists).return_couplings:
            grad_couplings = None
        wanted = list(ctx.needs_input_grad[:GRADIENTS])
        gradients = route_backward(
            wanted, grad_output, grad_couplings, couplings.detach(), saved, *inputs, *ctx.lists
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
        ctx.save_for_backward(*tensors, output[1])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple:
        if not ctx.fenced:
            raise NotImplementedError(_NO_THIRD)
        grad_output, grad_couplings, *inputs, couplings = ctx.saved_tensors
        wanted, call = list(ctx.needs_input_grad[:GRADIENTS]), (*inputs, *ctx.lists)
        of_outputs = upstream[0], None if grad_couplings is None else upstream[1]
        no_state = couplings.new_empty(0)
        by_jacobian = route_backward(wanted, *of_outputs, couplings.detach(), no_state, *call)
        by_hessian = route_double_backward(
            *_only(ctx.wanted, upstream[2:]), wanted, grad_output, grad_couplings, *call
        )[2:]
        totals = [a + b for a, b in zip(by_jacobian, by_hessian, strict=True)]
        return *_only(wanted, totals), *[None] * (len(ctx.needs_input_grad) - GRADIENTS)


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


def _parse(arguments: Any) -> tuple[Inputs, Settings]:
    return Inputs(*arguments[-8:-2]), Settings.unpack(*arguments[-2:])


def _fake_forward(*call: Any) -> tuple[Tensor, ...]:
    layout = Layout(*_parse(call))
    return *layout.outputs(), layout.state()


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(Passes(*_parse(arguments)).backward(*arguments[:5]))


def _fake_backward(wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    inputs, settings = _parse(arguments)
    layout = Layout(inputs, settings)
    return tuple(
        inputs.children.new_empty(0) if x is None else layout.gradient(name, x, x.dtype)
        for name, x in zip(Inputs._fields, _only(wanted, inputs[:GRADIENTS]), strict=False)
    )


def _double_backward(*arguments: Any) -> tuple[Tensor, ...]:
    passes = Passes(*_parse(arguments), tangents=arguments[:GRADIENTS])
    return tuple(passes.double_backward(*arguments[GRADIENTS : GRADIENTS + 3]))


def _fake_double_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return *Layout(*_parse(arguments)).outputs(), *_fake_backward(*arguments[GRADIENTS:])


route = register(
    f"route({_CALL}) -> (Tensor, Tensor, Tensor)",
    Routing,
    lambda *call: Passes(*_parse(call)).forward(),
    _fake_forward,
)
route_backward = register(
    f"route_backward({_UPSTREAM}, Tensor couplings, Tensor saved, {_CALL}) -> ({_GRADIENTS})",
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

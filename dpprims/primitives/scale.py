"""A learned scale and bias, and their gradients."""

import functools
from typing import Any

from dpprims.core import checks
from dpprims.core.activations import ActivationLike, Fused, optional
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.kernels.activations import Formula
from dpprims.optimizers.optimizer import Optimizer, apply_or_update
from dpprims.optimizers.updates import Gradients, Rule
from dpprims.selector import Loop, Number, Shape, Tensor
from dpprims.selector.expression import Expr, fma, lift, reduce_sum


def _aligned(name: str, x: Tensor, axis: Any, operand: Description) -> Tensor:
    tensor = checks.floats(name, operand, x)
    if tensor.rank == 1:
        return checks.along(name, tensor, x, checks.axis_of(axis, x.rank), shared=True)
    return checks.broadcasting(name, tensor, x.shape)


def _factor(name: str, x: Tensor, axis: Any, operand: Description) -> Expr:
    return checks.as_float(operand if isinstance(operand, Number) else _aligned(name, x, axis, operand))


@primitive(elementwise.VARIANTS, activation_at=3)
def _scale(
    call: Call,
    x: Description,
    scale: Description,
    bias: Description,
    a: Description,
    b: Description,
    *,
    axis: int,
    activation: Formula | None,
) -> Loop:
    x = checks.floats("x", x)
    factor = _factor("scale", x, axis, scale)
    value = lift(x) * factor if bias is None else fma(x, factor, _factor("bias", x, axis, bias))
    return Loop(x.shape, ((call.result_like(x), Fused(x, activation, a, b)(value)),))


def scale(
    x: Array,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = 1,
    activation: ActivationLike | None = None,
    out: Array | None = None,
) -> Array:
    """activation(x * scale + bias), in one launch. A 1-D scale or bias lies along `axis`; others broadcast to `x`."""
    formula, a, b = optional("scale", activation)
    return apply(_scale, (x, scale, bias, a, b), (axis, formula), out)


@primitive(elementwise.VARIANTS)
def _scale_grad_input(call: Call, dy: Description, scale: Description, *, axis: int) -> Loop:
    dy = checks.floats("dy", dy)
    return Loop(dy.shape, ((call.result_like(dy), lift(dy) * _factor("scale", dy, axis, scale)),))


def scale_grad_input(dy: Array, scale: Any, *, axis: int = 1, out: Array | None = None) -> Array:
    """dx = dy * scale"""
    return apply(_scale_grad_input, (dy, scale), (axis,), out)


@primitive(reduction.VARIANTS)
def _scale_grad_weights(
    call: Call,
    dy: Description,
    x: Description,
    scale: Description,
    bias: Description,
    *state: Description,
    axis: int,
    rule: Rule | None,
) -> Loop:
    data = checks.floats("x", x)
    dy = checks.shaped("dy", dy, data.shape, data)
    gradients = Gradients(call, rule, state)

    def summed(name: str, parameter: Description, term: Expr) -> tuple[Any, Shape]:
        align = functools.partial(_aligned, name, data, axis)
        reduced = tuple(each for each, size in enumerate(align(parameter).shape) if size == 1)
        return gradients.stores(checks.array(name, parameter), reduce_sum(term), align), reduced

    stores, reduced = summed("scale", scale, lift(dy) * lift(data))
    if bias is None:
        gradients.skip()
        return Loop(data.shape, stores, reduced)
    bias_stores, bias_reduced = summed("bias", bias, lift(dy))
    if bias_reduced == reduced:
        return Loop(data.shape, stores + bias_stores, reduced)
    call.then(Loop(data.shape, bias_stores, bias_reduced), reduction.VARIANTS)
    return Loop(data.shape, stores, reduced)


def scale_grad_weights(
    dy: Array, x: Array, scale: Array, bias: Array | None = None, *, axis: int = 1, optimizer: Optimizer | None = None
) -> Any:
    """(dscale, dbias): the sums of dy * x and of dy. Given `optimizer`, updates both in the same pass instead."""
    return apply_or_update(_scale_grad_weights, (dy, x, scale, bias), (axis,), optimizer, scale, bias)


@_scale.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Any, ...]:
    (x, factor, bias, *_), (axis, _) = forward.operands, forward.options
    dfactor = scale_grad_weights(dy, x, factor, axis=axis)[0] if forward.wanted[1] and not forward.wanted[2] else None
    dbias = scale_grad_weights(dy, x, bias, bias, axis=axis)[1] if forward.wanted[2] and not forward.wanted[1] else None
    if forward.wanted[1] and forward.wanted[2]:
        dfactor, dbias = scale_grad_weights(dy, x, factor, bias, axis=axis)
    return scale_grad_input(dy, factor, axis=axis), dfactor, dbias

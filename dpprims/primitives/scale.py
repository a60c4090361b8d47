"""A learned scale and bias, and their gradients."""

import functools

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
from dpprims.selector.program import Store


def _aligned(name: str, x: Tensor, axis: int, operand: Description) -> Tensor:
    tensor = checks.floats(name, operand, x)
    if tensor.rank == 1:
        return checks.along(name, tensor, x, checks.axis_of(axis, x.rank), shared=True)
    return checks.broadcasting(name, tensor, x.shape)


def _factor(name: str, x: Tensor, axis: int, operand: Description) -> Expr:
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
    scale: Array | float,
    bias: Array | float | None = None,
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


def scale_grad_input(dy: Array, scale: Array | float, *, axis: int = 1, out: Array | None = None) -> Array:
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

    def summed(name: str, parameter: Description, term: Expr) -> tuple[tuple[Store, ...], Shape]:
        """The stores of a parameter's gradient, and the axes that it is summed over."""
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
) -> tuple[Array, Array | None] | None:
    """(dscale, dbias): the sums of dy * x and of dy. Given `optimizer`, updates both in the same pass instead."""
    return apply_or_update(_scale_grad_weights, (dy, x, scale, bias), (axis,), optimizer, scale, bias)  # type: ignore[no-any-return]


@_scale.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    given, needs_grad = forward.arguments, forward.needs_grad
    # This reads the scale, so it comes first: the optimizer can then be fused into the scale's gradient.
    dx = scale_grad_input(dy, given.scale, axis=given.axis)
    dscale = dbias = None
    if needs_grad.scale or needs_grad.bias:
        # The scale may be a number. The bias then stands in for it, and that result is not used.
        parameters = given.scale if needs_grad.scale else given.bias, given.bias if needs_grad.bias else None
        dscale, dbias = apply(_scale_grad_weights, (dy, given.x, *parameters), (given.axis, None))
    return dx, dscale, dbias

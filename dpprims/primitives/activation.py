"""Activations, and their gradients with respect to the input and to the parameters."""

from typing import TypeAlias

from dpprims.core import checks
from dpprims.core.activations import ActivationLike, Fused, resolve
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.kernels.activations import FORMULAS, Formula
from dpprims.optimizers.optimizer import Optimizer, apply_or_update
from dpprims.optimizers.updates import Gradients, Rule
from dpprims.selector import Loop, Tensor
from dpprims.selector.expression import lift, reduce_sum
from dpprims.selector.program import Store

Parameter: TypeAlias = Array | float | None


@primitive(elementwise.VARIANTS)
def _activation(call: Call, x: Description, a: Description, b: Description, *, function: Formula) -> Loop:
    x = checks.floats("x", x)
    return Loop(x.shape, ((call.result_like(x), Fused(x, function, a, b)(lift(x))),))


def activation(
    x: Array, function: ActivationLike, a: Parameter = None, b: Parameter = None, *, out: Array | None = None
) -> Array:
    """y = function(x, a, b), where `a` and `b` are numbers or hold one value per feature."""
    formula, a, b = resolve("activation", function, a, b)
    return apply(_activation, (x, a, b), (formula,), out)


@primitive(elementwise.VARIANTS)
def _activation_grad(
    call: Call, dy: Description, x: Description, a: Description, b: Description, *, function: Formula
) -> Loop:
    x = checks.floats("x", x)
    dy = checks.shaped("dy", dy, x.shape, x)
    return Loop(x.shape, ((call.result_like(dy, x.dtype), Fused(x, function, a, b).gradient(lift(dy), lift(x))),))


def activation_grad(
    dy: Array, x: Array, function: ActivationLike, a: Parameter = None, b: Parameter = None, *, out: Array | None = None
) -> Array:
    """dx = dy * function'(x, a, b), where `x` is the forward input."""
    formula, a, b = resolve("activation_grad", function, a, b)
    return apply(_activation_grad, (dy, x, a, b), (formula,), out)


@primitive(reduction.VARIANTS)
def _activation_grad_params(
    call: Call,
    dy: Description,
    x: Description,
    a: Description,
    b: Description,
    *state: Description,
    function: Formula,
    rule: Rule | None,
) -> Loop:
    data = checks.floats("x", x)
    dy = checks.shaped("dy", dy, data.shape, data)
    if not function.parameter_gradients:
        raise ValueError(f"{function.name} has no parameters with a gradient")
    fused, gradients = Fused(data, function, a, b), Gradients(call, rule, state)
    sizes = {each.size for each in (a, b) if isinstance(each, Tensor)}
    if not sizes:
        raise TypeError("a or b must be a dpnp array: one value a feature, or one for all")
    if len(sizes) > 1:
        raise ValueError("a and b must both have one value a feature, or both one for all")
    stores: list[Store] = []
    for number, parameter in enumerate((a, b)):
        if isinstance(parameter, Tensor):
            gradient = reduce_sum(fused.evaluate(function.parameter_gradients[number], lift(data), lift(dy)))
            stores += gradients.stores(parameter, gradient, lambda each: checks.along("a", each, data, shared=True))
        else:
            gradients.skip()
    # The feature axis is reduced too if one value is shared by all features.
    reduced = tuple(axis for axis in range(data.rank) if axis != 1 or sizes == {1})
    return Loop(data.shape, tuple(stores), reduced)


def activation_grad_params(
    dy: Array,
    x: Array,
    function: ActivationLike,
    a: Parameter = None,
    b: Parameter = None,
    *,
    optimizer: Optimizer | None = None,
) -> tuple[Array | None, Array | None] | None:
    """(da, db), with None for one that is not an array. Given `optimizer`, updates them in place instead."""
    formula, a, b = resolve("activation_grad_params", function, a, b)
    learned = (each for each in (a, b) if not isinstance(each, float))
    return apply_or_update(_activation_grad_params, (dy, x, a, b), (formula,), optimizer, *learned)  # type: ignore[no-any-return]


@_activation.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    (x, a, b), function = forward.operands, forward.arguments.function
    da = db = None
    if forward.needs_grad.a or forward.needs_grad.b:
        da, db = apply(_activation_grad_params, (dy, x, a, b), (function, None))
    # ReLU's result is positive exactly where its input is, so the input need not be kept for the backward pass.
    saved = forward.result if function is FORMULAS["relu"] else x
    return apply(_activation_grad, (dy, saved, a, b), (function,)), da, db

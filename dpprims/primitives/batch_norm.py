"""Batch normalisation: with given statistics, with the batch's own, and the gradient of the latter."""

import math
from typing import NamedTuple

from dpprims.core import checks
from dpprims.core.activations import ActivationLike, Fused, optional
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.kernels.activations import Formula
from dpprims.primitives.activation import activation
from dpprims.primitives.normalization import Affine, input_gradient, moments
from dpprims.primitives.scale import scale_grad_input
from dpprims.selector import Loop, Number, Shape, Tensor
from dpprims.selector.expression import Expr, fma, lift, reduce_sum, runtime_scalar, sqrt


class BatchNormResult(NamedTuple):
    y: Array
    mean: Array
    inv_std: Array


def _per_feature(name: str, operand: Description, x: Tensor) -> Expr:
    return lift(checks.along(name, operand, x))


def _affine(x: Tensor, gamma: Description, beta: Description) -> Affine:
    return Affine.of(gamma, beta, lambda name, operand: checks.along(name, operand, x))


def _per_feature_result(call: Call, x: Tensor, like: Description = None) -> Tensor:
    """Declares a result with one value per feature, in the shape and type of `like` if that is given."""
    result = call.result_like(like) if isinstance(like, Tensor) else call.result(x.shape[1:2], x.dtype.compute_type)
    return checks.along("result", result, x)


def _batch_axes(x: Tensor) -> tuple[Shape, int]:
    """The axes that the statistics are reduced over, and the number of elements per feature."""
    return (0, *range(2, x.rank)), x.shape[0] * math.prod(x.shape[2:])


@primitive(elementwise.VARIANTS, activation_at=6)
def _batch_norm(
    call: Call,
    x: Description,
    mean: Description,
    var: Description,
    gamma: Description,
    beta: Description,
    eps: Number,
    a: Description,
    b: Description,
    *,
    activation: Formula | None,
) -> Loop:
    x = checks.floats("x", x, min_rank=2)
    centred, inv_std = lift(x) - _per_feature("mean", mean, x), 1.0 / sqrt(_per_feature("var", var, x) + eps)
    y = Fused(x, activation, a, b)(_affine(x, gamma, beta)(centred, inv_std))
    return Loop(x.shape, ((call.result_like(x), y),))


def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: ActivationLike | None = None,
    out: Array | None = None,
) -> Array:
    """activation((x - mean) / sqrt(var + eps) * gamma + beta), with one value of each per feature."""
    formula, a, b = optional("batch_norm", activation)
    return apply(
        _batch_norm, (x, mean, var, gamma, beta, checks.number("batch_norm", "eps", eps), a, b), (formula,), out
    )


@primitive(reduction.VARIANTS, activation_at=7)
def _batch_norm_train(
    call: Call,
    x: Description,
    gamma: Description,
    beta: Description,
    running_mean: Description,
    running_var: Description,
    eps: Number,
    momentum: Number,
    a: Description,
    b: Description,
    *,
    activation: Formula | None,
) -> Loop:
    x = checks.floats("x", x, min_rank=2)
    axes, count = _batch_axes(x)
    if count == 1:
        raise ValueError(f"x must have more than one value a feature to have a variance, got shape {x.shape}")
    mean, var = moments(lift(x), count)
    inv_std = 1.0 / sqrt(var + eps)
    y = Fused(x, activation, a, b)(_affine(x, gamma, beta)(lift(x) - mean, inv_std))
    stores = [(call.result_like(x), y), (_per_feature_result(call, x), mean), (_per_feature_result(call, x), inv_std)]
    unbiased = var * runtime_scalar(count / (count - 1))
    for name, running, new in (("running_mean", running_mean, mean), ("running_var", running_var, unbiased)):
        if running is not None:
            old = checks.along(name, running, x)
            stores += [(old, fma(momentum, new, (1.0 - lift(momentum)) * old))] if count else []
    return Loop(x.shape, tuple(stores), axes)


def batch_norm_train(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    eps: float = 1e-5,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    momentum: float = 0.1,
    activation: ActivationLike | None = None,
) -> BatchNormResult:
    """`batch_norm` with the batch's own statistics, which are returned for the gradient.

    The running statistics move towards them in place, by `momentum`; `running_var` takes the unbiased variance.
    """
    name = "batch_norm_train"
    formula, a, b = optional(name, activation)
    numbers = checks.number(name, "eps", eps), checks.number(name, "momentum", momentum, high=1)
    return BatchNormResult(
        *apply(_batch_norm_train, (x, gamma, beta, running_mean, running_var, *numbers, a, b), (formula,))
    )


@primitive(reduction.VARIANTS)
def _batch_norm_grad(
    call: Call,
    dy: Description,
    x: Description,
    mean: Description,
    inv_std: Description,
    gamma: Description,
    beta: Description,
    a: Description,
    b: Description,
    *,
    activation: Formula | None,
) -> Loop:
    x = checks.floats("x", x, min_rank=2)
    dy = checks.shaped("dy", dy, x.shape, x)
    axes, count = _batch_axes(x)
    mean_value, inv_std_value = _per_feature("mean", mean, x), _per_feature("inv_std", inv_std, x)
    centred, affine = lift(x) - mean_value, _affine(x, gamma, beta)
    g = Fused(x, activation, a, b).gradient(lift(dy), affine(centred, inv_std_value))
    dbeta, dgamma = reduce_sum(g), reduce_sum(g * centred) * inv_std_value
    dx = input_gradient(g, lift(x), mean_value, inv_std_value, affine.gain(inv_std_value), count, pivot=mean_value)
    stores = (
        (call.result_like(dy, x.dtype), dx),
        (_per_feature_result(call, x, gamma), dgamma),
        (_per_feature_result(call, x, beta), dbeta),
    )
    return Loop(x.shape, stores, axes)


def batch_norm_grad(
    dy: Array,
    x: Array,
    mean: Array,
    inv_std: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    activation: ActivationLike | None = None,
) -> tuple[Array, Array, Array]:
    """(dx, dgamma, dbeta) of `batch_norm_train`, from its arguments and the statistics that it returned.

    With `activation`, `dy` is the gradient after it, and `gamma` and `beta` must be the forward ones.
    """
    formula, a, b = optional("batch_norm_grad", activation)
    return apply(_batch_norm_grad, (dy, x, mean, inv_std, gamma, beta, a, b), (formula,))  # type: ignore[no-any-return]


@_batch_norm.differentiate_by
def _inference_gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    x, mean, var, gamma, beta, eps, *_ = forward.operands
    inv_std = activation(var + eps, "sqrt") ** -1
    _, dgamma, dbeta = batch_norm_grad(dy, x, mean, inv_std)
    gain = (inv_std if gamma is None else inv_std * gamma.reshape(var.shape)).reshape(-1)
    dmean, dvar = -dbeta * gain, -0.5 * dgamma * gain * inv_std.reshape(-1)
    parameters = zip((dmean, dvar, dgamma, dbeta), (mean, var, gamma, beta), strict=True)
    return scale_grad_input(dy, gain), *(None if each is None else d.reshape(each.shape) for d, each in parameters)


@_batch_norm_train.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    (x, gamma, beta, *_), (_, mean, inv_std) = forward.operands, forward.results
    return batch_norm_grad(dy, x, mean, inv_std, gamma, beta)

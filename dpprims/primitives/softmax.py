"""Softmax, its logarithm and normalisation to unit length: formulas along one axis, with their gradients."""

from collections.abc import Callable

from dpprims.core import checks
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import reduction
from dpprims.selector import DType, Loop, Number, Tensor
from dpprims.selector.expression import (
    Expr,
    exp_of_negative,
    fma,
    lift,
    log1p,
    maximum,
    reduce_fmax,
    reduce_sum,
    sqrt,
    where,
)


def exponentials(x: Expr | Tensor) -> Expr:
    """exp(x - max(x)), which cannot overflow."""
    return exp_of_negative(lift(x) - reduce_fmax(x))  # type: ignore[no-any-return]


def log_sum_exp(x: Expr | Tensor) -> Expr:
    """log(sum(exp(x - max(x)))). The maximum's term, 1, is added by log1p, or the small terms would be rounded away."""
    is_largest = lift(x) - reduce_fmax(x) == 0
    rest = reduce_sum(where(is_largest, 0.0, exponentials(x))) + (reduce_sum(is_largest.to(DType.WEAK_FLOAT)) - 1.0)
    return log1p(rest)  # type: ignore[no-any-return]


def _softmax_of(x: Expr) -> Expr:
    return exponentials(x) * (1.0 / reduce_sum(exponentials(x)))  # type: ignore[no-any-return]


def _softmax_gradient(dy: Expr, x: Expr) -> Expr:
    expected: Expr = reduce_sum(exponentials(x) * dy) / reduce_sum(exponentials(x))
    return _softmax_of(x) * (dy - expected)


def _forward(call: Call, x: Description, axis: int, formula: Callable[[Expr], Expr]) -> Loop:
    x = checks.floats("x", x)
    return Loop(x.shape, ((call.result_like(x), formula(lift(x))),), (checks.axis_of(axis, x.rank),))


def _backward(call: Call, dy: Description, x: Description, axis: int, formula: Callable[[Expr, Expr], Expr]) -> Loop:
    x = checks.floats("x", x)
    dy = checks.shaped("dy", dy, x.shape, x)
    return Loop(
        x.shape, ((call.result_like(dy, x.dtype), formula(lift(dy), lift(x))),), (checks.axis_of(axis, x.rank),)
    )


@primitive(reduction.VARIANTS)
def _softmax(call: Call, x: Description, *, axis: int) -> Loop:
    return _forward(call, x, axis, _softmax_of)


def softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """exp(x) / sum(exp(x)) along `axis`."""
    return apply(_softmax, (x,), (axis,), out)


@primitive(reduction.VARIANTS)
def _softmax_grad(call: Call, dy: Description, x: Description, *, axis: int) -> Loop:
    return _backward(call, dy, x, axis, _softmax_gradient)


def softmax_grad(dy: Array, x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """y * (dy - sum(dy * y)), where y is the softmax of the forward input `x`."""
    return apply(_softmax_grad, (dy, x), (axis,), out)


@primitive(reduction.VARIANTS)
def _log_softmax(call: Call, x: Description, *, axis: int) -> Loop:
    return _forward(call, x, axis, lambda x: (x - reduce_fmax(x)) - log_sum_exp(x))


def log_softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """x - log(sum(exp(x))) along `axis`."""
    return apply(_log_softmax, (x,), (axis,), out)


@primitive(reduction.VARIANTS)
def _log_softmax_grad(call: Call, dy: Description, x: Description, *, axis: int) -> Loop:
    return _backward(
        call, dy, x, axis, lambda dy, x: fma(exponentials(x), -reduce_sum(dy) / reduce_sum(exponentials(x)), dy)
    )


def log_softmax_grad(dy: Array, x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """dy - softmax(x) * sum(dy)"""
    return apply(_log_softmax_grad, (dy, x), (axis,), out)


@primitive(reduction.VARIANTS)
def _normalize(call: Call, x: Description, eps: Number, *, axis: int) -> Loop:
    return _forward(call, x, axis, lambda x: x * (1.0 / maximum(sqrt(reduce_sum(x * x)), eps)))


def normalize(x: Array, axis: int = 1, *, eps: float = 1e-12, out: Array | None = None) -> Array:
    """x / max(the Euclidean length of x along `axis`, eps)"""
    return apply(_normalize, (x, checks.number("normalize", "eps", eps)), (axis,), out)


@primitive(reduction.VARIANTS)
def _normalize_grad(call: Call, dy: Description, x: Description, eps: Number, *, axis: int) -> Loop:
    def formula(dy: Expr, x: Expr) -> Expr:
        length = sqrt(reduce_sum(x * x))
        inverse: Expr = 1.0 / maximum(length, eps)
        projected: Expr = fma(x, where(length < eps, 0.0, -reduce_sum(dy * x) * inverse * inverse), dy)
        return projected * inverse

    return _backward(call, dy, x, axis, formula)


def normalize_grad(dy: Array, x: Array, axis: int = 1, *, eps: float = 1e-12, out: Array | None = None) -> Array:
    """The gradient of `normalize`."""
    return apply(_normalize_grad, (dy, x, checks.number("normalize_grad", "eps", eps)), (axis,), out)


_softmax.differentiate_by(gradient_from(_softmax_grad))
_log_softmax.differentiate_by(gradient_from(_log_softmax_grad))
_normalize.differentiate_by(gradient_from(_normalize_grad))

"""Layer, RMS and group normalisation. They differ in how `x` is viewed, and in whether its mean is subtracted."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dpprims.core import checks
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import reduction
from dpprims.primitives.normalization import Affine, input_gradient, moments
from dpprims.selector import Loop, Number, Shape, Tensor
from dpprims.selector.expression import Expr, fma, lift, reduce_sum, runtime_scalar, sample_mean, sqrt


@dataclass(frozen=True)
class _Norm:
    """A normalisation of a view of `x`, whose statistics are taken over the axes `reduced`."""

    x: Tensor
    view_data: Callable[[Tensor], Tensor]
    view_parameter: Callable[[str, Description], Tensor]
    reduced: Shape

    @property
    def shape(self) -> Shape:
        return self.view_data(self.x).shape

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.reduced)

    @property
    def statistics_shape(self) -> Shape:
        return tuple(1 if axis in self.reduced else size for axis, size in enumerate(self.shape))

    def statistics(self, eps: Number) -> tuple[Expr, Expr]:
        mean, var = moments(lift(self.view_data(self.x)), self.count)
        return mean, 1.0 / sqrt(var + eps)

    def affine(self, gamma: Description, beta: Description) -> Affine:
        return Affine.of(gamma, beta, self.view_parameter)

    def forward(self, call: Call, gamma: Description, beta: Description, eps: Number) -> Loop:
        mean, inv_std = self.statistics(eps)
        y = self.affine(gamma, beta)(lift(self.view_data(self.x)) - mean, inv_std)
        return Loop(self.shape, ((self.view_data(call.result_like(self.x)), y),), self.reduced)

    def backward(self, call: Call, dy: Description, gamma: Description, beta: Description, eps: Number) -> Loop:
        dy = checks.shaped("dy", dy, self.x.shape, self.x)
        x, upstream, affine = lift(self.view_data(self.x)), lift(self.view_data(dy)), self.affine(gamma, beta)
        mean, inv_std = self.statistics(eps)
        dx = input_gradient(affine.gain(upstream), x, mean, inv_std, inv_std, self.count, pivot=sample_mean(x))
        stores, parameter_stores = [(self.view_data(call.result_like(dy, self.x.dtype)), dx)], []
        if isinstance(gamma, Tensor):
            means, inv_stds = (call.slots.new(self.statistics_shape, self.x.dtype.compute_type) for _ in range(2))
            stores += [(means, mean), (inv_stds, inv_std)]
            parameter_stores.append(
                (self.view_parameter("gamma", call.result_like(gamma)), reduce_sum(upstream * (x - means) * inv_stds))
            )
        else:
            call.results.append(None)
        if isinstance(beta, Tensor):
            parameter_stores.append((self.view_parameter("beta", call.result_like(beta)), reduce_sum(upstream)))
        else:
            call.results.append(None)
        if parameter_stores:
            (parameter_gradient, _), *_ = parameter_stores
            axes = tuple(axis for axis, size in enumerate(parameter_gradient.shape) if size == 1)
            call.then(Loop(self.shape, tuple(parameter_stores), axes), reduction.VARIANTS)
        return Loop(self.shape, tuple(stores), self.reduced)


def _layer_norm_of(operand: Description, axis: int) -> _Norm:
    x = checks.floats("x", operand)
    axes = tuple(range(checks.axis_of(axis, x.rank), x.rank))

    def view_parameter(name: str, parameter: Description) -> Tensor:
        return checks.shaped(name, parameter, x.shape[axes[0] :], x).along(axes, x.rank)

    return _Norm(x, lambda tensor: tensor, view_parameter, axes)


def _group_norm_of(operand: Description, groups: int) -> _Norm:
    x = checks.floats("x", operand, min_rank=2)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"groups must be a divisor of the {x.shape[1]} features of x, got {groups}")

    def split(tensor: Tensor) -> Tensor:
        return tensor.split(1, (groups, x.shape[1] // groups))

    return _Norm(x, split, lambda name, parameter: split(checks.along(name, parameter, x)), tuple(range(2, x.rank + 1)))


@primitive(reduction.VARIANTS)
def _layer_norm(call: Call, x: Description, gamma: Description, beta: Description, eps: Number, *, axis: int) -> Loop:
    return _layer_norm_of(x, axis).forward(call, gamma, beta, eps)


def layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """(x - mean) / sqrt(var + eps) * gamma + beta over the axes from `axis` on, whose shape `gamma` and `beta` have."""
    return apply(_layer_norm, (x, gamma, beta, checks.number("layer_norm", "eps", eps)), (axis,), out)


@primitive(reduction.VARIANTS)
def _layer_norm_grad(
    call: Call, dy: Description, x: Description, gamma: Description, beta: Description, eps: Number, *, axis: int
) -> Loop:
    return _layer_norm_of(x, axis).backward(call, dy, gamma, beta, eps)


def layer_norm_grad(
    dy: Array, x: Array, gamma: Array | None = None, beta: Array | None = None, *, axis: int = -1, eps: float = 1e-5
) -> tuple[Array, Array | None, Array | None]:
    """(dx, dgamma, dbeta) of `layer_norm`, with None for a parameter that is not given."""
    return apply(_layer_norm_grad, (dy, x, gamma, beta, checks.number("layer_norm_grad", "eps", eps)), (axis,))  # type: ignore[no-any-return]


def _inverse_rms(norm: _Norm, eps: Number) -> Expr:
    return 1.0 / sqrt(fma(reduce_sum(lift(norm.x) ** 2), runtime_scalar(1 / max(norm.count, 1)), eps))  # type: ignore[no-any-return]


@primitive(reduction.VARIANTS)
def _rms_norm(call: Call, x: Description, gamma: Description, eps: Number, *, axis: int) -> Loop:
    norm = _layer_norm_of(x, axis)
    y = norm.affine(gamma, None)(lift(norm.x), _inverse_rms(norm, eps))
    return Loop(norm.shape, ((call.result_like(norm.x), y),), norm.reduced)


def rms_norm(
    x: Array, gamma: Array | None = None, *, axis: int = -1, eps: float = 1e-6, out: Array | None = None
) -> Array:
    """x / sqrt(mean(x**2) + eps) * gamma over the axes from `axis` on, whose shape `gamma` has."""
    return apply(_rms_norm, (x, gamma, checks.number("rms_norm", "eps", eps)), (axis,), out)


@primitive(reduction.VARIANTS)
def _rms_norm_grad(call: Call, dy: Description, x: Description, gamma: Description, eps: Number, *, axis: int) -> Loop:
    norm = _layer_norm_of(x, axis)
    x, dy = norm.x, checks.shaped("dy", dy, norm.shape, norm.x)
    scaled, inverse = norm.affine(gamma, None).gain(lift(dy)), _inverse_rms(norm, eps)
    slope = reduce_sum(scaled * x) * inverse * inverse * runtime_scalar(-1 / max(norm.count, 1))
    stores = [(call.result_like(dy, x.dtype), fma(x, slope, scaled) * inverse)]
    if isinstance(gamma, Tensor):
        inverses = call.slots.new(norm.statistics_shape, x.dtype.compute_type)
        stores.append((inverses, inverse))
        dgamma = norm.view_parameter("gamma", call.result_like(gamma)), reduce_sum(lift(dy) * x * inverses)
        call.then(Loop(norm.shape, (dgamma,), tuple(range(norm.reduced[0]))), reduction.VARIANTS)
    else:
        call.results.append(None)
    return Loop(norm.shape, tuple(stores), norm.reduced)


def rms_norm_grad(
    dy: Array, x: Array, gamma: Array | None = None, *, axis: int = -1, eps: float = 1e-6
) -> tuple[Array, Array | None]:
    """(dx, dgamma) of `rms_norm`, with None if `gamma` is not given."""
    return apply(_rms_norm_grad, (dy, x, gamma, checks.number("rms_norm_grad", "eps", eps)), (axis,))  # type: ignore[no-any-return]


@primitive(reduction.VARIANTS)
def _group_norm(call: Call, x: Description, gamma: Description, beta: Description, eps: Number, *, groups: int) -> Loop:
    return _group_norm_of(x, groups).forward(call, gamma, beta, eps)


def group_norm(
    x: Array,
    groups: int,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Normalises each sample over each of `groups` groups of features. `gamma` and `beta` are per feature."""
    operands = x, gamma, beta, checks.number("group_norm", "eps", eps)
    return apply(_group_norm, operands, (checks.integer("group_norm", "groups", groups),), out)


@primitive(reduction.VARIANTS)
def _group_norm_grad(
    call: Call, dy: Description, x: Description, gamma: Description, beta: Description, eps: Number, *, groups: int
) -> Loop:
    return _group_norm_of(x, groups).backward(call, dy, gamma, beta, eps)


def group_norm_grad(
    dy: Array, x: Array, groups: int, gamma: Array | None = None, beta: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array | None, Array | None]:
    """(dx, dgamma, dbeta) of `group_norm`, with None for a parameter that is not given."""
    operands = dy, x, gamma, beta, checks.number("group_norm_grad", "eps", eps)
    return apply(_group_norm_grad, operands, (checks.integer("group_norm_grad", "groups", groups),))  # type: ignore[no-any-return]


_layer_norm.differentiate_by(gradient_from(_layer_norm_grad))
_rms_norm.differentiate_by(gradient_from(_rms_norm_grad))
_group_norm.differentiate_by(gradient_from(_group_norm_grad))

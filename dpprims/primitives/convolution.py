"""Convolution, its transpose, and their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dpprims.core import checks, windows
from dpprims.core.activations import ActivationLike, Fused, optional
from dpprims.core.apply import apply
from dpprims.core.operands import Array, Packed
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import convolution as kernels
from dpprims.kernels import reduction
from dpprims.kernels.activations import Formula
from dpprims.optimizers.optimizer import Optimizer, apply_or_update
from dpprims.optimizers.updates import Gradients, Rule
from dpprims.primitives.activation import activation_grad
from dpprims.primitives.quantize import Parameter, corrected_sum
from dpprims.selector import DType, Loop, Shape, Tensor
from dpprims.selector.expression import SUM, Expr, reduce_sum
from dpprims.selector.window import Convolution, WeightsGradient, WindowAxis

PerAxis = int | Sequence[int]  # one value for all the spatial axes, or one for each
Padding = int | Sequence[PerAxis]  # each axis's may be (before, after)


class Geometry(NamedTuple):
    """A convolution's options as the caller gave them."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int

    def __repr__(self) -> str:
        """Stored tuning records are filed under this text."""
        return repr(tuple(self))


def _geometry(caller: str, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int) -> Geometry:
    return Geometry(*windows.hashable(caller, stride=stride, padding=padding, dilation=dilation, groups=groups))


class _Layer:
    """A convolution's checked weights and geometry. A deconvolution is the same layer with input and output swapped."""

    def __init__(self, weights: Tensor, geometry: Geometry) -> None:
        stride, padding, dilation, self.groups = geometry
        self.weights, self.rank = weights, windows.spatial_rank("weights", weights.shape)
        if not isinstance(self.groups, int) or self.groups < 1 or weights.shape[0] % self.groups:
            raise ValueError(
                f"groups must be a divisor of the first axis of weights {weights.shape}, got {self.groups}"
            )
        if 0 in weights.shape[2:]:
            raise ValueError(f"weights must have at least one tap, got shape {weights.shape}")
        self.padding = windows.paddings(padding, self.rank)
        strides = windows.per_axis("stride", stride, self.rank)
        dilations = windows.per_axis("dilation", dilation, self.rank)
        taps, before = windows.as_image(weights).shape[2:], (before for before, _ in self.padding)
        self.window_axes = tuple(map(WindowAxis, taps, strides, dilations, before))

    def _spatial(self, shape: Shape, features: int, name: str) -> Shape:
        """The height and width of an input, after checking its rank and features."""
        if len(shape) != self.weights.rank or shape[1] != features or any(size < 0 for size in shape):
            raise ValueError(
                f"{name} must have {self.weights.rank} axes and {features} features to match "
                f"weights of shape {self.weights.shape} and groups={self.groups}, got {shape}"
            )
        return (1, *shape[2:])[-2:]

    def output_shape(self, x_shape: Shape) -> Shape:
        sizes = self._spatial(x_shape, self.weights.shape[1] * self.groups, "x")
        last_starts = [
            size + sum(pair) - window_axis.span
            for size, pair, window_axis in zip(sizes, self.padding, self.window_axes, strict=True)
        ]
        if any(start < 0 for start in last_starts):
            raise ValueError(
                f"the window of weights {self.weights.shape} is larger than x of shape {x_shape} with its padding"
            )
        counts = [
            each // window_axis.stride + 1 for each, window_axis in zip(last_starts, self.window_axes, strict=True)
        ]
        return x_shape[0], self.weights.shape[0], *counts[-self.rank :]

    def transposed_output_shape(self, x_shape: Shape, output_padding: PerAxis) -> Shape:
        sizes = self._spatial(x_shape, self.weights.shape[0], "x")
        extras = windows.per_axis("output_padding", output_padding, self.rank, least=0)
        if any(
            extra >= max(window_axis.stride, window_axis.dilation)
            for extra, window_axis in zip(extras, self.window_axes, strict=True)
        ):
            raise ValueError(f"output_padding must be less than the stride or the dilation, got {output_padding}")
        counts = [
            window_axis.reach(size) - sum(pair) + extra
            for window_axis, size, pair, extra in zip(self.window_axes, sizes, self.padding, extras, strict=True)
        ]
        if any(size < 1 for size in (*counts, *sizes)):
            raise ValueError(f"x of shape {x_shape} leaves no output after the padding is taken off")
        return x_shape[0], self.weights.shape[1] * self.groups, *counts[-self.rank :]

    def grouped(self, tensor: Tensor, axis: int = 1) -> Tensor:
        """The view with two spatial axes, and with `axis` split into (group, feature within the group)."""
        return windows.as_image(tensor).split(axis, (self.groups, tensor.shape[axis] // self.groups))

    def work(self, x: Tensor, y: Tensor, value: Expr, transposed: bool = False) -> Convolution:
        """The convolution of `x` whose epilogue stores `value` to `y`."""
        # The axes are (group, output feature, input feature, y, x). Transposing swaps the two feature axes.
        weights = self.grouped(self.weights, 0).transpose((0, 2, 1, 3, 4) if transposed else range(5))
        result = Loop(y.shape, ((y, value),)).viewed(self.grouped)
        return Convolution(self.grouped(x), weights, self.window_axes, result, transposed)

    def weights_gradient(self, x: Tensor, dy: Tensor, gradients: Gradients) -> WeightsGradient:
        stores = gradients.stores(self.weights, SUM, lambda tensor: self.grouped(tensor, 0))
        return WeightsGradient(
            self.grouped(x), self.grouped(dy), self.window_axes, Loop(self.grouped(self.weights, 0).shape, stores)
        )


def _bias(bias: Description, y: Tensor) -> Tensor | None:
    """Check the bias, and return it viewed along the feature axis of `y`."""
    if bias is not None and checks.floats("bias", bias, y).shape != y.shape[1:2]:
        raise ValueError(f"bias must have shape {y.shape[1:2]}, got {checks.array('bias', bias).shape}")
    return None if bias is None else checks.along("bias", bias, y)


def _bias_gradient(call: Call, bias: Description, dy: Tensor, gradients: Gradients) -> None:
    if _bias(bias, dy) is None:
        gradients.skip()
        return
    stores = gradients.stores(checks.array("bias", bias), reduce_sum(dy), lambda tensor: tensor.along([1], dy.rank))
    call.then(Loop(dy.shape, stores, reduced=(0, *range(2, dy.rank))), reduction.VARIANTS)


@primitive(kernels.VARIANTS, activation_at=4)
def _convolution(
    call: Call,
    x: Description,
    weights: Description,
    bias: Description,
    residual: Description,
    a: Description,
    b: Description,
    *,
    geometry: Geometry,
    activation: Formula | None,
) -> Convolution:
    x = checks.floats("x", x)
    layer = _Layer(checks.floats("weights", weights, x), geometry)
    y, value = call.result(layer.output_shape(x.shape), x.dtype, windows.image_order(x)), SUM
    if bias_view := _bias(bias, y):
        value += bias_view
    if residual is not None:
        value += checks.shaped("residual", residual, y.shape, x)
    return layer.work(x, y, Fused(y, activation, a, b)(value))


def convolution(
    x: Array,
    weights: Array | Packed,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: Array | None = None,
    activation: ActivationLike | None = None,
    out: Array | None = None,
) -> Array:
    """activation(x correlated with weights + bias + residual), over one or two spatial axes.

    `weights` are (outputs, inputs / groups, *window). Each axis's `padding` is a number or (before, after).
    """
    formula, a, b = optional("convolution", activation)
    geometry = _geometry("convolution", stride, padding, dilation, groups)
    return apply(_convolution, (x, weights, bias, residual, a, b), (geometry, formula), out)


@primitive(kernels.VARIANTS)
def _integer_convolution(
    call: Call,
    x: Description,
    weights: Description,
    x_zero_point: Description,
    weights_sums: Description,
    weights_zero_point: Description,
    x_sums: Description,
    *,
    geometry: Geometry,
) -> Convolution:
    x, layer = checks.eight_bit("x", x), _Layer(checks.eight_bit("weights", weights), geometry)
    if isinstance(x_zero_point, Tensor) and x_zero_point.size != 1:
        raise ValueError(f"x must have one zero point, got shape {x_zero_point.shape}")
    y = call.result(layer.output_shape(x.shape), DType.INT32, windows.image_order(x))
    work = layer.work(x, y, corrected_sum(y.shape, (x_zero_point, weights_sums), (weights_zero_point, x_sums)))
    return replace(work, padding_value=x_zero_point) if any(map(any, layer.padding)) else work


def integer_convolution(
    x: Array,
    weights: Array,
    geometry: Geometry,
    x_zero_point: Parameter,
    weights_sums: Parameter = None,
    weights_zero_point: Parameter = None,
    x_sums: Parameter = None,
) -> Array:
    """The int32 convolution of 8-bit tensors, corrected as in `integer_gemm`. The padding holds `x_zero_point`."""
    operands = x, weights, x_zero_point, weights_sums, weights_zero_point, x_sums
    return apply(_integer_convolution, operands, (_geometry("integer_convolution", *geometry),))


@primitive(kernels.VARIANTS)
def _convolution_grad_input(
    call: Call, dy: Description, weights: Description, *, x_shape: Shape, geometry: Geometry
) -> Convolution:
    dy = checks.floats("dy", dy)
    layer = _Layer(checks.floats("weights", weights, dy), geometry)
    checks.shaped("dy", dy, layer.output_shape(x_shape), dy)
    return layer.work(dy, call.result(x_shape, dy.dtype, windows.image_order(dy)), SUM, transposed=True)


def convolution_grad_input(
    dy: Array,
    weights: Array | Packed,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
) -> Array:
    """The gradient of `convolution` with respect to an `x` of shape `x_shape`."""
    name = "convolution_grad_input"
    options = checks.integers(name, "x_shape", x_shape), _geometry(name, stride, padding, dilation, groups)
    return apply(_convolution_grad_input, (dy, weights), options, out)


@primitive(kernels.WEIGHTS_VARIANTS)
def _convolution_grad_weights(
    call: Call,
    dy: Description,
    x: Description,
    weights: Description,
    bias: Description,
    *state: Description,
    geometry: Geometry,
    rule: Rule | None,
) -> WeightsGradient:
    x = checks.floats("x", x)
    layer, gradients = _Layer(checks.floats("weights", weights, x), geometry), Gradients(call, rule, state)
    dy = checks.shaped("dy", dy, layer.output_shape(x.shape), x)
    work = layer.weights_gradient(x, dy, gradients)
    _bias_gradient(call, bias, dy, gradients)
    return work


def convolution_grad_weights(
    dy: Array,
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    optimizer: Optimizer | None = None,
) -> tuple[Array, Array | None] | None:
    """(dweights, dbias) of `convolution`. Given `optimizer`, updates both in place instead."""
    geometry = _geometry("convolution_grad_weights", stride, padding, dilation, groups)
    return apply_or_update(_convolution_grad_weights, (dy, x, weights, bias), (geometry,), optimizer, weights, bias)  # type: ignore[no-any-return]


@_convolution.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    (x, weights, bias, *_), geometry = forward.operands, forward.arguments.geometry
    dx = apply(_convolution_grad_input, (dy, weights), (x.shape, geometry))
    dweights, dbias = apply(_convolution_grad_weights, (dy, x, weights, bias), (geometry, None))
    return dx, dweights, dbias, dy  # the residual's gradient is dy itself


@primitive(kernels.VARIANTS, activation_at=3)
def _deconvolution(
    call: Call,
    x: Description,
    weights: Description,
    bias: Description,
    a: Description,
    b: Description,
    *,
    geometry: Geometry,
    output_padding: PerAxis,
    activation: Formula | None,
) -> Convolution:
    x = checks.floats("x", x)
    layer = _Layer(checks.floats("weights", weights, x), geometry)
    y = call.result(layer.transposed_output_shape(x.shape, output_padding), x.dtype, windows.image_order(x))
    bias_view = _bias(bias, y)
    return layer.work(x, y, Fused(y, activation, a, b)(SUM + bias_view if bias_view else SUM), transposed=True)


def deconvolution(
    x: Array,
    weights: Array | Packed,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: ActivationLike | None = None,
    out: Array | None = None,
) -> Array:
    """activation(the transposed convolution of x + bias). `weights` are (inputs, outputs / groups, *window)."""
    formula, a, b = optional("deconvolution", activation)
    geometry = _geometry("deconvolution", stride, padding, dilation, groups)
    options = geometry, *windows.hashable("deconvolution", output_padding=output_padding), formula
    return apply(_deconvolution, (x, weights, bias, a, b), options, out)


@primitive(kernels.VARIANTS)
def _deconvolution_grad(
    call: Call,
    dy: Description,
    x: Description,
    weights: Description,
    bias: Description,
    *,
    geometry: Geometry,
    output_padding: PerAxis,
) -> Convolution:
    x = checks.floats("x", x)
    layer, gradients = _Layer(checks.floats("weights", weights, x), geometry), Gradients(call, None, ())
    dy = checks.shaped("dy", dy, layer.transposed_output_shape(x.shape, output_padding), x)
    work = layer.work(dy, call.result_like(x), SUM)
    call.then(layer.weights_gradient(dy, x, gradients), kernels.WEIGHTS_VARIANTS)
    _bias_gradient(call, bias, dy, gradients)
    return work


def deconvolution_grad(
    dy: Array,
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: ActivationLike | None = None,
) -> tuple[Array, Array, Array | None]:
    """(dx, dweights, dbias) of `deconvolution`."""
    name = "deconvolution_grad"
    options = _geometry(name, stride, padding, dilation, groups), *windows.hashable(name, output_padding=output_padding)
    if activation is not None:
        y = apply(_deconvolution, (x, weights, bias, None, None), (*options, None))
        dy = activation_grad(dy, y, activation)
    return apply(_deconvolution_grad, (dy, x, weights, bias), options)  # type: ignore[no-any-return]


@_deconvolution.differentiate_by
def _deconvolution_gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    given = forward.arguments
    operands = dy, given.x, given.weights, given.bias
    return apply(_deconvolution_grad, operands, (given.geometry, given.output_padding))  # type: ignore[no-any-return]

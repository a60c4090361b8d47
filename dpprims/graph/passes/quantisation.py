"""Makes a quantised model run in integers.

Importers write each of its layers as dequantize, a floating operation and quantize. These rules multiply the integers
instead, and keep them in 8 bits through views, max pooling, ReLU and concatenation. What remains of the conversions is
elementwise, so it fuses into the products' epilogues.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpprims.core.apply import apply
from dpprims.graph import integer_products
from dpprims.graph.graph import Node, TracedArray
from dpprims.graph.integer_products import Integers, along_features
from dpprims.graph.passes.factors import is_movable
from dpprims.graph.passes.rewrite import (
    Operand,
    Uses,
    activation_input,
    binary,
    commuted,
    contents,
    is_constant,
    is_number,
    made_by,
)
from dpprims.graph.views import ViewOp
from dpprims.primitives.activation import activation
from dpprims.primitives.concatenate import concatenate
from dpprims.primitives.eltwise import eltwise
from dpprims.primitives.quantize import dequantize, quantize
from dpprims.selector import DType

MAX_DEPTH = 8  # how many operations a rule looks through
MAX_BIAS = 1 << 30  # a larger one, which a tiny scale causes, could make the sums overflow
SCALE_TOLERANCE = 1e-6  # a quantiser may have rounded the scale of a bias, which is a product of two, differently


class _Quantised(NamedTuple):
    """(values - zero_point) * scale. A parameter that is an array has either no axes, or as many as the values."""

    values: TracedArray
    zero_point: Operand
    scale: Operand

    @property
    def integers(self) -> Integers:
        return Integers(self.values, self.zero_point)

    def varies_along(self, *axes: int) -> bool:
        """Whether a parameter has several values along one of `axes`."""
        arrays = [each for each in (self.zero_point, self.scale) if getattr(each, "ndim", 0)]
        return any(each.shape[axis] != 1 for each in arrays for axis in axes)

    @property
    def is_per_tensor(self) -> bool:
        return not self.varies_along(*range(self.values.ndim))

    def transpose(self, axes: Sequence[int]) -> "_Quantised":
        return _Quantised(*(each.transpose(axes) if getattr(each, "ndim", 0) else each for each in self))


def _ranked(parameter: Operand, rank: int) -> Operand:
    if not isinstance(parameter, TracedArray):
        return parameter
    return parameter.reshape(() if parameter.size == 1 else (*(1,) * (rank - parameter.ndim), *parameter.shape))


def _is_same(first: Operand, second: Operand) -> bool:
    return first is second or (is_number(first) and is_number(second) and first == second)


def _is_positive(scale: Operand) -> bool:
    return is_number(scale) and 0 < scale < np.inf


def _in_float32(operation: Callable[[Any, Any], Any], first: Operand, second: Operand) -> Operand:
    """Combine two scales. Numbers are rounded as a kernel would round them."""
    if not (is_number(first) and is_number(second)):
        return operation(first, second)
    with np.errstate(all="ignore"):
        return float(operation(np.float32(first), np.float32(second)))


def _applied_to(node: Node, inputs: Sequence[Operand]) -> TracedArray:
    """Trace a node again, on other operands."""
    if isinstance(node.op, ViewOp):
        return inputs[0].view(node.op, *node.options)  # type: ignore[no-any-return]
    return apply(node.op, tuple(inputs), node.options)  # type: ignore[no-any-return]


def _joined_parameters(parameters: Sequence[Operand], parts: Sequence[_Quantised], axis: int, dtype: DType) -> Operand:
    """The scale or the zero point of a concatenation of constants, from those of its parts."""
    if all(_is_same(each, parameters[0]) and not getattr(each, "ndim", 0) for each in parameters):
        return parameters[0]
    arrays = []
    for parameter, (values, _, _) in zip(parameters, parts, strict=True):
        line = values[tuple(slice(None if each == axis else 1) for each in range(values.ndim))]
        arrays.append(line.astype(dtype) * 0 + (0 if parameter is None else parameter))
    return concatenate(arrays, axis)


def _concatenated(node: Node, depth: int) -> _Quantised | None:
    parts = [found for each in node.inputs if (found := _quantised(each, depth))]
    if len(parts) < len(node.inputs) or len({each.values.dtype for each in parts}) > 1:
        return None
    values, zero_points, scales = zip(*parts, strict=True)
    axis, rank = node.arguments.axis % values[0].ndim, values[0].ndim
    if all(_is_same(each, listed[0]) for listed in (zero_points, scales) for each in listed) and parts[0].is_per_tensor:
        return parts[0]._replace(values=concatenate(values, axis))
    other_axes = [each for each in range(rank) if each != axis]
    if not node.outputs[0].constant or any(each.varies_along(*other_axes) or not each.values.size for each in parts):
        return None
    return _Quantised(
        concatenate(values, axis),
        _joined_parameters(zero_points, parts, axis, DType.INT32),
        _joined_parameters(scales, parts, axis, DType.FLOAT32),
    )


def _selection(value: Operand) -> Node | None:
    """The node that makes `value`, if each of its elements is one of the first operand's, or else 0."""
    nodes = [made_by(value, name) for name in ("transpose", "reshape", "slice", "broadcast", "gather", "pad")]
    nodes += [made_by(value, "pooling", mode="max"), made_by(value, "upsample", mode="nearest")]
    return value.node if any(nodes) or activation_input(value, "relu") is not None else None


def _quantised(value: Operand, depth: int = MAX_DEPTH) -> _Quantised | None:
    """`value` as quantised integers, if it only rearranges or selects dequantised ones."""
    if node := made_by(value, "dequantize"):
        x, zero_point, *scales = node.operands
        return _Quantised(x, _ranked(zero_point, x.ndim), _ranked(scales[0], x.ndim)) if len(scales) == 1 else None
    if not depth:
        return None
    if node := made_by(value, "concatenate"):
        return _concatenated(node, depth - 1)
    if not (node := _selection(value)) or not (found := _quantised(node.operands[0], depth - 1)):
        return None
    if node.op.name == "transpose":
        return found.transpose(node.arguments.option)
    compares = node.op.name in ("pooling", "activation")  # so the largest integer must stand for the largest value
    if not found.is_per_tensor or not found.values.tensor.dtype.is_narrow_integer:
        return None
    if compares and not _is_positive(found.scale):
        return None
    zero, (_, *others) = 0 if found.zero_point is None else found.zero_point, node.operands
    if node.op.name == "activation":
        return found._replace(values=eltwise("max", found.values, zero))
    if node.op.name == "pad":
        if not is_number(zero) or not _is_same(node.arguments.value, 0):
            return None
        others = [zero]
    return found._replace(values=_applied_to(node, [found.values, *others]))


def _factors(*operands: Operand) -> list[_Quantised]:
    """All the operands as 8-bit tensors of two or more axes, or else an empty list."""
    factors = []
    for operand in operands:
        if not (found := _quantised(operand)) or found.values.tensor.dtype.bits != 8 or found.values.ndim < 2:
            return []
        factors.append(found)
    return factors


def _with_bias(sums: _Quantised, bias: _Quantised | None) -> TracedArray | None:
    """Add a constant int32 bias to int32 sums before they are scaled, if both have one scale."""
    if not bias or bias.zero_point is not None or any(each.values.dtype != DType.INT32 for each in (sums, bias)):
        return None
    if not all(map(is_constant, (*bias, sums.zero_point, sums.scale))):
        return None
    if not np.allclose(contents(bias.scale), contents(sums.scale), rtol=SCALE_TOLERANCE, atol=0):
        return None
    if np.abs(contents(bias.values).astype("int64")).max(initial=0) > MAX_BIAS:
        return None
    offset = -bias.values if sums.zero_point is None else sums.zero_point - bias.values
    return dequantize(sums.values, offset, sums.scale)  # type: ignore[no-any-return]


def _scaled(sums: Integers, first: Operand, second: Operand, bias: Operand, align: Callable[..., Operand]) -> Operand:
    """The result of a layer, from its sums and the scales of its factors. `align` makes the bias broadcast to it."""
    scales = (
        [_in_float32(operator.mul, first, second)] if is_constant(first) and is_constant(second) else [first, second]
    )
    found = _quantised(bias) if len(scales) == 1 else None
    y = _with_bias(_Quantised(*sums, scales[0]), found and _Quantised(*map(align, found)))
    if y is not None:
        return y
    y = dequantize(*sums, *scales)
    return y if bias is None else y + align(bias)


def multiply_integers(value: TracedArray, uses: Uses) -> TracedArray | None:
    """A matrix product of dequantised 8-bit factors, as their dequantised integer product."""
    if node := made_by(value, "gemm"):
        factors, bias = _factors(node.arguments.a, node.arguments.b), None
    elif (node := made_by(value, "fully_connected")) and node.arguments.x.ndim == node.arguments.weights.ndim == 2:
        factors, bias = _factors(node.arguments.x, node.arguments.weights), node.arguments.bias
        factors[1:] = [weights.transpose((1, 0)) for weights in factors[1:]]
    else:
        return None
    if not factors or factors[0].varies_along(-1) or factors[1].varies_along(-2):
        return None
    a, b = factors
    return _scaled(integer_products.product(a.integers, b.integers), a.scale, b.scale, bias, lambda x: x)  # type: ignore[no-any-return]


def convolve_integers(value: TracedArray, uses: Uses) -> TracedArray | None:
    """A convolution of dequantised 8-bit tensors, as their dequantised integer convolution."""
    if not (node := made_by(value, "convolution", residual=None)):
        return None
    given = node.arguments
    factors = _factors(given.x, given.weights)
    if not factors or not factors[0].is_per_tensor or factors[1].varies_along(*range(1, value.ndim)):
        return None
    x, weights = factors

    def align(parameter: Operand) -> Operand:
        return along_features(parameter, value.ndim)

    sums = integer_products.convolution(x.integers, weights.integers, given.geometry)
    return _scaled(sums, x.scale, align(weights.scale), given.bias, align)  # type: ignore[no-any-return]


def add_integer_bias(value: TracedArray, uses: Uses) -> TracedArray | None:
    """A dequantised bias that follows an integer product, as part of that product's constant offset."""
    for y, bias in commuted(value, "add"):
        sums = _quantised(y, depth=0)
        is_product = sums and made_by(sums.values, "integer_gemm") and y.shape == value.shape
        if sums and is_product and (found := _with_bias(sums, _quantised(bias, depth=0))) is not None:
            return found
    return None


def _divided(x: Operand, scale: float, uses: Uses, depth: int = MAX_DEPTH) -> TracedArray | None:
    """x / scale, if the division can be folded into the constants that `x` is computed from."""
    if not depth or not isinstance(x, TracedArray) or x.dtype != DType.FLOAT32:
        return None
    if x.constant:
        return x / scale  # type: ignore[no-any-return]
    if (found := _quantised(x, depth=0)) and is_constant(found.scale):
        return dequantize(*found.integers, _in_float32(operator.truediv, found.scale, scale))  # type: ignore[no-any-return]
    rectified = activation_input(x, "relu")
    inputs = binary(x, "add") if rectified is None else [rectified]
    terms = [_divided(each, scale, uses, depth - 1) for each in inputs if uses[x] == 1]
    if not terms or any(each is None for each in terms):
        return None
    return eltwise("add", *terms) if rectified is None else activation(terms[0], "relu")  # type: ignore[no-any-return]


def _quantised_early(
    x: TracedArray, scale: float, zero_point: float | None, dtype: DType, uses: Uses, depth: int = MAX_DEPTH
) -> TracedArray:
    """Quantise `x` as near as possible to where it is computed, so that the steps in between move only bytes."""
    found = _quantised(x)
    if found and found.values.dtype == dtype and all(map(_is_same, found[1:], (zero_point, scale))):
        return found.values
    if depth and uses[x] == 1:
        node = made_by(x, "reshape") or made_by(x, "transpose") or made_by(x, "concatenate")
        if node := node or made_by(x, "pooling", mode="max"):
            inputs = [_quantised_early(each, scale, zero_point, dtype, uses, depth - 1) for each in node.inputs]
            return _applied_to(node, inputs)
        lowest, _ = dtype.limits
        if (rectified := activation_input(x, "relu")) is not None and (zero_point or 0) == lowest:
            return _quantised_early(rectified, scale, zero_point, dtype, uses, depth - 1)  # saturating does the same
    divided = _divided(x, scale, uses) if is_movable(1 / scale) else None
    return quantize(x, scale, zero_point, dtype) if divided is None else quantize(divided, None, zero_point, dtype)  # type: ignore[no-any-return]


def quantise_early(value: TracedArray, uses: Uses) -> TracedArray | None:
    if not (node := made_by(value, "quantize")):
        return None
    x, scale, zero_point = node.operands
    if not _is_positive(scale) or isinstance(zero_point, TracedArray):
        return None
    return _quantised_early(x, scale, zero_point, value.tensor.dtype, uses)


def recognise_scaled_product(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Match float(a @ b) * (scale of a * scale of b), as dynamically quantised models have it.

    It becomes a product of dequantised factors, which `merge_projections` can merge with others of the same input.
    `multiply_integers` must run afterwards.
    """
    for converted, scale in commuted(value, "mul"):
        cast = made_by(converted, "reorder", layout=None, dtype=DType.FLOAT32)
        node = cast and made_by(cast.arguments.x, "integer_gemm")
        if not node or converted.shape != value.shape or uses[converted] != 1 or uses[node.outputs[0]] != 1:
            continue
        given = node.arguments
        for a_scale, b_scale in commuted(scale, "mul"):
            is_per_column = getattr(b_scale, "shape", ()) in ((), (1,), given.b.shape[-1:])
            is_corrected = given.a_zero_point is None or given.b_sums is not None
            if is_corrected and is_per_column and is_constant(b_scale) and getattr(a_scale, "shape", ()) == ():
                a = dequantize(given.a, given.a_zero_point, a_scale)
                return a @ dequantize(given.b, given.b_zero_point, b_scale)  # type: ignore[no-any-return]
    return None


RULES = (multiply_integers, convolve_integers, add_integer_bias, quantise_early, recognise_scaled_product)

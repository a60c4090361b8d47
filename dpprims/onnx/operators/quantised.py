"""Quantised operators, ONNX's own and ONNX Runtime's.

Most are traced as dequantize, the floating operator and quantize, which `graph/passes/quantisation.py` then turns into
integer arithmetic.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend.arithmetic import cast, combine, is_float
from dpprims.frontend.values import AnyArray, is_constant, on_device, on_host
from dpprims.graph import integer_products
from dpprims.graph.graph import TracedArray
from dpprims.graph.integer_products import Integers
from dpprims.graph.passes.rewrite import Operand
from dpprims.onnx.model import Operation
from dpprims.onnx.operators import arithmetic, layers, reductions, windows  # noqa: F401
from dpprims.onnx.operators.registry import OPERATORS, attributes_of, operator, type_of
from dpprims.onnx.reading import DTYPES, type_name
from dpprims.primitives.concatenate import concatenate
from dpprims.primitives.eltwise import where
from dpprims.primitives.quantize import dequantize, quantization_parameters, quantize
from dpprims.selector import DType, ceil_div


def _parameter(given: AnyArray | None, x: TracedArray, axis: int, block_size: int = 0) -> Operand:
    """A scale or a zero point, as a number if it is one constant, and otherwise as an array that broadcasts to `x`."""
    if given is None:
        return None
    if given.size == 1:
        return on_host(given).item() if is_constant(given) else on_device(given).reshape(())
    array, axis = on_device(given), checks.axis_of(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if block_size:
        blocks = ceil_div(size, block_size)
        if array.shape != (*before, blocks, *after):
            raise ValueError(
                f"blocks of {block_size} need parameters of shape {(*before, blocks, *after)}, got {array.shape}"
            )
        repeated = array.reshape(*before, blocks, 1, *after).broadcast_to((*before, blocks, block_size, *after))
        array = repeated.reshape(*before, blocks * block_size, *after)[(*(slice(None),) * axis, slice(size))]
    elif array.ndim == 1:
        if array.size != size:
            raise ValueError(
                f"axis {axis} of shape {x.shape} needs 1 or {size} scales and zero points, got {array.size}"
            )
        array = array.reshape(size, *(1,) * len(after))
    return array


def _zero_point(given: AnyArray | None, x: TracedArray, axis: int, block_size: int = 0) -> Operand:
    """As `_parameter`, but a constant whose elements are equal is a number, and 0 is None."""
    zero_point = _parameter(given, x, axis, block_size)
    if given is not None and given.size and is_constant(given) and len(values := np.unique(on_host(given))) == 1:
        return values.item() or None
    return zero_point


def _integers(x: TracedArray, zero_point: AnyArray | None, axis: int) -> Integers:
    return Integers(x, _zero_point(zero_point, x, axis))


def _real(x: TracedArray, scale: AnyArray, zero_point: AnyArray | None, axis: int = 1, block_size: int = 0) -> Array:
    return dequantize(x, _zero_point(zero_point, x, axis, block_size), _parameter(scale, x, axis, block_size))


def _quantised(
    y: TracedArray,
    scale: AnyArray,
    zero_point: AnyArray | None,
    dtype: np.dtype[Any],
    axis: int = 1,
    block_size: int = 0,
) -> Array:
    """The result has the type of the zero point, or `dtype` if there is none."""
    parameters = _parameter(scale, y, axis, block_size), _zero_point(zero_point, y, axis, block_size)
    return quantize(y, *parameters, DType((dtype if zero_point is None else zero_point.dtype).name))


def _unsupported_conversion(node: Operation) -> Iterator[str]:
    if (code := node.attributes.get("output_dtype")) and code not in DTYPES:
        yield f"to {type_name(code)}"
    if node.attributes.get("block_size", 0) < 0:
        yield f"with block_size={node.attributes['block_size']}"


@operator("QuantizeLinear", refuses=_unsupported_conversion)
@operator("com.microsoft.QuantizeLinear", refuses=_unsupported_conversion, output_type=type_of(2, TensorProto.UINT8))
def _quantize(
    x: TracedArray,
    scale: AnyArray,
    zero_point: AnyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """The division is in float32, whatever `precision` asks for. `saturate` applies only to 8-bit floats."""
    return _quantised(x, scale, zero_point, DTYPES[output_dtype or TensorProto.UINT8], axis, block_size)


@operator("DequantizeLinear", refuses=_unsupported_conversion)
@operator("com.microsoft.DequantizeLinear", refuses=_unsupported_conversion, output_type=type_of(1))
def _dequantize(
    x: TracedArray,
    scale: AnyArray,
    zero_point: AnyArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    return _real(x, scale, zero_point, axis, block_size).astype(DTYPES.get(output_dtype, scale.dtype), copy=False)


@operator("DynamicQuantizeLinear", max_outputs=3)
def _dynamic_quantize(x: TracedArray) -> tuple[Array, Array, Array]:
    scale, zero_point = quantization_parameters(x)
    return quantize(x, scale, zero_point, DType.UINT8), scale, zero_point


@operator("MatMulInteger")
def _matmul_integer(
    a: TracedArray, b: TracedArray, a_zero_point: AnyArray | None = None, b_zero_point: AnyArray | None = None
) -> Array:
    """The zero points are for each row of `a` and for each column of `b`. A 1-D factor is one row or one column."""
    left = _integers(a[None] if a.ndim == 1 else a, a_zero_point, -2)
    right = _integers(b[:, None] if b.ndim == 1 else b, b_zero_point, -1)
    y = integer_products.product(left, right).subtracted()
    return y.squeeze([axis for axis, factor in ((-2, a), (-1, b)) if factor.ndim == 1])


@operator("ConvInteger", refuses=windows.unsupported_window)
@attributes_of(windows.convolution_geometry)
def _convolution_integer(
    x: TracedArray,
    weights: TracedArray,
    x_zero_point: AnyArray | None = None,
    weights_zero_point: AnyArray | None = None,
    **attributes: Any,
) -> Array:
    factors = _integers(x, x_zero_point, 1), _integers(weights, weights_zero_point, 0)
    return integer_products.convolution(*factors, windows.convolution_geometry(x, weights, **attributes)).subtracted()


@operator("com.microsoft.MatMulIntegerToFloat", output_type=type_of(2))
def _matmul_integer_to_float(
    a: TracedArray,
    b: TracedArray,
    a_scale: AnyArray,
    b_scale: AnyArray,
    a_zero_point: AnyArray | None = None,
    b_zero_point: AnyArray | None = None,
    bias: TracedArray | None = None,
) -> Array:
    sums = _matmul_integer(a, b, a_zero_point, b_zero_point).astype("float32")
    y = combine("mul", sums, combine("mul", a_scale, b_scale))
    return (y if bias is None else y + bias).astype(a_scale.dtype, copy=False)


@operator("com.microsoft.DynamicQuantizeMatMul", output_type=type_of(0))
def _dynamic_quantize_matmul(
    a: TracedArray,
    b: TracedArray,
    b_scale: AnyArray,
    b_zero_point: AnyArray | None = None,
    bias: TracedArray | None = None,
) -> Array:
    values, scale, zero_point = _dynamic_quantize(a)
    return _matmul_integer_to_float(values, b, scale, b_scale, zero_point, b_zero_point, bias)


def _real_bias(bias: TracedArray, x_scale: AnyArray, weights_scale: AnyArray) -> Array:
    """An int32 bias has the scale of the sums that it is added to. Its last axis is that of the output features."""
    if is_float(bias):
        raise TypeError(f"the bias must be int32, got {bias.dtype}")
    scales = (cast(each, np.dtype("float32")) for each in (x_scale, weights_scale))
    return dequantize(bias, None, _parameter(combine("mul", *scales), bias, -1))


@operator("QLinearConv", refuses=windows.unsupported_window)
@attributes_of(windows.convolution_geometry)
def _convolution(
    x: TracedArray,
    x_scale: AnyArray,
    x_zero_point: AnyArray,
    weights: TracedArray,
    weights_scale: AnyArray,
    weights_zero_point: AnyArray,
    y_scale: AnyArray,
    y_zero_point: AnyArray,
    bias: TracedArray | None = None,
    **attributes: Any,
) -> Array:
    factors = _real(x, x_scale, x_zero_point), _real(weights, weights_scale, weights_zero_point, 0)
    real_bias = None if bias is None else _real_bias(bias, x_scale, weights_scale)
    return _quantised(OPERATORS["Conv"].function(*factors, real_bias, **attributes), y_scale, y_zero_point, x.dtype)


@operator("QLinearMatMul")
def _matmul(
    a: TracedArray,
    a_scale: AnyArray,
    a_zero_point: AnyArray,
    b: TracedArray,
    b_scale: AnyArray,
    b_zero_point: AnyArray,
    y_scale: AnyArray,
    y_zero_point: AnyArray,
) -> Array:
    y = _real(a, a_scale, a_zero_point, -2) @ _real(b, b_scale, b_zero_point, -1)
    return _quantised(y, y_scale, y_zero_point, a.dtype, -2)


@operator("com.microsoft.QGemm", output_type=type_of(8))
def _gemm(
    a: TracedArray,
    a_scale: AnyArray,
    a_zero_point: AnyArray,
    b: TracedArray,
    b_scale: AnyArray,
    b_zero_point: AnyArray,
    c: TracedArray | None = None,
    y_scale: AnyArray | None = None,
    y_zero_point: AnyArray | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """`alpha` also scales `c`. The result is float32 unless it has a scale and a zero point."""
    if (y_scale is None) != (y_zero_point is None):
        raise ValueError("y_scale and y_zero_point must be given together")
    a, b, a_scale = a.mT if transA else a, b.mT if transB else b, combine("mul", a_scale, np.array(alpha, "float32"))
    y = _real(a, a_scale, a_zero_point, 0) @ _real(b, b_scale, b_zero_point, 1)
    if c is not None:
        y = y + _real_bias(c.broadcast_to((*c.shape[:-1], y.shape[1])), a_scale, b_scale)
    return y if y_scale is None else _quantised(y, y_scale, y_zero_point, a.dtype)


def _register_unary(name: str, refuses: Callable[[Operation], Iterator[str]] | None = None) -> None:
    @operator(f"com.microsoft.QLinear{name}", refuses=refuses, output_type=type_of(0))
    @attributes_of(OPERATORS[name].function)
    def apply(
        x: TracedArray,
        x_scale: AnyArray,
        x_zero_point: AnyArray | None,
        y_scale: AnyArray,
        y_zero_point: AnyArray | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Array:
        x = x.transpose(0, -1, *range(1, x.ndim - 1)) if channels_last else x
        y = OPERATORS[name].function(_real(x, x_scale, x_zero_point), **attributes)
        y = _quantised(y, y_scale, y_zero_point, x.dtype)
        return y.transpose(0, *range(2, y.ndim), 1) if channels_last else y


def _register_binary(name: str) -> None:
    @operator(f"com.microsoft.QLinear{name}", output_type=type_of(0))
    def apply(
        a: TracedArray,
        a_scale: AnyArray,
        a_zero_point: AnyArray | None,
        b: TracedArray,
        b_scale: AnyArray,
        b_zero_point: AnyArray | None,
        y_scale: AnyArray,
        y_zero_point: AnyArray | None = None,
    ) -> Array:
        y = OPERATORS[name].function(_real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
        return _quantised(y, y_scale, y_zero_point, a.dtype)


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool"):
    _register_unary(_name)
_register_unary("AveragePool", windows.unsupported_pooling)
_register_binary("Add")
_register_binary("Mul")


@operator("com.microsoft.QLinearWhere", output_type=type_of(1))
def _where(
    condition: TracedArray,
    x: TracedArray,
    x_scale: AnyArray,
    x_zero_point: AnyArray,
    y: TracedArray,
    y_scale: AnyArray,
    y_zero_point: AnyArray,
    z_scale: AnyArray,
    z_zero_point: AnyArray,
) -> Array:
    z = where(condition, _real(x, x_scale, x_zero_point), _real(y, y_scale, y_zero_point))
    return _quantised(z, z_scale, z_zero_point, x.dtype)


@operator("com.microsoft.QLinearConcat", output_type=type_of(1))
def _concatenate(*inputs: AnyArray, axis: int) -> Array:
    """The inputs are the result's scale and zero point, and then each part with its own."""
    if len(inputs) < 5 or len(inputs) % 3 != 2:
        raise ValueError(f"it takes a scale, a zero point and three inputs for each part, got {len(inputs)} inputs")
    y_scale, y_zero_point, *rest = inputs
    parts = map(_real, map(on_device, rest[::3]), rest[1::3], rest[2::3])
    return _quantised(concatenate(list(parts), axis), y_scale, y_zero_point, y_zero_point.dtype)

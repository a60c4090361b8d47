"""Recognises layers that exporters write as several operations, and replaces them with one primitive."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.factors import MAX_DEPTH, factorise, is_movable, is_stored_narrower, split_scale
from dpprims.graph.passes.rewrite import Operand, Uses, activation_input, binary, commuted, is_number, made_by
from dpprims.primitives.activation import activation
from dpprims.primitives.attention import fused_softmax_attention
from dpprims.primitives.layer_norm import layer_norm
from dpprims.primitives.softmax import log_softmax
from dpprims.selector import DType, Shape

# How far a model's constant may be from the exact one: a few units in the last place of the model's type.
CONSTANT_TOLERANCE = {DType.FLOAT32: 1e-6, DType.FLOAT64: 1e-15}
GELU_CUBIC = 0.044715  # the coefficient of x**3 in GELU's tanh approximation


def _is_near(number: float, exact: float, like: TracedArray) -> bool:
    return math.isclose(number, exact, rel_tol=CONSTANT_TOLERANCE[like.tensor.dtype])


def _is_monomial(value: Operand, coefficient: float, x: TracedArray, power: int = 1) -> bool:
    """Whether `value` is coefficient * x**power."""
    found, base = factorise(value), factorise(x)
    same_arrays = sorted(map(id, found.arrays)) == sorted(map(id, base.arrays * power))
    return same_arrays and _is_near(found.number, coefficient * base.number**power, x)


def _gelu_kind(gate: Operand, x: TracedArray) -> str | None:
    """The activation that 0.5 * x * gate is, if `gate` is 1 + erf(x / sqrt(2)) or its tanh approximation."""
    for curve, one in commuted(gate, "add"):
        if not (is_number(one) and one == 1):
            continue
        if _is_monomial(activation_input(curve, "erf"), 0.5**0.5, x):
            return "gelu"
        number, polynomial = split_scale(activation_input(curve, "tanh"))
        for linear, cubic in commuted(polynomial, "add"):
            if linear is x and _is_monomial(cubic, GELU_CUBIC, x, 3) and _is_near(number, (2 / math.pi) ** 0.5, x):
                return "gelu_tanh"
    return None


def recognise_gelu(value: TracedArray, uses: Uses) -> TracedArray | None:
    number, arrays = factorise(value)
    if number != 0.5 or len(arrays) != 2 or not value.tensor.dtype.is_float or is_stored_narrower(value):
        return None
    return next((activation(x, kind) for x, gate in (arrays, arrays[::-1]) if (kind := _gelu_kind(gate, x))), None)


def reduced_axes(value: Operand, mode: str) -> tuple[TracedArray | None, Shape]:
    """The input and the sorted axes of a reduction with keepdims, or (None, ())."""
    if not (node := made_by(value, "reduce", mode=mode, keepdims=True)):
        return None, ()
    axis = node.arguments.axis
    axes = range(value.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return node.arguments.x, tuple(sorted(int(each) % value.ndim for each in axes))


def is_square(value: Operand, x: TracedArray) -> bool:
    factors = binary(value, "mul")
    return (bool(factors) and all(each is x for each in factors)) or activation_input(value, "square") is x


def recognise_layer_norm(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Match (x - mean) / sqrt(var + eps). Gamma and beta are later fused like any other elementwise arithmetic."""
    centred, deviation = binary(value, "div") or (None, None)
    x, mean = binary(centred, "sub") or (None, None)
    source, axes = reduced_axes(mean, "mean")
    if not axes or source is not x or axes != tuple(range(axes[0], value.ndim)) or is_stored_narrower(value):
        return None
    for variance, eps in commuted(activation_input(deviation, "sqrt"), "add"):
        squares, variance_axes = reduced_axes(variance, "mean")
        if variance_axes == axes and is_square(squares, centred) and is_number(eps) and 0 < eps < math.inf:
            return layer_norm(x, axis=axes[0], eps=eps)  # type: ignore[no-any-return]
    return None


def recognise_log_softmax(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Match only the form that subtracts the maximum first. Otherwise exp can overflow where log_softmax does not."""
    shifted, logarithm = binary(value, "sub") or (None, None)
    x, maximum = binary(shifted, "sub") or (None, None)
    source, axes = reduced_axes(maximum, "max")
    exponentials, sum_axes = reduced_axes(activation_input(logarithm, "log"), "sum")
    if len(axes) != 1 or source is not x or is_stored_narrower(value):
        return None
    if sum_axes == axes and activation_input(exponentials, "exp") is shifted:
        return log_softmax(x, axes[0])  # type: ignore[no-any-return]
    return None


def _without_nan_guard(weights: TracedArray) -> TracedArray:
    """The x of where(x != x, 0, x), with which PyTorch's exporters zero a fully masked row; or else `weights`."""
    if node := made_by(weights, "where"):
        is_nan, zero, x = node.operands
        compared = binary(is_nan, "ne")
        if is_number(zero) and zero == 0 and compared and all(each is x for each in compared):
            return x  # type: ignore[no-any-return]
    return weights


class _Masking(NamedTuple):
    """One way to read a softmax's input as masked scores."""

    scores: Operand
    mask: TracedArray | None = None  # added to the scores, or with `fill` the condition of a where
    fill: float | None = None
    fills_where_true: bool = False


def _maskings(logits: TracedArray) -> Iterator[_Masking]:
    yield _Masking(logits)
    for scores, mask in commuted(logits, "add"):
        if isinstance(mask, TracedArray) and mask.tensor.dtype.is_float:
            yield _Masking(scores, mask)
    if node := made_by(logits, "where"):
        condition, if_true, if_false = node.operands
        if is_number(if_true):
            yield _Masking(if_false, condition, float(if_true), fills_where_true=True)
        if is_number(if_false):
            yield _Masking(if_true, condition, float(if_false))


def _transposed(x: TracedArray) -> TracedArray:
    """x.mT. An exporter may have merged the batch axes of its own transpose, which would copy a strided array."""
    reshape = made_by(x, "reshape")
    if reshape and (node := made_by(reshape.arguments.x, "transpose")):
        source, rank = node.arguments.x, node.arguments.x.ndim
        if node.arguments.option == (*range(rank - 2), rank - 1, rank - 2) and source.shape[:-3:-1] == x.shape[-2:]:
            while earlier := made_by(source, "reshape"):
                source = earlier.arguments.x
            return source.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2])  # type: ignore[no-any-return]
    if node := made_by(x, "transpose"):
        *batch, rows, columns = node.arguments.option
        return node.arguments.x.transpose(*batch, columns, rows)  # type: ignore[no-any-return]
    return x.mT  # type: ignore[no-any-return]


def recognise_attention(value: TracedArray, uses: Uses) -> TracedArray | None:
    """softmax(mask(q @ k.T * scale)) @ v, with one or two batch axes."""
    if not (outer := made_by(value, "gemm")) or value.ndim not in (3, 4) or value.dtype == DType.FLOAT64:
        return None
    weights, v = outer.arguments.a, outer.arguments.b
    unguarded = _without_nan_guard(weights)
    softmax = made_by(unguarded, "softmax")
    if not softmax or softmax.arguments.axis not in (-1, weights.ndim - 1) or uses[weights] != 1 or not weights.size:
        return None
    # In float16 the kernel rounds the scores before and after one scaling, so no other factor may move into it.
    score_depth, operand_depth = (1, 0) if is_stored_narrower(value) else (MAX_DEPTH, MAX_DEPTH)
    for masking in _maskings(softmax.arguments.x):
        scale, product = split_scale(masking.scores, score_depth)
        if not (inner := made_by(product, "gemm")) or product.shape != weights.shape:
            continue
        q_scale, q = split_scale(inner.arguments.a, operand_depth)
        k_scale, k_transposed = split_scale(inner.arguments.b, operand_depth)
        scale *= q_scale * k_scale
        batch = value.shape[:-2]
        # Keys and values may have one head for all.
        same_batch = q.shape[:-2] == batch and k_transposed.shape[:-2] == v.shape[:-2] in (batch, (*batch[:-1], 1))
        if same_batch and q.dtype == value.dtype and is_movable(scale):
            q, k, v = (each[None] if each.ndim == 3 else each for each in (q, _transposed(k_transposed), v))
            mask = ~masking.mask if masking.mask is not None and masking.fills_where_true else masking.mask
            y = fused_softmax_attention(q, k, v, mask, scale, masking.fill, zeroes_nan=unguarded is not weights)
            return y.reshape(value.shape)  # type: ignore[no-any-return]
    return None

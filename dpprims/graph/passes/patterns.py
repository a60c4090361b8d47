"""Layers that exporters write out in pieces, put back together."""

import math
from typing import Any

import numpy as np

from dpprims.graph.passes.rewrite import Uses, activated, binary, either_way, is_number, made_by
from dpprims.graph.traced_array import TracedArray
from dpprims.primitives.activation import activation
from dpprims.primitives.attention import attention
from dpprims.primitives.eltwise import where
from dpprims.primitives.layer_norm import layer_norm
from dpprims.primitives.softmax import log_softmax
from dpprims.selector import DType

MAX_FACTORS = 4
BLINDING = -1e30  # a mask value so low that the score which it is added to no longer counts


def _product(value: Any, depth: int = MAX_FACTORS) -> tuple[float, list[Any]]:
    """As a number times arrays, however the multiplications were nested."""
    if is_number(value):
        return value, []
    if depth and (pair := binary(value, "mul")):
        (first, arrays), (second, more) = (_product(each, depth - 1) for each in pair)
        return first * second, arrays + more
    if depth and (pair := binary(value, "div")) and is_number(pair[1]) and pair[1]:
        number, arrays = _product(pair[0], depth - 1)
        return number / pair[1], arrays
    return 1.0, [value]


def _scaled(value: Any) -> tuple[float, Any]:
    """As a number times one array."""
    number, arrays = _product(value)
    fits = len(arrays) == 1 and isinstance(arrays[0], TracedArray) and arrays[0].dtype == value.dtype
    return (number, arrays[0]) if fits else (1.0, value)


def _is_near(number: float, exact: float, like: TracedArray) -> bool:
    """As near as a constant of that type, or one written with five digits, can be."""
    return math.isclose(number, exact, rel_tol={DType.FLOAT16: 1e-3, DType.FLOAT32: 1e-6}.get(like.tensor.dtype, 1e-15))


def _is_multiple(value: Any, number: float, x: TracedArray, power: int = 1) -> bool:
    (factor, arrays), (own, bases) = _product(value), _product(x)
    return sorted(map(id, arrays)) == sorted(map(id, bases * power)) and _is_near(factor, number * own**power, x)


def _gelu_of(gate: Any) -> tuple[Any, str] | None:
    """The input and the activation, if `gate` is twice its gate."""
    for curve, one in either_way(gate, "add"):
        if not (is_number(one) and one == 1):
            continue
        if (inner := activated(curve, "erf")) is not None:
            pair = next((pair for pair in [binary(inner, "div"), *either_way(inner, "mul")] if pair), (None,))
            candidates = [each for each in pair if isinstance(each, TracedArray)]
            return next(((x, "gelu") for x in candidates if _is_multiple(inner, 0.5**0.5, x)), None)
        if (inner := activated(curve, "tanh")) is not None:
            number, cubic = _scaled(inner)
            for x, cube in either_way(cubic, "add"):
                if (
                    isinstance(x, TracedArray)
                    and _is_multiple(cube, 0.044715, x, 3)
                    and _is_near(number, (2 / math.pi) ** 0.5, x)
                ):
                    return x, "gelu_tanh"
    return None


def recognise_gelu(value: TracedArray, uses: Uses) -> Any:
    number, arrays = _product(value)
    for gate in arrays if number == 0.5 and len(arrays) == 2 else ():
        if (found := _gelu_of(gate)) and any(found[0] is each for each in arrays):
            return activation(*found)
    return None


def _mean_of(value: Any) -> tuple[Any, int]:
    """The input of a mean over the last axes that keeps them, and the first of those."""
    node = made_by(value, "reduce", "mean")
    if node is None or not node.options[2] or not value.ndim:
        return None, 0
    listed = range(value.ndim) if node.options[1] is None else node.options[1]
    axes = sorted(axis % value.ndim for axis in ((listed,) if isinstance(listed, int) else listed))
    return (node.operands[0], axes[0]) if axes and axes == list(range(axes[0], value.ndim)) else (None, 0)


def recognise_layer_norm(value: TracedArray, uses: Uses) -> Any:
    """Up to gamma and beta, which fuse into it like any other arithmetic."""
    centred, deviation = binary(value, "div") or (None, None)
    x, mean = binary(centred, "sub") or (None, None)
    source, axis = _mean_of(mean)
    for variance, eps in either_way(activated(deviation, "sqrt"), "add") if x is not None and source is x else ():
        squares, same_axis = _mean_of(variance)
        squared = list(map(id, binary(squares, "mul"))) == [id(centred)] * 2 or activated(squares, "square") is centred
        if squared and same_axis == axis and is_number(eps) and 0 <= eps < math.inf:
            return layer_norm(x, axis=axis, eps=eps)
    return None


def recognise_log_softmax(value: TracedArray, uses: Uses) -> Any:
    x, logarithm = binary(value, "sub") or (None, None)
    summing = made_by(activated(logarithm, "log"), "reduce", "sum")
    if summing and summing.options[2] and activated(summing.operands[0], "exp") is x:
        axes = np.atleast_1d(summing.options[1]).tolist()
        return log_softmax(x, axes[0]) if len(axes) == 1 and axes[0] is not None else None
    return None


def _without_guard(weights: Any) -> Any:
    """PyTorch's exporters turn the NaN of a row that is all masked into 0, which `attention` gives there."""
    if node := made_by(weights, "where"):
        is_nan, zero, plain = node.operands
        if is_number(zero) and zero == 0 and list(map(id, binary(is_nan, "ne"))) == [id(plain)] * 2:
            return plain
    return weights


def _maskings(logits: TracedArray) -> list[tuple[Any, Any]]:
    """Each way to see them as scores and a mask, with the mask not yet traced."""
    ways: list[tuple[Any, Any]] = [(logits, lambda: None)]
    for scores, mask in either_way(logits, "add"):
        if isinstance(mask, TracedArray) and mask.dtype.kind == "f":
            ways.append((scores, lambda mask=mask: mask))
    if node := made_by(logits, "where"):
        condition, first, second = node.operands
        if is_number(first) and first <= BLINDING:
            ways.append((second, lambda: where(condition, first, 0.0)))
        if is_number(second) and second <= BLINDING:
            ways.append((first, lambda: where(condition, 0.0, second)))
    return ways


def recognise_attention(value: TracedArray, uses: Uses) -> Any:
    outer = made_by(value, "gemm")
    softmax = outer and made_by(_without_guard(outer.operands[0]), "softmax")
    if not outer or not softmax or value.ndim not in (3, 4) or softmax.options[0] not in (-1, value.ndim - 1):
        return None
    v, logits = outer.operands[1], softmax.operands[0]
    for scores, mask in _maskings(logits) if uses[outer.operands[0]] == 1 and value.dtype != DType.FLOAT64 else ():
        scale, product = _scaled(scores)
        if not (inner := made_by(product, "gemm")) or product.shape != logits.shape:
            continue
        (q_scale, q), (k_scale, keys) = map(_scaled, inner.operands[:2])
        scale *= q_scale * k_scale
        if {each.shape[:-2] for each in (q, keys, v)} == {value.shape[:-2]} and abs(scale) < 1e38:
            heads = [each[None] if each.ndim == 3 else each for each in (q, keys.mT, v)]
            return attention(*heads, mask=mask(), scale=scale).reshape(value.shape)
    return None

"""Recognises the layers of an exported decoder: RMS norm, rotary embedding and attention with grouped heads."""

import math

from dpprims.core.apply import apply
from dpprims.core.primitive import PRIMITIVES
from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.factors import is_stored_narrower
from dpprims.graph.passes.patterns import is_square, reduced_axes
from dpprims.graph.passes.rewrite import Operand, Uses, activation_input, binary, commuted, is_number, made_by
from dpprims.graph.views import Cut
from dpprims.primitives.layer_norm import rms_norm
from dpprims.primitives.rotary import rotary


def _under_inverse_root(value: Operand) -> Operand:
    """The x of 1 / sqrt(x) or x ** -0.5, or None."""
    one, root = binary(value, "div") or (None, None)
    if is_number(one) and one == 1:
        return activation_input(root, "sqrt")
    base, power = binary(value, "pow") or (None, None)
    return base if is_number(power) and power == -0.5 else None


def recognise_rms_norm(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Match x / sqrt(mean(x * x) + eps). Gamma is later fused like any other elementwise arithmetic."""
    readings = [(x, _under_inverse_root(factor)) for x, factor in commuted(value, "mul")]
    readings += [(x, activation_input(root, "sqrt")) for x, root in filter(None, [binary(value, "div")])]
    for x, radicand in readings:
        for mean, eps in commuted(radicand, "add"):
            squares, axes = reduced_axes(mean, "mean")
            is_norm = axes and axes == tuple(range(axes[0], value.ndim)) and is_square(squares, x)
            if is_norm and is_number(eps) and 0 < eps < math.inf and x.dtype == value.dtype:
                return None if is_stored_narrower(value) else rms_norm(x, axis=axes[0], eps=eps)
    return None


def _takes_features(value: Operand, x: TracedArray, features: Cut) -> bool:
    """Whether `value` is these indices of the last axis of `x`."""
    node = made_by(value, "slice")
    if not node or node.arguments.x is not x or value.shape[:-1] != x.shape[:-1]:
        return False
    *leading, last = node.arguments.option
    return all(cut.step == 1 for cut in leading) and last == features


def _is_quarter_turn(value: Operand, x: TracedArray) -> bool:
    """Whether `value` is Hugging Face's rotate_half(x): the negated second half of the features, and then the first."""
    node, width = made_by(value, "concatenate"), x.shape[-1]
    if not node or len(node.inputs) != 2 or node.arguments.axis % value.ndim != value.ndim - 1 or width % 2:
        return False
    negated, first = node.inputs
    return _takes_features(first, x, Cut(0, width // 2)) and any(
        is_number(sign) and sign == -1 and _takes_features(second, x, Cut(width // 2, width // 2))
        for second, sign in commuted(negated, "mul")
    )


def recognise_rotary(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Match x * cos + rotate_half(x) * sin."""
    if not value.ndim or not value.tensor.dtype.is_float or is_stored_narrower(value):
        return None
    for straight, crossed in commuted(value, "add"):
        for x, cos, turned, sin in ((*a, *b) for a in commuted(straight, "mul") for b in commuted(crossed, "mul")):
            arrays = all(isinstance(each, TracedArray) and each.dtype == value.dtype for each in (x, cos, sin))
            if not arrays or not x.ndim or not _is_quarter_turn(turned, x):
                continue
            if x.shape == value.shape and cos.shape == sin.shape and cos.shape[-1:] == x.shape[-1:]:
                return rotary(x, *(each[(None,) * (x.ndim - each.ndim)] for each in (cos, sin)))  # type: ignore[no-any-return]
    return None


def _distinct_heads(value: TracedArray) -> TracedArray | None:
    """The array whose heads `value` repeats, each several times in a row, by a broadcast between reshapes."""
    order = node.arguments.option if (node := made_by(value, "transpose")) else tuple(range(value.ndim))
    repeated = source = node.arguments.x if node else value
    while node := made_by(source, "reshape"):
        source = node.arguments.x
    if not (node := made_by(source, "broadcast")):
        return None
    x, heads = node.arguments.x, order[1]
    sizes = (1,) * (source.ndim - x.ndim) + x.shape
    for axis, count in enumerate(source.shape):
        if sizes[axis] == count or not source.size or repeated.shape[heads] % count:
            continue
        if math.prod(source.shape[axis + 1 :]) == math.prod(repeated.shape[heads + 1 :]):
            once = x.broadcast_to((*source.shape[:axis], 1, *source.shape[axis + 1 :]))
            shape = [size // count if each == heads else size for each, size in enumerate(repeated.shape)]
            return once.reshape(shape).transpose(order)  # type: ignore[no-any-return]
    return None


def group_heads(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Give attention the keys and values from before their heads were repeated, which is a copy."""
    if not (node := made_by(value, "attention")):
        return None
    q, k, v, *others = node.operands
    k, v = _distinct_heads(k), _distinct_heads(v)
    if k is None or v is None or k.shape[1] != v.shape[1]:
        return None
    return apply(PRIMITIVES["attention"], (q, k, v, *others), node.options)  # type: ignore[no-any-return]

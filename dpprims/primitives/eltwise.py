"""Elementwise arithmetic, comparisons, logic and selection on any number of broadcast operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from dpprims.core import checks
from dpprims.core.activations import ActivationLike, Fused, optional
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import elementwise
from dpprims.kernels.activations import Formula
from dpprims.primitives.activation import activation
from dpprims.primitives.reduce import summed_to
from dpprims.selector import Loop, Number, Shape, Tensor
from dpprims.selector.dtype import DType, promote
from dpprims.selector.expression import Expr, lift, operation
from dpprims.selector.tensor import same_shape

ArrayOrNumber: TypeAlias = Array | float

ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "pow", "mod", "remainder", "trunc_div")
MODES = (*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "and", "or")
MAX_INPUTS = 16
# As in PyTorch, these take a number at full precision. The other modes first round it to the arrays' type.
UNROUNDED = ("add", "sub", "mul", "div", "pow")


def _broadcast(inputs: Sequence[Description]) -> tuple[Shape, Shape | None]:
    """The result's shape, and its axis order: that of the first input of the full shape."""
    arrays = [each for each in inputs if isinstance(each, Tensor)]
    if not arrays or None in inputs:
        raise TypeError("inputs must be dpnp arrays and numbers, with at least one array")
    shape = checks.broadcast_shapes(*(tensor.shape for tensor in arrays))
    return shape, next((tensor.order for tensor in arrays if same_shape(tensor.shape, shape)), None)


def _common_type(mode: str, inputs: Sequence[Description]) -> DType:
    """As in PyTorch: the widest array decides, unless a number is of a higher kind."""
    dtype = promote(each.dtype for each in inputs if isinstance(each, Tensor))
    kinds = {each.dtype for each in inputs if isinstance(each, Number)}
    if dtype.is_float:
        return dtype
    if DType.WEAK_FLOAT in kinds or mode == "div":
        return DType.FLOAT32
    if dtype.is_integer and dtype != DType.INT64 and DType.INT64 in kinds and mode in ARITHMETIC:
        raise ValueError(f"a number does not fit in the arrays' type, {dtype}")
    return DType.INT64 if DType.INT64 in kinds or (dtype == DType.BOOL and DType.INT32 in kinds) else dtype


def converted(operand: Tensor | Number, dtype: DType) -> Expr:
    """The operand's value as an element of `dtype`, so that in float16 the number 0.3 equals the element 0.3."""
    return lift(operand).to(DType.WEAK_FLOAT if dtype.is_float and dtype.compute_type == dtype else dtype)


@primitive(elementwise.VARIANTS, activation_at=0)
def _eltwise(
    call: Call, a: Description, b: Description, *inputs: Description, mode: str, activation: Formula | None
) -> Loop:
    if mode not in MODES:
        raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(MODES)}")
    if not 2 <= len(inputs) <= MAX_INPUTS:
        raise ValueError(f"{mode} takes 2 to {MAX_INPUTS} inputs, got {len(inputs)}")
    shape, order = _broadcast(inputs)
    dtype = _common_type(mode, inputs)
    if dtype == DType.BOOL and mode in ("sub", "pow", "mod", "remainder", "trunc_div"):
        raise TypeError(f"{mode} needs numbers, got only bool")
    # Only an integer result wraps, and not the numbers that it comes from: every uint8 is less than 256.
    is_widened = mode in UNROUNDED or dtype.is_integer
    input_type = DType.BOOL if mode in ("and", "or") else dtype.compute_type if is_widened else dtype
    terms = (converted(each, input_type) for each in inputs if each)
    value = functools.reduce(operation("fmod" if mode == "mod" else mode), terms)
    y = call.result(shape, dtype if mode in ARITHMETIC else DType.BOOL, order)
    if activation and not y.dtype.is_float:
        raise TypeError(f"an activation needs a floating result, but {mode} gives {y.dtype} here")
    return Loop(shape, ((y, Fused(y, activation, a, b)(value)),))


def eltwise(
    mode: str, *inputs: ArrayOrNumber, activation: ActivationLike | None = None, out: Array | None = None
) -> Array:
    """activation(inputs[0] <mode> inputs[1] <mode> ...), folded from the left, with NumPy's broadcasting."""
    formula, a, b = optional("eltwise", activation)
    return apply(_eltwise, (a, b, *inputs), (mode, formula), out)


@primitive(elementwise.VARIANTS)
def _where(call: Call, condition: Description, x: Description, y: Description) -> Loop:
    if checks.array("condition", condition).dtype != DType.BOOL:
        raise TypeError(f"condition must be bool, got {checks.array('condition', condition).dtype}")
    (shape, order), dtype = _broadcast((x, y, condition)), _common_type("add", (x, y))
    choices = (converted(each, dtype) for each in (x, y) if each)
    return Loop(shape, ((call.result(shape, dtype, order), operation("where")(condition, *choices)),))


def where(condition: Array, x: ArrayOrNumber, y: ArrayOrNumber, *, out: Array | None = None) -> Array:
    """`x` where `condition` holds and else `y`, with NumPy's broadcasting. Either may be a number."""
    return apply(_where, (condition, x, y), (), out)


def _is_array(operand: ArrayOrNumber) -> bool:
    return hasattr(operand, "shape")


def _zeros_like(x: Array) -> Array:
    return where(x == x, 0.0, 0.0)


def _log(x: ArrayOrNumber) -> ArrayOrNumber:
    return activation(x, "log") if _is_array(x) else math.log(x) if x > 0 else math.nan if x else -math.inf


def _zeroed_where(condition: Array | bool, gradient: Array) -> Array:
    """`condition` is a plain bool if it was computed from numbers alone."""
    if _is_array(condition):
        return where(condition, 0, gradient)
    return _zeros_like(gradient) if condition else gradient


def _extreme_gradient(dy: Array, wins: Array, ties: Array) -> Array:
    """As in PyTorch, equal extremes share the gradient."""
    return where(wins, dy, where(ties, dy * 0.5, 0))


class _Partials(NamedTuple):
    """The gradients of y = a <mode> b. Each is a function of (dy, a, b, y)."""

    of_a: Callable[..., Array]
    of_b: Callable[..., Array]


_MODULO_PARTIALS = _Partials(lambda dy, a, b, y: dy, lambda dy, a, b, y: dy * (y - a) / b)
_PARTIALS = {
    "add": _Partials(lambda dy, a, b, y: dy, lambda dy, a, b, y: dy),
    "sub": _Partials(lambda dy, a, b, y: dy, lambda dy, a, b, y: -dy),
    "mul": _Partials(lambda dy, a, b, y: dy * b, lambda dy, a, b, y: dy * a),
    "div": _Partials(lambda dy, a, b, y: dy / b, lambda dy, a, b, y: -dy * y / b),
    "max": _Partials(
        lambda dy, a, b, y: _extreme_gradient(dy, a > b, a == b),
        lambda dy, a, b, y: _extreme_gradient(dy, b > a, a == b),
    ),
    "min": _Partials(
        lambda dy, a, b, y: _extreme_gradient(dy, a < b, a == b),
        lambda dy, a, b, y: _extreme_gradient(dy, b < a, a == b),
    ),
    "pow": _Partials(
        lambda dy, a, b, y: _zeroed_where(b == 0, dy * b * a ** (b - 1)),
        lambda dy, a, b, y: _zeroed_where((a == 0) & (b >= 0), dy * y * _log(a)),
    ),
    "mod": _MODULO_PARTIALS,
    "remainder": _MODULO_PARTIALS,
    "trunc_div": _Partials(lambda dy, a, b, y: _zeros_like(dy), lambda dy, a, b, y: _zeros_like(dy)),
}


@_eltwise.differentiate_by
def _gradient(dy: Array, forward: Forward) -> list[Array | None]:
    """Differentiate the left fold from its last input back to its first, recomputing the partial results."""
    mode, originals = forward.arguments.mode, forward.arguments.inputs
    wanted, y = forward.needs_grad.inputs, forward.result
    # The fold ran in the result's type throughout, so the partial results must too.
    inputs = [each.astype(y.dtype, copy=False) if _is_array(each) else each for each in originals]
    if not any(map(_is_array, inputs[:2])):  # eltwise needs an array
        inputs[0] = _zeros_like(dy).astype(y.dtype, copy=False) + inputs[0]
    gradients: list[Array | None] = [None] * len(inputs)
    for last in range(len(inputs) - 1, 0, -1):
        partial = inputs[0] if last == 1 else eltwise(mode, *inputs[:last])
        if wanted[last]:
            gradients[last] = summed_to(_PARTIALS[mode].of_b(dy, partial, inputs[last], y), originals[last])
        if not any(wanted[:last]):
            break
        dy, y = _PARTIALS[mode].of_a(dy, partial, inputs[last], y), partial
    else:
        gradients[0] = summed_to(dy, originals[0])
    return [None, None, *gradients]  # the activation's two parameters come first


@_where.differentiate_by
def _where_gradient(dy: Array, forward: Forward) -> list[Array | None]:
    (condition, x, y), needs_grad = forward.operands, forward.needs_grad
    dx = summed_to(where(condition, dy, 0), x) if needs_grad.x else None
    return [None, dx, summed_to(where(condition, 0, dy), y) if needs_grad.y else None]

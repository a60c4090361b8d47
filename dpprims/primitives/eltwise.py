"""Arithmetic, comparisons, logic and choice on any number of broadcast operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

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

ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "pow", "mod", "remainder", "trunc_div")
MODES = (*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "and", "or")
MAX_INPUTS = 16
# As in PyTorch, these take a number at full precision. The other modes first round it to the arrays' type.
UNROUNDED = ("add", "sub", "mul", "div", "pow")


def _broadcast(inputs: Sequence[Description]) -> tuple[Shape, Shape | None]:
    """The result's shape and layout."""
    arrays = [each for each in inputs if isinstance(each, Tensor)]
    if not arrays or None in inputs:
        raise TypeError("inputs must be dpnp arrays and numbers, with at least one array")
    shape = checks.broadcast_shapes(*(tensor.shape for tensor in arrays))
    return shape, next((tensor.order for tensor in arrays if tensor.shape == shape), None)


def _common_type(mode: str, inputs: Sequence[Description]) -> DType:
    """As in PyTorch: the widest array decides, unless a number is of a higher kind."""
    dtype = promote(each.dtype for each in inputs if isinstance(each, Tensor))
    kinds = {each.dtype for each in inputs if isinstance(each, Number)}
    if dtype.is_float:
        return dtype
    if DType.WEAK_FLOAT in kinds or mode == "div":
        return DType.FLOAT32
    if dtype == DType.INT32 and DType.INT64 in kinds and mode in ARITHMETIC:
        raise ValueError("a number does not fit in the arrays' type, int32")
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
    input_type = DType.BOOL if mode in ("and", "or") else dtype.compute_type if mode in UNROUNDED else dtype
    terms = (converted(each, input_type) for each in inputs if each)
    value = functools.reduce(operation("fmod" if mode == "mod" else mode), terms)
    y = call.result(shape, dtype if mode in ARITHMETIC else DType.BOOL, order)
    if activation and not y.dtype.is_float:
        raise TypeError(f"an activation needs a floating result, but {mode} gives {y.dtype} here")
    return Loop(shape, ((y, Fused(y, activation, a, b)(value)),))


def eltwise(mode: str, *inputs: Any, activation: ActivationLike | None = None, out: Array | None = None) -> Array:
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


def where(condition: Array, x: Any, y: Any, *, out: Array | None = None) -> Array:
    """`x` where `condition` holds and else `y`, with NumPy's broadcasting. Either may be a number."""
    return apply(_where, (condition, x, y), (), out)


def _share(dy: Array, wins: Array, ties: Array) -> Array:
    return where(wins, dy, where(ties, dy * 0.5, 0))


def _log(x: Any) -> Any:
    return activation(x * 1.0, "log") if hasattr(x, "shape") else math.log(x) if x > 0 else math.nan if x else -math.inf


def _unless(condition: Any, gradient: Array) -> Any:
    """`condition` is an array, or a plain bool where the operand was a number."""
    return where(condition, 0, gradient) if hasattr(condition, "shape") else _zero(gradient) if condition else gradient


def _zero(dy: Array) -> Array:
    return where(dy == dy, 0.0, 0.0)


# Of y = a <mode> b with respect to a and to b. As in PyTorch, equal extremes share the gradient.
_SLOPES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lambda dy, a, b, y: dy, lambda dy, a, b, y: dy),
    "sub": (lambda dy, a, b, y: dy, lambda dy, a, b, y: -dy),
    "mul": (lambda dy, a, b, y: dy * b, lambda dy, a, b, y: dy * a),
    "div": (lambda dy, a, b, y: dy / b, lambda dy, a, b, y: -dy * y / b),
    "max": (lambda dy, a, b, y: _share(dy, a > b, a == b), lambda dy, a, b, y: _share(dy, b > a, a == b)),
    "min": (lambda dy, a, b, y: _share(dy, a < b, a == b), lambda dy, a, b, y: _share(dy, b < a, a == b)),
    "pow": (
        lambda dy, a, b, y: _unless(b == 0, dy * b * a ** (b - 1)),
        lambda dy, a, b, y: _unless((a == 0) & (b >= 0), dy * y * _log(a)),
    ),
    "mod": (lambda dy, a, b, y: dy, lambda dy, a, b, y: dy * (y - a) / b),
    "remainder": (lambda dy, a, b, y: dy, lambda dy, a, b, y: dy * (y - a) / b),
    "trunc_div": (lambda dy, a, b, y: _zero(dy), lambda dy, a, b, y: _zero(dy)),
}


@_eltwise.differentiate_by
def _gradient(dy: Array, forward: Forward) -> list[Any]:
    inputs, wanted, (mode, _) = forward.operands[2:], forward.wanted[2:], forward.options
    gradients, y = [None] * len(inputs), forward.results[0]
    if not any(hasattr(each, "shape") for each in inputs[:2]):  # a fold of numbers alone would be no array
        inputs = (_zero(dy) + inputs[0], *inputs[1:])
    for last in range(len(inputs) - 1, 0, -1):
        before = inputs[0] if last == 1 else eltwise(mode, *inputs[:last])
        if wanted[last]:
            gradients[last] = summed_to(_SLOPES[mode][1](dy, before, inputs[last], y), inputs[last])
        if not any(wanted[:last]):
            return [None, None, *gradients]
        dy, y = _SLOPES[mode][0](dy, before, inputs[last], y), before
    return [None, None, summed_to(dy, inputs[0]), *gradients[1:]]


@_where.differentiate_by
def _where_gradient(dy: Array, forward: Forward) -> list[Any]:
    condition, *choices = forward.operands
    parts = where(condition, dy, 0), where(condition, 0, dy)
    return [
        None,
        *(
            summed_to(*pair) if wanted else None
            for *pair, wanted in zip(parts, choices, forward.wanted[1:], strict=True)
        ),
    ]

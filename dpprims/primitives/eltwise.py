"""Arithmetic, comparisons and logic on any number of broadcast operands."""

import functools
from typing import Any

from dpprims.kernels import elementwise
from dpprims.kernels.activations import Formula
from dpprims.primitives import checks
from dpprims.primitives.apply import apply
from dpprims.primitives.fusion import ActivationLike, Fused, optional
from dpprims.primitives.operands import Array
from dpprims.primitives.record import Call, Description, primitive
from dpprims.selector import Loop, Number, Tensor
from dpprims.selector.expression import lift, operation
from dpprims.selector.tensor import FLOATS

ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "pow", "mod")
MODES = (*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "and", "or")
MAX_INPUTS = 16
_PROMOTION = ("bool", "int32", "int64", "float16", "float32", "float64")


def _common_type(mode: str, arrays: list[Tensor], numbers: list[Number]) -> str:
    """As in PyTorch: the widest array decides, unless a number is of a higher kind."""
    dtype = max((tensor.dtype for tensor in arrays), key=_PROMOTION.index)
    kinds = {number.dtype for number in numbers}
    if dtype in FLOATS:
        return dtype
    if "real" in kinds or mode == "div":
        return "float32"
    if dtype == "int32" and "int64" in kinds and mode in ARITHMETIC:
        raise ValueError("a number does not fit in the arrays' type, int32")
    return "int64" if "int64" in kinds or (dtype == "bool" and "int32" in kinds) else dtype


@primitive(elementwise.VARIANTS)
def _eltwise(
    call: Call, a: Description, b: Description, *inputs: Description, mode: str, activation: Formula | None
) -> Loop:
    if mode not in MODES:
        raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(MODES)}")
    if not 2 <= len(inputs) <= MAX_INPUTS:
        raise ValueError(f"{mode} takes 2 to {MAX_INPUTS} inputs, got {len(inputs)}")
    arrays, operands = [each for each in inputs if isinstance(each, Tensor)], [each for each in inputs if each]
    if not arrays or len(operands) < len(inputs):
        raise TypeError("inputs must be dpnp arrays and numbers, with at least one array")
    shape = checks.broadcast_shapes(*(tensor.shape for tensor in arrays))
    dtype = _common_type(mode, arrays, [each for each in inputs if isinstance(each, Number)])
    if dtype == "bool" and mode in ("sub", "pow", "mod"):
        raise TypeError(f"{mode} needs numbers, got only bool")
    compute = "bool" if mode in ("and", "or") else "real" if dtype in FLOATS else dtype
    value = functools.reduce(
        operation("fmod" if mode == "mod" else mode), (lift(each).to(compute) for each in operands)
    )
    order = next((tensor.order for tensor in arrays if tensor.shape == shape), None)
    y = call.result(shape, dtype if mode in ARITHMETIC else "bool", order)
    if activation and y.dtype not in FLOATS:
        raise TypeError(f"an activation needs a floating result, but {mode} gives {y.dtype} here")
    return Loop(shape, ((y, Fused(call, y, activation, a, b)(value)),))


def eltwise(mode: str, *inputs: Any, activation: ActivationLike | None = None, out: Array | None = None) -> Array:
    """activation(inputs[0] <mode> inputs[1] <mode> ...), folded from the left, with NumPy's broadcasting."""
    formula, a, b = optional("eltwise", activation)
    return apply(_eltwise, (a, b, *inputs), (mode, formula), out)

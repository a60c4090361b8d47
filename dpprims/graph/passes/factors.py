"""Finds the constant factors in nested products, and decides which of them may be moved."""

from typing import NamedTuple

from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.rewrite import Operand, binary, is_number

MAX_DEPTH = 4  # of nested multiplications; GELU's 0.044715 * x * x * x has three
# Moving a factor changes the size of intermediate values. Within these bounds, that alters only the rounding unless
# the data are already near the ends of float32's range. The lower one leaves room for batch norm's dead features.
MIN_FACTOR, MAX_FACTOR = 2.0**-40, 2.0**16


def is_movable(factor: float) -> bool:
    """False for zero, infinity and NaN too."""
    return MIN_FACTOR <= abs(factor) <= MAX_FACTOR


def is_stored_narrower(value: TracedArray) -> bool:
    """True for float16, whose intermediate results overflow on ordinary data where one kernel's registers do not."""
    return value.tensor.dtype.is_narrow_float


class Factors(NamedTuple):
    number: float
    arrays: list[Operand]


def factorise(value: Operand, depth: int = MAX_DEPTH) -> Factors:
    """`value` as a number times arrays of its own type, however the multiplications were nested."""
    if is_number(value):
        return Factors(value, [])
    whole, product, quotient = Factors(1.0, [value]), binary(value, "mul"), binary(value, "div")
    if depth and product:
        left, right = (factorise(each, depth - 1) for each in product)
    elif depth and quotient and is_number(divisor := quotient[1]) and divisor:
        left, right = factorise(quotient[0], depth - 1), Factors(1 / divisor, [])
    else:
        return whole
    merged = Factors(left.number * right.number, left.arrays + right.arrays)
    same_type = all(isinstance(each, TracedArray) and each.dtype == value.dtype for each in merged.arrays)
    return merged if same_type and all(is_movable(each.number) for each in (left, right, merged)) else whole


def split_scale(value: Operand, depth: int = MAX_DEPTH) -> tuple[float, Operand]:
    """`value` as a number times one array of the same shape and type."""
    number, arrays = factorise(value, depth)
    return (number, arrays[0]) if len(arrays) == 1 else (1.0, value)

"""Index arithmetic for GPUs, in 32 bits and without division.

Intel's GPUs emulate 64-bit integers and have no integer divider, so both are slow.
"""

from typing import Any, NamedTuple

from dpprims.kernels.language.functions import inline
from dpprims.kernels.language.values import Value, as_value
from dpprims.kernels.language.views import Index, KernelOperands, View
from dpprims.selector import DType, Shape, ceil_div
from dpprims.selector.sizes import per_shape

LIMIT = 1 << 31  # every count and offset must be below this


class Divisor(NamedTuple):
    """Division by `size` as a multiplication and a shift, by Granlund and Montgomery's method."""

    size: int
    multiplier: int
    shift: int


Divisors = tuple[Divisor, ...]


@per_shape
def _divisor(size: int) -> Divisor:
    size = max(size, 1)
    shift = (size - 1).bit_length()  # ceil(log2(size))
    # With this multiplier, which fits in 32 unsigned bits, n // size == (n * multiplier) >> (31 + shift) for n < 2**31.
    return Divisor(size, multiplier=ceil_div(LIMIT << shift, size), shift=shift)


def divisors(shape: Shape) -> Divisors:
    """Return a divisor for each size of `shape` but the first, which is all that `split_index` needs."""
    return tuple(_divisor(size) for size in shape[1:])


@inline
def to_int32(number: Any) -> Any:
    """Convert an index to int32."""
    return number if isinstance(number, int) else number.to(DType.INT32)


@inline
def split_index(number: Any, by: Divisors) -> Index:
    """Return the row-major index of element `number`, as `unravel` does, in a shape given by its `divisors`."""
    index, rest = [], as_value(number).to(DType.INT32)
    for size, multiplier, shift in by[::-1]:
        # Doubling `rest` turns the shift by 31 into one by 32, which takes the product's high word. The masks
        # zero-extend both factors.
        product = ((rest << 1).to(DType.INT64) & 0xFFFFFFFF) * (multiplier & 0xFFFFFFFF)
        quotient = Value.apply("lshr", Value.apply("lshr", product, 32).to(DType.INT32), to_int32(shift))
        index.append(rest - quotient * to_int32(size))
        rest = quotient
    return rest, *index[::-1]


@inline
def with_int32_indexing(operands: KernelOperands, positions: bool = False) -> KernelOperands:
    """Return the operands with 32-bit strides, marked as aligned. `vector_lanes` has checked the alignment.

    With `positions`, int64 scalars and index tensors (`DType.POSITION`, whose elements are their own offsets) become
    32-bit too. The caller must know that the program cannot overflow.
    """

    def narrowed(each: Any) -> Any:
        if not isinstance(each, View):
            return to_int32(each) if positions and each.dtype == DType.INT64 else each
        if each.kind.dtype == DType.POSITION and not positions:
            return each
        origin = to_int32(each.origin) if each.kind.dtype == DType.POSITION else each.origin
        return View.of(origin, each.shape, tuple(map(to_int32, each.steps)), each.kind.dtype, aligned=True)

    return tuple(map(narrowed, operands))

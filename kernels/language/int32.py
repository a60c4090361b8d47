"""Index arithmetic in 32 bits and without division, for GPUs. Intel's emulate 64-bit integers and have no divider."""

from typing import Any, NamedTuple

from dpprims.kernels.language.functions import inline
from dpprims.kernels.language.values import Value, as_value
from dpprims.kernels.language.views import Index, KernelOperands, View
from dpprims.selector import DType, Shape

LIMIT = 1 << 31  # every count and offset must be below this


class Divisor(NamedTuple):
    """Division by `size` as a multiplication and a shift, by Granlund and Montgomery's method."""

    size: int
    multiplier: int
    shift: int


Divisors = tuple[Divisor, ...]


def divisors(shape: Shape) -> Divisors:
    """Return a divisor for each size of `shape` but the first, which is all that `split_index` needs."""
    shifts = [(max(size, 1), (max(size, 1) - 1).bit_length()) for size in shape[1:]]
    return tuple(Divisor(size, -(-(LIMIT << shift) // size), shift) for size, shift in shifts)


@inline
def to_int32(number: Any) -> Any:
    """Convert an index to int32."""
    return number if isinstance(number, int) else number.to(DType.INT32)


@inline
def split_index(number: Any, by: Divisors) -> Index:
    """Do `unravel` for a shape that is given by its `divisors`."""
    index, rest = [], as_value(number).to(DType.INT32)
    for size, multiplier, shift in by[::-1]:
        product = ((rest << 1).to(DType.INT64) & 0xFFFFFFFF) * (multiplier & 0xFFFFFFFF)
        above = Value.apply("lshr", Value.apply("lshr", product, 32).to(DType.INT32), to_int32(shift))
        index.append(rest - above * to_int32(size))
        rest = above
    return rest, *index[::-1]


@inline
def with_int32_indexing(operands: KernelOperands, positions: bool = False) -> KernelOperands:
    """Give the operands 32-bit strides, and mark their vectors as aligned, which `vector_lanes` has made sure of.

    With `positions`, position tensors and integers become 32-bit too. The program must be known not to overflow.
    """

    def of(each: Any) -> Any:
        if not isinstance(each, View):
            return to_int32(each) if positions and each.dtype == DType.INT64 else each
        if each.kind.dtype == DType.POSITION and not positions:
            return each
        origin = to_int32(each.origin) if each.kind.dtype == DType.POSITION else each.origin
        return View.of(origin, each.shape, tuple(map(to_int32, each.steps)), each.kind.dtype, aligned=True)

    return tuple(map(of, operands))

"""Index arithmetic in 32 bits and without division, for GPUs. Intel's emulate 64 bits, and none has a divider."""

from typing import Any

from dpprims.kernels.language.functions import inline
from dpprims.kernels.language.values import Value, as_value
from dpprims.kernels.language.views import Index, View
from dpprims.selector import DType, Shape

LIMIT = 1 << 31  # on every count and offset
Divisors = tuple[tuple[Any, Any, Any], ...]


def divisors(shape: Shape) -> Divisors:
    """For each size but the first, a multiplier and a shift that divide by it (Granlund and Montgomery's method)."""
    shifts = [(max(size, 1), (max(size, 1) - 1).bit_length()) for size in shape[1:]]
    return tuple((size, -(-(LIMIT << shift) // size), shift) for size, shift in shifts)


@inline
def narrow(number: Any) -> Any:
    return number if isinstance(number, int) else number.to(DType.INT32)


@inline
def split_index(number: Any, by: Divisors) -> Index:
    """`unravel`, for a shape given by its `divisors`."""
    index, rest = [], as_value(number).to(DType.INT32)
    for size, multiplier, shift in by[::-1]:
        product = ((rest << 1).to(DType.INT64) & 0xFFFFFFFF) * (multiplier & 0xFFFFFFFF)
        above = Value.apply("lshr", Value.apply("lshr", product, 32).to(DType.INT32), narrow(shift))
        index.append(rest - above * narrow(size))
        rest = above
    return rest, *index[::-1]


@inline
def narrowed(operands: Any, positions: bool = False) -> Any:
    """With 32-bit strides, and vectors that are aligned, as `vector_lanes` plans them.

    `positions` and integers become 32-bit too, for programs that are known not to overflow.
    """

    def of(each: Any) -> Any:
        if not isinstance(each, View):
            return narrow(each) if positions and each.dtype == DType.INT64 else each
        if each.kind.dtype == DType.POSITION and not positions:
            return each
        origin = narrow(each.origin) if each.kind.dtype == DType.POSITION else each.origin
        return View.of(origin, each.shape, tuple(map(narrow, each.steps)), each.kind.dtype, aligned=True)

    return tuple(map(of, operands))

"""Index arithmetic on shapes of any rank, and each work-item's place in the launch."""

import math
from collections.abc import Callable
from typing import Any

from dpprims.kernels.language.functions import device_function, inline
from dpprims.kernels.language.llvm import ir
from dpprims.kernels.language.values import I32, I64, Value, as_value, call
from dpprims.kernels.language.views import Index
from dpprims.selector import DType
from dpprims.selector.expression import where


@inline
def size_of(shape: Index) -> Any:
    return math.prod(shape)


@inline
def unravel(number: Any, shape: Index) -> Index:
    """Return the index of the `number`th element in row-major order."""
    index = []
    for size in shape[:0:-1]:
        quotient = Value.apply("quotient", as_value(number), size)
        index.append(number - quotient * size)
        number = quotient
    return (number, *index[::-1])[: len(shape)]


@inline
def first_index(shape: Index) -> Index:
    return (0,) * len(shape)


@inline
def next_index(index: Index, shape: Index) -> Index:
    """Return the next index in row-major order, without a division."""
    following, carry = [], as_value(True)
    for at, size in zip(index[::-1], shape[::-1], strict=True):
        carried = at + carry
        carry = carried == size
        following.append(where(carry, 0, carried))
    return tuple(following[::-1])


def _query(name: str) -> Callable[[], int]:
    """Return an inline function that calls one of OpenCL's work-item functions."""

    def ask() -> Any:
        # The names are Itanium-mangled: "v" means no parameters, and "j" one unsigned int, here dimension 0.
        if "sub_group" in name:
            return Value(call(f"_Z{len(name)}{name}v", I32)).to(DType.INT64)
        return Value(call(f"_Z{len(name)}{name}j", I64, I32(0)))

    return inline(ask)


item_id, item_count = _query("get_global_id"), _query("get_global_size")
group_id, group_count = _query("get_group_id"), _query("get_num_groups")
local_id, local_count = _query("get_local_id"), _query("get_local_size")
sub_group_id, sub_group_count = _query("get_sub_group_id"), _query("get_num_sub_groups")
sub_group_lane = _query("get_sub_group_local_id")


@inline
def barrier() -> None:
    """Wait for the whole work-group, and make its writes to local memory visible."""
    # The argument is CLK_LOCAL_MEM_FENCE.
    call("_Z7barrierj", ir.VoidType(), I32(1))


@device_function
def share(count: int) -> tuple[int, int]:
    """Return the start and stop of this work-item's contiguous share of `range(count)`."""
    return count * item_id() // item_count(), count * (item_id() + 1) // item_count()

"""Results that are an input with rows appended, such as a decoder's keys and values, without copying that input.

The first such result is an ordinary array. When it is fed back, it is copied once into memory with room to spare. From
then on the new rows are written behind the old ones, and each result is a longer, read-only view of the same memory.
Only the longest view may be extended, and only once, so no earlier result ever changes: any other is copied again.
"""

from collections.abc import Hashable
from typing import Any

import dpnp

from dpprims.core.apply import COPY, apply
from dpprims.core.operands import Allocation, Array, typecode
from dpprims.runtime.internals import address_of, new_array
from dpprims.runtime.memory import Lease, block_size
from dpprims.runtime.stream import Bindings, Stream
from dpprims.selector import DType, Shape
from dpprims.selector.tensor import dense_strides

GROWTH, MIN_ROOM = 1.5, 128  # Each copy makes room for this many times the rows, plus this many.


class _Appendable(Lease):
    """The memory of such a result."""

    axis = capacity = 0  # the axis that grows, and the rows that it has room for

    def __init__(self, block: Lease) -> None:
        super().__init__(block)
        self.extendable: dict[Hashable, bool] = {}  # holds the key of the longest view, until a run takes it


def is_fed_back(array: Any) -> bool:
    return isinstance(array, dpnp.ndarray) and type(array.get_array().usm_data) is _Appendable


def has_room(array: Array, axis: int, rows: int) -> bool:
    """Whether a result of `claimed` can grow to `rows` rows. One is left free, so that its strides keep their gaps."""
    memory = array.get_array().usm_data
    return bool(axis == memory.axis and rows < memory.capacity)


def claimed(array: Array, axis: int, stream: Stream) -> Array:
    """Return an array that `is_fed_back`, or a copy, such that the caller alone may write rows behind it."""
    view = array.get_array()
    key = address_of(view), view.shape, view.strides
    is_longest = view.usm_data.extendable.pop(key, False)  # one step, so no two threads both succeed
    return array if is_longest else copied_with_room(array, axis, array.shape[axis], stream)


def copied_with_room(array: Array, axis: int, rows: int, stream: Stream) -> Array:
    capacity = int(rows * GROWTH) + MIN_ROOM
    shape = (*array.shape[:axis], capacity, *array.shape[axis + 1 :])
    strides = dense_strides(shape)
    memory = _Appendable(stream.pool.take(block_size(array.itemsize * shape[0] * strides[0])))
    memory.axis, memory.capacity = axis, capacity
    return apply(COPY, (array,), (None,), new_array(array.shape, array.dtype.str[1:], strides, memory))


class FirstResult(Allocation):
    """Allocates an ordinary result that can be recognised when it is fed back."""

    def new(self, bindings: Bindings) -> Array:
        memory = bindings[self.slot] = _Appendable(self._take(self._size))
        return new_array(self.shape, self._typecode, self._strides, memory)


class Extension:
    """Makes the longer view of an input that has room."""

    def __init__(self, slot: int, dtype: DType, shape: Shape) -> None:
        self.slot, self._dtype, self.shape = slot, dtype, shape

    def new(self, bindings: Bindings) -> Array:
        past = bindings[self.slot]
        result = new_array(self.shape, typecode(self._dtype), past.strides, past.usm_data)
        view = result.get_array()
        view.flags.writable = False  # it shares its rows with earlier results
        past.usm_data.extendable[address_of(view), self.shape, view.strides] = True
        return result

"""Tensors inside a kernel, and the one place where an index becomes an address.

A vector runs along the last axis. Strides of 0 and 1 are compiled in, and by default the others are run-time values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from dpprims.kernels.language import memory
from dpprims.kernels.language.functions import builder, inline
from dpprims.kernels.language.llvm import ir
from dpprims.kernels.language.memory import Pointer
from dpprims.kernels.language.values import I32, I64, Value, as_value, lane_numbers, vector_of
from dpprims.selector import DType
from dpprims.selector.expression import minimum
from dpprims.selector.tensor import dense_strides

Index = tuple[Any, ...]


@dataclass(frozen=True)
class ViewType:
    """The part of a view that is known at compile time."""

    dtype: DType
    strides: tuple[int | None, ...]  # None where the stride is known only at run time
    aligned: bool = False  # whether each vector starts at a multiple of its own size


class View(NamedTuple):
    """A tensor inside a kernel."""

    origin: Any  # the Pointer to its first element, or the first value of an index tensor (`DType.POSITION`)
    shape: Index
    strides: Index
    kind: ViewType

    @classmethod
    def of(cls, origin: Any, shape: Sequence[Any], strides: Sequence[Any], dtype: DType, aligned: bool = False) -> View:
        known = tuple(stride if isinstance(stride, int) else None for stride in strides)
        return cls(origin, tuple(shape), tuple(strides), ViewType(DType(dtype), known, aligned))

    @property
    def steps(self) -> Index:
        """The strides, as Python integers where they are known."""
        return tuple(s if known is None else known for s, known in zip(self.strides, self.kind.strides, strict=True))

    def address(self, index: Index) -> Any:
        """Return the address of the element at `index`, which may leave out trailing axes."""
        pairs = zip(index, self.steps, strict=False)
        return self.origin + sum(at * step for at, step in pairs if not (isinstance(step, int) and step == 0))


KernelOperands = tuple[Any, ...]  # a program's operands inside a kernel: a `View` for a tensor, a `Value` for a number
Views = TypeVar("Views", bound=tuple[Any, ...])  # one view, or a tuple that holds some


def tuple_like(kind: Any, items: Iterable[Any]) -> Any:
    """Return `items` as a tuple, which is of the class `kind` if that is a `NamedTuple`."""
    return kind._make(items) if hasattr(kind, "_make") else tuple(items)


def _map_views(operands: Views, change: Callable[[View], View]) -> Views:
    if isinstance(operands, View):
        return cast(Views, change(operands))
    return cast(
        Views, tuple_like(type(operands), (change(each) if isinstance(each, View) else each for each in operands))
    )


@inline
def at(operands: Views, index: Index) -> Views:
    """Index the leading axes, which are dropped, of one view or of each view in a tuple of operands."""
    rank = len(index)
    return _map_views(
        operands, lambda x: View.of(x.address(index), x.shape[rank:], x.steps[rank:], x.kind.dtype, x.kind.aligned)
    )


@inline
def select(view: View, axis: int, index: Any) -> View:
    """Index one axis of `view`, which is dropped."""
    shape, steps = ((*each[:axis], *each[axis + 1 :]) for each in (view.shape, view.steps))
    return View.of(view.address((*(0,) * axis, index)), shape, steps, view.kind.dtype)


@inline
def shifted(operands: Views, index: Index) -> Views:
    """Move the origin to `index`. Unlike `at`, this keeps all the axes."""
    return _map_views(operands, lambda x: x._replace(origin=x.address(index)))


@inline
def transposed(view: View) -> View:
    """Exchange the last two axes."""
    shape, steps = ((*each[:-2], each[-1], each[-2]) for each in (view.shape, view.steps))
    return View.of(view.origin, shape, steps, view.kind.dtype, view.kind.aligned)


@inline
def load(view: View, index: Index = (), lanes: int = 1, count: Any = None, ordered: bool = False) -> Any:
    """Load one element, or a vector of `lanes`. A last axis of stride 0 gives a scalar.

    Given `count` (1 or more), only that many lanes are read and meaningful. An `ordered` load is volatile.
    """
    first, dtype = view.address(index), view.kind.dtype
    step = view.kind.strides[-1] if lanes > 1 else 0
    if dtype == DType.POSITION:
        return first if step == 0 else first + lane_numbers(lanes, DType.INT64) * view.steps[-1]
    if step == 0:
        return memory.read(first, dtype, ordered=ordered)
    if step == 1:
        return memory.read(first, dtype, lanes, count, ordered, view.kind.aligned)
    return vector_of([memory.read(pointer, dtype) for pointer in _lane_addresses(view, first, lanes, count)])


def gather(view: View, index: Index, offset: Value, lanes: int, count: Any, distance: int | None) -> Any:
    """Load from `offset` elements after `index`. That is one plain load unless the lanes' offsets differ."""
    if offset.lanes == 1:
        moved = view._replace(origin=view.origin + offset)
        if distance is not None:
            prefetch(as_dense(moved, index, 1), (distance,))
        return load(moved, index, lanes, count)
    addresses = _lane_addresses(view, view.address(index), lanes, count)
    return vector_of([memory.read(first + offset.lane(lane), view.kind.dtype) for lane, first in enumerate(addresses)])


@inline
def store(view: View, index: Index, value: Any, lanes: int = 1, count: Any = None, streaming: bool = False) -> None:
    first, dtype, vector = view.address(index), view.kind.dtype, as_value(value).splat(lanes)
    if lanes == 1 or view.kind.strides[-1] == 1:
        memory.write(first, dtype, vector, count if lanes > 1 else None, streaming, view.kind.aligned)
        return
    # The lanes past `count` have the last valid lane's address, so storing backwards leaves its value there.
    for lane, pointer in reversed(list(enumerate(_lane_addresses(view, first, lanes, count)))):
        memory.write(pointer, dtype, vector.lane(lane))


def _lane_addresses(view: View, first: Pointer, lanes: int, count: Any) -> list[Pointer]:
    numbers = [as_value(lane) if count is None else minimum(count - 1, lane) for lane in range(lanes)]
    return [first + number * view.steps[-1] for number in numbers]


@inline
def prefetch(view: View, index: Index, level: int = 2) -> None:
    memory.fetch(view.address(index), level)


@inline
def misalignment(view: View, index: Index, lanes: int) -> Any:
    """Return the number of elements by which the one at `index` lies past an aligned vector."""
    address = Value(builder().ptrtoint(view.address(index).ir, I64))
    return Value.apply("quotient", address, view.kind.dtype.nbytes()) & (lanes - 1)


@inline
def as_dense(view: View, index: Index, *shape: int) -> View:
    """View the memory from `index` on as a dense array of constant shape."""
    return View.of(view.address(index), shape, dense_strides(shape), view.kind.dtype)


@inline
def reinterpreted(view: View, index: Index, dtype: DType) -> View:
    """View the memory from `index` on as a flat array of `dtype`."""
    address = view.address(index).ir
    pointer = builder().bitcast(address, memory.STORED[dtype].as_pointer(address.type.addrspace))
    return View.of(Pointer(pointer), (0,), (1,), dtype)


@inline
def private_of(dtype: DType, *shape: int) -> View:
    """Allocate an uninitialised array of constant shape that belongs to the work-item."""
    strides = dense_strides(shape)
    with builder().goto_entry_block():
        array = builder().alloca(ir.ArrayType(memory.STORED[dtype], shape[0] * strides[0]))
        array.align = memory.CACHE_LINE
    return View.of(Pointer(builder().gep(array, [I32(0), I32(0)])), shape, strides, dtype)


@inline
def private(*shape: int) -> View:
    """Allocate a private array of float32."""
    return private_of(DType.FLOAT32, *shape)

"""Users' arrays and numbers: what they look like to a primitive, and where their memory is."""

from __future__ import annotations

import numbers
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import dpnp
import numpy as np
from dpnp.tensor import usm_ndarray

from dpprims.runtime.memory import Lease, block_size
from dpprims.runtime.stream import Stream
from dpprims.selector import DType, Number, Tensor
from dpprims.selector.dtype import ARRAY_TYPES
from dpprims.selector.tensor import dense_strides

Array: TypeAlias = dpnp.ndarray
_wrap = dpnp.ndarray._create_from_usm_ndarray  # shares the memory, at a tenth of the cost of the constructor


class Packed:
    """A snapshot of weights, with the forms that kernels have reordered it to. Made by `pack`."""

    def __init__(self, snapshot: Array) -> None:
        self._snapshot = snapshot
        self.reordered: dict[object, Any] = {}
        self.shape, self.dtype, self.ndim = snapshot.shape, snapshot.dtype, snapshot.ndim

    def get_array(self) -> usm_ndarray:
        return self._snapshot.get_array()

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


class Symbolic:
    """An array while a function is traced: a description, and no memory."""

    tensor: Tensor


class Unusable(NamedTuple):
    """The look of what is neither an array nor a number."""

    kind: type


def signature_of(operands: tuple[Any, ...], values: dict[int, Any]) -> list[Any]:
    """All that a plan depends on, as a cheap key. Fills `values` with what is bound at each run."""
    signatures: list[Any] = []
    for slot, operand in enumerate(operands):
        kind = type(operand)
        if operand is None:
            signatures.append(None)
        elif kind is Array or kind is Packed or isinstance(operand, dpnp.ndarray):
            array = operand.get_array()  # whose strides count elements, where dpnp's count bytes
            memory, offset = array.usm_data, array._element_offset  # usm_data is the allocation, whatever the view
            # A pending launch holds the block and not its lease, which would keep the block from the next result.
            values[slot] = memory.block if type(memory) is Lease else memory
            if shifted := bool(offset or memory._pointer & 15):  # memory from another library may start anywhere
                values[~slot] = offset
            signatures.append((array.shape, array.strides, array.dtype, array.sycl_queue, shifted, kind is Packed))
        elif kind is float:
            values[slot] = operand
            signatures.append(DType.WEAK_FLOAT)
        else:
            values[slot], dtype = _as_number(operand)
            signatures.append(dtype)
    return signatures


def _as_number(operand: Any) -> tuple[Any, DType | Unusable]:
    if isinstance(operand, bool | np.bool_):
        return int(operand), DType.BOOL
    if isinstance(operand, numbers.Integral):
        for bits in (32, 64):
            if -(1 << bits - 1) <= int(operand) < 1 << bits - 1:
                return int(operand), DType(f"int{bits}")
    elif isinstance(operand, numbers.Real):
        return float(operand), DType.WEAK_FLOAT
    return None, Unusable(type(operand))


def describe(name: str, slot: int, seen: Any) -> Tensor | Number | None:
    match seen:
        case None:
            return None
        case Tensor():
            return replace(seen, slot=slot)
        case DType():
            return Number(slot, seen)
        case Unusable(kind) if issubclass(kind, numbers.Integral):
            raise ValueError(f"{name} does not fit in 64 bits")
        case Unusable(kind) if issubclass(kind, Symbolic):
            raise TypeError(f"{name} is a traced value, which means nothing outside its trace: return it instead")
        case Unusable(kind):
            raise TypeError(not_an_array(name, kind))
    shape, strides, dtype, _, offset, packed = seen
    if dtype.name not in ARRAY_TYPES:
        raise TypeError(f"{name} must be one of {', '.join(ARRAY_TYPES)}, got {dtype}")
    return Tensor(
        slot, shape, dense_strides(shape) if 0 in shape else strides, DType(dtype.name), offset, packed=packed
    )


def not_an_array(name: str, kind: type) -> str:
    return f"{name} must be a dpnp array, got {kind.__module__}.{kind.__name__}: convert it with dpnp.asarray"


def description_of(caller: str, name: str, array: Any) -> Tensor:
    """For functions that take an array without launching anything on it."""
    if isinstance(array, Symbolic):
        return array.tensor
    if not isinstance(array, dpnp.ndarray | Packed):
        raise TypeError(f"{caller}: {not_an_array(name, type(array))}")
    tensor = describe(f"{caller}: {name}", 0, *signature_of((array,), {}))
    assert isinstance(tensor, Tensor)
    return tensor


def identity_of(array: Array | Packed) -> tuple[Any, ...]:
    """Equal for views of the same elements, for as long as one of them is held."""
    view = array.get_array()
    return view._pointer, view.shape, view.strides


def array_on(memory: Any, tensor: Tensor, offset: int = 0) -> Array:
    """`tensor` as an array. It starts from element `offset` of the memory."""
    strides = tuple(
        s if n > 1 else d
        for n, s, d in zip(tensor.shape, tensor.strides, dense_strides(tensor.shape, tensor.order), strict=True)
    )
    first = offset + tensor.start if tensor.size else 0
    return _wrap(usm_ndarray(tensor.shape, tensor.dtype.value, strides, memory, first, array_namespace=dpnp))


class Allocation:
    """Makes new arrays of one description, from the stream's pool."""

    def __init__(self, tensor: Tensor, stream: Stream) -> None:
        self.slot, self._pool, self._size = tensor.slot, stream.pool, block_size(tensor.nbytes)
        self._geometry = tensor.shape, np.dtype(tensor.dtype), dense_strides(tensor.shape, tensor.order)

    def __call__(self, values: dict[int, Any]) -> Array:
        block = values[self.slot] = self._pool.take(self._size)
        return _wrap(usm_ndarray(*self._geometry, self._pool.lease(block), array_namespace=dpnp))


def overlap(first: Array | Packed, second: Array | Packed) -> bool:
    """Whether two views may share an element. NumPy solves this exactly, from addresses that it never reads."""
    try:
        return bool(np.shares_memory(_addresses(first), _addresses(second), max_work=10_000))
    except np.exceptions.TooHardError:
        return True


def _addresses(operand: Array | Packed) -> np.ndarray[Any, Any]:
    array = operand.get_array()
    strides = tuple(stride * array.itemsize for stride in array.strides)
    interface = {"shape": array.shape, "strides": strides, "typestr": array.dtype.str, "data": (array._pointer, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))

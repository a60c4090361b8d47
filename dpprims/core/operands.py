"""Users' arrays and numbers: their signatures, their descriptions and their memory."""

from __future__ import annotations

import functools
import math
import numbers
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import dpnp
import numpy as np
from dpnp.tensor import usm_ndarray

from dpprims.runtime.internals import Memory, address_of, element_offset, new_array, numpy_view
from dpprims.runtime.memory import block_size
from dpprims.runtime.stream import Bindings, Stream
from dpprims.runtime.streams import stream_of
from dpprims.selector import DType, Number, Shape, Tensor
from dpprims.selector.compression import Compression
from dpprims.selector.dtype import ARRAY_TYPES
from dpprims.selector.sizes import as_index, is_size
from dpprims.selector.tensor import dense_strides

Array: TypeAlias = dpnp.ndarray
VECTOR_ALIGNMENT = 16  # bytes that a GPU kernel may assume of an array without an offset
_PYTHON_FLOAT = DType.WEAK_FLOAT  # looking up an enum's member is slow


class Packed:
    """A snapshot of weights, with the forms that kernels have reordered it to. Made by `pack`."""

    def __init__(self, snapshot: Array) -> None:
        self._snapshot = snapshot
        self.reordered: dict[object, Any] = {}
        self.shape, self.dtype, self.ndim = snapshot.shape, snapshot.dtype, snapshot.ndim

    def get_array(self) -> usm_ndarray:
        return self._snapshot.get_array()

    @property
    def nbytes(self) -> int:
        """The size of the snapshot, without the forms that kernels have reordered it to."""
        return int(self._snapshot.nbytes)

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


class Compressed(Packed):
    """Weights that `pack` has stored in a narrower type. Primitives that take them are given `words` instead."""

    def __init__(self, words: Array, compression: Compression) -> None:
        super().__init__(words)
        self.words, self.compression = Packed(words), compression
        self.shape, self.dtype, self.ndim = compression.shape, str(compression.encoding), len(compression.shape)


class Symbolic:
    """An array while a function is traced: a description, and no memory."""

    tensor: Tensor


class Unusable(NamedTuple):
    """The signature of an operand that is neither an array nor a number."""

    kind: type


class ArraySignature(NamedTuple):
    """Names the fields of an array's signature. `signature_of` makes plain tuples, which is faster."""

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    queue: Any
    has_offset: bool
    packed: bool


def signature_of(operands: Iterable[Any], bindings: Bindings) -> list[Any]:
    """Return a cheap key for each operand, which holds everything that a plan depends on.

    What may differ between calls with the same key, the memory or the number's value, is stored in `bindings`.
    """
    signatures: list[Any] = []
    for slot, operand in enumerate(operands):
        if operand is None:
            signatures.append(None)
        elif (kind := type(operand)) is Array or kind is Packed or isinstance(operand, dpnp.ndarray):
            array = bindings[slot] = operand.get_array()  # whose strides count elements, where dpnp's count bytes
            address = address_of(array)
            # Memory from another library may start at any address, which is treated like an offset.
            has_offset = address != address_of(array.usm_data) or address % VECTOR_ALIGNMENT != 0
            signatures.append((array.shape, array.strides, array.dtype, array.sycl_queue, has_offset, kind is Packed))
        elif kind is float:
            bindings[slot] = operand
            signatures.append(_PYTHON_FLOAT)
        else:
            bindings[slot], dtype = _as_number(operand)
            signatures.append(dtype)
    return signatures


def binding_of(operand: Any) -> Any:
    """Return the value that goes into `Bindings` for an array or a number."""
    return operand.get_array() if isinstance(operand, dpnp.ndarray | Packed) else _as_number(operand)[0]


def _as_number(operand: Any) -> tuple[Any, DType | Unusable]:
    """Return the value to bind and its type. An integer takes the narrower of int32 and int64 that holds it."""
    if isinstance(operand, bool | np.bool_):
        return int(operand), DType.BOOL
    if isinstance(operand, numbers.Integral):
        for bits in (32, 64):
            if -(1 << bits - 1) <= as_index(operand) < 1 << bits - 1:
                return as_index(operand), DType(f"int{bits}")
    elif isinstance(operand, numbers.Real):
        return operand if is_size(operand) else float(operand), DType.WEAK_FLOAT
    return None, Unusable(type(operand))


def describe(name: str, slot: int, signature: Any) -> Tensor | Number | None:
    """Turn a signature into the description that a primitive's record sees."""
    match signature:
        case None:
            return None
        case Tensor():
            return replace(signature, slot=slot)
        case DType():
            return Number(slot, signature)
        case Unusable(kind) if issubclass(kind, numbers.Integral):
            raise ValueError(f"{name} does not fit in 64 bits")
        case Unusable(kind) if issubclass(kind, Symbolic):
            raise TypeError(f"{name} is a traced value, which means nothing outside its trace: return it instead")
        case Unusable(kind) if kind is Compressed:
            raise TypeError(
                f"{name} was packed with a dtype, which only the weights of fully_connected, gemm and embed may be"
            )
        case Unusable(kind):
            raise TypeError(not_an_array(name, kind))
    shape, strides, dtype, _, offset, packed = signature
    if dtype.name not in ARRAY_TYPES:
        raise TypeError(f"{name} must be one of {', '.join(ARRAY_TYPES)}, got {dtype}")
    return Tensor(
        slot, shape, dense_strides(shape) if 0 in shape else strides, DType(dtype.name), offset, packed=packed
    )


def not_an_array(name: str, kind: type) -> str:
    return f"{name} must be a dpnp array, got {kind.__module__}.{kind.__name__}: convert it with dpnp.asarray"


def description_of(caller: str, name: str, array: Any) -> Tensor:
    """Check and describe an array, for functions that launch nothing on it."""
    if isinstance(array, Symbolic):
        return array.tensor
    if not isinstance(array, dpnp.ndarray | Packed):
        raise TypeError(f"{caller}: {not_an_array(name, type(array))}")
    tensor = describe(f"{caller}: {name}", 0, *signature_of((array,), {}))
    assert isinstance(tensor, Tensor)
    return tensor


def identity_of(array: Array | Packed) -> tuple[Any, ...]:
    """Return a key that is equal for views of the same elements. It is valid while one of them is alive."""
    view = array.get_array()
    return address_of(view), view.shape, view.strides


def allocation_of(array: Array | Packed) -> int:
    """The address of the memory that `array` is a view of."""
    return address_of(array.get_array().usm_data)


def own_view(array: Array) -> Array:
    """Return a new view of the same elements. Nothing else refers to it, as `count_holders` requires."""
    view = array.get_array()
    own = new_array(view.shape, view.dtype.str[1:], view.strides, view.usm_data, element_offset(view))
    own.get_array().flags.writable = view.flags.writable
    return own


def count_holders(array: Array) -> float:
    """How many views, `array` included, keep its memory alive. Infinite if another library owns the memory."""
    view = array.get_array()
    if view.usm_data.reference_obj is not None:
        return math.inf
    is_pooled = stream_of(view.sycl_queue).pool.holds(view.usm_data)
    return sys.getrefcount(view.usm_data) - 1 - is_pooled  # one reference is the argument's


def array_on(memory: Memory, tensor: Tensor, offset: int = 0) -> Array:
    """`tensor` as an array, with its slot starting at element `offset` of `memory`."""
    dense = dense_strides(tensor.shape, tensor.order)
    strides = tuple(
        own if size > 1 else usual for size, own, usual in zip(tensor.shape, tensor.strides, dense, strict=True)
    )
    return new_array(tensor.shape, tensor.dtype.value, strides, memory, offset + tensor.start if tensor.size else 0)


@functools.cache
def typecode(dtype: DType) -> str:
    """The form of a type's name that dpnp reads fastest."""
    return np.dtype(dtype).str[1:]


class Allocation:
    """Makes new arrays of one description from the stream's pool, and binds each to the description's slot."""

    def __init__(self, slot: int, dtype: DType, shape: Shape, strides: Shape, nbytes: int, stream: Stream) -> None:
        self.slot, self._take, self._size = slot, stream.pool.take, block_size(nbytes)
        self.shape, self._strides = shape, strides
        self._typecode = typecode(dtype)

    @classmethod
    def of(cls, tensor: Tensor, stream: Stream) -> Allocation:
        return cls(
            tensor.slot, tensor.dtype, tensor.shape, dense_strides(tensor.shape, tensor.order), tensor.nbytes, stream
        )

    def new(self, bindings: Bindings) -> Array:
        memory = bindings[self.slot] = self._take(self._size)
        return new_array(self.shape, self._typecode, self._strides, memory)


def overlap(first: Array | Packed, second: Array | Packed) -> bool:
    """Whether two views may share an element. NumPy solves this exactly from the addresses, which it never reads."""
    try:
        return bool(np.shares_memory(numpy_view(first.get_array()), numpy_view(second.get_array()), max_work=10_000))
    except np.exceptions.TooHardError:
        return True

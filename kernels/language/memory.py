"""Loads and stores of each element type: scalar, vector, masked, and converted to and from the compute type."""

from dataclasses import dataclass
from typing import Any

from dpprims.kernels.language.functions import builder
from dpprims.kernels.language.llvm import ir
from dpprims.kernels.language.values import (
    I32,
    TYPES,
    Value,
    as_value,
    call,
    from_stored,
    lane_numbers,
    to_stored,
    vector_type,
)
from dpprims.selector.dtype import STORED_TYPES, DType
from dpprims.selector.expression import minimum

PRIVATE, GLOBAL, LOCAL = 0, 1, 3  # SPIR's address spaces
# The LLVM type of each type in memory. numba has no pointer to 16-bit floats, and SPIR-V has none to bool, so those are
# stored as integers of the same width.
STORED = {
    dtype: TYPES[dtype] if dtype.is_float and dtype in TYPES else ir.IntType(dtype.bits) for dtype in STORED_TYPES
}
CACHE_LINE = 64


@dataclass(frozen=True)
class Pointer:
    ir: Any

    def __add__(self, elements: Value | int) -> "Pointer":
        return Pointer(builder().gep(self.ir, [as_value(elements).ir]))

    def to_vector(self, lanes: int) -> Any:
        return builder().bitcast(self.ir, vector_type(self.ir.type.pointee, lanes).as_pointer(self.ir.type.addrspace))


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


def _alignment(dtype: DType, lanes: int, aligned: bool) -> int:
    return min(dtype.nbytes() * (lanes if aligned else 1), 16)


def read(
    pointer: Pointer,
    dtype: DType,
    lanes: int = 1,
    count: Value | None = None,
    ordered: bool = False,
    aligned: bool = False,
) -> Value:
    """Load `lanes` adjacent elements. With `count` (CPU only), the lanes from there on are zeros and are not accessed.

    `ordered` loads are volatile. Otherwise the driver's scheduler hoists all of a tile's loads and spills registers.
    """
    address = pointer.to_vector(lanes)
    vector = address.type.pointee
    if count is None:
        stored = builder().load(address, align=_alignment(dtype, lanes, aligned))
        if ordered:
            stored.__class__ = _VolatileLoad
    else:
        name = _masked("load", address)
        stored = call(name, vector, address, I32(dtype.nbytes()), first_lanes(count, lanes).ir, vector(None))
    return from_stored(stored, DType(dtype))


def write(
    pointer: Pointer,
    dtype: DType,
    value: Value,
    count: Value | None = None,
    streaming: bool = False,
    aligned: bool = False,
) -> None:
    """Store `value`, or its first `count` lanes. A `streaming` store is non-temporal, and must be aligned."""
    address = pointer.to_vector(value.lanes)
    stored, emit = to_stored(value, DType(dtype)), builder()
    if count is not None:
        mask = first_lanes(count, value.lanes).ir
        call(_masked("store", address), ir.VoidType(), stored, address, I32(dtype.nbytes()), mask)
    elif streaming:
        store = emit.store(stored, address, align=dtype.nbytes() * value.lanes)
        store.set_metadata("nontemporal", emit.module.add_metadata([I32(1)]))
    else:
        emit.store(stored, address, align=_alignment(dtype, value.lanes, aligned))


def fetch(pointer: Pointer, level: int) -> None:
    """Prefetch one line into a CPU's cache of `level`. An invalid address is harmless."""
    space = pointer.ir.type.addrspace
    address = builder().bitcast(pointer.ir, ir.IntType(8).as_pointer(space))
    # The arguments ask for a read (0) of data (1). LLVM's locality runs from 3 for L1 down to 1 for L3.
    call(f"llvm.prefetch.p{space}i8", ir.VoidType(), address, I32(0), I32(4 - level), I32(1))


def first_lanes(count: Value, lanes: int) -> Value:
    """Return the mask of the first `count` lanes."""
    return lane_numbers(lanes, DType.INT32) < minimum(count, lanes).to(DType.INT32)  # type: ignore[no-any-return]


def _masked(action: str, address: Any) -> str:
    """Return the name of LLVM's masked load or store for the vector at `address`."""
    vector = address.type.pointee
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    return f"llvm.masked.{action}.{suffix}.p{address.type.addrspace}{suffix}"

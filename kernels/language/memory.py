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
    if count is None:
        stored = builder().load(address, align=_alignment(dtype, lanes, aligned))
        if ordered:
            stored.__class__ = _VolatileLoad
    else:
        stored = _access_first_lanes(dtype, count, address)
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
        _access_first_lanes(dtype, count, address, stored)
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


def _masked(emit: Any, alignment: int, mask: Any, address: Any, *stored: Any) -> Any:
    """Emit LLVM's masked load, or its masked store of `stored`."""
    vector = address.type.pointee
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    name = f"llvm.masked.{'store' if stored else 'load'}.{suffix}.p{address.type.addrspace}{suffix}"
    args = (*stored, address, I32(alignment), mask) if stored else (address, I32(alignment), mask, vector(None))
    signature = ir.FunctionType(ir.VoidType() if stored else vector, [each.type for each in args])
    return emit.call(emit.module.declare_intrinsic(name, (), signature), args)


def _access_first_lanes(dtype: DType, count: Value, address: Any, *stored: Any) -> Any:
    """Load the first `count` lanes of the vector at `address`, or store those of `stored`."""
    vector, module, alignment = address.type.pointee, builder().module, dtype.nbytes()
    mask = first_lanes(count, vector.count).ir
    if not DType(dtype).is_narrow_integer:
        return _masked(builder(), alignment, mask, address, *stored)
    # AVX2 has no masks for such narrow lanes, and would branch on each. So a whole vector takes a plain access.
    # That branch is in a function of its own, which LLVM inlines, since the caller's code must be straight-line.
    args = (as_value(count) >= vector.count).ir, mask, address, *stored
    name = f"{'store' if stored else 'load'}_first_{vector.count}x{dtype.bits}_{address.type.addrspace}"
    if name not in module.globals:
        signature = ir.FunctionType(ir.VoidType() if stored else vector, [each.type for each in args])
        function = ir.Function(module, signature, name)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        is_whole, mask, address, *value = function.args
        entry, whole, partial = (ir.IRBuilder(function.append_basic_block()) for _ in range(3))
        entry.cbranch(is_whole, whole.block, partial.block)
        plain = whole.store(*value, address, align=alignment) if stored else whole.load(address, align=alignment)
        for emit, result in ((whole, plain), (partial, _masked(partial, alignment, mask, address, *value))):
            emit.ret_void() if stored else emit.ret(result)
    return builder().call(module.globals[name], args)

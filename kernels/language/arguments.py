"""How a launch's arguments reach its kernel.

dpctl spends half a microsecond on each argument, so all the integers of a plan (sizes, strides, run-time scalars)
travel in one table in device memory. The *real* arguments, which the driver sees, are that table, one pointer for each
slot, and the offsets and numbers that change at each run.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpprims.kernels.language import memory
from dpprims.kernels.language.functions import inline
from dpprims.kernels.language.values import Value, as_value
from dpprims.kernels.language.views import View, tuple_like
from dpprims.selector import Constants, DType, Launch, LocalMemory, Number, Tensor
from dpprims.selector.sizes import key_of, per_shape, pin
from dpprims.selector.tensor import NO_SLOT

KERNEL_NAME = "dpprims_kernel"


class Source(NamedTuple):
    """One real argument of a kernel: the "memory", "offset" or "number" of a slot, or "local" memory.

    For local memory, `slot` is the number of elements.
    """

    kind: str
    slot: int
    dtype: DType


@dataclass(frozen=True)
class KernelKey:
    """Everything that decides a kernel's code. Its text is the cache key."""

    kernel: Any
    structure: tuple[Any, ...]
    parameters: tuple[tuple[str, DType], ...]  # the kind and type of each real argument after the table
    alone: bool  # whether each work-group has a single work-item
    is_function: bool = False  # whether it is compiled as a function that another kernel calls by address

    @property
    def is_built_in(self) -> bool:
        return bool(self.kernel.__module__.startswith("dpprims.kernels."))


@per_shape
def _as_word(struct_format: str, value: float) -> int:
    return int.from_bytes(struct.pack(struct_format, value).ljust(8, b"\0"), "little", signed=True)


class Arguments:
    """A launch, split into its kernel's key, its table of integers and the sources of its real arguments."""

    def __init__(self, launch: Launch) -> None:
        self.table: list[int] = []
        self.sources: list[Source] = []
        self._geometries: list[tuple[Any, ...]] = []
        structure = tuple(map(self._describe, launch.arguments))
        parameters = tuple((each.kind, each.dtype) for each in self.sources)
        self.key = KernelKey(launch.kernel, structure, parameters, launch.dispatch.group_size == 1)

    def _describe(self, argument: Any) -> tuple[Any, ...]:
        """Add an argument to the table and the sources, and return the description from which `enter` rebuilds it."""
        match argument:
            case Constants():
                return "constants", argument
            case int():
                self.table.append(argument)
                return ("integer",)
            case tuple():
                return "tuple", type(argument), *map(self._describe, argument)
            case LocalMemory(count, dtype):
                self.sources.append(Source("local", pin(count), DType(dtype)))
                return "local", len(self.sources), DType(dtype)
            case Number(slot, dtype, value) if slot == NO_SLOT:
                self.table.append(_as_word(DType(dtype).struct_format, value))
                return "scalar", dtype
            case Number(slot, dtype):
                return "number", self._source("number", slot, DType.INT32 if dtype == DType.BOOL else dtype), dtype
            case Tensor(slot, shape, strides, dtype, offset, start):
                first_constant = len(strides) - argument.constant_strides
                # Strides of 0 and 1 are always compiled in. None marks a stride that is read from the table.
                known = tuple(pin(s) if s in (0, 1) or n >= first_constant else None for n, s in enumerate(strides))
                self.table.append(start)
                # Views that differ only in their start share their strides, and so their index arithmetic.
                if (geometry := (slot, key_of(shape), key_of(strides), known)) not in self._geometries:
                    self._geometries.append(geometry)
                    self.table += [*shape, *(s for s, value in zip(strides, known, strict=True) if value is None)]
                pointer = None if slot == NO_SLOT else self._source("memory", slot, dtype)
                shift = self._source("offset", slot, DType.INT64) if offset else None
                return "tensor", pointer, shift, dtype, known, self._geometries.index(geometry)
        raise TypeError(f"a kernel cannot take {argument!r}: pass a Number for a float, Constants for the rest")

    def _source(self, kind: str, slot: int, dtype: DType) -> int:
        """Return the position of a real argument, adding it if it is new. Position 0 is the table."""
        source = Source(kind, slot, dtype)
        if source not in self.sources:
            self.sources.append(source)
        return self.sources.index(source) + 1


@inline
def enter(key: KernelKey, real: tuple[Any, ...]) -> None:
    """Rebuild the launch's arguments from the real ones, in the order of `Arguments`, and call the kernel."""
    read, geometries = 0, list[Any]()

    def integer() -> Value:
        nonlocal read
        read += 1
        return memory.read(real[0] + as_value(read - 1), DType.INT64)

    def rebuild(description: tuple[Any, ...]) -> Any:
        match description:
            case "constants", constants:
                return constants
            case ("integer",):
                return integer()
            case "tuple", kind, *items:
                return tuple_like(kind, map(rebuild, items))
            case "local", number, dtype:
                return View.of(real[number], (0,), (1,), dtype)
            case "scalar", dtype:
                return integer().to(DType.INT32 if dtype.bits == 32 else DType.INT64).bits_as(dtype)
            case "number", number, dtype:
                return real[number].to(dtype)
            case "tensor", pointer, offset, dtype, known, geometry:
                start = integer() if offset is None else integer() + real[offset]
                if geometry == len(geometries):
                    geometries.append(([integer() for _ in known], [integer() if s is None else s for s in known]))
                shape, strides = geometries[geometry]
                return View.of(start if pointer is None else real[pointer] + start, shape, strides, dtype)

    key.kernel(*map(rebuild, key.structure))

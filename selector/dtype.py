"""The element types. Each is described by its kind and width, and compares equal to its name."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, StrEnum, auto


class Kind(Enum):
    BOOL = auto()
    UNSIGNED = auto()
    SIGNED = auto()
    FLOAT = auto()


class DType(StrEnum):
    """An element type. The members are listed in order of promotion."""

    kind: Kind
    bits: int  # in memory; 0 for a type that is never stored

    # Each member gives its name, kind and bits, and then the type that kernels compute in, if that differs.
    BOOL = "bool", Kind.BOOL, 8
    UINT8 = "uint8", Kind.UNSIGNED, 8, "int32"
    INT8 = "int8", Kind.SIGNED, 8, "int32"
    INT16 = "int16", Kind.SIGNED, 16, "int32"
    INT32 = "int32", Kind.SIGNED, 32
    INT64 = "int64", Kind.SIGNED, 64
    # An index tensor: it has no memory, and each element's value is its own offset.
    POSITION = "position", Kind.SIGNED, 0, "int64"
    WEAK_FLOAT = "weak_float", Kind.FLOAT, 0  # a Python float, which takes the compute type of the work that uses it
    FLOAT16 = "float16", Kind.FLOAT, 16, "float32"
    BFLOAT16 = "bfloat16", Kind.FLOAT, 16, "float32"  # dpnp has no arrays of it
    FLOAT32 = "float32", Kind.FLOAT, 32
    FLOAT64 = "float64", Kind.FLOAT, 64

    def __new__(cls, name: str, kind: Kind | None = None, bits: int = 0, compute: str = "") -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        vars(member).update(kind=kind, bits=bits, _compute=compute or name, _promotion=len(cls.__members__))
        return member

    _compute: str
    _promotion: int

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @property
    def compute_type(self) -> DType:
        """The type that a kernel converts an element to when it loads it."""
        return DType(self._compute)

    @property
    def is_narrow_float(self) -> bool:
        """Whether it is a 16-bit float, which is rounded each time that it is stored."""
        return self.is_float and self.bits == 16

    @property
    def is_narrow_integer(self) -> bool:
        """Whether it is an 8- or 16-bit integer, which wraps each time that it is stored."""
        return self.is_integer and 0 < self.bits < 32

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest value of an integer type."""
        lowest = -(1 << self.bits - 1) if self.kind is Kind.SIGNED else 0
        return lowest, lowest + (1 << self.bits) - 1

    @property
    def struct_format(self) -> str:
        """The `struct` module's code for one element of an array."""
        codes = {Kind.BOOL: "?", Kind.UNSIGNED: "BHIQ", Kind.SIGNED: "bhiq", Kind.FLOAT: " efd"}[self.kind]
        # The codes are listed for 1, 2, 4 and 8 bytes.
        return codes[self.nbytes().bit_length() - 1]

    def nbytes(self, count: int = 1) -> int:
        return -(-count * self.bits // 8)


def promote(dtypes: Iterable[DType]) -> DType:
    """Return the type of a result, as in PyTorch: the highest kind, and the widest type of that kind."""
    present = set(dtypes)
    highest = max(present, key=lambda dtype: dtype._promotion, default=DType.BOOL)
    # Of two types of one width, neither holds all values of the other.
    if highest is DType.INT8 and DType.UINT8 in present:
        return DType.INT16
    return DType.FLOAT32 if highest is DType.BFLOAT16 and DType.FLOAT16 in present else highest


STORED_TYPES = tuple(dtype for dtype in DType if dtype.bits)
ARRAY_TYPES = tuple(dtype for dtype in STORED_TYPES if dtype is not DType.BFLOAT16)  # those of users' arrays

"""`Value`: a scalar or a vector inside a kernel. Arithmetic on it emits code, so one formula serves both.

Operands are promoted to the wider type, and scalars are splatted to match vectors. A Python literal takes the type
of the value it meets, so `x * 0.5` never brings in a float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from dpprims.kernels.language.functions import builder
from dpprims.kernels.language.llvm import ir
from dpprims.selector.dtype import STORED_TYPES, DType, Kind, promote
from dpprims.selector.expression import Symbol, where

I32, I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}


def _register_type(dtype: DType) -> ir.Type:
    return _FLOATS[dtype.bits] if dtype.is_float else ir.IntType(dtype.bits if dtype.is_integer else 1)


# The LLVM type of each type that kernels compute in. The others, such as float16, exist only in memory.
TYPES = {dtype: _register_type(dtype) for dtype in STORED_TYPES if dtype.compute_type is dtype}
_NAMES = {str(llvm_type): name for name, llvm_type in TYPES.items()}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

OPERATIONS: dict[str, Callable[..., Value]] = {}


def implements(*ops: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register `function(op, *args)` as the meaning of each of `ops`."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        OPERATIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def vector_type(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value(Symbol):
    __slots__ = ("dtype", "ir", "lanes")

    def __init__(self, value: ir.Value) -> None:
        is_vector = isinstance(value.type, ir.VectorType)
        self.ir = value
        self.lanes: int = value.type.count if is_vector else 1
        self.dtype: DType = _NAMES[str(value.type.element if is_vector else value.type)]

    @classmethod
    def apply(cls, op: str, *args: Any) -> Self:
        return OPERATIONS[op](op, *args)  # type: ignore[return-value]

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    def splat(self, lanes: int) -> Value:
        """Broadcast a scalar to a vector of `lanes`."""
        if self.lanes == lanes:
            return self
        empty = vector_type(self.ir.type, lanes)(ir.Undefined)
        return shuffle(Value(builder().insert_element(empty, self.ir, I32(0))), Value(empty), [0] * lanes)

    def lane(self, number: int) -> Value:
        return Value(builder().extract_element(self.ir, I32(number))) if self.lanes > 1 else self

    def bits_as(self, dtype: DType) -> Value:
        return Value(builder().bitcast(self.ir, vector_type(TYPES[dtype], self.lanes)))

    def __lshift__(self, bits: int) -> Value:
        return Value.apply("shl", self, bits)

    def __rshift__(self, bits: int) -> Value:
        return Value.apply("ashr", self, bits)

    def __bool__(self) -> bool:
        raise TypeError("an inline function cannot branch on a run-time value: use `where`")


def constant(value: float, dtype: DType, lanes: int = 1) -> Value:
    number = float(value) if DType(dtype).is_float else int(value)
    return Value(vector_type(TYPES[dtype], lanes)(number if lanes == 1 else [number] * lanes))


def as_value(value: Value | float) -> Value:
    return value if isinstance(value, Value) else constant(value, _literal_type(value, DType.INT64))


def lane_numbers(lanes: int, dtype: DType) -> Value:
    return Value(ir.VectorType(TYPES[dtype], lanes)(list(range(lanes))))


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = vector_type(scalars[0].ir.type, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.ir, I32(lane))
    return Value(vector)


def shuffle(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """Pick lanes by number from the concatenation of two vectors."""
    if len(picks) == 1:
        return (first, second)[picks[0] // first.lanes].lane(picks[0] % first.lanes)
    return Value(builder().shuffle_vector(first.ir, second.ir, ir.VectorType(I32, len(picks))(list(picks))))


def call(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic, or an OpenCL built-in by its mangled name."""
    module = builder().module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [a.type for a in args]), name)
    if not name.startswith("llvm."):
        function.calling_convention = "spir_func"
    return builder().call(function, args)


def builtin(name: str, *args: Value | float) -> Value:
    """Call an OpenCL maths function whose arguments and result have one floating type."""
    values = unify(*args, at_least=DType.FLOAT32)
    first = values[0]
    letter = "f" if first.dtype == DType.FLOAT32 else "d"
    # In Itanium mangling, "f" is float, "d" is double, "Dv8_f" is a vector of 8 floats, and "S_" repeats that type.
    signature = letter * len(values) if first.lanes == 1 else f"Dv{first.lanes}_{letter}" + "S_" * (len(values) - 1)
    return Value(call(f"_Z{len(name)}{name}{signature}", first.ir.type, *(value.ir for value in values)))


def _literal_type(value: float, integer: DType) -> DType:
    if isinstance(value, float):
        return DType.FLOAT32
    return DType.BOOL if isinstance(value, bool) else integer if abs(value) < 1 << 31 else DType.INT64


def unify(*args: Value | float, at_least: DType = DType.BOOL, lanes: int = 1) -> list[Value]:
    """Promote the arguments to one type and one number of lanes."""
    dtypes = [arg.dtype if isinstance(arg, Value) else _literal_type(arg, DType.INT32) for arg in args]
    dtype = promote([at_least, *dtypes])
    lanes = max(lanes, *(getattr(arg, "lanes", 1) for arg in args))
    return [arg.to(dtype).splat(lanes) if isinstance(arg, Value) else constant(arg, dtype, lanes) for arg in args]


@implements(*(f"to_{dtype}" for dtype in TYPES))
def _convert(op: str, source: Value | float) -> Value:
    dtype, x = DType(op.removeprefix("to_")), as_value(source)
    target, emit = vector_type(TYPES[dtype], x.lanes), builder()
    if dtype == x.dtype:
        return x
    if dtype == DType.BOOL:
        return x != 0
    if x.dtype == DType.BOOL:
        return Value(emit.select(x.ir, constant(1, dtype, x.lanes).ir, constant(0, dtype, x.lanes).ir))
    wider = dtype.bits > x.dtype.bits
    if dtype.is_float:
        convert = (emit.fpext if wider else emit.fptrunc) if x.is_float else emit.sitofp
    else:
        convert = emit.fptosi if x.is_float else emit.sext if wider else emit.trunc
    return Value(convert(x.ir, target))


@implements(*(f"to_{dtype}" for dtype in STORED_TYPES if dtype not in TYPES))
def _narrow(op: str, source: Value | float) -> Value:
    """Round or wrap to a type that exists only in memory, and return the result in that type's compute type."""
    dtype, x = DType(op.removeprefix("to_")), as_value(source)
    if dtype is DType.BFLOAT16:
        return (_rounded_to_bfloat16(x) & -0x10000).bits_as(DType.FLOAT32)
    return from_stored(to_stored(x, dtype), dtype)


def to_stored(value: Value, dtype: DType) -> ir.Value:
    """Convert to the form that `dtype` has in memory. Floats round to nearest even, and integers wrap."""
    emit, bits = builder(), vector_type(ir.IntType(dtype.bits), value.lanes)
    if dtype is DType.FLOAT16:
        return emit.bitcast(emit.fptrunc(_rounded_to_odd(value).ir, vector_type(ir.HalfType(), value.lanes)), bits)
    if dtype is DType.BFLOAT16:
        return emit.trunc(Value.apply("lshr", _rounded_to_bfloat16(value), 16).ir, bits)
    if dtype.bits < 32:
        return emit.trunc(value.to(dtype.compute_type).to(DType.INT32).ir, bits)
    return value.to(dtype).ir


def from_stored(stored: ir.Value, dtype: DType) -> Value:
    """Convert from the form that `dtype` has in memory to its compute type."""
    emit, lanes = builder(), getattr(stored.type, "count", 1)
    if dtype is DType.FLOAT16:
        half = emit.bitcast(stored, vector_type(ir.HalfType(), lanes))
        return Value(emit.fpext(half, vector_type(TYPES[DType.FLOAT32], lanes)))
    if dtype is DType.BFLOAT16:
        return (Value(emit.zext(stored, vector_type(I32, lanes))) << 16).bits_as(DType.FLOAT32)
    if dtype is DType.BOOL:
        return Value(emit.icmp_unsigned("!=", stored, stored.type(None)))
    if dtype.bits < 32:
        return Value((emit.sext if dtype.kind is Kind.SIGNED else emit.zext)(stored, vector_type(I32, lanes)))
    return Value(stored)


def _rounded_to_bfloat16(value: Value) -> Value:
    """Return an int32 whose high half is the nearest bfloat16, or the even one on a tie."""
    single = _rounded_to_odd(value)
    bits = single.bits_as(DType.INT32)
    # A NaN's mantissa could carry into its sign, or lie wholly in the low half.
    return where(single != single, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))  # type: ignore[no-any-return]


def _rounded_to_odd(value: Value) -> Value:
    """Convert to float32 with round-to-odd, so that a further conversion to 16 bits is correctly rounded."""
    narrow = value.to(DType.FLOAT32)
    if value.dtype != DType.FLOAT64:
        return narrow
    # If the conversion was inexact, undo any rounding away from zero, and set the lowest bit.
    odd = (narrow.bits_as(DType.INT32) - (abs(narrow) > abs(value))) | 1
    return where(abs(narrow - value) > 0, odd.bits_as(DType.FLOAT32), narrow)  # type: ignore[no-any-return]


@implements("add", "sub", "mul", "shl", "ashr", "lshr")
def _arithmetic(op: str, *args: Value | float) -> Value:
    x, y = unify(*args, at_least=DType.INT32)
    return Value(getattr(builder(), f"f{op}" if x.is_float else op)(x.ir, y.ir))


@implements("div")
def _divide(op: str, *args: Value | float) -> Value:
    x, y = unify(*args, at_least=DType.FLOAT32)
    return Value(builder().fdiv(x.ir, y.ir))


@implements("quotient")
def _quotient(op: str, *args: Value | int) -> Value:
    """Divide indices, which are never negative."""
    x, y = unify(*args)
    return Value(builder().udiv(x.ir, y.ir))


@implements("fmod")
def _fmod(op: str, *args: Value | float) -> Value:
    x, y = unify(*args, at_least=DType.INT32)
    if x.is_float:
        return builtin("fmod", x, y)
    # x86 traps on x % 0 and INT_MIN % -1. Replace those divisors with 1, so the result is 0.
    return Value(builder().srem(x.ir, where((y == 0) | (y == -1), 1, y).ir))


@implements("trunc_div")
def _truncating_divide(op: str, *args: Value | float) -> Any:
    """Divide, rounding towards zero. Integer divisors of 0 and -1 can trap on x86, so they give x * y: 0 and -x."""
    x, y = unify(*args, at_least=DType.INT32)
    if x.is_float:
        return builtin("trunc", x / y)
    special = (y == 0) | (y == -1)
    return where(special, x * y, Value(builder().sdiv(x.ir, where(special, 1, y).ir)))


@implements("and", "or", "xor")
def _bitwise(op: str, *args: Value | int) -> Value:
    x, y = unify(*args)
    return Value(getattr(builder(), op if op == "xor" else f"{op}_")(x.ir, y.ir))


@implements("not")
def _not(op: str, x: Value) -> Value:
    return Value(builder().xor(x.to(DType.BOOL).ir, constant(1, DType.BOOL, x.lanes).ir))


@implements(*_COMPARISONS)
def _compare(op: str, *args: Value | float) -> Value:
    x, y = unify(*args, at_least=DType.INT32)
    emit = builder()
    compare = emit.icmp_signed if not x.is_float else emit.fcmp_unordered if op == "ne" else emit.fcmp_ordered
    return Value(compare(_COMPARISONS[op], x.ir, y.ir))


@implements("where")
def _where(op: str, condition: Value | bool, *args: Value | float) -> Value:
    mask = as_value(condition).to(DType.BOOL)
    x, y = unify(*args, lanes=mask.lanes)
    return Value(builder().select(mask.splat(x.lanes).ir, x.ir, y.ir))


@implements("max", "min", "fmax")
def _extreme(op: str, *args: Value | float) -> Value:
    """Use a comparison and a select, since the built-ins drop NaN. Only "fmax" is allowed to drop it."""
    x, y = unify(*args)
    takes_y = x > y if op == "min" else x < y
    if x.is_float and op != "fmax" and not isinstance(y.ir, ir.Constant):
        takes_y |= y != y
    return _where(op, takes_y, y, x)


@implements("neg")
def _negate(op: str, x: Value) -> Value:
    return -0.0 - x if x.is_float else 0 - x


@implements("abs")
def _absolute(op: str, x: Value) -> Value:
    return builtin("fabs", x) if x.is_float else _where(op, x < 0, -x, x)

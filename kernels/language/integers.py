"""Wrapping integer arithmetic in lanes of any width. A `Value` widens int16, which halves what a register holds."""

from __future__ import annotations

from typing import Any, Self

from dpprims.kernels.language.functions import builder
from dpprims.kernels.language.llvm import ir
from dpprims.kernels.language.values import I32, Value, to_stored, vector_type
from dpprims.selector import DType
from dpprims.selector.expression import Symbol


class Integers(Symbol):
    """A vector that can be added, subtracted, and multiplied by a whole number, even one that is given as a float."""

    __slots__ = ("ir",)

    def __init__(self, vector: ir.Value) -> None:
        self.ir = vector

    @classmethod
    def of(cls, value: Value, dtype: DType) -> Integers:
        return cls(to_stored(value, dtype))

    @classmethod
    def apply(cls, op: str, *args: Any) -> Self:
        if op == "fma":
            return args[0] * args[1] + args[2]  # type: ignore[no-any-return]
        x, y = args
        if not isinstance(y, Integers):
            assert y == int(y), f"{y} is not a whole number"
            y = cls(x.ir.type([int(y)] * x.ir.type.count))
        return cls(getattr(builder(), op)(x.ir, y.ir))

    @property
    def words(self) -> Value:
        """The same bits as a vector of int32."""
        return Value(
            builder().bitcast(self.ir, vector_type(I32, self.ir.type.count * self.ir.type.element.width // 32))
        )

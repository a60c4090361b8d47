"""Keeps tuples out of the LLVM IR.

Views, indices and accumulators all travel in tuples, which numba packs and unpacks one instruction at a time. That
would be most of a kernel's IR. Here a tuple is a list of its items, and becomes code only if something uses it whole.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir


class _Tuple(ir.Value):  # type: ignore[misc]
    """A place in a block where the `insertvalue` instructions go if they are needed."""

    def __init__(self, block: ir.Block, llvm_type: ir.Type, items: list[ir.Value | None]) -> None:
        self.parent, self.type, self.items = block, llvm_type, items
        self._reference = self._code = ""

    def get_reference(self) -> str:
        if not self._reference:
            self._reference = "undef"
            for number, item in enumerate(self.items):
                if item is not None:
                    name = "%" + self.parent.scope.register("tuple", deduplicate=True)
                    operands = f"{self.type} {self._reference}, {item.type} {item.get_reference()}, {number}"
                    self._reference, self._code = name, f"{self._code}{name} = insertvalue {operands}\n"
        return self._reference

    def __str__(self) -> str:
        return self._code


def _single(index: int | Sequence[int]) -> int | None:
    return index if isinstance(index, int) else index[0] if len(index) == 1 else None


class TupleBuilder(ir.IRBuilder):  # type: ignore[misc]
    def insert_value(self, aggregate: Any, value: ir.Value, index: int | Sequence[int], name: str = "") -> ir.Value:
        is_empty = isinstance(aggregate, ir.Constant) and aggregate.constant is ir.Undefined
        if (number := _single(index)) is None or not (is_empty or type(aggregate) is _Tuple):
            return super().insert_value(aggregate, value, index, name)
        items = [None] * len(aggregate.type) if is_empty else aggregate.items.copy()
        items[number] = value
        result = _Tuple(self.block, aggregate.type, items)
        self._insert(result)
        return result

    def extract_value(self, aggregate: Any, index: int | Sequence[int], name: str = "") -> ir.Value:
        if type(aggregate) is _Tuple and (number := _single(index)) is not None and aggregate.items[number] is not None:
            return aggregate.items[number]
        return super().extract_value(aggregate, index, name)


def mark_used_tuples(function: ir.Function) -> None:
    """Call this before printing `function`. An instruction asks for its operands' names when it is first printed."""
    for block in function.blocks:
        for instruction in block.instructions:
            str(instruction)
    for block in function.blocks:
        block.instructions = [each for each in block.instructions if str(each)]

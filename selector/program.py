"""The elementwise program: the body of every elementwise kernel, and the epilogue of all the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpprims.selector.dtype import DType
from dpprims.selector.expression import Expr, walk
from dpprims.selector.tensor import Number, Tensor

Store = tuple[Tensor, Expr]  # a target, and the value that is written to it
# An operation and its earlier steps; or ("operand", n), ("take", n, offset's step), ("given", n), ("constant", text).
Instruction = tuple[Any, ...]


@dataclass(frozen=True)
class Program:
    """Straight-line code over numbered operands. It holds no size or slot, so it is part of a kernel's cache key."""

    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # an operand, and the step that is written to it
    results: tuple[int, ...]  # the steps handed back to the kernel
    compute_type: DType  # the floating type that it computes in, or int64 in a reduction of integers

    @property
    def interleaving(self) -> int:
        """How many vectors a CPU should work on at once: as many as its registers hold the values of."""
        return (
            1
            if len(self.instructions) > 48 or any(instruction[0] == "take" for instruction in self.instructions)
            else 4
        )


class Operands:
    """The operand list of one kernel, which grows as the kernel's programs are written."""

    def __init__(self, compute_type: DType = DType.FLOAT32) -> None:
        self.compute_type = compute_type
        self._numbers: dict[Tensor | Number, int] = {}

    def program(
        self, stores: Iterable[Store] = (), results: Sequence[Expr] = (), given: Sequence[Expr] = ()
    ) -> Program:
        """Code that writes `stores` and returns `results`, when the kernel supplies the values of `given`."""
        stores = tuple(stores)
        targets = [self._number(target) for target, _ in stores]
        supplied = {node: number for number, node in enumerate(given)}
        nodes = walk([*(value for _, value in stores), *results], supplied)
        number_of = {node: number for number, node in enumerate(nodes)}

        def instruction(node: Expr) -> Instruction:
            if node in supplied:
                return "given", supplied[node]
            if node.op in ("operand", "take"):
                return node.op, self._number(node.leaf), *(number_of[arg] for arg in node.args)
            if node.op == "constant":
                return "constant", node.leaf
            return node.op, *(number_of[arg] for arg in node.args)

        return Program(
            tuple(map(instruction, nodes)),
            tuple(zip(targets, (number_of[value] for _, value in stores), strict=True)),
            tuple(number_of[node] for node in results),
            self.compute_type,
        )

    @property
    def arguments(self) -> tuple[Tensor | Number, ...]:
        return tuple(
            replace(each, dtype=self.compute_type) if each.dtype == DType.WEAK_FLOAT else each for each in self._numbers
        )

    def _number(self, operand: Tensor | Number) -> int:
        return self._numbers.setdefault(operand, len(self._numbers))

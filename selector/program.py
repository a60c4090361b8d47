"""The elementwise program: the body of every elementwise kernel, and the epilogue of all the others."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dpprims.selector.dtype import DType
from dpprims.selector.expression import Expr, walk
from dpprims.selector.tensor import Number, Tensor

Store = tuple[Tensor, Expr]  # a target, and the value that is written to it
MAX_INTERLEAVED = 48  # instructions; a longer program has too many live values for several vectors to fit in registers
INTERLEAVING = 4  # A CPU needs this many independent vectors in flight to hide arithmetic latency.


class Instruction(NamedTuple):
    """One value of a program. `op` is an operation, or "operand", "take", "given" or "constant"."""

    op: str
    args: tuple[int, ...] = ()  # the earlier instructions that it uses; for a "take", the offset
    number: int = 0  # which operand it loads, or which of the kernel's given values it is
    literal: str = ""  # the text of a constant


class Write(NamedTuple):
    operand: int
    instruction: int


@dataclass(frozen=True)
class Program:
    """Straight-line code over numbered operands. It is part of a kernel's cache key, so it holds no size or slot."""

    instructions: tuple[Instruction, ...]
    stores: tuple[Write, ...]
    results: tuple[int, ...]  # the instructions whose values are returned to the kernel
    compute_type: DType  # the floating type that it computes in, or int64 in a reduction of integers

    @property
    def gathers(self) -> bool:
        return any(each.op == "take" for each in self.instructions)

    @property
    def loaded_operands(self) -> set[int]:
        """The operands that it loads at the loop's own index."""
        return {each.number for each in self.instructions if each.op == "operand"}

    @property
    def interleaving(self) -> int:
        """The unroll factor: the number of vectors that a CPU should work on at once."""
        return 1 if len(self.instructions) > MAX_INTERLEAVED or self.gathers else INTERLEAVING


def _given_first(roots: Sequence[Expr], given: Container[Expr]) -> list[Expr]:
    """Order each sum's terms so that `residual + y` and `y + residual` are one program, and so one kernel."""
    new, derived = dict[Expr, Expr](), set[Expr]()
    for node in walk(roots, given):
        args = () if node in given else node.args
        if node.op == "add":
            args = tuple(sorted(args, key=lambda arg: arg not in derived))
        if node in given or not derived.isdisjoint(args):
            derived.add(node)
        new[node] = Expr(node.op, tuple(map(new.__getitem__, args)), node.leaf) if args and node in derived else node
    return [new[root] for root in roots]


class Operands:
    """The operand list of one kernel, which grows as the kernel's programs are written."""

    def __init__(self, compute_type: DType = DType.FLOAT32) -> None:
        self.compute_type = compute_type
        self._numbers: dict[Tensor | Number, int] = {}

    def program(
        self, stores: Iterable[Store] = (), results: Sequence[Expr] = (), given: Sequence[Expr] = ()
    ) -> Program:
        """Return code that does `stores` and returns `results`. The kernel supplies the values of `given`."""
        stores = tuple(stores)
        targets = [self._number(target) for target, _ in stores]
        supplied = {node: number for number, node in enumerate(given)}
        roots = [*(value for _, value in stores), *results]
        roots = _given_first(roots, supplied) if supplied else roots
        nodes = walk(roots, supplied)
        number_of = {node: number for number, node in enumerate(nodes)}

        def instruction(node: Expr) -> Instruction:
            if node in supplied:
                return Instruction("given", number=supplied[node])
            if node.op == "constant":
                return Instruction("constant", literal=node.leaf)
            args = tuple(number_of[arg] for arg in node.args)
            return Instruction(node.op, args, self._number(node.leaf) if node.op in ("operand", "take") else 0)

        return Program(
            tuple(map(instruction, nodes)),
            tuple(map(Write, targets, (number_of[node] for node in roots))),
            tuple(number_of[node] for node in roots[len(stores) :]),
            self.compute_type,
        )

    @property
    def arguments(self) -> tuple[Tensor | Number, ...]:
        return tuple(
            replace(each, dtype=self.compute_type) if each.dtype == DType.WEAK_FLOAT else each for each in self._numbers
        )

    def _number(self, operand: Tensor | Number) -> int:
        return self._numbers.setdefault(operand, len(self._numbers))

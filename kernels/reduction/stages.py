"""Cuts a loop into stages: one pass over a group's elements for each level of reductions, then one for the stores."""

from dataclasses import dataclass

from dpprims.selector import Loop, Number, Operands, Program, Tensor
from dpprims.selector.expression import REDUCTIONS, Expr, frontier, walk
from dpprims.selector.program import Store


@dataclass(frozen=True)
class Stage:
    invariants: Program  # from the earlier totals to the values that hold for the whole group
    program: Program  # from those values to one element's terms, or its stores
    ops: tuple[str, ...]  # how each term is combined; none in the stage that stores
    earlier: int  # the number of totals before this stage
    sampled: bool
    lanes: int
    streamed: int = -1


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    finish: Program  # from all the totals to the stores that are made once a group
    totals: int


def levels(loop: Loop) -> list[list[Expr]]:
    """The reductions, grouped so that each group needs only earlier ones and takes one pass."""
    depth: dict[Expr, int] = {}
    passes: dict[tuple[int, bool], list[Expr]] = {}
    for node in walk(loop.values):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        if node.op in REDUCTIONS:
            passes.setdefault((depth[node], node.op == "estimate"), []).append(node)
    return [passes[key] for key in sorted(passes)]


def split_stores(loop: Loop) -> tuple[list[Store], list[Store]]:
    """Those made for each element, and those made once a group."""
    each = [store for store in loop.stores if _varies(store[0], loop)]
    return each, [store for store in loop.stores if not _varies(store[0], loop)]


def _varies(tensor: Tensor, loop: Loop) -> bool:
    return any(tensor.strides[axis] for axis in loop.reduced)


def schedule(loop: Loop, lanes: int = 1, streamed: bool = False) -> tuple[Schedule, tuple[Tensor | Number, ...]]:
    """`streamed` asks for the first of the stores for each element to bypass the caches."""
    steady: set[Expr] = set()
    for node in walk(loop.values):
        varies = _varies(node.leaf, loop) if isinstance(node.leaf, Tensor) else not steady.issuperset(node.args)
        if node.op in REDUCTIONS or not varies:
            steady.add(node)
    operands, stages, totals = Operands(loop.real), [], list[Expr]()

    def add_stage(reductions: list[Expr], stores: list[Store]) -> None:
        terms = [node.args[0] for node in reductions]
        invariants = frontier(terms + [value for _, value in stores], steady)
        program = operands.program(stores, terms, invariants)
        stages.append(
            Stage(
                operands.program(results=invariants, given=totals),
                program,
                tuple(REDUCTIONS[node.op] for node in reductions),
                len(totals),
                any(node.op == "estimate" for node in reductions),
                lanes,
                program.stores[0][0] if stores and streamed else -1,
            )
        )
        totals.extend(reductions)

    for level in levels(loop):
        add_stage(level, [])
    each, once = split_stores(loop)
    if each:
        add_stage([], each)
    return Schedule(tuple(stages), operands.program(once, given=totals), len(totals)), operands.arguments

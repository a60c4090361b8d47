"""Cuts a loop into stages: one pass over a group's elements for each level of reductions, then one for the stores."""

from dataclasses import dataclass
from typing import NamedTuple

from dpprims.selector import DType, Loop, Number, Operands, Program, Tensor
from dpprims.selector.expression import REDUCTIONS, Expr, frontier, lift, substitute, tensors_in, walk
from dpprims.selector.program import Store
from dpprims.selector.tensor import NO_SLOT

FLOAT32_SUMS = frozenset({DType.FLOAT32})  # the accumulator types of a variant that keeps its totals in float32 memory


@dataclass(frozen=True)
class Stage:
    invariants: Program  # from the earlier totals to the values that hold for the whole group
    program: Program  # from those values to one element's terms, or its stores
    ops: tuple[str, ...]  # how each term is combined; none in the stage that stores
    earlier: int  # the number of totals before this stage
    sampled: bool
    lanes: int
    streamed: int = -1

    @property
    def times(self) -> int:
        return self.program.interleaving if self.lanes > 1 else 1


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    finish: Program  # from all the totals to the stores that are made once a group
    totals: int


def levels(loop: Loop) -> list[list[Expr]]:
    """The reductions, grouped so that each group needs only earlier ones and takes one pass.

    Each comes as late as it can, so that one that needs no other does not get a pass to itself.
    """
    nodes, followers = walk(loop.values), dict[Expr, int]()
    for node in reversed(nodes):
        for arg in node.args:
            followers[arg] = max(followers.get(arg, 0), followers.get(node, 0) + (node.op in REDUCTIONS))
    passes: dict[tuple[int, bool], list[Expr]] = {}
    for node in nodes:
        if node.op in REDUCTIONS:
            passes.setdefault((-followers.get(node, 0), node.op == "sample_mean"), []).append(node)
    return [passes[key] for key in sorted(passes)]


class SplitStores(NamedTuple):
    per_element: list[Store]
    per_segment: list[Store]


def split_stores(loop: Loop) -> SplitStores:
    """Separate the stores that are made for each element from those that are made once a segment."""
    return SplitStores(
        [(target, value) for target, value in loop.stores if _varies(target, loop)],
        [(target, value) for target, value in loop.stores if not _varies(target, loop)],
    )


def _varies(tensor: Tensor, loop: Loop) -> bool:
    return any(tensor.strides[axis] for axis in loop.reduced)


def _exponentials_kept(
    passes: list[list[Expr]], each: list[Store], steady: set[Expr]
) -> tuple[list[Store], list[Store]]:
    """A store for the last reduction to make on its way, and the stores that then remain.

    Softmax sums exponentials and then scales them. They wait in the result, unless their input, which may be that
    same memory, is read again.
    """
    terms = [node.args[0] for level in passes[-1:] for node in level if node.args[0].op == "exp_of_negative"]
    if len(each) != 1 or not terms or each[0][0].dtype != DType.FLOAT32:
        return [], each
    ((target, value),) = each
    needed, inputs = (
        walk([value], steady | {terms[0]}),
        {tensor.slot for tensor in (target, *tensors_in(terms[:1]))} - {NO_SLOT},
    )
    rereads = any(isinstance(node.leaf, Tensor) and node.leaf.slot in inputs for node in needed if node not in steady)
    if rereads or terms[0] not in set(needed):
        return [], each
    kept = substitute(value, {node: node for node in steady} | {terms[0]: lift(target)})
    return [(target, terms[0])], [] if value is terms[0] else [(target, kept)]


def steady_nodes(loop: Loop) -> set[Expr]:
    """Those that have one value for a whole group."""
    steady: set[Expr] = set()
    for node in walk(loop.values):
        varies = (isinstance(node.leaf, Tensor) and _varies(node.leaf, loop)) or not steady.issuperset(node.args)
        if node.op in REDUCTIONS or not varies:
            steady.add(node)
    return steady


def schedule(
    loop: Loop, lanes: int = 1, streamed: bool = False, parks: bool = True
) -> tuple[Schedule, tuple[Tensor | Number, ...]]:
    """`streamed` asks for the first of the stores for each element to bypass the caches.

    If it `parks`, exponentials wait in the result. A GPU works them out again faster than it stores them.
    """
    steady = steady_nodes(loop)
    operands, stages, totals = Operands(loop.compute_type), [], list[Expr]()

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
                any(node.op == "sample_mean" for node in reductions),
                lanes,
                program.stores[0][0] if stores and streamed else -1,
            )
        )
        totals.extend(reductions)

    passes, (each, once) = levels(loop), split_stores(loop)
    early, each = _exponentials_kept(passes, each, steady) if parks else ([], each)
    streamed = streamed and not early
    for level in passes:
        add_stage(level, early if level is passes[-1] else [])
    if each:
        add_stage([], each)
    return Schedule(tuple(stages), operands.program(once, given=totals), len(totals)), operands.arguments

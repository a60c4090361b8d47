"""Cuts a loop into stages: one pass over a segment for each level of reductions, and then one for the stores.

A segment is the elements that reduce to one output. Softmax, for example, takes the maximum of a row, then sums the
exponentials, and then stores the quotients.
"""

from dataclasses import dataclass
from typing import NamedTuple

from dpprims.selector import DType, Loop, Number, Operands, Program, Tensor
from dpprims.selector.expression import REDUCTIONS, Expr, frontier, lift, substitute, tensors_in, walk
from dpprims.selector.program import Store
from dpprims.selector.tensor import NO_SLOT

FLOAT32_SUMS = frozenset({DType.FLOAT32})  # the accumulator types of a variant that keeps its totals in float32 memory


@dataclass(frozen=True)
class Stage:
    """One pass over the elements of a segment. The results of its reductions are called totals."""

    invariants: Program  # computes the loop-invariant values from the earlier totals
    program: Program  # computes one element's terms, or does its stores, from the invariants
    ops: tuple[str, ...]  # the operation that combines each term; empty in the stage that only stores
    earlier: int  # the number of totals that the stages before this one produce
    sampled: bool  # whether it passes over only a sample of the segment
    lanes: int
    accumulator_type: DType
    streamed: int | None = None  # the operand that is written with non-temporal stores

    @property
    def unroll(self) -> int:
        """The number of vectors to work on at once."""
        return self.program.interleaving if self.lanes > 1 else 1


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    finish: Program  # does the stores that are made once per segment, from all the totals
    totals: int  # the number of totals in all the stages


def levels(loop: Loop) -> list[list[Expr]]:
    """Sort the reductions into levels, each of which takes one pass and needs only the results of earlier levels.

    Each reduction is scheduled as late as possible, so that independent ones share a pass.
    """
    # For each node, count the reductions on the longest path from it to a store.
    nodes, followers = loop.nodes, dict[Expr, int]()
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
    """Separate the stores that are made for each element from those that are made once per segment."""
    return SplitStores(
        [(target, value) for target, value in loop.stores if _varies(target, loop)],
        [(target, value) for target, value in loop.stores if not _varies(target, loop)],
    )


def _varies(tensor: Tensor, loop: Loop) -> bool:
    return any(tensor.strides[axis] for axis in loop.reduced)


def _with_cached_exponentials(
    passes: list[list[Expr]], stores: list[Store], invariant: set[Expr]
) -> tuple[list[Store], list[Store]]:
    """Return the stores to make during the last reducing pass, and the per-element stores that then remain.

    Softmax sums exponentials and then scales them. They are cached in the result rather than computed twice, unless
    their input, which may be that same memory, is read again.
    """
    last_level = passes[-1] if passes else []
    exponential = next((node.args[0] for node in last_level if node.args[0].op == "exp_of_negative"), None)
    if len(stores) != 1 or exponential is None:
        return [], stores
    ((target, value),) = stores
    needed = walk([value], invariant | {exponential})
    slots = {tensor.slot for tensor in (target, *tensors_in([exponential]))} - {NO_SLOT}
    rereads = any(isinstance(node.leaf, Tensor) and node.leaf.slot in slots for node in needed if node not in invariant)
    if target.dtype != DType.FLOAT32 or rereads or exponential not in set(needed):
        return [], stores
    from_cache = substitute(value, {node: node for node in invariant} | {exponential: lift(target)})
    return [(target, exponential)], [] if value is exponential else [(target, from_cache)]


def invariant_nodes(loop: Loop) -> set[Expr]:
    """Return the nodes that are loop-invariant: they have one value for a whole segment."""
    invariant: set[Expr] = set()
    for node in loop.nodes:
        varies = (isinstance(node.leaf, Tensor) and _varies(node.leaf, loop)) or not invariant.issuperset(node.args)
        if node.op in REDUCTIONS or not varies:
            invariant.add(node)
    return invariant


def schedule(
    loop: Loop, lanes: int = 1, streamed: bool = False, caches_exponentials: bool = True
) -> tuple[Schedule, tuple[Tensor | Number, ...]]:
    """Return the stages of `loop`, and the operands of their programs.

    If `streamed`, the first per-element store is non-temporal. A GPU turns `caches_exponentials` off, as it recomputes
    them faster than it stores and loads them.
    """
    invariant = invariant_nodes(loop)
    operands, stages, totals = Operands(loop.compute_type), [], list[Expr]()

    def add_stage(reductions: list[Expr], stores: list[Store]) -> None:
        terms = [node.args[0] for node in reductions]
        invariants = frontier(terms + [value for _, value in stores], invariant)
        program = operands.program(stores, terms, invariants)
        stages.append(
            Stage(
                invariants=operands.program(results=invariants, given=totals),
                program=program,
                ops=tuple(REDUCTIONS[node.op] for node in reductions),
                earlier=len(totals),
                sampled=any(node.op == "sample_mean" for node in reductions),
                lanes=lanes,
                accumulator_type=loop.accumulator_type,
                streamed=program.stores[0].operand if stores and streamed else None,
            )
        )
        totals.extend(reductions)

    passes, (per_element, per_segment) = levels(loop), split_stores(loop)
    cache_stores, per_element = (
        _with_cached_exponentials(passes, per_element, invariant) if caches_exponentials else ([], per_element)
    )
    streamed = streamed and not cache_stores
    for level in passes:
        add_stage(level, cache_stores if level is passes[-1] else [])
    if per_element:
        add_stage([], per_element)
    return Schedule(tuple(stages), operands.program(per_segment, given=totals), len(totals)), operands.arguments

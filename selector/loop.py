"""`Loop` and `Product`: stores of expressions over an index space. They say what a call computes, but not how."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from dpprims.selector.dtype import DType, promote
from dpprims.selector.expression import (
    REDUCTIONS,
    SUM,
    Expr,
    lift,
    reduce_int32_sum,
    reduce_sum,
    substitute,
    tensors_in,
    walk,
)
from dpprims.selector.program import Operands, Program, Store
from dpprims.selector.sizes import always_equal, always_guarded, hint
from dpprims.selector.tensor import LAYOUTS, NO_SLOT, Number, Shape, Tensor
from dpprims.selector.work import Work, are_8_bit

Factor = Tensor | Expr  # of a matrix product


@dataclass(frozen=True, eq=False)
class Loop(Work):
    """For each index of `shape`, write the stores. Reductions in them run over the `reduced` axes.

    Every tensor is broadcast to `shape`. The elements that reduce to one output are a *segment*. A target
    that does not vary along the reduced axes is written once per segment.

    `compute_type` is the type of the floating arithmetic. By default it is inferred from the operands. Loops that are
    derived from this one inherit it, even if they no longer read those operands.
    """

    shape: Shape
    stores: tuple[Store, ...]
    reduced: Shape = ()
    compute_type: DType = DType.WEAK_FLOAT

    accepts_prologue: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not all(always_equal(tensor.shape, self.shape) for tensor in self.tensors):
            stores = restride(self.stores, lambda tensor: tensor.broadcast_to(self.shape))
            object.__setattr__(self, "stores", stores)
            # These cached properties describe the stores as they were before broadcasting.
            del vars(self)["nodes"], vars(self)["sources"]
        if self.compute_type == DType.WEAK_FLOAT:
            object.__setattr__(self, "compute_type", self._default_compute_type())

    def _default_compute_type(self) -> DType:
        """Return int64 for a reduction of integers, to keep it exact. Otherwise return float32, or a wider float."""
        widest = promote(tensor.dtype for tensor in self.tensors)
        if not widest.is_float and self.reductions and not self.is_integer:
            return DType.INT64
        return promote([DType.FLOAT32, widest])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kept(self) -> Shape:
        """The axes that are not reduced."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.reduced)

    @property
    def segment_shape(self) -> Shape:
        """The shape of a tensor with one element for each segment: 1 along the reduced axes."""
        return tuple(1 if axis in self.reduced else size for axis, size in enumerate(self.shape))

    @property
    def values(self) -> list[Expr]:
        return [value for _, value in self.stores]

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every node of the stored expressions, arguments first."""
        return walk(self.values)

    @property
    def reductions(self) -> list[Expr]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @cached_property
    def reduces(self) -> bool:
        return bool(self.reduced or self.reductions)

    @property
    def is_elementwise(self) -> bool:
        return not self.reduces

    @property
    def gathers(self) -> bool:
        return any(node.op == "take" for node in self.nodes)

    @property
    def targets(self) -> list[Tensor]:
        return [target for target, _ in self.stores]

    @cached_property
    def sources(self) -> list[Tensor]:
        return [node.leaf for node in self.nodes if isinstance(node.leaf, Tensor)]

    @property
    def tensors(self) -> list[Tensor]:
        return self.targets + self.sources

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def is_integer(self) -> bool:
        return any(node.op == "reduce_int32_sum" for node in self.nodes)

    @property
    def accumulator_type(self) -> DType:
        return DType.INT32 if self.is_integer else self.compute_type

    @property
    def main_sources(self) -> list[Tensor]:
        """A reduction may make several passes over its sources, and may keep values in its target in between."""
        return self.sources if self.reduces else []

    @property
    def epilogue(self) -> Loop:
        return self

    def with_stores(self, stores: Iterable[Store]) -> Self:
        return replace(self, stores=tuple(stores))

    def preferred_order(self, result: Tensor, operands: Sequence[Tensor]) -> Shape:
        """Keep an elementwise result channels-last (byxf) if an operand of its shape is, as after a convolution."""
        if self.is_elementwise and any(
            hint(x.shape) == hint(result.shape) and x.layouts == ("byxf",) for x in operands
        ):
            return LAYOUTS["byxf"]
        return result.order

    @property
    def lead(self) -> Tensor:
        """The tensor whose memory order the loop should follow: the largest in memory, or the first on a tie."""
        return _largest(self.tensors)

    def sizes(self, axes: Iterable[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def viewed(self, view: Callable[[Tensor], Tensor], reduced: Iterable[int] = ()) -> Loop:
        """Return the same stores with `view` applied to every tensor."""
        return Loop(view(self.lead).shape, restride(self.stores, view), tuple(reduced), self.compute_type)

    def replaced(self, replacements: Mapping[Expr, Expr]) -> Loop:
        """Return a plain loop with `replacements` made in every store."""
        stores = tuple((target, substitute(value, replacements)) for target, value in self.stores)
        return Loop(self.shape, stores, self.reduced, self.compute_type)

    def merged(self, runs: Sequence[Sequence[int]], reduced: Iterable[int] = ()) -> Loop | None:
        """Return the loop with each run of axes merged into one, or None if some tensor's strides forbid it."""
        views = {tensor: view for tensor in self.tensors if (view := tensor.merged(runs))}
        return self.viewed(views.__getitem__, reduced) if views.keys() == set(self.tensors) else None

    @cached_property
    @always_guarded
    def collapsed(self) -> Loop:
        """The same work on the fewest axes: the kept ones and then the reduced ones, in the memory order of `lead`."""
        kept, reduced = self._runs(self.kept), self._runs(self.reduced) if self.reduces else []
        loop = self.merged(kept + reduced, range(len(kept), len(kept) + len(reduced)))
        assert loop is not None
        return loop

    def _runs(self, axes: Shape) -> list[list[int]]:
        """Sort `axes` into the memory order of `lead`, and cut them into runs that every tensor can merge."""
        runs: list[list[int]] = [[]]
        # The largest stride comes first, but broadcast axes (stride 0) come before all others.
        for axis in sorted(axes, key=lambda axis: -abs(hint(self.lead.strides[axis])) or -math.inf):
            if all(tensor.merged([[*runs[-1], axis]]) for tensor in self.tensors):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs

    def as_program(self, given: Sequence[Expr] = ()) -> tuple[Program, tuple[Tensor | Number, ...]]:
        """Return the stores of a loop without reductions as one program, and that program's operands."""
        operands = Operands(self.compute_type)
        return operands.program(self.stores, given=given), operands.arguments


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Loop):
    """A loop whose one reduction is the matrix product `dot(a, b)`; the stores around that are its epilogue.

    `a` varies along `rows` and `b` along `columns`. The other kept axes are batch axes. A factor may be an elementwise
    expression, such as a dequantisation, which the kernels compute as they read it.
    """

    a: Factor
    b: Factor
    rows: Shape
    columns: Shape

    accepts_prologue: ClassVar[bool] = False
    is_worth_tuning: ClassVar[bool] = True

    @property
    def main_sources(self) -> list[Tensor]:
        return tensors_in(self.reductions)

    @property
    def is_elementwise(self) -> bool:
        return False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "a", self._broadcast(self.a))
        object.__setattr__(self, "b", self._broadcast(self.b))

    def _broadcast(self, factor: Factor) -> Factor:
        """Broadcast a factor to the loop's shape. An expression that only loads a float tensor becomes that tensor."""
        if isinstance(factor, Tensor):
            return factor.broadcast_to(self.shape)
        if not tensors_in([factor]) or any(node.op in REDUCTIONS for node in walk([factor])):
            raise ValueError("a factor of a product must read a tensor, and must not hold a reduction")
        if factor.op == "operand" and factor.leaf.dtype.is_float:
            return self._broadcast(factor.leaf)
        return substitute(factor, {}, lambda tensor: tensor.broadcast_to(self.shape))

    @classmethod
    def of(
        cls, shape: Shape, epilogue: Iterable[Store], reduced: Shape, a: Factor, b: Factor, rows: Shape, columns: Shape
    ) -> Product:
        """Make a product from the stores of its epilogue, in which `SUM` stands for the product."""
        stores = tuple((target, substitute(value, {SUM: dot(a, b)})) for target, value in epilogue)
        return cls(shape, stores, reduced, a=a, b=b, rows=rows, columns=columns)


def _largest(tensors: Iterable[Tensor]) -> Tensor:
    return max(tensors, key=lambda tensor: hint(tensor.distinct) * (tensor.slot != NO_SLOT))


def lead_of(factor: Factor) -> Tensor:
    """Return the largest tensor that a factor reads, whose layout decides how it is best read."""
    return _largest(tensors_in([lift(factor)]))


def dot(a: Factor, b: Factor) -> Expr:
    return (reduce_int32_sum if are_8_bit(a, b) else reduce_sum)(lift(a) * lift(b))  # type: ignore[no-any-return]


def restride(stores: Iterable[Store], view: Callable[[Tensor], Tensor]) -> tuple[Store, ...]:
    """Return `stores` with `view` applied to every tensor that they read or write."""
    return tuple((view(target), substitute(value, {}, view)) for target, value in stores)

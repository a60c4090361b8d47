"""What a call computes, said without any word on how: stores of expressions over an index space."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dpprims.selector.dtype import DType
from dpprims.selector.expression import REDUCTIONS, SUM, Expr, lift, reduce_sum, substitute, tensors_in, walk
from dpprims.selector.program import Operands, Program, Store
from dpprims.selector.tensor import NO_SLOT, Number, Shape, Tensor


@dataclass(frozen=True, eq=False)
class Loop:
    """For each index of `shape`, write the stores. Reductions in them run over the `reduced` axes.

    Every tensor is broadcast to `shape`. A target that does not vary along the reduced axes is written once a group.
    """

    shape: Shape
    stores: tuple[Store, ...]
    reduced: Shape = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "stores", restride(self.stores, lambda tensor: tensor.broadcast_to(self.shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kept(self) -> Shape:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.reduced)

    @property
    def group_shape(self) -> Shape:
        """Of what there is one of for each group: 1 along the reduced axes."""
        return tuple(1 if axis in self.reduced else size for axis, size in enumerate(self.shape))

    @property
    def values(self) -> list[Expr]:
        return [value for _, value in self.stores]

    @property
    def reduces(self) -> bool:
        return bool(self.reduced) or any(node.op in REDUCTIONS for node in walk(self.values))

    @property
    def gathers(self) -> bool:
        return any(node.op == "take" for node in walk(self.values))

    @property
    def targets(self) -> list[Tensor]:
        return [target for target, _ in self.stores]

    @cached_property
    def sources(self) -> list[Tensor]:
        return tensors_in(self.values)

    @property
    def tensors(self) -> list[Tensor]:
        return self.targets + self.sources

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def compute_type(self) -> DType:
        """The type that it computes in. Reductions of nothing but integers are exact."""
        dtypes = {tensor.dtype for tensor in self.tensors}
        return (
            DType.FLOAT64
            if DType.FLOAT64 in dtypes
            else DType.INT64
            if not any(dtype.is_float for dtype in dtypes) and self.reduces
            else DType.FLOAT32
        )

    @property
    def lead(self) -> Tensor:
        """The tensor whose memory order the axes should follow: the first of the largest."""
        return max(self.tensors, key=lambda tensor: tensor.distinct * (tensor.slot != NO_SLOT))

    def sizes(self, axes: Iterable[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def viewed(self, view: Callable[[Tensor], Tensor], reduced: Iterable[int] = ()) -> Loop:
        """The same stores with every tensor seen through `view`."""
        return Loop(view(self.lead).shape, restride(self.stores, view), tuple(reduced))

    def replaced(self, replacements: Mapping[Expr, Expr]) -> Loop:
        stores = tuple((target, substitute(value, replacements)) for target, value in self.stores)
        return Loop(self.shape, stores, self.reduced)

    def merged(self, groups: Sequence[Sequence[int]], reduced: Iterable[int] = ()) -> Loop | None:
        """One axis for each group of axes, if every tensor allows that."""
        views = {tensor: view for tensor in self.tensors if (view := tensor.merged(groups))}
        return self.viewed(views.__getitem__, reduced) if views.keys() == set(self.tensors) else None

    @cached_property
    def collapsed(self) -> Loop:
        """The same work on the fewest axes: the kept ones, then the reduced, each in the lead's memory order."""
        kept, reduced = self._runs(self.kept), self._runs(self.reduced) if self.reduces else []
        loop = self.merged(kept + reduced, range(len(kept), len(kept) + len(reduced)))
        assert loop is not None
        return loop

    def _runs(self, axes: Shape) -> list[list[int]]:
        runs: list[list[int]] = [[]]
        for axis in sorted(axes, key=lambda axis: -abs(self.lead.strides[axis]) or -math.inf):
            if all(tensor.merged([[*runs[-1], axis]]) for tensor in self.tensors):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs

    def as_program(self, given: Sequence[Expr] = ()) -> tuple[Program, tuple[Tensor | Number, ...]]:
        """The stores as one program, and its operands. For a loop that reduces nothing."""
        operands = Operands(self.compute_type)
        return operands.program(self.stores, given=given), operands.arguments


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Loop):
    """A loop whose one reduction is the matrix product `dot(a, b)`; the stores around that are its epilogue.

    `a` varies along `rows` and `b` along `columns`. The other kept axes are batch axes.
    """

    a: Tensor
    b: Tensor
    rows: Shape
    columns: Shape

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "a", self.a.broadcast_to(self.shape))
        object.__setattr__(self, "b", self.b.broadcast_to(self.shape))

    @classmethod
    def of(
        cls, shape: Shape, epilogue: Iterable[Store], reduced: Shape, a: Tensor, b: Tensor, rows: Shape, columns: Shape
    ) -> Product:
        """From stores in which `SUM` stands for the product."""
        stores = tuple((target, substitute(value, {SUM: dot(a, b)})) for target, value in epilogue)
        return cls(shape, stores, reduced, a=a, b=b, rows=rows, columns=columns)


def dot(a: Tensor, b: Tensor) -> Expr:
    return reduce_sum(lift(a) * lift(b))  # type: ignore[no-any-return]


def restride(stores: Iterable[Store], view: Callable[[Tensor], Tensor]) -> tuple[Store, ...]:
    return tuple((view(target), substitute(value, {}, view)) for target, value in stores)

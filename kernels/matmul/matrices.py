"""A product's factors and result as matrices: viewed where their strides allow it, and copied where they do not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dpprims.kernels import elementwise
from dpprims.selector import DType, Loop, Number, Planner, Product, Program, Shape, Tensor
from dpprims.selector.expression import SUM, lift, substitute, tensors_in
from dpprims.selector.loop import Factor, dot, lead_of
from dpprims.selector.sizes import hint

MULTIPLY_ADDS_PER_BYTE = 16  # this many cost a core about as much as moving one byte
MIN_ROWS_TO_EXCHANGE = 32  # after `oriented` swaps the factors, fewer would not fill a register tile's columns


def _in_memory_order(tensor: Tensor, axes: Shape) -> Shape:
    return tuple(sorted(axes, key=lambda axis: -abs(hint(tensor.strides[axis]))))


def mergeable_runs(axes: Shape, tensors: Sequence[Tensor]) -> tuple[Shape, ...]:
    """Group `axes` into runs: the longest suffix that all `tensors` can merge, and each earlier axis by itself."""
    first = next(n for n in itertools.count() if all(tensor.merged([axes[n:]]) for tensor in tensors))
    return *((axis,) for axis in axes[:first]), axes[first:]


@dataclass(frozen=True)
class Axes:
    """The product's axes in four classes, each in the order that lets its largest operand stay where it is.

    Each inner tuple is merged into one axis. Rows and depth may keep several axes, as a convolution's windows must.
    """

    batch: tuple[Shape, ...]
    rows: tuple[Shape, ...]
    columns: Shape
    depth: tuple[Shape, ...]

    @classmethod
    def of(cls, product: Product) -> Axes:
        a, b, result = lead_of(product.a), lead_of(product.b), product.targets[0]

        def largest(*tensors: Tensor) -> Tensor:
            return max(tensors, key=lambda tensor: (tensor.packed, hint(tensor.distinct)))

        return cls(
            tuple((axis,) for axis in product.kept if axis not in product.rows + product.columns),
            (_in_memory_order(largest(result, a), product.rows),),
            _in_memory_order(largest(b, result), product.columns),
            (_in_memory_order(largest(b, a), product.reduced),),
        )

    @property
    def of_a(self) -> tuple[Shape, ...]:
        return *self.batch, *self.rows, *self.depth

    @property
    def of_b(self) -> tuple[Shape, ...]:
        return *self.batch, sum(self.depth, ()), self.columns

    @property
    def of_result(self) -> tuple[Shape, ...]:
        return *self.batch, *self.rows, self.columns


class Sizes(NamedTuple):
    """M, N and K."""

    height: int
    width: int
    depth: int

    @classmethod
    def of(cls, product: Product) -> Sizes:
        return cls(*(math.prod(product.sizes(axes)) for axes in (product.rows, product.columns, product.reduced)))


def cost_in_bytes(product: Product) -> int:
    """Return the product's work as an equivalent number of bytes moved, which is the unit that `core_each` takes."""
    return product.size // MULTIPLY_ADDS_PER_BYTE + product.nbytes


def is_constant(factor: Factor) -> bool:
    """Whether `factor` is a tensor that never changes, so that it is packed only once."""
    return isinstance(factor, Tensor) and factor.packed


def has_unit_stride(matrix: Tensor, axis: int) -> bool:
    return matrix.strides[axis] == 1 or matrix.shape[axis] == 1


def is_streamed(tensor: Tensor, loop: Loop) -> bool:
    """Whether `tensor` has a separate element for each index of `loop`. Vector code needs such tensors contiguous."""
    return tensor.distinct == loop.size and tensor.dtype != DType.POSITION


def in_memory(factor: Factor, axes: Sequence[Shape], planner: Planner) -> Tensor:
    """Return `factor` as a tensor. An expression is first computed into scratch, laid out in the order of `axes`."""
    if isinstance(factor, Tensor):
        return factor
    planner.note("computes a factor before the product")
    tensors, order = tensors_in([factor]), list(itertools.chain(*axes))
    whole = tensors[0].shape
    shape = tuple(
        size if any(each.strides[axis] for each in tensors) else min(size, 1) for axis, size in enumerate(whole)
    )
    dense = planner.scratch(shape, order=[*(axis for axis in range(len(shape)) if axis not in order), *order])
    value = substitute(factor, {}, lambda tensor: tensor.view(shape, tensor.strides))
    planner.include(Loop(shape, ((dense, value),)), elementwise.VARIANTS)
    return dense.broadcast_to(whole)


def as_matrix(factor: Factor, axes: Sequence[Shape], planner: Planner, suits: Callable[[Tensor], bool]) -> Tensor:
    """Return `factor` with each tuple of `axes` merged into one axis.

    The result is a view if one exists and `suits` accepts it, and otherwise a dense float32 copy.
    """
    tensor = in_memory(factor, axes, planner)
    view = tensor.merged(axes)
    if view and suits(view):
        return view
    planner.note(f"reorders a {tensor.dtype} operand of {hint(tensor.distinct)} elements")
    source = tensor.transpose(list(itertools.chain(*axes)))
    bounds = list(itertools.accumulate(map(len, axes), initial=0))
    leading = bounds[-3]  # the axes before the last two tuples; those that are broadcast are copied only once
    shape = tuple(1 if axis < leading and not source.strides[axis] else size for axis, size in enumerate(source.shape))
    dense = planner.scratch(shape)
    elementwise.copy(source.view(shape, source.strides), dense, planner)
    merged = dense.broadcast_to(source.shape).merged(itertools.starmap(range, itertools.pairwise(bounds)))
    assert merged is not None
    return merged


def epilogue_of(product: Product) -> Loop:
    """Return the product's stores, with `SUM` in place of the matrix product."""
    return product.replaced({dot(product.a, product.b): SUM})


def fused_epilogue(product: Product, axes: Axes) -> Loop | None:
    """Return the epilogue over (*batch, *rows, columns), or None unless its tensors are row-major in those axes."""
    fused = epilogue_of(product).merged(axes.of_result)
    return fused if fused and all(has_unit_stride(t, -1) for t in fused.tensors if is_streamed(t, fused)) else None


class Epilogue:
    """The program that a kernel gives each sum to, over (*batch, *rows, columns).

    If the product's epilogue cannot be fused, this program stores the sums to scratch, and `finish` adds the rest.
    """

    program: Program
    operands: tuple[Tensor | Number, ...]

    def __init__(self, product: Product, axes: Axes, planner: Planner) -> None:
        self._planner, self._rest = planner, None
        fused = fused_epilogue(product, axes)
        if not fused:
            planner.note("reorders the result")
            order = list(itertools.chain(*axes.of_result))
            stores = epilogue_of(product).viewed(lambda tensor: tensor.transpose(order))
            sums = planner.scratch(stores.shape, product.accumulator_type)
            self._rest = stores.replaced({SUM: lift(sums)})
            fused = Loop(stores.shape, ((sums, SUM),)).merged([tuple(map(order.index, run)) for run in axes.of_result])
            assert fused is not None
        self.program, self.operands = fused.as_program(given=[SUM])

    def finish(self) -> None:
        if self._rest:
            self._planner.include(self._rest, elementwise.VARIANTS)


def oriented(product: Product) -> Product:
    """Return `product`, or its transpose B.T @ A.T if that suits a kernel whose vectors run along the columns.

    That is so if the result is contiguous along its rows. It is also so if B would have to be transposed, and is so
    large that transposing A and the result moves less.
    """
    (height, width, depth), result, b = hint(Sizes.of(product)), product.targets[0], lead_of(product.b)
    transposes_b = any(b.strides[axis] == 1 for axis in product.reduced) and b.dtype == DType.FLOAT32
    moves_less = transposes_b and height >= MIN_ROWS_TO_EXCHANGE and 2 * height * (width + depth) < width * depth
    if is_constant(product.b) or width == 1:
        return product
    if not moves_less and all(result.strides[axis] != 1 for axis in product.rows):
        return product
    stores = product.replaced({dot(product.a, product.b): dot(product.b, product.a)}).stores
    return replace(product, stores=stores, a=product.b, b=product.a, rows=product.columns, columns=product.rows)

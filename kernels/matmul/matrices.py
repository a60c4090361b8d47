"""A product's operands as matrices: viewed where their strides allow it, and reordered where not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dpprims.kernels import elementwise
from dpprims.selector import DType, Loop, Number, Planner, Product, Program, Shape, Tensor
from dpprims.selector.expression import SUM, lift
from dpprims.selector.loop import dot


def _in_order_of(tensor: Tensor, axes: Shape) -> Shape:
    return tuple(sorted(axes, key=lambda axis: -abs(tensor.strides[axis])))


@dataclass(frozen=True)
class Axes:
    """The product's axes in four classes, each in the order that lets its largest operand stay where it is.

    Each inner tuple becomes one axis. Rows and depth may keep several, as the windows of a convolution must.
    """

    batch: tuple[Shape, ...]
    rows: tuple[Shape, ...]
    columns: Shape
    depth: tuple[Shape, ...]

    @classmethod
    def of(cls, product: Product) -> "Axes":
        a, b, result = product.a, product.b, product.targets[0]

        def largest(*tensors: Tensor) -> Tensor:
            return max(tensors, key=lambda tensor: (tensor.packed, tensor.distinct))

        return cls(
            tuple((axis,) for axis in product.kept if axis not in product.rows + product.columns),
            (_in_order_of(largest(result, a), product.rows),),
            _in_order_of(largest(b, result), product.columns),
            (_in_order_of(largest(b, a), product.reduced),),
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


def sizes(product: Product) -> tuple[int, int, int]:
    """Rows, columns and depth."""
    rows, columns, depth = (math.prod(product.sizes(axes)) for axes in (product.rows, product.columns, product.reduced))
    return rows, columns, depth


def has_unit_stride(matrix: Tensor, axis: int) -> bool:
    return matrix.strides[axis] == 1 or matrix.shape[axis] == 1


def matrix(tensor: Tensor, groups: Sequence[Shape], planner: Planner, suits: Callable[[Tensor], bool]) -> Tensor:
    """`tensor` with one axis for each group: a view if there is one that `suits`, or else a dense float32 copy."""
    view = tensor.merged(groups)
    if view and suits(view):
        return view
    planner.note(f"reorders a {tensor.dtype} operand of {tensor.distinct} elements")
    source = tensor.transpose([axis for group in groups for axis in group])
    ends = [sum(map(len, groups[: number + 1])) for number in range(len(groups))]
    first_matrix_axis = ends[-3] if len(groups) > 2 else 0
    shape = tuple(1 if a < first_matrix_axis and not source.strides[a] else size for a, size in enumerate(source.shape))
    dense = planner.scratch(shape)
    elementwise.copy(source.view(shape, source.strides), dense, planner)
    merged = dense.broadcast_to(source.shape).merged([range(e - len(g), e) for g, e in zip(groups, ends, strict=True)])
    assert merged is not None
    return merged


class Epilogue:
    """What becomes of each sum: a program over (*batch, rows, columns) that is given it.

    If the stores cannot be walked as matrices with adjacent columns, the sums go to scratch and `finish` does the rest.
    """

    program: Program
    operands: tuple[Tensor | Number, ...]

    def __init__(self, product: Product, axes: Axes, planner: Planner) -> None:
        self._planner, self._rest = planner, None
        groups = axes.of_result
        order = [axis for group in groups for axis in group]
        stores = product.replaced({dot(product.a, product.b): SUM}).viewed(lambda tensor: tensor.transpose(order))
        groups = tuple(tuple(map(order.index, group)) for group in groups)
        fused = stores.merged(groups)
        if not fused or not all(
            has_unit_stride(tensor, -1) for tensor in fused.tensors if tensor.distinct == fused.size
        ):
            planner.note("reorders the result")
            sums = planner.scratch(stores.shape)
            self._rest = stores.replaced({SUM: lift(sums)})
            fused = Loop(stores.shape, ((sums, SUM),)).merged(groups)
            assert fused is not None
        self.program, self.operands = fused.as_program(given=[SUM])

    def finish(self) -> None:
        if self._rest:
            self._planner.include(self._rest, elementwise.VARIANTS)


def facing_result(product: Product) -> Product:
    """With `a` and `b` exchanged, if the result's rows are what is adjacent in memory.

    Also if `b` would have to be transposed, and is so much larger that turning `a` and the result costs less.
    """
    (height, width, depth), result = sizes(product), product.targets[0]
    turns_b = any(product.b.strides[axis] == 1 for axis in product.reduced) and product.b.dtype == DType.FLOAT32
    cheaper = turns_b and height >= 32 and 2 * height * (width + depth) < width * depth
    if product.b.packed or not (cheaper or any(result.strides[axis] == 1 for axis in product.rows)) or width == 1:
        return product
    stores = product.replaced({dot(product.a, product.b): dot(product.b, product.a)}).stores
    return replace(product, stores=stores, a=product.b, b=product.a, rows=product.columns, columns=product.rows)

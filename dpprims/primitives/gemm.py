"""The batched, broadcasting matrix product."""

from dpprims.core import checks
from dpprims.core.activations import ActivationLike, Fused, optional
from dpprims.core.apply import apply
from dpprims.core.operands import Array, Packed
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import matmul
from dpprims.kernels.activations import Formula
from dpprims.primitives.activation import activation_grad
from dpprims.primitives.compress import decompressing, described, operand_and_option
from dpprims.primitives.quantize import Parameter, corrected_sum
from dpprims.selector import DType, Loop, Product, Tensor
from dpprims.selector.compression import Compression
from dpprims.selector.expression import SUM, Expr
from dpprims.selector.loop import restride


class _IndexSpace:
    """The axes (*batch, row, column, depth) of a product, and which of them a, b and y have. Depth is GEMM's K.

    As in NumPy's matmul, a 1-D operand has only the depth, and the result then has no row or no column axis.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        if a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
            raise ValueError(
                f"a of shape {a.shape} has {a.shape[-1]} columns, which b of shape {b.shape} must have as rows"
            )
        batch = checks.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        row, column, depth = range(len(batch), len(batch) + 3)
        self.rank = depth + 1
        self.a_axes = [*range(row - max(a.rank - 2, 0), row), *[row, depth][-a.rank :]]
        self.b_axes = [*range(row - max(b.rank - 2, 0), row), *[depth, column][: b.rank]]
        self.y_axes = [*range(row), *[row][: a.rank - 1], *[column][: b.rank - 1]]
        self.shape = (*batch, a.shape[-2] if a.rank > 1 else 1, b.shape[-1] if b.rank > 1 else 1, a.shape[-1])
        self.y_shape = tuple(self.shape[axis] for axis in self.y_axes)

    def product(self, target: Tensor, value: Expr, axes: list[int], first: Tensor, second: Tensor) -> Product:
        """first @ second, summed over the axes that `target` lacks. `axes` are the positions of those that it has."""
        stores = restride(Loop(target.shape, ((target, value),)).stores, lambda tensor: tensor.along(axes, self.rank))
        sizes = target.along(axes, self.rank).shape
        kept = [axis for axis in axes if sizes[axis] == self.shape[axis]]
        # A batch axis along which only one operand varies counts as more rows or columns of that operand.
        rows = tuple(axis for axis in kept if second.shape[axis] == 1)
        columns = tuple(axis for axis in kept if first.shape[axis] == 1 and axis not in rows and axis >= self.rank - 3)
        reduced = tuple(axis for axis in range(self.rank) if axis not in kept)
        return Product.of(self.shape, stores, reduced, first, second, rows, columns)


def _checked(a: Description, b: Description) -> tuple[Tensor, Tensor, _IndexSpace]:
    a = checks.floats("a", a, min_rank=1)
    b = checks.floats("b", b, a, min_rank=1)
    return a, b, _IndexSpace(a, b)


@primitive(matmul.VARIANTS, activation_at=2)
def _gemm(
    call: Call,
    a: Description,
    b: Description,
    *parameters: Description,
    compression: Compression | None,
    activation: Formula | None,
) -> Product:
    a, matrix, space = _checked(a, described(b, compression))
    y = call.result(space.y_shape, a.dtype if a.dtype == matrix.dtype else DType.FLOAT32)
    value = Fused(y, activation, *parameters)(SUM)
    factors = a.along(space.a_axes, space.rank), matrix.along(space.b_axes, space.rank)
    return decompressing(space.product(y, value, space.y_axes, *factors), b, compression)


def gemm(a: Array, b: Array | Packed, *, activation: ActivationLike | None = None, out: Array | None = None) -> Array:
    """activation(a @ b), with the batch axes and 1-D operands of NumPy's matmul."""
    formula, *parameters = optional("gemm", activation)
    b, compression = operand_and_option(b)
    return apply(_gemm, (a, b, *parameters), (compression, formula), out)


@primitive(matmul.VARIANTS)
def _gemm_grad(
    call: Call, dy: Description, a: Description, b: Description, *, compression: Compression | None
) -> Product:
    a, matrix, space = _checked(a, described(b, compression))
    dy = checks.shaped("dy", dy, space.y_shape, a).along(space.y_axes, space.rank)
    da = space.product(call.result_like(a), SUM, space.a_axes, dy, matrix.along(space.b_axes, space.rank))
    if compression:
        call.results.append(None)
    else:
        db = space.product(call.result_like(matrix), SUM, space.b_axes, a.along(space.a_axes, space.rank), dy)
        call.then(db, matmul.VARIANTS)
    return decompressing(da, b, compression)


def gemm_grad(
    dy: Array, a: Array, b: Array | Packed, *, activation: ActivationLike | None = None
) -> tuple[Array, Array | None]:
    """(da, db) of `gemm`, each summed over the batch axes that it was broadcast along. Compressed `b` has None."""
    if activation is not None:
        dy = activation_grad(dy, gemm(a, b), activation)
    b, compression = operand_and_option(b)
    return apply(_gemm_grad, (dy, a, b), (compression,))  # type: ignore[no-any-return]


@primitive(matmul.VARIANTS)
def _integer_gemm(
    call: Call,
    a: Description,
    b: Description,
    a_zero_point: Description,
    b_sums: Description,
    b_zero_point: Description,
    a_sums: Description,
) -> Product:
    a, b = checks.eight_bit("a", a, min_rank=2), checks.eight_bit("b", b, min_rank=2)
    space = _IndexSpace(a, b)
    y = call.result(space.y_shape, DType.INT32)
    value = corrected_sum(y.shape, (a_zero_point, b_sums), (b_zero_point, a_sums))
    return space.product(y, value, space.y_axes, a.along(space.a_axes, space.rank), b.along(space.b_axes, space.rank))


def integer_gemm(
    a: Array, b: Array, a_zero_point: Parameter, b_sums: Parameter, b_zero_point: Parameter, a_sums: Parameter
) -> Array:
    """a @ b - a_zero_point * b_sums - b_zero_point * a_sums in int32, for 8-bit factors. None omits its term."""
    return apply(_integer_gemm, (a, b, a_zero_point, b_sums, b_zero_point, a_sums))


@_gemm.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array, Array | None]:
    given = forward.arguments
    return apply(_gemm_grad, (dy, given.a, given.b), (given.compression,))  # type: ignore[no-any-return]

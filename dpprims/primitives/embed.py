"""Looking up the rows of a table."""

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array, Packed
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise, scatter
from dpprims.primitives.compress import described, operand_and_option
from dpprims.selector import Loop, Tensor
from dpprims.selector.compression import CompressedMatrix, Compression
from dpprims.selector.expression import affine, lift, take


def _checked(call: Call, indices: Description, table: Description) -> tuple[Tensor, Tensor]:
    table = checks.floats("table", table)
    if table.rank != 2:
        raise ValueError(f"table must be (rows, width), got shape {table.shape}")
    return call.indices("indices", indices, table.shape[0]), table


@primitive(elementwise.VARIANTS)
def _embed(call: Call, indices: Description, table: Description, *, compression: Compression | None) -> Loop:
    indices, matrix = _checked(call, indices, described(table, compression))
    y = call.result((*indices.shape, matrix.shape[1]), matrix.dtype)
    row = lift(indices.along(range(indices.rank), y.rank))
    if compression:
        rows = CompressedMatrix(checks.array("table", table), compression).element(
            row, affine(y.shape, {indices.rank: 1})
        )
    else:
        rows = take(matrix, {0: row})
    return Loop(y.shape, ((y, rows),)) if indices.rank else Loop((1, *y.shape), ((y, rows),))


def embed(indices: Array, table: Array | Packed, *, out: Array | None = None) -> Array:
    """table[indices]. The call blocks until the indices have been bounds-checked."""
    table, compression = operand_and_option(table)
    return apply(_embed, (indices, table), (compression,), out)


@primitive(scatter.VARIANTS)
def _embed_grad(call: Call, dy: Description, indices: Description, table: Description) -> scatter.Scatter:
    indices, table = _checked(call, indices, table)
    return scatter.Scatter(
        checks.shaped("dy", dy, (*indices.shape, table.shape[1]), table), lift(indices), call.result_like(table)
    )


def embed_grad(dy: Array, indices: Array, table: Array, *, out: Array | None = None) -> Array:
    """The gradient of the table: each row of `dy` added to the row that its index names, always in the same order."""
    return apply(_embed_grad, (dy, indices, table), (), out)


_embed.differentiate_by(lambda dy, forward: (None, embed_grad(dy, *forward.operands)))

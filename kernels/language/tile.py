"""The register tile: rows of vectors that accumulate a matrix product without touching memory."""

from dataclasses import dataclass
from typing import Any

from dpprims.kernels.language.functions import device_function, inline
from dpprims.kernels.language.indexing import next_index, unravel
from dpprims.kernels.language.programs import interleaved, run
from dpprims.kernels.language.values import as_value, constant
from dpprims.kernels.language.views import Index, View, as_dense, at, load, prefetch, store
from dpprims.selector import Device, DType, Program, ceil_div, round_up
from dpprims.selector.expression import fma, maximum, minimum, where

LINE = 16  # floats in a cache line
Sums = tuple[Any, ...]  # row after row


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @classmethod
    def fitting(cls, device: Device, rows: int, columns: int) -> "Tile":
        """The tile that covers `rows` by `columns` in the fewest cycles. Its width depends on `columns` alone."""

        def tallest(vectors: int) -> int:
            # One register holds the value from A and one each vector of B; each row also takes an address register.
            return min((device.registers - 1 - vectors) // vectors, 8)

        def cycles(height: int, vectors: int) -> float:
            # Two FMAs and two loads a cycle, four cycles an FMA, and a little for each load that is not shared.
            return max(height * vectors, height + vectors, 8) / 2 + (height + vectors) / 16

        # Wider tiles get a small discount: they pass over A fewer times.
        widths = range(device.registers // 8, 0, -1)
        vectors = min(
            widths,
            key=lambda v: ceil_div(columns, v * device.lanes) * cycles(tallest(v), v) / tallest(v) * (1 - v / 50),
        )
        # Few heights, so that all batch sizes share few kernels.
        most = tallest(vectors)
        heights = (most, 4, 1) if rows <= 32 else (most, most - 1) if rows <= 64 else (most,)
        return cls(min(heights, key=lambda h: round_up(rows, h) / h * cycles(h, vectors)), vectors, device.lanes)


@inline
def zero_sums(tile: Tile) -> Sums:
    return (constant(0, DType.FLOAT32, tile.lanes),) * (tile.rows * tile.vectors)


@inline
def with_stored(tile: Tile, source: View, sums: Sums) -> Sums:
    """`sums` plus earlier ones. Summing each block of a long depth from zero keeps the rounding small."""
    return tuple(each + load(source, index, tile.lanes) for each, index in zip(sums, _places(tile), strict=True))


@inline
def store_sums(tile: Tile, target: View, sums: Sums) -> None:
    for index, vector in zip(_places(tile), sums, strict=True):
        store(target, index, vector, tile.lanes)


def _places(tile: Tile) -> list[tuple[int, int]]:
    return [(row, column) for row in range(tile.rows) for column in range(0, tile.columns, tile.lanes)]


@inline
def rows_of(matrix: View, shape: Index, first: Any, end: Any, count: int) -> tuple[View, ...]:
    """`count` rows from `first`, where rows run over the leading axes `shape`.

    Those from `end` on repeat the last, so a ragged edge needs no code of its own.
    """
    indices = [unravel(minimum(first, end - 1), shape)]
    for row in range(1, count):
        following = next_index(indices[-1], shape)
        indices.append(
            tuple(where(first + row < end, new, old) for new, old in zip(following, indices[-1], strict=True))
        )
    return tuple(at(matrix, index) for index in indices)


@inline
def _add_outer_product(tile: Tile, sums: Sums, rows: tuple[View, ...], b: View, k: Any, width: Any) -> Sums:
    starts = range(0, tile.columns, tile.lanes)
    counts = [None if width is None else maximum(width - start, 0) for start in starts]
    vectors = [
        load(b, (k, start), tile.lanes, count, ordered=True) for start, count in zip(starts, counts, strict=True)
    ]
    previous = iter(sums)
    return tuple(
        fma(value, v, next(previous)) for value in (load(row, (k,), ordered=True) for row in rows) for v in vectors
    )


@inline
def _fetch(streams: tuple[tuple[View, Any], ...], k: Any) -> None:
    for view, pace in streams:
        prefetch(view, (k * pace,))


@device_function
def multiply(
    tile: Tile, sums: Sums, rows: tuple[View, ...], b: View, depth: int, width: int | None, ahead: Any
) -> Sums:
    """Add `rows` times `b[:depth]`. `b` has whole vectors if `width` is None, and else `width` adjacent columns.

    `ahead` holds pairs of a flat view and a pace: each step fetches a line of each, `pace` elements further on.
    """
    for k in range(depth):
        _fetch(ahead, k)
        sums = _add_outer_product(tile, sums, rows, b, k, width)
    return sums


@inline
def list_offset(offsets: View, k: int, a: View, index: Index) -> None:
    """Note where `index`, along the last axes of `a`, lies in a row. The list is float32 only in name."""
    offset = sum(at * step for at, step in zip(index, a.steps[-len(index) :], strict=True))
    store(offsets, (k,), as_value(offset).to(DType.INT32).bits_as(DType.FLOAT32))


@inline
def _at_listed(rows: tuple[View, ...], offsets: View, k: int) -> tuple[View, ...]:
    offset = load(offsets, (k,), ordered=True).bits_as(DType.INT32).to(DType.INT64)
    return tuple(View.of(row.origin + offset, (1,), (0,), row.kind.dtype) for row in rows)


@device_function
def multiply_listed(tile: Tile, rows: tuple[View, ...], b: View, depth: int, offsets: View) -> Sums:
    """`multiply` where the depth falls into runs too short to pay for a loop each, as on an image of three features."""
    sums = zero_sums(tile)
    for k in range(depth):
        sums = _add_outer_product(tile, sums, _at_listed(rows, offsets, k), b, k, None)
    return sums


@inline
def two_lines(view: View, start: Any, pace: Any) -> tuple[tuple[View, Any], ...]:
    """For `multiply` to fetch from `start` on, at a pace of up to two lines."""
    return (as_dense(view, (start,), 1), pace), (as_dense(view, (start + LINE,), 1), pace)


@inline
def _fetch_row(tile: Tile, operands: Any, index: Index) -> None:
    for operand in operands:
        if (
            isinstance(operand, View)
            and operand.kind.dtype != DType.POSITION  # which has no memory to fetch
            and operand.kind.strides[-1] == 1
            and any(s != 0 for s in operand.kind.strides[:-1])
        ):
            for column in range(0, tile.columns, LINE):
                prefetch(operand, (*index, column), level=1)


@device_function
def fetch_results(tile: Tile, operands: Any, shape: Index, index: Index, rows: int) -> None:
    """Start to fetch what `finish_tile` will touch, so that it arrives while the tile is multiplied."""
    for _ in range(rows):
        _fetch_row(tile, operands, index)
        index = next_index(index, shape)


@inline
def _finish_row(tile: Tile, epilogue: Program, line: Any, sums: View) -> None:
    def finish(vector: int) -> Any:
        index = (vector * tile.lanes,)
        return run(epilogue, line, index, (load(sums, index, tile.lanes),), tile.lanes)

    interleaved(finish, tile.vectors)


@inline
def finish_whole(
    tile: Tile, epilogue: Program, operands: Any, shape: Index, index: Index, sums: Sums, last: Any
) -> None:
    """`finish_tile` straight from the registers, written out. `last` is the `count` of each row's last vector."""
    for (_, column), vector in zip(_places(tile), sums, strict=True):
        ends_row = column + tile.lanes == tile.columns
        run(epilogue, at(operands, index), (column,), (vector,), tile.lanes, last if ends_row else None)
        if ends_row:
            index = next_index(index, shape) if len(shape) > 1 else (index[0] + 1,)


@device_function
def finish_tile(
    tile: Tile, epilogue: Program, operands: Any, shape: Index, index: Index, rows: int, columns: int, sums: View
) -> None:
    """Give the epilogue `rows` rows of sums, from `index` of `shape` on. `operands` start at the tile's column."""
    for row in range(rows):
        line = at(operands, index)
        if columns >= tile.columns:
            _finish_row(tile, epilogue, line, at(sums, (row,)))
        else:
            for column in range(0, columns, tile.lanes):
                run(epilogue, line, (column,), (load(sums, (row, column), tile.lanes),), tile.lanes, columns - column)
        index = next_index(index, shape)

"""A work-group for each tile of a product. Slices of both factors go through local memory into a tile in registers.

Each factor is a program, so a convolution's windows are read in place, and their padding never exists.
"""

import functools
from dataclasses import dataclass
from typing import Any

from dpprims.kernels.elementwise.gpu_shapes import VECTOR
from dpprims.kernels.language import (
    Index,
    View,
    as_dense,
    at,
    barrier,
    constant,
    device_function,
    group_id,
    inline,
    kernel,
    load,
    local_id,
    run,
    store,
)
from dpprims.kernels.language.narrow import Divisors, narrow, narrowed, split_index
from dpprims.kernels.language.tile import Sums
from dpprims.selector import Constants, DType, Program
from dpprims.selector.expression import fma, minimum, where


@dataclass(frozen=True)
class Shape:
    """`down` by `across` work-items, each with `tall` by `wide` blocks of four by four sums."""

    down: int
    across: int
    tall: int
    wide: int
    depth: int  # of a slice

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return self.down * self.tall * VECTOR

    @property
    def columns(self) -> int:
        return self.across * self.wide * VECTOR

    @property
    def slice_floats(self) -> int:
        """Each line has a spare vector, so that a transposing store meets different banks."""
        return self.depth * (self.rows + self.columns + 2 * VECTOR)


@dataclass(frozen=True)
class Factor:
    program: Program  # gives an element, and whether it is there or padding
    lanes: int
    along_depth: bool  # whether its vectors run along the depth, and not along its own side


def _places(shape: Shape, factor: Factor, side: int) -> list[tuple[Any, Any]]:
    """Along the side and the depth of a slice, of each vector that this item moves."""
    fast = shape.depth if factor.along_depth else side
    first, step = narrow(local_id()) * factor.lanes, shape.items * factor.lanes
    slow, quick = first >> fast.bit_length() - 1, first & fast - 1
    pairs = [(slow + offset // fast, quick + offset % fast) for offset in range(0, side * shape.depth, step)]
    return pairs if factor.along_depth else [pair[::-1] for pair in pairs]


def _fetch(shape: Shape, factor: Factor, side: int, source: Any, k: Any, end: Any) -> Any:
    """Past an edge the last elements are read again. Nothing uses a value yet, so no load is waited for here."""
    (operands, (sides, depths), corner, size), fetched = source, []
    side_lanes, depth_lanes = (1, factor.lanes) if factor.along_depth else (factor.lanes, 1)
    for along, deep in _places(shape, factor, side):
        outer = split_index(minimum(narrow(corner) + along, narrow(size) - side_lanes), sides)
        inner = split_index(minimum(narrow(k) + deep, narrow(end) - depth_lanes), depths)
        value, inside = run(
            factor.program, operands, outer + inner if factor.along_depth else inner + outer, (), factor.lanes
        )
        fetched.append((value.spread(factor.lanes), inside & (narrow(k) + deep < narrow(end))))
    return tuple(fetched)


def _lines(shape: Shape, board: View, half: Any) -> tuple[View, View]:
    start, pitches = narrow(half) * shape.slice_floats, (shape.rows + VECTOR, shape.columns + VECTOR)
    first = as_dense(board, (start,), shape.depth, pitches[0])
    return first, as_dense(board, (start + shape.depth * pitches[0],), shape.depth, pitches[1])


@inline
def _fetch_slices(c: Constants, a: Any, b: Any, k: Any, end: Any) -> Any:
    return _fetch(c.shape, c.a, c.shape.rows, a, k, end), _fetch(c.shape, c.b, c.shape.columns, b, k, end)


@inline
def _share_slices(c: Constants, fetched: Any, board: View, half: Any) -> None:
    sides = c.shape.rows, c.shape.columns
    for factor, side, mine, lines in zip((c.a, c.b), sides, fetched, _lines(c.shape, board, half), strict=True):
        for (along, deep), (value, inside) in zip(_places(c.shape, factor, side), mine, strict=True):
            vector = where(inside, value, 0.0)
            if factor.along_depth:
                for lane in range(factor.lanes):
                    store(lines, (deep + lane, along), vector.lane(lane))
            else:
                store(lines, (deep, along), vector, factor.lanes)


def _own(shape: Shape) -> tuple[list[Any], list[Any]]:
    """The first row and column of each of this item's blocks. Runs of 32 items form 4 by 8, to share their loads."""
    item, runs_across = narrow(local_id()), shape.across // 8
    y = (item >> 5 >> runs_across.bit_length() - 1) * 4 + (item >> 3 & 3)
    x = (item >> 5 & runs_across - 1) * 8 + (item & 7)
    rows = [(y + block * shape.down) * VECTOR for block in range(shape.tall)]
    return rows, [(x + block * shape.across) * VECTOR for block in range(shape.wide)]


@inline
def _zeros(shape: Shape) -> Sums:
    return (constant(0, DType.FLOAT32, VECTOR),) * (VECTOR * shape.tall * shape.wide)


@inline
def _add_outer_product(shape: Shape, sums: Sums, board: View, half: Any, k: Any) -> Sums:
    pairs = zip(_lines(shape, board, half), _own(shape), strict=True)
    left, right = ([load(lines, (narrow(k), first), VECTOR) for first in firsts] for lines, firsts in pairs)
    previous = iter(sums)
    return tuple(fma(a.lane(lane), b, next(previous)) for a in left for lane in range(VECTOR) for b in right)


@device_function
def _finish_vector(c: Constants, results: Any, row: Any, column: Any, sums: Any) -> None:
    operands, rows, columns, height, width = results
    index = split_index(row, rows)
    for lane in range(0, VECTOR, c.lanes):
        if row < height and column + lane < width:
            run(
                c.epilogue, operands, index + split_index(column + lane, columns), (_from_lane(c, sums, lane),), c.lanes
            )


@inline
def _from_lane(c: Constants, sums: Any, lane: Any) -> Any:
    return (
        sums
        if c.lanes == VECTOR
        else functools.reduce(lambda found, n: where(lane == n, sums.lane(n), found), range(1, VECTOR), sums.lane(0))
    )


@inline
def _finish(c: Constants, results: Any, top: Any, left: Any, sums: Sums) -> None:
    (rows, columns), each = _own(c.shape), iter(sums)
    for row in (narrow(top) + first + lane for first in rows for lane in range(VECTOR)):
        for column in columns:
            _finish_vector(c, results, row, narrow(left) + column, next(each))


@kernel
def multiply_tiles(c: Constants, factors: Any, results: Any, grid: Divisors, sizes: Index, board: View) -> None:
    """The grid is (part of the depth, *batch, down, across). A slice is fetched while the last one is multiplied."""
    index, (height, width, depth, chunk) = split_index(group_id(), grid), sizes
    top, left, k = index[-2] * c.shape.rows, index[-1] * c.shape.columns, index[0] * chunk
    a = at(narrowed(factors[0][0], True), index[1:-2]), factors[0][1], top, height
    b = at(narrowed(factors[1][0], True), index[1:-2]), factors[1][1], left, width
    end, sums, half = min(k + chunk, depth), _zeros(c.shape), 0
    fetched = _fetch_slices(c, a, b, k, end)
    while True:  # a way round the loop would have Intel's compiler round float16 results inside it
        _share_slices(c, fetched, board, half)
        barrier()  # the other half is free again too, as every item has multiplied it
        k += c.shape.depth
        if k < end:
            fetched = _fetch_slices(c, a, b, k, end)
        for line in range(c.shape.depth):
            sums = _add_outer_product(c.shape, sums, board, half, line)
        if k >= end:
            break
        half = 1 - half
    _finish(c, (at(narrowed(results[0]), index[:-2]), results[1], results[2], height, width), top, left, sums)

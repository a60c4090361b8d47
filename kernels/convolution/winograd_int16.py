"""Scales Winograd's transformed inputs to int16, as in matmul/scaled_kernels.py, and its products back to floats.

That keeps about 15 bits of each vector of features. bfloat16's 8 bits are too few for the transforms of F(4x4).
"""

from dpprims.kernels.language import (
    Value,
    View,
    constant,
    device_function,
    inline,
    load,
    shifted,
    store,
)
from dpprims.kernels.language.micro_kernel import MAX_LANES, Sums, as_int16_pairs
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.matmul.scaled_kernels import NORM, SMALLEST_SQUARE, rounded
from dpprims.selector import Constants, DType
from dpprims.selector.expression import fma, sqrt

FEATURES, WORDS = MAX_LANES, MAX_LANES // 2  # converted at a time
POINTS_AT_ONCE = 4  # their sums of squares overlap, and share one square root


@inline
def _first_squares(lanes: int) -> Sums:
    return (constant(SMALLEST_SQUARE, DType.FLOAT32, lanes),) * POINTS_AT_ONCE


@inline
def _with_squares(squares: Sums, points: View, feature: int) -> Sums:
    vectors = (load(points, (point, feature), each.lanes) for point, each in enumerate(squares))
    return tuple(fma(vector, vector, each) for vector, each in zip(vectors, squares, strict=True))


@inline
def _store_scales(squares: Sums, scales: View) -> Value:
    """Store what one unit of each point's integers is worth, and return the reciprocals."""
    norms = sqrt(reduce_lanes("add", squares))
    store(scales, (), norms * (1 / NORM), POINTS_AT_ONCE)
    return NORM / norms  # type: ignore[no-any-return]


@inline
def _store_words(points: View, feature: int, factors: Value, words: View) -> None:
    for point in range(POINTS_AT_ONCE):
        integers = rounded(load(points, (point, feature), FEATURES), factors.lane(point))
        store(words, (point, feature >> 1), as_int16_pairs(integers), WORDS)


@inline
def clear_last_features(c: Constants, points: View) -> None:
    """Zero the last `FEATURES` of each point, of which a transform may write only some."""
    for point in range(c.scheme.points):
        store(points, (point, points.shape[1] - FEATURES), 0.0, FEATURES)


@device_function
def scale_points(c: Constants, points: View, words: View, scales: View) -> None:
    """Convert one tile's `points[point, feature]`, padded with zeros, to `words[point, word]` and `scales[point]`."""
    for first in range(0, c.scheme.points, POINTS_AT_ONCE):
        some, squares = shifted(points, (first,)), _first_squares(c.register_tile.lanes)
        for feature in range(0, points.shape[1], c.register_tile.lanes):
            squares = _with_squares(squares, some, feature)
        factors = _store_scales(squares, shifted(scales, (first,)))
        for feature in range(0, points.shape[1], FEATURES):
            _store_words(some, feature, factors, shifted(words, (first,)))


def unscaled(tile: Tile, sums: Sums, row_scales: View, column_scales: View) -> Sums:
    """Return a register tile's integer sums as floats. `column_scales` holds the bits of floats, as int32."""
    columns = {
        n: load(column_scales, (n,), tile.lanes).bits_as(DType.FLOAT32) for n in range(0, tile.columns, tile.lanes)
    }
    rows = [load(row_scales, (row,)) for row in range(tile.rows)]
    return tuple(each * rows[row] * columns[column] for each, (row, column) in zip(sums, tile.indices, strict=True))

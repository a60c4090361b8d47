"""Rounds float matrices to int16, which many CPUs without bfloat16 multiply twice as fast as floats.

Each vector along the depth is scaled to the length `NORM`, so by the Cauchy-Schwarz inequality neither an element nor
an int32 sum of products can overflow. A *scale* is what one unit of a vector's integers is worth.
"""

from dpprims.kernels.language import (
    Index,
    Value,
    View,
    at,
    constant,
    device_function,
    inline,
    kernel,
    load,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.micro_kernel import INT16_PAIRS, MAX_LANES, Sums
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.matmul.prologue import FactorOperands, read_factor
from dpprims.selector import Constants, DType
from dpprims.selector.expression import fma, maximum, minimum, sqrt, where

NORM = 32700.0  # just below 2**15
ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits
SMALLEST_SQUARE = 2.0**-110  # added to a sum of squares, it covers the terms that underflow
# A row whose sum of squares is outside this range is measured again, after multiplying it by one of the next two.
FEW_SQUARES, MANY_SQUARES = 2.0**-80, 2.0**120
ENLARGE, SHRINK = 2.0**56, 2.0**-72
SMALLEST_WEIGHT = 2.0**-100
MAGNITUDE = (1 << 31) - 1  # a float's bits without the sign, which are ordered like its absolute value


def rounded(value: Value, factor: Value) -> Value:
    """Return an int32 whose low half is the int16 nearest to `value * factor`."""
    return fma(value, factor, ROUNDER).bits_as(DType.INT32)  # type: ignore[no-any-return]


@inline
def _zeros() -> Value:
    return constant(0, DType.FLOAT32, MAX_LANES)


@inline
def _add_squares(
    c: Constants, squares: Value, run: FactorOperands, k: int, count: int | None, by: Value | None
) -> Value:
    vector = read_factor(c.prologue, run, (k,), MAX_LANES, count)
    vector = vector if by is None else vector * by
    return fma(vector, vector, squares)  # type: ignore[no-any-return]


@inline
def _total(squares: Value) -> Value:
    return reduce_lanes("add", [squares]) + SMALLEST_SQUARE


@device_function
def _sum_of_squares(c: Constants, row: FactorOperands, shape: Index, by: Value | None) -> Value:
    squares, unmasked = _zeros(), shape[-1] // MAX_LANES * MAX_LANES
    for number in range(size_of(shape[:-1])):
        run = at(row, unravel(number, shape[:-1]))
        for k in range(0, unmasked, MAX_LANES):
            squares = _add_squares(c, squares, run, k, None, by)
        if unmasked < shape[-1]:
            squares = _add_squares(c, squares, run, unmasked, shape[-1] - unmasked, by)
    return _total(squares)


@inline
def _correction(squares: Value) -> Value:
    return where(squares < FEW_SQUARES, ENLARGE, where(squares > MANY_SQUARES, SHRINK, 1.0))  # type: ignore[no-any-return]


@inline
def _is_one(value: Value) -> Value:
    return value == 1


@inline
def _store_row_scale(squares: Value, correction: Value, scale: View) -> Value:
    factor = NORM / sqrt(squares) * correction
    store(scale, (), 1 / factor)
    return factor  # type: ignore[no-any-return]


@inline
def _store_integers(c: Constants, run: FactorOperands, k: int, count: int | None, factor: Value, target: View) -> None:
    store(target, (k,), rounded(read_factor(c.prologue, run, (k,), MAX_LANES, count), factor), MAX_LANES)


@kernel
def scale_rows(c: Constants, a: FactorOperands, rows: Index, depth: Index, integers: View, scales: View) -> None:
    """Convert `a[*rows, *depth]` to `integers[row, k]`, which has room for one more vector, and `scales[row]`."""
    first, last = share(size_of(rows))
    unmasked = depth[-1] // MAX_LANES * MAX_LANES
    for number in range(first, last):
        row = at(a, unravel(number, rows))
        squares = _sum_of_squares(c, row, depth, None)
        correction = _correction(squares)
        if not _is_one(correction):
            squares = _sum_of_squares(c, row, depth, correction)
        factor = _store_row_scale(squares, correction, at(scales, (number,)))
        for part in range(size_of(depth[:-1])):
            run, target = at(row, unravel(part, depth[:-1])), shifted(at(integers, (number,)), (part * depth[-1],))
            for k in range(0, unmasked, MAX_LANES):
                _store_integers(c, run, k, None, factor, target)
            if unmasked < depth[-1]:
                _store_integers(c, run, unmasked, depth[-1] - unmasked, factor, target)


def _row_of(c: Constants, panel: View, k: int) -> list[Value]:
    return [load(panel, (k, column), c.tile.lanes) for column in range(0, c.tile.columns, c.tile.lanes)]


@inline
def _first_largest_and_squares(c: Constants) -> tuple[Sums, Sums]:
    smallest = constant(SMALLEST_WEIGHT, DType.FLOAT32, c.tile.lanes).bits_as(DType.INT32)
    return (smallest,) * c.tile.vectors, (constant(0, DType.FLOAT32, c.tile.lanes),) * c.tile.vectors


@inline
def _with_largest(c: Constants, largest: Sums, panel: View, k: int) -> Sums:
    pairs = zip(largest, _row_of(c, panel, k), strict=True)
    return tuple(maximum(each, vector.bits_as(DType.INT32) & MAGNITUDE) for each, vector in pairs)


@inline
def _reciprocals(largest: Sums) -> Sums:
    return tuple(1 / each.bits_as(DType.FLOAT32) for each in largest)


@inline
def _with_squares(c: Constants, squares: Sums, panel: View, k: int, factors: Sums) -> Sums:
    scaled = [vector * factor for vector, factor in zip(_row_of(c, panel, k), factors, strict=True)]
    return tuple(fma(vector, vector, each) for vector, each in zip(scaled, squares, strict=True))


@inline
def _store_column_scales(c: Constants, largest: Sums, squares: Sums, target: View) -> Sums:
    pairs = zip(largest, squares, strict=True)
    scales = [each.bits_as(DType.FLOAT32) * (sqrt(maximum(total, 1)) * (1 / NORM)) for each, total in pairs]
    for number, vector in enumerate(scales):
        store(target, (number * c.tile.lanes,), vector, c.tile.lanes)
    return tuple(1 / each for each in scales)


@device_function
def _measure_columns(c: Constants, panel: View, scales: View) -> Sums:
    """Store each column's scale, and return the reciprocals. Dividing by the largest keeps the squares in range."""
    largest, squares = _first_largest_and_squares(c)
    for k in range(panel.shape[0]):
        largest = _with_largest(c, largest, panel, k)
    factors = _reciprocals(largest)
    for k in range(panel.shape[0]):
        squares = _with_squares(c, squares, panel, k, factors)
    return _store_column_scales(c, largest, squares, scales)


@inline
def _factors(c: Constants, panel: View, scales: tuple[View, ...]) -> Sums:
    return _measure_columns(c, panel, *scales) if scales else (constant(1, DType.FLOAT32),) * c.tile.vectors


@inline
def _store_pairs(c: Constants, panel: View, k: int, factors: Sums, target: View) -> None:
    first, second = (_row_of(c, panel, minimum(row, panel.shape[0] - 1)) for row in (k, k + 1))
    for n, factor in enumerate(factors):
        members = rounded(first[n], factor), where(k + 1 < panel.shape[0], rounded(second[n], factor), 0)
        store(target, (k >> 1, n * c.tile.lanes), INT16_PAIRS.word_of_b(members), c.tile.lanes)


@kernel
def scale_panels(c: Constants, panels: View, words: View, scales: tuple[View, ...]) -> None:
    """Convert `panels[panel, k, column]` to `words`, and to `scales[0][panel, column]`.

    With no `scales`, the panels hold integers that fit as they are.
    """
    first, last = share(panels.shape[0])
    for number in range(first, last):
        panel, target = at(panels, (number,)), at(words, (number,))
        factors = _factors(c, panel, at(scales, (number,)))
        for k in range(0, panel.shape[0], 2):
            _store_pairs(c, panel, k, factors, target)

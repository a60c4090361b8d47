"""Operations across the lanes of vectors, and across the items of a sub-group."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from dpprims.kernels.language.functions import inline
from dpprims.kernels.language.values import Value, as_value, call, shuffle
from dpprims.kernels.language.views import View, load, store
from dpprims.selector import DType
from dpprims.selector.expression import minimum, where


def reduce_lanes(op: str, vectors: Sequence[Value]) -> Value:
    """Reduce each vector across its lanes, and return a value whose lane i is the result for `vectors[i]`.

    One vector gives a scalar. The vectors share one tree of shuffles, so their number must be a power of two, and no
    more than their number of lanes.
    """
    lanes = vectors[0].lanes

    def halve(first: Value, second: Value, count: int) -> Value:
        evens, odds = (shuffle(first, second, range(start, 2 * count, 2)) for start in (0, 1))
        return Value.apply(op, evens, odds)

    while len(vectors) > 1:
        vectors = [halve(first, second, first.lanes) for first, second in zip(vectors[::2], vectors[1::2], strict=True)]
        lanes //= 2
    return functools.reduce(lambda v, _: halve(v, v, v.lanes // 2), range(lanes.bit_length() - 1), vectors[0])


def reduce_sub_group(op: str, value: Value) -> Any:
    """Reduce a float32 across the sub-group, and give every item the result."""
    name = f"sub_group_reduce_{op.removeprefix('f')}"
    folded = Value(call(f"_Z{len(name)}{name}f", value.ir.type, value.ir))
    if op in ("add", "fmax"):
        return folded
    nans = reduce_sub_group("add", (value != value).to(DType.FLOAT32))  # the built-in maximum and minimum drop NaN
    return where(nans > 0, math.nan, folded)


def broadcast_within_blocks(vector: Value, size: int, member: int) -> Value:
    """Split the vector into blocks of `size` lanes, and fill each block with its own lane number `member`."""
    if size == 1:
        return vector
    return shuffle(vector, vector, [lane // size * size + member for lane in range(vector.lanes)])


def transpose_vectors(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by exchanging ever smaller blocks."""
    rows, lanes = list(vectors), len(vectors)
    block = lanes // 2
    while block:
        low = [lane - block + lanes if lane & block else lane for lane in range(lanes)]
        high = [lane + lanes if lane & block else lane + block for lane in range(lanes)]
        for row in range(lanes):
            if not row & block:
                pair = rows[row], rows[row + block]
                rows[row], rows[row + block] = shuffle(*pair, low), shuffle(*pair, high)
        block //= 2
    return rows


@inline
def transpose_square(source: View, target: View, lanes: int, rows: Any, columns: Any) -> None:
    """Transpose the first `rows` by `columns` of `source` into the square `target`. The rest of that is undefined."""
    vectors = [load(source, (minimum(as_value(rows) - 1, row),), lanes, columns).splat(lanes) for row in range(lanes)]
    for row, vector in enumerate(transpose_vectors(vectors)):
        store(target, (row,), vector, lanes)

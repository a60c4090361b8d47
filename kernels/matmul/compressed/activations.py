"""Prepares A for a product with compressed weights, as one record of words for each chunk of each row.

Beside integer codes, a chunk is rounded to int16 with a scale of its own. That errs by about 2e-5, which is far less
than the weights do, and the integer instruction does twice the multiplications of a float32 one.
"""

import functools
from typing import Any

from dpprims.kernels.language import Value, View, at, device_function, inline, kernel, share, store
from dpprims.kernels.language.micro_kernel import MAX_LANES, MicroKernel, as_int16_pairs
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.matmul.compressed.chunks import Chunking, columns_of, load_padded
from dpprims.kernels.matmul.scaled_kernels import MAGNITUDE, rounded
from dpprims.selector import Constants, DType
from dpprims.selector.expression import maximum

SCALE, OFFSET, HEADER_WORDS = range(3)  # of an integer record; the offset is what the weights' zero point adds to a sum
INT16_MAX = 32767.0
MIN_MAGNITUDE = 2.0**-110  # `INT16_MAX` over this is finite
ROUNDED_ZERO = 0x4B400000  # what `rounded` gives for 0, so subtracting it leaves the integer in all 32 bits


def first_value_word(micro_kernel: MicroKernel) -> int:
    return 0 if micro_kernel.accumulator.is_float else HEADER_WORDS


def record_words(chunking: Chunking, micro_kernel: MicroKernel) -> int:
    return first_value_word(micro_kernel) + chunking.size // micro_kernel.depth_per_word


def _fold(op: str, vectors: list[Value]) -> Value:
    return reduce_lanes(op, [functools.reduce(functools.partial(Value.apply, op), vectors)])


def _quantised(chunking: Chunking, vectors: list[Value], record: View) -> list[Value]:
    """Store the header, and return the integers. A NaN or an infinity makes the scale, and so the sums, non-finite."""
    # As integers, magnitudes keep their order, with NaN last.
    largest = _fold("max", [each.bits_as(DType.INT32) & MAGNITUDE for each in vectors]).bits_as(DType.FLOAT32)
    largest = maximum(largest, MIN_MAGNITUDE)
    steps = INT16_MAX / largest
    integers = [rounded(each, steps) - ROUNDED_ZERO for each in vectors]
    negated_sum = -_fold("add", integers)
    if chunking.encoding.zero_point_type:
        offset = negated_sum.to(DType.FLOAT32).bits_as(DType.INT32)
    else:
        offset = negated_sum * chunking.encoding.middle
    store(record, (SCALE,), (largest * (1 / INT16_MAX)).bits_as(DType.INT32))
    store(record, (OFFSET,), offset)
    return integers


@inline
def _prepare_chunk(c: Constants, row: View, first: int, count: Any, record: View) -> None:
    micro_kernel, lanes = c.tile.micro_kernel, min(c.chunking.size, MAX_LANES)
    starts = range(0, c.chunking.size, lanes)
    vectors = [load_padded(row, first + start, lanes, None if count is None else count - start) for start in starts]
    if not micro_kernel.has_words:
        words = [each.bits_as(DType.INT32) for each in vectors]
    elif micro_kernel.a_type is DType.BFLOAT16:
        words = [as_int16_pairs(each.to(DType.BFLOAT16).bits_as(DType.INT32) >> 16) for each in vectors]
    else:
        words = list(map(as_int16_pairs, _quantised(c.chunking, vectors, record)))
    for number, each in enumerate(words):
        store(record, (first_value_word(micro_kernel) + number * each.lanes,), each, each.lanes)


@device_function
def prepare_tile(c: Constants, a: View, top: int, records: View) -> None:
    """Fill `records`, which is (chunk, row, word), from row `top` on. Rows beyond A's last repeat that one."""
    for number in range(c.tile.rows):
        row = at(a, (min(top + number, a.shape[0] - 1),))
        for chunk in range(records.shape[0]):
            first, count = columns_of(c.chunking, chunk, a.shape[1])
            if count == c.chunking.size:
                _prepare_chunk(c, row, first, None, at(records, (chunk, number)))
            else:
                _prepare_chunk(c, row, first, count, at(records, (chunk, number)))


@kernel
def prepare_tiles(c: Constants, a: View, records: View) -> None:
    first, last = share(records.shape[0])
    for number in range(first, last):
        prepare_tile(c, a, number * c.tile.rows, at(records, (number,)))

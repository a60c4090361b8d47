"""How a kernel finds and decodes the chunks of a compressed matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from dpprims.kernels.language import Value, View, at, inline, load, prefetch, shifted
from dpprims.kernels.language.memory import first_lanes
from dpprims.kernels.language.values import as_value
from dpprims.selector import DType, Tensor
from dpprims.selector.compression import PANEL, CompressedMatrix, Compression, Encoding
from dpprims.selector.expression import fma, minimum, quotient, where

Memory = TypeVar("Memory", Tensor, View)

MAX_CHUNK = 32


@dataclass(frozen=True)
class Chunking:
    """The part of a format that is compiled in."""

    encoding: Encoding
    group_size: int
    size: int
    per_group: int

    @classmethod
    def of(cls, compression: Compression) -> Chunking:
        size = math.gcd(compression.padded_group, MAX_CHUNK)
        return cls(compression.encoding, compression.group_size, size, compression.padded_group // size)

    @property
    def words(self) -> int:
        return self.size // self.encoding.per_word


class Weights(NamedTuple, Generic[Memory]):
    """Each part has the panels as its first axis and a panel's rows as its last. One that is absent is empty."""

    codes: Memory  # (panel, chunk, word, row)
    scales: Memory | tuple[()]  # (panel, group, row)
    zero_points: Memory | tuple[()]


def weights_of(matrix: CompressedMatrix, chunking: Chunking) -> Weights[Tensor]:
    panels, groups, *_ = matrix.codes.shape
    words = chunking.words
    shape = (panels, groups * chunking.per_group, words, PANEL)
    codes = matrix.codes.reshaped(shape)
    assert codes is not None
    scales, zero_points = (
        part.with_constant_strides(2) if part else () for part in (matrix.scales, matrix.zero_points)
    )
    return Weights(codes.with_constant_strides(3), scales, zero_points)


@inline
def rows_from(weights: Weights[View], panel: Any, row: int) -> Weights[View]:
    """One panel, from its row number `row` on."""
    parts = (part and shifted(at(part, (panel,)), (*(0,) * (len(part.shape) - 2), row)) for part in weights)
    return Weights._make(parts)


@inline
def columns_of(chunking: Chunking, chunk: int, columns: int) -> tuple[Any, Any]:
    """The first of the matrix's `columns` that a chunk holds, and their number, which is 0 or less in padding."""
    group = quotient(chunk, chunking.per_group)
    within = (chunk - group * chunking.per_group) * chunking.size
    first = group * chunking.group_size + within
    return first, minimum(minimum(chunking.group_size - within, chunking.size), columns - first)


def per_group(chunking: Chunking, part: View | tuple[()], chunk: int, lanes: int) -> Any:
    """A vector of the chunk's scales or zero points, or None if there are none."""
    return load(part, (quotient(as_value(chunk), chunking.per_group), 0), lanes) if part else None


def bfloat16_at(word: Value, place: int) -> Value:
    return (word & -0x10000 if place else word << 16).bits_as(DType.FLOAT32)


def decoded(chunking: Chunking, panel: Weights[View], chunk: int, word: int, lanes: int) -> Iterator[Value]:
    """The float32 weights in one word of each of `lanes` rows."""
    encoding, codes = chunking.encoding, load(panel.codes, (chunk, word, 0), lanes)
    scale, zero_point = (per_group(chunking, part, chunk, lanes) for part in (panel.scales, panel.zero_points))
    if scale is None:
        return (bfloat16_at(codes, place) for place in range(2))
    offset, mask = -(encoding.middle if zero_point is None else zero_point) * scale, (1 << encoding.bits) - 1
    fields = (Value.apply("lshr", codes, encoding.first_bit(place)) & mask for place in range(encoding.per_word))
    return (fma(field.to(DType.FLOAT32), scale, offset) for field in fields)


@inline
def prefetch_chunk(chunking: Chunking, panel: Weights[View], chunk: int, level: int) -> None:
    """`chunk` may lie beyond the panel's end, and so in the panels that follow."""
    for word in range(chunking.words):
        prefetch(panel.codes, (chunk, word), level)
    for part in (panel.scales, panel.zero_points):
        if part:
            prefetch(part, (quotient(as_value(chunk), chunking.per_group),), level)


def load_padded(row: View, first: Any, lanes: int, count: Any) -> Any:
    """Load a vector of a contiguous row of A. Given `count`, which may be 0 or less, the later lanes are zeros."""
    vector = load(row, (first,), lanes, count)
    # A row of one element has no stride, and loads as a scalar.
    return vector.splat(lanes) if count is None or vector.lanes > 1 else where(first_lanes(count, lanes), vector, 0.0)

"""The register tile: a block of a matrix product A @ B that accumulates in a CPU's vector registers.

The *depth* is the K dimension, which the product sums over. Here it counts the micro-kernel's words: a row of A views
the first element of each word, and B's elements are whole words.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from dpprims.kernels.language.functions import device_function, inline
from dpprims.kernels.language.indexing import next_index, unravel
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, MicroKernel, Sums
from dpprims.kernels.language.views import (
    Index,
    KernelOperands,
    View,
    as_dense,
    at,
    load,
    prefetch,
    private_of,
    shifted,
    store,
)
from dpprims.selector import Device, DType, ceil_div, round_up
from dpprims.selector.expression import maximum, minimum, where

Matrix = TypeVar("Matrix", View, KernelOperands)

LINE = 16  # 32-bit words in a cache line
MAX_ROWS = 8  # each row of A takes a general-purpose register for its address
REGISTERS_PER_VECTOR = 8  # a tile with fewer registers than this for each vector of B would have too few rows
# A model of a core, for comparing tiles.
PORTS, FMA_LATENCY = 2, 4  # it issues two FMAs and two loads a cycle, and an FMA takes four cycles
LOAD_CYCLES = 1 / 16  # a small charge for each load, which favours the tile that reuses its loads most
WIDTH_DISCOUNT = 0.02  # Each vector of width lowers the cost by this share, as A is then read fewer times.
# Each tile height compiles to a separate kernel, so shorter tiles are tried only for matrices of up to these numbers
# of rows, where padding the last tile wastes a large share of the work.
FEW_ROWS, SOME_ROWS = 32, 64
# Separate additions leave a core no room to issue the loop's own instructions, so that loop is unrolled.
UNROLL, STEPS_PER_PREFETCH = 4, 2
MAX_DEPTH_STEP = 4096  # bounds the number of roundings in one accumulator


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` accumulators, each of `lanes` columns."""

    rows: int
    vectors: int
    lanes: int
    micro_kernel: MicroKernel = FLOAT32_FMA

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def cycles(self) -> float:
        """The estimated cycles for one step along the depth, bound by FMA issue, load issue or FMA latency."""
        loads = self.rows + self.vectors
        return max(self.rows * self.vectors, loads, PORTS * FMA_LATENCY) / PORTS + loads * LOAD_CYCLES

    @property
    def unroll(self) -> int:
        """The steps along the depth in one pass of the loop."""
        return UNROLL if self.micro_kernel.adds_separately and self.rows > 1 else 1

    @property
    def indices(self) -> list[tuple[int, int]]:
        """The row and the first column of each accumulator."""
        return [(row, column) for row in range(self.rows) for column in range(0, self.columns, self.lanes)]

    def padded_depth(self, depth: int) -> int:
        """Round `depth` up to whole vectors, which is the unit in which panels are packed."""
        return round_up(depth, self.lanes)

    @classmethod
    def fitting(cls, device: Device, rows: int, columns: int, micro_kernel: MicroKernel = FLOAT32_FMA) -> Tile:
        """Return the tile that covers `rows` by `columns` in the fewest cycles.

        Its width depends on `columns` alone, so that weights are packed once for all batch sizes.
        """

        def tallest(vectors: int) -> Tile:
            # One register holds the broadcast element of A, and one holds each vector of B.
            return cls(min((device.registers - 1 - vectors) // vectors, MAX_ROWS), vectors, device.lanes, micro_kernel)

        def cycles_per_row(tile: Tile) -> float:
            return ceil_div(columns, tile.columns) * tile.cycles / tile.rows * (1 - WIDTH_DISCOUNT * tile.vectors)

        best = min(map(tallest, range(device.registers // REGISTERS_PER_VECTOR, 0, -1)), key=cycles_per_row)
        lower = (4, 1) if rows <= FEW_ROWS else (best.rows - 1,) if rows <= SOME_ROWS else ()
        candidates = (cls(height, best.vectors, best.lanes, micro_kernel) for height in (best.rows, *lower))
        return min(candidates, key=lambda tile: ceil_div(rows, tile.rows) * tile.cycles)


class Prefetch(NamedTuple):
    """Flat memory for `multiply` to prefetch: step `k` along the depth fetches the line at element `k * stride`."""

    memory: View
    stride: int


@inline
def prefetch_two_lines(view: View, start: int, stride: int) -> tuple[Prefetch, ...]:
    """Return prefetches that cover the memory from `start` on, for a stride of up to two cache lines."""
    return tuple(Prefetch(as_dense(view, (first,), 1), stride) for first in (start, start + LINE))


@inline
def zero_sums(tile: Tile) -> Sums:
    return tile.micro_kernel.zeros(tile.lanes, tile.rows * tile.vectors)


@inline
def with_stored(tile: Tile, source: View, sums: Sums) -> Sums:
    """Return `sums` plus the partial sums in `source`.

    Summing each block of a long depth from zero, and adding the earlier blocks afterwards, limits the rounding error.
    """
    return tuple(each + load(source, index, tile.lanes) for each, index in zip(sums, tile.indices, strict=True))


@inline
def store_sums(tile: Tile, target: View, sums: Sums) -> None:
    for index, vector in zip(tile.indices, sums, strict=True):
        store(target, index, vector, tile.lanes)


@inline
def rows_of(matrix: Matrix, shape: Index, first: int, end: int, count: int) -> tuple[Matrix, ...]:
    """Return `count` rows from row `first` on, where the rows run over the leading axes of sizes `shape`.

    Rows from `end` on repeat the last one, so a ragged edge needs no code of its own.
    """
    indices = [unravel(minimum(first, end - 1), shape)]
    for row in range(1, count):
        following = next_index(indices[-1], shape)
        indices.append(
            tuple(where(first + row < end, new, old) for new, old in zip(following, indices[-1], strict=True))
        )
    return tuple(at(matrix, index) for index in indices)


@inline
def _add_outer_product(tile: Tile, sums: Sums, rows: tuple[View, ...], b: View, k: int, width: int | None) -> Sums:
    starts = range(0, tile.columns, tile.lanes)
    counts = [None if width is None else maximum(width - start, 0) for start in starts]
    micro_kernel = tile.micro_kernel
    b_vectors = [micro_kernel.load_b(b, (k, n), tile.lanes, count) for n, count in zip(starts, counts, strict=True)]
    a_words, previous = (micro_kernel.load_a(row, k) for row in rows), iter(sums)
    return tuple(micro_kernel.multiply_add(a, vector, next(previous)) for a in a_words for vector in b_vectors)


@inline
def _prefetch_step(prefetches: tuple[Prefetch, ...], k: int) -> None:
    for memory, stride in prefetches:
        prefetch(memory, (k * stride,))


@inline
def _add_unrolled(
    tile: Tile, sums: Sums, rows: tuple[View, ...], b: View, k: int, prefetches: tuple[Prefetch, ...]
) -> Sums:
    rows, b = shifted(rows, (k,)), shifted(b, (k,))
    for step in range(tile.unroll if tile.unroll > 1 else 0):
        _prefetch_step(() if step % STEPS_PER_PREFETCH else prefetches, k + step)
        sums = _add_outer_product(tile, sums, rows, b, step, None)
    return sums


@device_function
def multiply(
    tile: Tile,
    sums: Sums,
    rows: tuple[View, ...],
    b: View,
    depth: int,
    width: int | None,
    prefetches: tuple[Prefetch, ...],
) -> Sums:
    """Return `sums + rows @ b[:depth]`. Loads of `b` are masked to `width` columns, unless that is None."""
    unrolled = depth // tile.unroll * tile.unroll if tile.unroll > 1 else 0
    for k in range(0, unrolled, tile.unroll):
        sums = _add_unrolled(tile, sums, rows, b, k, prefetches)
    for k in range(unrolled, depth):
        _prefetch_step(prefetches, k)
        sums = _add_outer_product(tile, sums, rows, b, k, width)
    return sums


@inline
def offset_table(size: int) -> View:
    return private_of(DType.INT32, size)


@inline
def store_offset(offsets: View, k: int, a: View, index: Index) -> None:
    """Set `offsets[k]` to the element offset of `index`, which is an index into the last axes of `a`."""
    offset = sum(at * step for at, step in zip(index, a.steps[-len(index) :], strict=True))
    store(offsets, (k,), offset)


@inline
def _at_offset(rows: tuple[View, ...], offsets: View, k: int) -> tuple[View, ...]:
    offset = load(offsets, (k,), ordered=True).to(DType.INT64)
    return tuple(View.of(row.origin + offset, (1,), (0,), row.kind.dtype) for row in rows)


@device_function
def multiply_indirect(tile: Tile, rows: tuple[View, ...], b: View, depth: int, offsets: View) -> Sums:
    """Return `rows @ b[:depth]`, where element `k` of each row lies at the int32 offset `offsets[k]`.

    Use this when the contiguous runs along the depth are too short for a loop each, as in a three-channel image.
    """
    sums = zero_sums(tile)
    for k in range(depth):
        sums = _add_outer_product(tile, sums, _at_offset(rows, offsets, k), b, k, None)
    return sums

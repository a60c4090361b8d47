"""A @ matrix.T, which sums along the groups of the compressed matrix, as a fully connected layer does.

A register tile sums one chunk exactly, and then adds that, scaled, to float32 totals. A few rows of A read the codes
straight from memory. For more, each core first widens the tile's columns of B, once, into its cache.
"""

import math
from collections.abc import Callable
from typing import Any

from dpprims.kernels.language import (
    KernelOperands,
    Value,
    View,
    as_dense,
    at,
    device_function,
    inline,
    item_id,
    kernel,
    load,
    prefetch,
    private,
    share,
    shifted,
    store,
)
from dpprims.kernels.language.micro_kernel import (
    BFLOAT16_PAIRS,
    FLOAT32_FMA,
    INT16_PAIRS,
    MicroKernel,
    Sums,
    accelerated,
)
from dpprims.kernels.language.tile import LINE, MAX_ROWS, Tile, store_sums
from dpprims.kernels.language.values import constant
from dpprims.kernels.matmul.compressed.activations import (
    OFFSET,
    SCALE,
    first_value_word,
    prepare_tile,
    prepare_tiles,
    record_words,
)
from dpprims.kernels.matmul.compressed.chunks import (
    Chunking,
    Weights,
    bfloat16_at,
    per_group,
    prefetch_chunk,
    rows_from,
    weights_of,
)
from dpprims.kernels.matmul.cpu_row import STREAMS
from dpprims.kernels.matmul.matrices import Axes, Epilogue, Sizes, as_matrix, cost_in_bytes, has_unit_stride
from dpprims.kernels.matmul.tile_epilogue import TileOutput, finish_from_memory
from dpprims.selector import Constants, Device, DType, Planner, Tensor, ceil_div, core_each
from dpprims.selector.compression import PANEL, CompressedProduct
from dpprims.selector.expression import fma, minimum
from dpprims.selector.sizes import hint, sym_max

Columns = tuple[Weights[View], ...]  # the weights behind each vector of a tile

MAX_STREAMED_ROWS = 4  # with more, the accumulators leave no registers for decoding
PREFETCH_LINES = 16  # ahead of each stream of codes
BLOCK_SHARE = 1 / 2  # of a core's cache, for the rows of A that one widening of B serves
MIN_BLOCK_TILES = 8  # below this, widening B again costs more than reading A from a further cache


@inline
def _columns(tile: Tile, weights: Weights[View], strip: int) -> Columns:
    """The weights of the tile's columns. Panels beyond the last repeat that one."""
    first, last = strip * (tile.columns // PANEL), weights.codes.shape[0] - 1
    panels = [first, *(minimum(first + number, last) for number in range(1, tile.columns // PANEL))]
    return tuple(rows_from(weights, panel, row) for panel in panels for row in range(0, PANEL, tile.lanes))


def _steps(c: Constants) -> int:
    """The instructions that one accumulator takes for a chunk."""
    return int(c.chunking.size // c.tile.micro_kernel.depth_per_word)


def _widening(c: Constants, columns: Columns, chunk: int) -> Callable[[int], list[Value]]:
    """Return a function from each step of a chunk, in order, to the tile's vectors of B."""
    encoding, steps_per_word, words = c.chunking.encoding, _steps(c) // c.chunking.words, list[Value]()

    def vectors(step: int) -> list[Value]:
        word, place = divmod(step, steps_per_word)
        if place == 0:
            words[:] = (load(each.codes, (chunk, word, 0), c.tile.lanes, ordered=True) for each in columns)
        if steps_per_word == 1:
            return words
        if encoding.scale_type is None:
            return [bfloat16_at(each, place).bits_as(DType.INT32) for each in words]
        return [
            Value.apply("lshr", each, place * encoding.bits) & ((1 << encoding.bits) - 1) * 0x10001 for each in words
        ]

    return vectors


def _chunk_sums(c: Constants, records: View, b_vectors: Callable[[int], list[Value]]) -> Sums:
    tile, micro_kernel = c.tile, c.tile.micro_kernel
    sums: Sums = micro_kernel.zeros(tile.lanes, tile.rows * tile.vectors)
    if c.chunking.encoding.scale_type and not c.chunking.encoding.zero_point_type:
        sums = tuple(load(records, (row, OFFSET)).splat(tile.lanes) for row, _ in tile.indices)
    for step in range(_steps(c)):
        vectors, previous = b_vectors(step), iter(sums)
        words = (load(records, (row, first_value_word(micro_kernel) + step), ordered=True) for row in range(tile.rows))
        sums = tuple(
            micro_kernel.multiply_add(a.bits_as(micro_kernel.b_word), b.bits_as(micro_kernel.b_word), next(previous))
            for a in words
            for b in vectors
        )
    return sums


def _add_to_totals(c: Constants, sums: Sums, records: View, columns: Columns, chunk: int, totals: View) -> None:
    lanes = c.tile.lanes
    for (row, column), value in zip(c.tile.indices, sums, strict=True):
        weights, total = columns[column // lanes], load(totals, (row, column), lanes, ordered=True)
        scale, zero_point = (
            per_group(c.chunking, part, chunk, lanes) for part in (weights.scales, weights.zero_points)
        )
        if scale is not None:
            value = value.to(DType.FLOAT32)
            if zero_point is not None:
                value = fma(zero_point, load(records, (row, OFFSET)).bits_as(DType.FLOAT32), value)
            total = fma(value * load(records, (row, SCALE)).bits_as(DType.FLOAT32), scale, total)
        store(totals, (row, column), total + value if scale is None else total, lanes)


@inline
def _clear(tile: Tile, totals: View) -> None:
    store_sums(tile, totals, (constant(0, DType.FLOAT32, tile.lanes),) * len(tile.indices))


@inline
def _prefetch_ahead(c: Constants, columns: Columns, chunk: int) -> None:
    for panel in columns[:: PANEL // c.tile.lanes]:
        prefetch_chunk(c.chunking, panel, chunk + PREFETCH_LINES // c.chunking.words, level=1)


@inline
def _multiply_codes(c: Constants, records: View, columns: Columns, chunk: int, totals: View) -> None:
    _prefetch_ahead(c, columns, chunk)
    _add_to_totals(c, _chunk_sums(c, records, _widening(c, columns, chunk)), records, columns, chunk, totals)


@inline
def _widen(c: Constants, columns: Columns, chunk: int, target: View) -> None:
    _prefetch_ahead(c, columns, chunk)
    b_vectors = _widening(c, columns, chunk)
    for step in range(_steps(c)):
        for number, vector in enumerate(b_vectors(step)):
            store(target, (step, number * c.tile.lanes), vector, c.tile.lanes)


@inline
def _multiply_widened(c: Constants, records: View, b: View, columns: Columns, chunk: int, totals: View) -> None:
    def b_vectors(step: int) -> list[Any]:
        return [load(b, (step, start), c.tile.lanes, ordered=True) for start in range(0, c.tile.columns, c.tile.lanes)]

    _add_to_totals(c, _chunk_sums(c, records, b_vectors), records, columns, chunk, totals)


@device_function
def _finish(c: Constants, operands: KernelOperands, sizes: Sizes, top: int, strip: int, totals: View) -> None:
    left, rows = strip * c.tile.columns, min(c.tile.rows, sizes.height - top)
    output = TileOutput(shifted(operands, (0, left)), (sizes.height,), (top,), rows, sizes.width - left)
    finish_from_memory(c.tile, c.epilogue, output, totals)


@kernel
def stream_codes(
    c: Constants, a: View, records: View, weights: Weights[View], operands: KernelOperands, sizes: Sizes
) -> None:
    """A is one tile high. Each core prepares it for itself, which is quicker than another launch.

    As in `cpu_row`, a core reads several distant strips side by side.
    """
    own, totals = at(records, (item_id(),)), private(STREAMS, c.tile.rows, c.tile.columns)
    prepare_tile(c, a, 0, own)
    first, last = share((sizes.width + c.tile.columns - 1) // c.tile.columns)
    spacing = (last - first + STREAMS - 1) // STREAMS
    for start in range(first, first + spacing):
        streams = (last - start + spacing - 1) // spacing
        for stream in range(streams):
            _clear(c.tile, at(totals, (stream,)))
        for chunk in range(own.shape[0]):
            for stream in range(streams):
                columns = _columns(c.tile, weights, start + stream * spacing)
                _multiply_codes(c, at(own, (chunk,)), columns, chunk, at(totals, (stream,)))
        for stream in range(streams):
            _finish(c, operands, sizes, 0, start + stream * spacing, at(totals, (stream,)))


@kernel
def multiply_widened(
    c: Constants,
    records: View,
    weights: Weights[View],
    widened: View,
    operands: KernelOperands,
    sizes: Sizes,
    blocks: int,
) -> None:
    """Each task is one of `blocks` of the rows of A, and one strip of columns that is as wide as the tile."""
    own, totals = at(widened, (item_id(),)), private(c.tile.rows, c.tile.columns)
    tiles, chunks, strips = records.shape[0], own.shape[0], (sizes.width + c.tile.columns - 1) // c.tile.columns
    first, last = share(blocks * strips)
    for task in range(first, last):
        block, strip = task // strips, task % strips
        columns = _columns(c.tile, weights, strip)
        for chunk in range(chunks):
            _widen(c, columns, chunk, at(own, (chunk,)))
        # One line of the next strip is prefetched with each chunk, until all have been.
        upcoming, line = as_dense(weights.codes, ((strip + 1) * (c.tile.columns // PANEL),), 1), 0
        lines = chunks * c.chunking.words * (c.tile.columns // PANEL)
        for tile in range(tiles * block // blocks, tiles * (block + 1) // blocks):
            _clear(c.tile, totals)
            for chunk in range(chunks):
                prefetch(upcoming, (min(line + chunk, lines) * LINE,))
                _multiply_widened(c, at(records, (tile, chunk)), at(own, (chunk,)), columns, chunk, totals)
            line += chunks
            _finish(c, operands, sizes, tile * c.tile.rows, strip, totals)


def _micro_kernel(chunking: Chunking, planner: Planner) -> MicroKernel:
    if chunking.encoding.scale_type:
        return accelerated(INT16_PAIRS, planner.device) or INT16_PAIRS
    return (planner.precision is DType.BFLOAT16 and accelerated(BFLOAT16_PAIRS, planner.device)) or FLOAT32_FMA


def _tile(device: Device, micro_kernel: MicroKernel, height: int) -> Tile:
    vectors = max(PANEL // device.lanes, 2)
    if height <= MAX_STREAMED_ROWS:
        return Tile(1 if height == 1 else 2 if height == 2 else MAX_STREAMED_ROWS, vectors, device.lanes, micro_kernel)
    # Besides the accumulators and B, one register holds the word of A and one a product that is yet to be added.
    return Tile(min((device.registers - 2 - vectors) // vectors, MAX_ROWS), vectors, device.lanes, micro_kernel)


def _scratch(planner: Planner, *shape: int) -> Tensor:
    return planner.scratch(shape, DType.INT32).with_constant_strides(3)


def launch(product: CompressedProduct, axes: Axes, planner: Planner) -> None:
    device, sizes, chunking = planner.device, Sizes.of(product), Chunking.of(product.matrix.compression)
    tile, weights = (
        _tile(device, _micro_kernel(chunking, planner), hint(sizes.height)),
        weights_of(product.matrix, chunking),
    )
    a = as_matrix(product.a, axes.of_a, planner, lambda view: has_unit_stride(view, -1))
    epilogue, chunks, strips = (
        Epilogue(product, axes, planner),
        weights.codes.shape[1],
        ceil_div(sizes.width, tile.columns),
    )
    c, cost = Constants(tile=tile, chunking=chunking, epilogue=epilogue.program), cost_in_bytes(product)
    record = (chunks, tile.rows, record_words(chunking, tile.micro_kernel))
    planner.note(f"multiplies {chunking.encoding} weights by {tile.micro_kernel.a_type} inputs")
    workers = max(device.compute_units, 2)  # an axis of size 1 has stride 0, which would compile a separate kernel
    if hint(sizes.height) <= MAX_STREAMED_ROWS and sizes.height <= tile.rows:
        records, dispatch = (
            _scratch(planner, workers, *record),
            core_each(device, strips, cost + product.matrix.words.nbytes),
        )
        planner.launch(stream_codes, dispatch, c, a, records, weights, epilogue.operands, sizes)
    else:
        tiles = ceil_div(sizes.height, tile.rows)
        records, dispatch = _scratch(planner, tiles, *record), core_each(device, tiles * strips, cost)
        preparing = Constants(tile=tile, chunking=chunking)
        planner.launch(prepare_tiles, core_each(device, tiles, a.nbytes + records.nbytes), preparing, a, records)
        block_tiles = max(
            int(BLOCK_SHARE * device.cache_bytes) // DType.INT32.nbytes(math.prod(record)), MIN_BLOCK_TILES
        )
        blocks = sym_max(ceil_div(tiles, block_tiles), ceil_div(dispatch.groups, strips))
        widened = _scratch(planner, workers, chunks, _steps(c), tile.columns)
        planner.launch(multiply_widened, dispatch, c, records, weights, widened, epilogue.operands, sizes, blocks)
    epilogue.finish()

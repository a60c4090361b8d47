"""A @ matrix, as in `gemm` and a layer's gradient. Each term of a sum then has another scale, so it is float32.

A few rows of A decode the weights in registers. For more, and for batches, the matrix is decompressed into scratch.
"""

from dpprims.kernels.language import (
    KernelOperands,
    View,
    at,
    inline,
    kernel,
    load,
    private,
    run,
    share,
    store,
)
from dpprims.kernels.language.tile import rows_of
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.matmul.compressed.chunks import (
    Chunking,
    Weights,
    columns_of,
    decoded,
    load_padded,
    prefetch_chunk,
    rows_from,
    weights_of,
)
from dpprims.kernels.matmul.matrices import (
    Axes,
    Epilogue,
    Sizes,
    as_matrix,
    cost_in_bytes,
    epilogue_of,
    has_unit_stride,
)
from dpprims.selector import Constants, Planner, Product, core_each
from dpprims.selector.compression import PANEL, CompressedProduct
from dpprims.selector.expression import fma, where

MAX_HEIGHT = 16  # from here on, decoding for every `ROWS` rows costs more than writing the matrix out once
ROWS = 4
RESULT_LANES = 4  # every CPU's vectors have this many
PREFETCH_PANELS = 6  # a chunk is a short run of memory, which the hardware does not fetch ahead


@inline
def _add_panel(
    c: Constants, rows: tuple[View, ...], weights: Weights[View], panel: int, chunk: int, count: int, sums: View
) -> None:
    """`sums` is (row of A, column of the chunk, lane). The matrix has `count` rows from this panel on."""
    starts, lanes = range(0, PANEL, c.lanes), c.lanes
    prefetch_chunk(c.chunking, rows_from(weights, panel + PREFETCH_PANELS, 0), chunk, level=1)
    a_vectors = [[load_padded(row, panel * PANEL + start, lanes, count - start) for start in starts] for row in rows]
    for word in range(c.chunking.words):
        parts = [decoded(c.chunking, rows_from(weights, panel, start), chunk, word, lanes) for start in starts]
        for place, b_vectors in enumerate(zip(*parts, strict=True), word * c.chunking.encoding.per_word):
            for row, of_row in enumerate(a_vectors):
                total = load(sums, (row, place), lanes)
                for a, b in zip(of_row, b_vectors, strict=True):
                    total = fma(a, b, total)
                store(sums, (row, place), total, lanes)


@inline
def _finish(c: Constants, sums: View, place: int, operands: KernelOperands, column: int, count: int) -> None:
    results = reduce_lanes("add", [load(sums, (place + each,), c.lanes) for each in range(RESULT_LANES)])
    run(c.epilogue, operands, (column,), (results,), RESULT_LANES, count)


@kernel
def multiply_chunks(c: Constants, a: View, weights: Weights[View], operands: KernelOperands, sizes: Sizes) -> None:
    sums, (height, width, depth) = private(c.rows, c.chunking.size, c.lanes), sizes
    first, last = share(weights.codes.shape[1])
    for chunk in range(first, last):
        left, count = columns_of(c.chunking, chunk, width)
        for top in range(0, height, c.rows):
            rows = rows_of(a, (height,), top, height, c.rows)
            for row in range(c.rows):
                for place in range(c.chunking.size):
                    store(sums, (row, place), 0, c.lanes)
            for panel in range(weights.codes.shape[0]):
                _add_panel(c, rows, weights, panel, chunk, depth - panel * PANEL, sums)
            for row in range(min(c.rows, height - top)):
                for place in range(0, count, RESULT_LANES):
                    _finish(c, at(sums, (row,)), place, at(operands, (top + row,)), left + place, count - place)


def launch(product: CompressedProduct, axes: Axes, planner: Planner) -> None:
    device, sizes, chunking = planner.device, Sizes.of(product), Chunking.of(product.matrix.compression)
    a = as_matrix(product.a, axes.of_a, planner, lambda view: has_unit_stride(view, -1))
    weights, epilogue = weights_of(product.matrix, chunking), Epilogue(product, axes, planner)
    rows = 1 if sizes.height == 1 else ROWS
    c = Constants(rows=rows, lanes=device.lanes, chunking=chunking, epilogue=epilogue.program)
    dispatch = core_each(device, weights.codes.shape[1], cost_in_bytes(product) + product.matrix.words.nbytes)
    planner.launch(multiply_chunks, dispatch, c, a, weights, epilogue.operands, sizes)
    epilogue.finish()


@inline
def _store_chunk(c: Constants, weights: Weights[View], panel: int, chunk: int, target: View) -> None:
    spare = target.shape[0] - 1  # the padding of a group goes there
    left, count = columns_of(c.chunking, chunk, spare)
    for word in range(c.chunking.words):
        for start in range(0, PANEL, c.lanes):
            values = decoded(c.chunking, rows_from(weights, panel, start), chunk, word, c.lanes)
            for place, value in enumerate(values, word * c.chunking.encoding.per_word):
                store(target, (where(count > place, left + place, spare), panel * PANEL + start), value, c.lanes)


@kernel
def decompress(c: Constants, weights: Weights[View], target: View) -> None:
    panels = weights.codes.shape[0]
    first, last = share(weights.codes.shape[1] * panels)
    for task in range(first, last):
        _store_chunk(c, weights, task % panels, task // panels, target)


def decompressed(product: CompressedProduct, planner: Planner) -> Product:
    """Decompress the matrix into scratch, and return the same product on that."""
    planner.note("decompresses the weights")
    compression, chunking = product.matrix.compression, Chunking.of(product.matrix.compression)
    # An odd number of cache lines between columns keeps those of one chunk in different sets of the cache.
    weights, stride = weights_of(product.matrix, chunking), (compression.panels | 1) * PANEL
    target = planner.scratch((compression.columns + 1, stride))
    dispatch = core_each(planner.device, compression.panels * weights.codes.shape[1], target.nbytes)
    planner.launch(decompress, dispatch, Constants(lanes=planner.device.lanes, chunking=chunking), weights, target)
    steps = zip(product.matrix_row.strides, product.matrix_column.strides, strict=True)
    b = target.view(product.shape, (row + column * stride for row, column in steps))
    stores = epilogue_of(product).stores
    return Product.of(product.shape, stores, product.reduced, product.a, b, product.rows, product.columns)

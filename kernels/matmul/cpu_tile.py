"""Plans a product for the CPU's tiled kernel: where it finds B, the sizes of its blocks, and what it prefetches."""

import functools
import math
import operator
from dataclasses import replace
from typing import NamedTuple

from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, MAX_LANES, MicroKernel
from dpprims.kernels.language.tile import LINE, MAX_DEPTH_STEP, Tile
from dpprims.kernels.matmul import compressed, cpu_row, narrow, panels, scaled
from dpprims.kernels.matmul.balance import balanced_blocks, balanced_tile
from dpprims.kernels.matmul.cpu_kernel import (
    MAX_BLOCK_TILES,
    MAX_INDIRECT_DEPTH,
    Blocking,
    Scratch,
    Shapes,
    SourceOfB,
    multiply_blocks,
)
from dpprims.kernels.matmul.matrices import (
    Axes,
    Epilogue,
    Sizes,
    as_matrix,
    cost_in_bytes,
    epilogue_of,
    fused_epilogue,
    has_unit_stride,
    mergeable_runs,
    oriented,
)
from dpprims.kernels.matmul.prologue import Matrix
from dpprims.selector import (
    ON_CPU,
    Constants,
    Params,
    Planner,
    Product,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.compression import CompressedProduct
from dpprims.selector.expression import tensors_in
from dpprims.selector.sizes import always_equal, attempt, hint, is_size, per_shape, sym_max, sym_min, unguarded

# A block of B gets this share of a core's cache, because the next block and the rows of A need room too.
BLOCK_SHARE = 1 / 4
# The next three sizes are multiples of that block's capacity.
WHOLE_B_BLOCKS = 2.5  # a B of this size is still one block, since A is then read only once
CACHED_A_BLOCKS = 2  # an A of this size stays in cache
IN_PLACE_BLOCKS = 1 / 8  # a B of this size is not worth packing, unless more than `IN_PLACE_TILES` tiles read it
IN_PLACE_TILES = 64

# Block sizes and thresholds along the depth (K), in the micro-kernel's words.
COPIED_DEPTH_STEP = 256  # for a row-major B, whose blocks are then wide enough to be copied in long runs
STREAMED_DEPTH_STEP = 16  # for a B that one row of tiles reads in place, where each row is a stream to prefetch
MAX_TRANSPOSED_DEPTH = 128  # for an A that is read transposed in place, where each step is another cache line
SHALLOW_DEPTH = 48  # up to here, prefetching and storing the sums cost as much as the multiplications
SHORT_RUN = 32  # for shorter contiguous runs of K, a loop for each costs more than a table of offsets

SHORT_EPILOGUE = 16  # instructions; a longer epilogue is not worth unrolling over a whole tile
MAX_ROW_IMBALANCE = 1.07  # the idle time that is worth accepting to keep each core on its own rows of A
# If fewer rows of tiles than this reuse a B that is one block, its first read from memory is worth prefetching.
FEW_TILES = 8


def _source_of_b(b: Matrix, is_packed: bool, sizes: Sizes, tile: Tile, capacity: int) -> tuple[SourceOfB, int]:
    """Return where the kernel reads B from, and the most depth in one block of it, which holds `capacity` words."""
    height, width, depth = sizes
    if is_packed:
        fits_one_block = depth * width <= WHOLE_B_BLOCKS * capacity
        return SourceOfB.PACKED, MAX_DEPTH_STEP if fits_one_block else capacity // tile.columns
    if not has_unit_stride(b.lead, -1):
        return SourceOfB.COPIED, capacity // tile.columns
    if not b.prologue and depth * width <= IN_PLACE_BLOCKS * capacity and height <= IN_PLACE_TILES * tile.rows:
        return SourceOfB.IN_PLACE, MAX_DEPTH_STEP
    if not b.prologue and height <= tile.rows:
        return SourceOfB.IN_PLACE, STREAMED_DEPTH_STEP
    return SourceOfB.COPIED, COPIED_DEPTH_STEP


def _max_panels(is_packed: bool, computes_a: bool, sizes: Sizes, tile: Tile, capacity: int, step: int) -> int:
    """Return the most panels in a block of B. A kernel that `computes_a` does so for each block, so wide is better."""
    height, width, depth = sizes
    if is_packed and not computes_a and height <= 2 * width and height * depth <= CACHED_A_BLOCKS * capacity:
        return 1  # each core then fetches only its own panels, one ahead
    if depth <= step and depth * width <= WHOLE_B_BLOCKS * capacity:
        return ceil_div(width, tile.columns)
    return 1 if is_packed and depth > step else max(capacity // (step * tile.columns), 1)


class _Blocks(NamedTuple):
    column_blocks: int
    splits_rows: int
    panels: int  # the most in one block
    partial_tiles: int  # the tiles whose sums a core keeps from one step of the depth to the next
    b_prefetch_stride: int


@per_shape
def _blocks(
    is_packed: bool, computes_a: bool, matrices: int, sizes: Sizes, tile: Tile, capacity: int, step: int, cores: int
) -> _Blocks:
    """Cut the result into blocks, and share those among the cores."""
    height, width, depth = sizes
    tiles_down, tiles_across = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    column_blocks = ceil_div(tiles_across, _max_panels(is_packed, computes_a, sizes, tile, capacity, step))
    if not is_packed and tiles_down < tiles_across:  # split by columns, so that no two cores fetch the same part of B
        column_blocks = min(round_up(column_blocks, cores), tiles_across)
    # If the cores split the rows, each finds its rows of A in its own cache, where it wrote them in the previous layer.
    # That is worth every core fetching all of B, provided that B is small.
    is_b_small = depth * width < 2 * height * (depth + width)
    splits_rows = is_packed and is_b_small and round_up(tiles_down, cores) <= MAX_ROW_IMBALANCE * tiles_down
    if not splits_rows:
        column_blocks = balanced_blocks(matrices * tiles_down, tiles_across, cores, column_blocks)
    block_tiles = min(ceil_div(tiles_down, cores if splits_rows else 1), MAX_BLOCK_TILES)
    block_panels = ceil_div(tiles_across, column_blocks)
    streams_b = is_packed and (column_blocks > 1 or depth > step or tiles_down < FEW_TILES)
    return _Blocks(
        column_blocks,
        int(splits_rows),
        block_panels,
        partial_tiles=block_tiles * block_panels if depth > step else 1,
        b_prefetch_stride=min(ceil_div(tile.columns, block_tiles), 2 * LINE) if streams_b else 0,
    )


@per_shape
def _a_prefetch(tile_stride: int, depth_stride: int, run: int, members: int) -> tuple[int, int]:
    """The distance and stride that prefetch the next tile's rows of A during a loop of `run` steps.

    One stream covers them only if they lie end to end or side by side. Otherwise both numbers are 0.
    All are counted in elements, of which a word has `members`.
    """
    if tile_stride > 2 * LINE * members * run:
        return 0, 0
    return (
        (tile_stride, min(ceil_div(tile_stride, run), LINE * members))
        if depth_stride == members
        else (LINE + tile_stride, depth_stride)
    )


def launch(
    product: Product, axes: Axes, a: Matrix, micro_kernel: MicroKernel, planner: Planner, depth_step: int = 0
) -> None:
    """Plan the launch of `multiply_blocks`. `a` is the product's first factor, with the axes `axes.of_a`.

    If its depth has several axes, it must be scaled here, or have the micro-kernel's type and a last word to read.
    A nonzero `depth_step` comes from tuning, and overrides the limit on the depth of a block.
    """
    device, cost, members = planner.device, cost_in_bytes(product), micro_kernel.depth_per_word
    first_row_axis, first_depth_axis = len(axes.batch), len(axes.batch) + len(axes.rows)
    if is_scaled := narrow.is_scaled(product, micro_kernel):
        integers, row_scales = scaled.rows(product, axes, a, planner)
        a = Matrix.stored(integers)
    last_axis = a.lead.shape[-1]
    converts_a = len(axes.depth) == 1 and (a.lead.dtype != micro_kernel.a_type or last_axis % members > 0)
    computes_a, offset = bool(a.prologue) or converts_a, narrow.offset_of_a(product.a, micro_kernel)
    words = narrow.in_words(a.lead, micro_kernel) if micro_kernel.has_words else a.lead
    a_shape, a_strides = words.shape, words.strides
    shapes = Shapes(
        batch=a_shape[:first_row_axis],
        rows=a_shape[first_row_axis:first_depth_axis],
        depth=a_shape[first_depth_axis:],
        width=Sizes.of(product).width,
        last_axis=last_axis,
    )
    height, width, depth = sizes = Sizes(math.prod(shapes.rows), shapes.width, math.prod(shapes.depth))
    matrices = math.prod(shapes.batch)
    if matrices * height * width == 0:
        return
    tile = Tile.fitting(device, hint(height), hint(width), micro_kernel)
    tiles_across, most_cores = ceil_div(width, tile.columns), core_each(device, device.compute_units, cost).groups
    tile = balanced_tile(tile, *hint((height, matrices * tiles_across, most_cores)))
    tiles_down = ceil_div(height, tile.rows)
    dispatch = core_each(device, matrices * tiles_down * tiles_across, cost)
    cores = dispatch.groups

    if is_scaled:
        integers, column_scales = scaled.columns(product, axes, tile, planner)
        product = narrow.with_sums(product, lambda sums: sums * column_scales * row_scales)
        b, is_packed = Matrix.stored(integers), True
    elif micro_kernel.has_words:
        assert isinstance(product.b, Tensor)
        b, is_packed = Matrix.stored(panels.packed_in_words(product.b, axes.of_b, last_axis, tile, planner)), True
    elif isinstance(product.b, Tensor) and product.b.packed and product.b.distinct == matrices * depth * width:
        b, is_packed = Matrix.stored(panels.packed(product.b, axes.of_b, tile, planner)), True
    else:
        computed = None if isinstance(product.b, Tensor) else Matrix.viewing(product.b, axes.of_b)
        b, is_packed = computed or Matrix.stored(panels.packable(product.b, axes.of_b, planner)), False
    epilogue = Epilogue(narrow.corrected(product, offset, planner) if offset else product, axes, planner)
    is_one_row = (
        always_equal(matrices * height, 1) and len(shapes.depth) == 1 and not (computes_a or micro_kernel.has_words)
    )
    if is_packed and is_one_row and depth and not depth_step:
        assert isinstance(b.argument, Tensor)
        return cpu_row.launch(a.lead, b.argument, width, tile, epilogue, dispatch, planner)
    all_depth, capacity = max(depth, 1), int(BLOCK_SHARE * device.cache_bytes) // micro_kernel.b_word.nbytes()
    source, max_depth = unguarded(_source_of_b, b, is_packed, sizes, tile, capacity)
    step = tile.padded_depth(ceil_div(all_depth, ceil_div(all_depth, depth_step or min(max_depth, MAX_DEPTH_STEP))))
    blocks = _blocks(is_packed, computes_a, matrices, sizes, tile, capacity, step, cores)

    workers = sym_max(cores, 2)  # an axis of size 1 has stride 0, which would compile a separate kernel
    b_shape = (workers, sym_max(blocks.panels, 2), step, tile.columns) if source is SourceOfB.COPIED else (1, 1)
    partial_sums = workers, blocks.partial_tiles * tile.rows * tile.columns
    scratch = Scratch(
        partial_sums=planner.scratch(partial_sums, micro_kernel.accumulator),
        b_panels=planner.scratch(b_shape, micro_kernel.b_word),
        a_rows=planner.scratch((workers, tile.rows, step * members), micro_kernel.a_type) if computes_a else (),
    )

    run = sym_min(step, shapes.depth[-1]) or 1
    tile_stride = tile.rows * a_strides[first_depth_axis - 1]
    a_prefetch = (0, 0) if computes_a else _a_prefetch(tile_stride, a_strides[-1], run, members)
    blocking = Blocking(blocks.column_blocks, step, blocks.splits_rows, blocks.b_prefetch_stride, *a_prefetch)

    is_short = len(shapes.depth) > 1 and hint(shapes.depth[-1]) < SHORT_RUN
    has_short_runs = is_short and attempt(operator.le, depth, sym_min(step, MAX_INDIRECT_DEPTH))
    row_span = sum(size * abs(stride) for size, stride in zip(shapes.depth, a_strides[first_depth_axis:], strict=True))
    shallow = is_packed and not is_size(depth) and attempt(operator.le, depth, sym_min(step, SHALLOW_DEPTH))
    constants = Constants(
        tile=tile,
        source=source,
        a_prologue=a.prologue,
        a_lanes=min(tile.lanes * members, MAX_LANES),  # of the vectors in which A is computed
        a_offset=offset if computes_a else 0,
        b_prologue=b.prologue,
        epilogue=epilogue.program,
        indirect=has_short_runs and row_span < 1 << 31 and source is not SourceOfB.IN_PLACE,  # offsets are int32
        shallow=shallow,  # K is too short for prefetching A and B to pay
        ragged=shallow and (is_size(width) or width % tile.lanes > 0),  # a row's last vector may need a mask
        from_registers=shallow and len(epilogue.program.instructions) <= SHORT_EPILOGUE,
    )
    arguments = a.argument if computes_a else words, b.argument, epilogue.operands, shapes, blocking, scratch
    planner.launch(multiply_blocks, dispatch, constants, *arguments)
    epilogue.finish()


def _is_readable_in_place(micro_kernel: MicroKernel, a: Tensor) -> bool:
    if micro_kernel.has_words:
        return has_unit_stride(a, -1)
    is_shallow_transpose = has_unit_stride(a, -2) and hint(a.shape[-1]) <= MAX_TRANSPOSED_DEPTH
    return a.dtype == FLOAT32_FMA.a_type and (has_unit_stride(a, -1) or is_shallow_transpose)


def _axes_for(product: Product) -> Axes:
    """Return the product's axes, leaving the rows unmerged where that lets the epilogue or A's prologue fuse."""
    axes = Axes.of(product)
    of_prologue = [] if isinstance(product.a, Tensor) else tensors_in([product.a])
    for_prologue, for_both = (
        replace(axes, rows=mergeable_runs(axes.rows[0], tensors))
        for tensors in (of_prologue, of_prologue + epilogue_of(product).tensors)
    )
    return for_both if for_both != for_prologue and fused_epilogue(product, for_both) else for_prologue


def plan(params: Params[Product], planner: Planner, depth_step: int = 0) -> None:
    remaining = compressed.launch(params.work, planner) if isinstance(params.work, CompressedProduct) else params.work
    if remaining is None:
        return
    product = oriented(remaining)
    axes = _axes_for(product)
    micro_kernel = narrow.micro_kernel_for(product.a, product.b, Sizes.of(product), params.precision, planner.device)
    computed = None if isinstance(product.a, Tensor) else Matrix.viewing(product.a, axes.of_a)
    a = computed or Matrix.stored(
        as_matrix(product.a, axes.of_a, planner, functools.partial(_is_readable_in_place, micro_kernel))
    )
    launch(product, axes, a, micro_kernel, planner, depth_step)


VARIANT = Variant("cpu_tile", ON_CPU, plan, tunables={"depth_step": (128, 256, 512)})

"""Attention in one launch. A core packs one head's keys and values, and takes its queries a block at a time.

Only that block's scores exist at any time, so they stay in cache and the memory is linear in the sequence length.
"""

from typing import Generic, NamedTuple, TypeVar

from dpprims.kernels.attention.formulas import Attention
from dpprims.kernels.attention.rows import (
    as_whole,
    causal_constants,
    clear_rows,
    copy_rows,
    key_lengths,
    reduce_row,
    row_step,
    validate,
    visible_keys,
)
from dpprims.kernels.language import (
    Index,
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
    run,
    share,
    shifted,
    size_of,
    transposed,
    unravel,
)
from dpprims.kernels.language.tile import LINE, Prefetch, Tile, multiply, rows_of, store_sums, with_stored, zero_sums
from dpprims.kernels.matmul.balance import coarsest
from dpprims.kernels.matmul.matrices import MULTIPLY_ADDS_PER_BYTE
from dpprims.kernels.matmul.panels import pack
from dpprims.kernels.scatter.rows import position_of
from dpprims.selector import (
    ON_CPU,
    Constants,
    Device,
    DType,
    Params,
    Planner,
    Shape,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import SUM
from dpprims.selector.sizes import hint, per_shape, sym_max

DEPTH_STEP = 128  # rows of a panel that stay in the first-level cache
QUERY_STEP = 24  # blocks of queries are multiples of this, which every tile's height divides
# A block has this many `QUERY_STEP`s: enough to reuse the packed keys, and few enough to share among the cores.
MIN_STEPS, MAX_STEPS = 2, 4
# A block's scores may take a quarter of a core's cache, which also holds the keys and values.
SCORES_IN_CACHE = 4
LARGE = 1 << 10  # a matrix size that does not limit the choice of a tile

T = TypeVar("T")  # a Tensor while planning, and a View in the kernel


class Heads(NamedTuple, Generic[T]):
    """The queries, keys and values, or their gradients, as (batch, head, seq_len, head_dim)."""

    q: T
    k: T
    v: T


class ForwardScratch(NamedTuple, Generic[T]):
    """Each core's own matrices. Panels are the packed right-hand operands of products."""

    scores: T  # a block of q @ k.T, which the unnormalised softmax then overwrites
    factors: T  # one over each row's sum of exponentials
    queries: T
    sums: T  # the unnormalised softmax times v
    key_panels: T
    value_panels: T


class BackwardScratch(NamedTuple, Generic[T]):
    scores: T
    factors: T
    dscores: T  # a block of dy @ v.T, which the gradient of the scores then overwrites
    left: T  # a block of q or of dy, as the left-hand operand
    dq: T
    dk: T
    dv: T
    transposed_key_panels: T
    transposed_value_panels: T
    key_panels: T
    query_panels: T
    dy_panels: T


@device_function
def _product(tile: Tile, a: View, panels: View, target: View, sizes: Index, accumulate: bool) -> None:
    """Store a @ panels in `target`, or add it if `accumulate`. `target` must have room for whole tiles."""
    height, width, depth = sizes
    for column in range(0, width, tile.columns):
        for k in range(0, depth, DEPTH_STEP):
            b, length = shifted(at(panels, (column // tile.columns,)), (k,)), min(DEPTH_STEP, depth - k)
            for row in range(0, height, tile.rows):
                corner, rows = (
                    shifted(target, (row, column)),
                    rows_of(shifted(a, (0, k)), (height,), row, height, tile.rows),
                )
                next_panel = as_dense(b, (length, row // tile.rows * length * LINE), 1)
                sums = multiply(tile, zero_sums(tile), rows, b, length, None, (Prefetch(next_panel, LINE),))
                store_sums(tile, corner, with_stored(tile, corner, sums) if accumulate or k else sums)


@inline
def _scaled(sums: View, factors: View, row: int, column: int, lanes: int, count: int) -> tuple[Value]:
    return (load(sums, (row, column), lanes, count) * load(factors, (row, 0)),)


@device_function
def _store_result(c: Constants, sums: View, factors: View, operands: KernelOperands, height: int, width: int) -> None:
    """Finish the softmax by scaling each row of `sums`, and run the epilogue on it."""
    for row in range(height):
        for column in range(0, width, c.key_tile.lanes):
            given = _scaled(sums, factors, row, column, c.key_tile.lanes, width - column)
            run(c.epilogue, operands, (row, column), given, c.key_tile.lanes, width - column)


@device_function
def _each_row(
    step: Constants, operands: KernelOperands, head: Index, top: int, blocks: tuple[View, ...], rows: int, keys: int
) -> None:
    """Run the reduction `step` over the first `keys` scores of each of `rows` queries, from query `top` on."""
    for row in range(rows):
        reduce_row(step, operands, (*head, top + row), blocks, row, keys)


@kernel
def attend(
    c: Constants,
    inputs: Heads[View],
    lengths: View | Value,
    softmax: KernelOperands,
    result: KernelOperands,
    block_size: int,
    scratch: ForwardScratch[View],
) -> None:
    """Run the forward pass. A task is one block of queries of one head.

    `softmax` and `result` are the operands of the softmax and of the epilogue. `own` is this core's scratch.
    """
    (q, k, v), own = inputs, at(scratch, (item_id(),))
    (batch, heads, queries, head_dim), (key_heads, capacity, value_dim) = q.shape, v.shape[1:]
    group = heads // key_heads
    grid = batch, key_heads, group, (queries + block_size - 1) // block_size
    first, last = share(size_of(grid))
    for number in range(first, last):
        item, key_head, member, block = unravel(number, grid)
        head, top, keys = (item, key_head * group + member), block * block_size, position_of(lengths, item, capacity)
        if member + block == 0 or number == first:
            pack(c.key_tile, transposed(at(k, (item, key_head))), own.key_panels, head_dim, keys)
            pack(c.value_tile, at(v, (item, key_head)), own.value_panels, keys, value_dim)
        rows = min(block_size, queries - top)
        visible = visible_keys(c, top + rows, queries, keys)
        copy_rows(c.key_tile, shifted(at(q, head), (top,)), own.queries, rows, head_dim)
        _product(c.key_tile, own.queries, own.key_panels, own.scores, (rows, visible, head_dim), False)
        _each_row(c.softmax, softmax, head, top, (own.scores, own.factors), rows, visible)
        _product(c.value_tile, own.scores, own.value_panels, own.sums, (rows, value_dim, visible), False)
        clear_rows(c.key_tile, own.sums, 0 if visible else rows, value_dim)
        _store_result(c, own.sums, own.factors, shifted(at(result, head), (top,)), rows, value_dim)


@device_function
def _store_padded(tile: Tile, source: View, target: View, rows: int) -> None:
    """Copy the first `rows` of the matrix `target` from `source`, and clear the others."""
    height, width = target.shape
    copy_rows(tile, source, target, rows, width)
    clear_rows(tile, shifted(target, (rows,)), height - rows, width)


@kernel
def attend_backward(
    c: Constants,
    inputs: Heads[View],
    lengths: View | Value,
    dy: View,
    gradients: Heads[View],
    softmax: KernelOperands,
    softmax_gradient: KernelOperands,
    block_size: int,
    scratch: BackwardScratch[View],
) -> None:
    """Compute dq, dk and dv, recomputing the softmax for each block of queries.

    A core takes whole groups of heads, since every block of their queries adds to all of dk and dv.
    """
    (q, k, v), own = inputs, at(scratch, (item_id(),))
    (batch, heads, queries, head_dim), (key_heads, capacity, value_dim) = q.shape, v.shape[1:]
    buffers, group = (own.scores, own.factors, own.dscores), heads // key_heads
    blocks = (queries + block_size - 1) // block_size
    first, last = share(batch * key_heads)
    for number in range(first, last):
        key_head = unravel(number, (batch, key_heads))
        keys = position_of(lengths, key_head[0], capacity)
        pack(c.key_tile, transposed(at(k, key_head)), own.transposed_key_panels, head_dim, keys)
        pack(c.key_tile, transposed(at(v, key_head)), own.transposed_value_panels, value_dim, keys)
        pack(c.head_tile, at(k, key_head), own.key_panels, keys, head_dim)
        for step in range(group * blocks):
            head, top = (key_head[0], key_head[1] * group + step // blocks), step % blocks * block_size
            rows, adds = min(block_size, queries - top), step > 0
            q_block, dy_block = shifted(at(q, head), (top,)), shifted(at(dy, head), (top,))
            # Whole tiles are added to dk and dv, so the causal limit is rounded up. The first block takes all the
            # keys, because it initialises dk and dv.
            limit = (visible_keys(c, top + rows, queries, keys) + QUERY_STEP - 1) // QUERY_STEP * QUERY_STEP
            visible = min(limit, keys) if adds else keys
            copy_rows(c.key_tile, q_block, own.left, rows, head_dim)
            _product(c.key_tile, own.left, own.transposed_key_panels, own.scores, (rows, visible, head_dim), False)
            copy_rows(c.key_tile, dy_block, own.left, rows, value_dim)
            _product(c.key_tile, own.left, own.transposed_value_panels, own.dscores, (rows, visible, value_dim), False)
            _each_row(c.softmax, softmax, head, top, buffers, rows, visible)
            _each_row(c.softmax_gradient, softmax_gradient, head, top, buffers, rows, visible)
            _product(c.head_tile, own.dscores, own.key_panels, own.dq, (rows, head_dim, visible), False)
            clear_rows(c.key_tile, own.dq, 0 if visible else rows, head_dim)
            copy_rows(c.key_tile, own.dq, shifted(at(gradients.q, head), (top,)), rows, head_dim)
            pack(c.head_tile, q_block, own.query_panels, rows, head_dim)
            _product(c.head_tile, transposed(own.dscores), own.query_panels, own.dk, (visible, head_dim, rows), adds)
            pack(c.value_tile, dy_block, own.dy_panels, rows, value_dim)
            _product(c.value_tile, transposed(own.scores), own.dy_panels, own.dv, (visible, value_dim, rows), adds)
        _store_padded(c.key_tile, own.dk, at(gradients.k, key_head), keys)
        _store_padded(c.key_tile, own.dv, at(gradients.v, key_head), keys)


@per_shape
def _block_size(shape: Shape, is_backward: bool, cores: int, device: Device) -> int:
    """Return the number of queries whose scores fit the cache, or fewer if that would leave cores idle."""
    batch, heads, queries, keys = shape
    fitting = device.cache_bytes // SCORES_IN_CACHE // DType.FLOAT32.nbytes(keys)
    largest = min(max(fitting // QUERY_STEP, MIN_STEPS), MAX_STEPS) * QUERY_STEP

    def busiest(block: int) -> int:
        return ceil_div(batch * heads * ceil_div(queries, block), cores) * min(block, queries)

    return largest if is_backward else coarsest(range(largest, 0, -QUERY_STEP), busiest, cores)


def plan(params: Params[Attention], planner: Planner, block: int = 0) -> None:
    work, device = params.work, planner.device
    (batch, heads, queries, keys), head_dim, value_dim = work.shape, work.q.shape[3], work.v.shape[3]
    # The register tiles for products whose N is the number of keys, the head_dim of q and k, and that of v.
    key_tile, head_tile, value_tile = (Tile.fitting(device, LARGE, n) for n in hint((LARGE, head_dim, value_dim)))
    cost = size_of(work.shape) * (head_dim + value_dim) // MULTIPLY_ADDS_PER_BYTE
    block = block or _block_size(
        work.shape, bool(work.gradients), core_each(device, device.compute_units, cost).groups, device
    )
    dispatch = core_each(
        device, batch * (work.k.shape[1] if work.gradients else heads * ceil_div(queries, block)), cost
    )
    workers = sym_max(dispatch.groups, 2)  # an axis of size 1 would have stride 0, and so need another kernel

    def matrix(rows: int, columns: int, tile: Tile) -> Tensor:
        return planner.scratch((workers, round_up(rows, QUERY_STEP), round_up(columns, tile.columns) + LINE))

    def panels(depth: int, columns: int, tile: Tile) -> Tensor:
        count = sym_max(ceil_div(columns, tile.columns), 2)
        return planner.scratch((workers, count, tile.padded_depth(depth), tile.columns))

    scores, factors = matrix(block, keys, key_tile), planner.scratch((workers, block, 1))
    softmax, softmax_operands = row_step(
        work.weights(as_whole(scores, work.shape), as_whole(factors, work.shape)), device.lanes, scores, factors
    )
    inputs, left = (Heads(work.q, work.k, work.v), key_lengths(work)), matrix(block, max(head_dim, value_dim), key_tile)
    common = {"key_tile": key_tile, "value_tile": value_tile, "softmax": softmax, **causal_constants(work)}
    if work.epilogue:
        epilogue, result = work.epilogue.as_program(given=[SUM])
        forward = ForwardScratch(
            scores,
            factors,
            queries=left,
            sums=matrix(block, value_dim, value_tile),
            key_panels=panels(head_dim, keys, key_tile),
            value_panels=panels(keys, value_dim, value_tile),
        )
        constants = Constants(**common, epilogue=epilogue)
        planner.launch(attend, dispatch, constants, *inputs, softmax_operands, result, block, forward)
        return
    blocks = scores, factors, matrix(block, keys, key_tile)
    loop = work.score_gradients(*(as_whole(each, work.shape) for each in blocks))
    softmax_gradient, gradient_operands = row_step(loop, device.lanes, *blocks)
    backward = BackwardScratch(
        *blocks,
        left,
        dq=matrix(block, head_dim, head_tile),
        dk=matrix(keys, head_dim, head_tile),
        dv=matrix(keys, value_dim, value_tile),
        transposed_key_panels=panels(head_dim, keys, key_tile),
        transposed_value_panels=panels(value_dim, keys, key_tile),
        key_panels=panels(keys, head_dim, head_tile),
        query_panels=panels(block, head_dim, head_tile),
        dy_panels=panels(block, value_dim, value_tile),
    )
    constants = Constants(**common, head_tile=head_tile, softmax_gradient=softmax_gradient)
    tensors = *inputs, work.y, Heads(*work.gradients)
    planner.launch(attend_backward, dispatch, constants, *tensors, softmax_operands, gradient_operands, block, backward)


VARIANT = Variant("cpu_fused", ON_CPU, plan, validate=validate, tunables={"block": (24, 48, 96)})

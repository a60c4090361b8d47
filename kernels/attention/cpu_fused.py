"""Attention in one launch. A core packs one head's keys and values, and takes its queries a block at a time.

Only that block's scores exist at any time, so they stay in cache and the memory is linear in the sequence length.
"""

from typing import Generic, NamedTuple, TypeVar

from dpprims.kernels.attention.formulas import Attention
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
    store,
    transposed,
    unravel,
)
from dpprims.kernels.language.tile import LINE, Prefetch, Tile, multiply, rows_of, store_sums, with_stored, zero_sums
from dpprims.kernels.matmul.balance import coarsest
from dpprims.kernels.matmul.matrices import MULTIPLY_ADDS_PER_BYTE
from dpprims.kernels.matmul.panels import pack
from dpprims.kernels.reduction.accumulators import run_stages
from dpprims.kernels.reduction.stages import schedule
from dpprims.kernels.reduction.sweep import sweep
from dpprims.selector import (
    ON_CPU,
    Constants,
    Device,
    DType,
    Loop,
    Number,
    Params,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import SUM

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
def _copy(tile: Tile, source: View, target: View, height: int, width: int) -> None:
    for row in range(height):
        for column in range(0, width, tile.lanes):
            value = load(source, (row, column), tile.lanes, width - column)
            store(target, (row, column), value, tile.lanes, width - column)


@inline
def _query_operands(
    step: Constants, operands: KernelOperands, index: Index, blocks: tuple[View, ...], row: int
) -> KernelOperands:
    """Return one query's operands, with its row of `blocks` in place of each placeholder from `as_whole`.

    `step.blocks` gives each operand's index in `blocks`, or None if it is an ordinary tensor, such as the mask.
    """
    pairs = zip(step.blocks, at(operands, index), strict=True)
    return tuple(operand if block is None else at(blocks[block], (row,)) for block, operand in pairs)


@device_function
def _each_row(
    step: Constants, operands: KernelOperands, head: Index, top: int, blocks: tuple[View, ...], rows: int, keys: int
) -> None:
    """Run the reduction `step` over the first `keys` scores of each of `rows` queries, from query `top` on."""
    for row in range(rows):
        row_operands = _query_operands(step, operands, (*head, top + row), blocks, row)
        run(step.schedule.finish, row_operands, (), run_stages(step.schedule, step.sweep, row_operands, (keys,), None))


@kernel
def attend(
    c: Constants,
    inputs: Heads[View],
    softmax: KernelOperands,
    result: KernelOperands,
    block_size: int,
    scratch: ForwardScratch[View],
) -> None:
    """Run the forward pass. A task is one block of queries of one head.

    `softmax` and `result` are the operands of the softmax and of the epilogue. `own` is this core's scratch.
    """
    (q, k, v), own = inputs, at(scratch, (item_id(),))
    (batch, heads, queries, head_dim), (keys, value_dim) = q.shape, v.shape[2:]
    grid = batch, heads, (queries + block_size - 1) // block_size
    first, last = share(size_of(grid))
    for number in range(first, last):
        index = unravel(number, grid)
        head, top = index[:2], index[2] * block_size
        if top == 0 or number == first:
            pack(c.key_tile, transposed(at(k, head)), own.key_panels, head_dim, keys)
            pack(c.value_tile, at(v, head), own.value_panels, keys, value_dim)
        rows = min(block_size, queries - top)
        # A causal mask hides the keys after the block's last query, so their scores are never computed.
        visible = min(top + rows, keys) if c.causal else keys
        _copy(c.key_tile, shifted(at(q, head), (top,)), own.queries, rows, head_dim)
        _product(c.key_tile, own.queries, own.key_panels, own.scores, (rows, visible, head_dim), False)
        _each_row(c.softmax, softmax, head, top, (own.scores, own.factors), rows, visible)
        _product(c.value_tile, own.scores, own.value_panels, own.sums, (rows, value_dim, visible), False)
        _store_result(c, own.sums, own.factors, shifted(at(result, head), (top,)), rows, value_dim)


@kernel
def attend_backward(
    c: Constants,
    inputs: Heads[View],
    dy: View,
    gradients: Heads[View],
    softmax: KernelOperands,
    softmax_gradient: KernelOperands,
    block_size: int,
    scratch: BackwardScratch[View],
) -> None:
    """Compute dq, dk and dv, recomputing the softmax for each block of queries.

    A core takes whole heads, since every block of queries adds to all of dk and dv.
    """
    (q, k, v), own = inputs, at(scratch, (item_id(),))
    (batch, heads, queries, head_dim), (keys, value_dim) = q.shape, v.shape[2:]
    buffers = own.scores, own.factors, own.dscores
    first, last = share(batch * heads)
    for number in range(first, last):
        head = unravel(number, (batch, heads))
        pack(c.key_tile, transposed(at(k, head)), own.transposed_key_panels, head_dim, keys)
        pack(c.key_tile, transposed(at(v, head)), own.transposed_value_panels, value_dim, keys)
        pack(c.head_tile, at(k, head), own.key_panels, keys, head_dim)
        for top in range(0, queries, block_size):
            rows = min(block_size, queries - top)
            q_block, dy_block = shifted(at(q, head), (top,)), shifted(at(dy, head), (top,))
            # Whole tiles are added to dk and dv, so the causal limit is a multiple of the block size. The first block
            # takes all the keys, because it initialises dk and dv.
            visible = min(top + block_size, keys) if c.causal and top else keys
            _copy(c.key_tile, q_block, own.left, rows, head_dim)
            _product(c.key_tile, own.left, own.transposed_key_panels, own.scores, (rows, visible, head_dim), False)
            _copy(c.key_tile, dy_block, own.left, rows, value_dim)
            _product(c.key_tile, own.left, own.transposed_value_panels, own.dscores, (rows, visible, value_dim), False)
            _each_row(c.softmax, softmax, head, top, buffers, rows, visible)
            _each_row(c.softmax_gradient, softmax_gradient, head, top, buffers, rows, visible)
            _product(c.head_tile, own.dscores, own.key_panels, own.dq, (rows, head_dim, visible), False)
            _copy(c.key_tile, own.dq, shifted(at(gradients.q, head), (top,)), rows, head_dim)
            pack(c.head_tile, q_block, own.query_panels, rows, head_dim)
            _product(c.head_tile, transposed(own.dscores), own.query_panels, own.dk, (visible, head_dim, rows), top > 0)
            pack(c.value_tile, dy_block, own.dy_panels, rows, value_dim)
            _product(c.value_tile, transposed(own.scores), own.dy_panels, own.dv, (visible, value_dim, rows), top > 0)
        _copy(c.key_tile, own.dk, at(gradients.k, head), keys, head_dim)
        _copy(c.key_tile, own.dv, at(gradients.v, head), keys, value_dim)


def validate(params: Params[Attention], device: Device) -> str | None:
    return "does not take empty tensors" if any(tensor.size == 0 for tensor in params.work.main_sources) else None


def _block_size(work: Attention, cores: int, device: Device) -> int:
    """Return the number of queries whose scores fit the cache, or fewer if that would leave cores idle."""
    batch, heads, queries, keys = work.shape
    fitting = device.cache_bytes // SCORES_IN_CACHE // DType.FLOAT32.nbytes(keys)
    largest = min(max(fitting // QUERY_STEP, MIN_STEPS), MAX_STEPS) * QUERY_STEP

    def busiest(block: int) -> int:
        return ceil_div(batch * heads * ceil_div(queries, block), cores) * min(block, queries)

    return largest if work.gradients else coarsest(range(largest, 0, -QUERY_STEP), busiest, cores)


def plan(params: Params[Attention], planner: Planner, block: int = 0) -> None:
    work, device = params.work, planner.device
    (batch, heads, queries, keys), head_dim, value_dim = work.shape, work.q.shape[3], work.v.shape[3]
    # The register tiles for products whose N is the number of keys, the head_dim of q and k, and that of v.
    key_tile, head_tile, value_tile = (Tile.fitting(device, LARGE, columns) for columns in (LARGE, head_dim, value_dim))
    cost = size_of(work.shape) * (head_dim + value_dim) // MULTIPLY_ADDS_PER_BYTE
    block = block or _block_size(work, core_each(device, device.compute_units, cost).groups, device)
    dispatch = core_each(device, batch * heads * (1 if work.gradients else ceil_div(queries, block)), cost)
    workers = max(dispatch.groups, 2)  # an axis of size 1 would have stride 0, and so need another kernel

    def matrix(rows: int, columns: int, tile: Tile) -> Tensor:
        return planner.scratch((workers, round_up(rows, QUERY_STEP), round_up(columns, tile.columns) + LINE))

    def panels(depth: int, columns: int, tile: Tile) -> Tensor:
        count = max(ceil_div(columns, tile.columns), 2)
        return planner.scratch((workers, count, tile.padded_depth(depth), tile.columns))

    def as_whole(tensor: Tensor) -> Tensor:
        """Return a placeholder that lets a core's block appear in a loop over the whole matrix of scores.

        In the kernel, `_query_operands` replaces it with a row of the block.
        """
        return tensor.view((*work.shape[:3], max(keys, 2) if tensor.shape[2] > 1 else 1), (0, 0, 0, 1))

    def row_step(loop: Loop, *blocks: Tensor) -> tuple[Constants, tuple[Tensor | Number, ...]]:
        """Compile `loop` for `_each_row`, and return its constants and its operands."""
        stages, operands = schedule(loop, device.lanes)
        numbers = {tensor.slot: number for number, tensor in enumerate(blocks)}
        block_of_operand = tuple(numbers.get(each.slot) for each in operands)
        return Constants(schedule=stages, sweep=sweep, blocks=block_of_operand), operands

    scores, factors = matrix(block, keys, key_tile), planner.scratch((workers, block, 1))
    softmax, softmax_operands = row_step(work.weights(as_whole(scores), as_whole(factors)), scores, factors)
    inputs, left = Heads(work.q, work.k, work.v), matrix(block, max(head_dim, value_dim), key_tile)
    common = {"key_tile": key_tile, "value_tile": value_tile, "causal": work.causal, "softmax": softmax}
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
        planner.launch(attend, dispatch, constants, inputs, softmax_operands, result, block, forward)
        return
    blocks = scores, factors, matrix(block, keys, key_tile)
    softmax_gradient, gradient_operands = row_step(work.score_gradients(*map(as_whole, blocks)), *blocks)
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
    tensors = inputs, work.y, Heads(*work.gradients)
    planner.launch(attend_backward, dispatch, constants, *tensors, softmax_operands, gradient_operands, block, backward)


VARIANT = Variant("cpu_fused", ON_CPU, plan, validate=validate, tunables={"block": (24, 48, 96)})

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
MIN_STEPS, MAX_STEPS = 2, 4  # in a block: enough to reuse the keys' panels, and few enough to share among the cores
SCORES_IN_CACHE = 4  # a block's scores may take one part in so many of a core's cache, beside the keys and values
LARGE = 1 << 10  # a matrix size that does not limit the choice of a tile

T = TypeVar("T")  # a Tensor while planning, and a View in the kernel


class Heads(NamedTuple, Generic[T]):
    """The queries, keys and values, or their gradients, as (batch, head, length, width)."""

    q: T
    k: T
    v: T


class ForwardScratch(NamedTuple, Generic[T]):
    """Each core's own matrices. Panels are the packed right-hand operands of products."""

    scores: T
    factors: T  # one over each row's sum of exponentials
    queries: T
    sums: T
    key_panels: T
    value_panels: T


class BackwardScratch(NamedTuple, Generic[T]):
    scores: T
    factors: T
    dscores: T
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
def _product(tile: Tile, a: View, panels: View, target: View, sizes: Index, adds: bool) -> None:
    """Store a @ panels in `target`, or add it if `adds`. It writes whole tiles, for which `target` must have room."""
    height, width, depth = sizes
    for column in range(0, width, tile.columns):
        for k in range(0, depth, DEPTH_STEP):
            b, length = shifted(at(panels, (column // tile.columns,)), (k,)), min(DEPTH_STEP, depth - k)
            for row in range(0, height, tile.rows):
                place, rows = (
                    shifted(target, (row, column)),
                    rows_of(shifted(a, (0, k)), (height,), row, height, tile.rows),
                )
                next_panel = as_dense(b, (length, row // tile.rows * length * LINE), 1)
                sums = multiply(tile, zero_sums(tile), rows, b, length, None, (Prefetch(next_panel, LINE),))
                store_sums(tile, place, with_stored(tile, place, sums) if adds or k else sums)


@inline
def _scaled(sums: View, factors: View, row: int, column: int, lanes: int, count: int) -> tuple[Value]:
    return (load(sums, (row, column), lanes, count) * load(factors, (row, 0)),)


@device_function
def _store_result(c: Constants, sums: View, factors: View, operands: KernelOperands, height: int, width: int) -> None:
    """Finish the softmax by scaling each row of `sums`, and run the epilogue on it."""
    for row in range(height):
        for column in range(0, width, c.by_key.lanes):
            given = _scaled(sums, factors, row, column, c.by_key.lanes, width - column)
            run(c.epilogue, operands, (row, column), given, c.by_key.lanes, width - column)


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
    """Return one query's operands. Those that stand for the whole matrix of scores become rows of `blocks`."""
    pairs = zip(step.blocks, at(operands, index), strict=True)
    return tuple(operand if block is None else at(blocks[block], (row,)) for block, operand in pairs)


@device_function
def _each_row(
    step: Constants, operands: KernelOperands, head: Index, top: int, blocks: tuple[View, ...], rows: int, keys: int
) -> None:
    """Run a reduction over the first `keys` scores of each of `rows` queries, from the query `top` on."""
    for row in range(rows):
        segment = _query_operands(step, operands, (*head, top + row), blocks, row)
        run(step.schedule.finish, segment, (), run_stages(step.schedule, step.sweep, segment, (keys,), None))


@kernel
def attend(
    c: Constants,
    inputs: Heads[View],
    softmax: KernelOperands,
    result: KernelOperands,
    block: int,
    scratch: ForwardScratch[View],
) -> None:
    (q, k, v), own = inputs, at(scratch, (item_id(),))
    (batch, heads, queries, width), (keys, out_width) = q.shape, v.shape[2:]
    blocks = batch, heads, (queries + block - 1) // block
    first, last = share(size_of(blocks))
    for number in range(first, last):
        index = unravel(number, blocks)
        head, top = index[:2], index[2] * block
        if top == 0 or number == first:
            pack(c.by_key, transposed(at(k, head)), own.key_panels, width, keys)
            pack(c.by_value, at(v, head), own.value_panels, keys, out_width)
        rows = min(block, queries - top)
        visible = min(top + rows, keys) if c.causal else keys
        _copy(c.by_key, shifted(at(q, head), (top,)), own.queries, rows, width)
        _product(c.by_key, own.queries, own.key_panels, own.scores, (rows, visible, width), False)
        _each_row(c.softmax, softmax, head, top, (own.scores, own.factors), rows, visible)
        _product(c.by_value, own.scores, own.value_panels, own.sums, (rows, out_width, visible), False)
        _store_result(c, own.sums, own.factors, shifted(at(result, head), (top,)), rows, out_width)


@kernel
def attend_backward(
    c: Constants,
    inputs: Heads[View],
    dy: View,
    gradients: Heads[View],
    softmax: KernelOperands,
    softmax_gradient: KernelOperands,
    block: int,
    scratch: BackwardScratch[View],
) -> None:
    """A core takes whole heads, since every block of queries adds to all of dk and dv."""
    (q, k, v), own = inputs, at(scratch, (item_id(),))
    (batch, heads, queries, width), (keys, out_width) = q.shape, v.shape[2:]
    blocks = own.scores, own.factors, own.dscores
    first, last = share(batch * heads)
    for number in range(first, last):
        head = unravel(number, (batch, heads))
        pack(c.by_key, transposed(at(k, head)), own.transposed_key_panels, width, keys)
        pack(c.by_key, transposed(at(v, head)), own.transposed_value_panels, out_width, keys)
        pack(c.by_width, at(k, head), own.key_panels, keys, width)
        for top in range(0, queries, block):
            rows = min(block, queries - top)
            q_block, dy_block = shifted(at(q, head), (top,)), shifted(at(dy, head), (top,))
            # This must end on a whole tile, as tiles add to dk and dv. The first block initialises all of those.
            visible = min(top + block, keys) if c.causal and top else keys
            _copy(c.by_key, q_block, own.left, rows, width)
            _product(c.by_key, own.left, own.transposed_key_panels, own.scores, (rows, visible, width), False)
            _copy(c.by_key, dy_block, own.left, rows, out_width)
            _product(c.by_key, own.left, own.transposed_value_panels, own.dscores, (rows, visible, out_width), False)
            _each_row(c.softmax, softmax, head, top, blocks, rows, visible)
            _each_row(c.softmax_gradient, softmax_gradient, head, top, blocks, rows, visible)
            _product(c.by_width, own.dscores, own.key_panels, own.dq, (rows, width, visible), False)
            _copy(c.by_key, own.dq, shifted(at(gradients.q, head), (top,)), rows, width)
            pack(c.by_width, q_block, own.query_panels, rows, width)
            _product(c.by_width, transposed(own.dscores), own.query_panels, own.dk, (visible, width, rows), top > 0)
            pack(c.by_value, dy_block, own.dy_panels, rows, out_width)
            _product(c.by_value, transposed(own.scores), own.dy_panels, own.dv, (visible, out_width, rows), top > 0)
        _copy(c.by_key, own.dk, at(gradients.k, head), keys, width)
        _copy(c.by_key, own.dv, at(gradients.v, head), keys, out_width)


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
    (batch, heads, queries, keys), width, out_width = work.shape, work.q.shape[3], work.v.shape[3]
    # The tiles of the products whose columns are the keys, the width of q and k, and the width of v.
    by_key, by_width, by_value = (Tile.fitting(device, LARGE, columns) for columns in (LARGE, width, out_width))
    cost = size_of(work.shape) * (width + out_width) // MULTIPLY_ADDS_PER_BYTE
    block = block or _block_size(work, core_each(device, device.compute_units, cost).groups, device)
    dispatch = core_each(device, batch * heads * (1 if work.gradients else ceil_div(queries, block)), cost)
    workers = max(dispatch.groups, 2)  # an axis of size 1 would have stride 0, and so need another kernel

    def matrix(rows: int, columns: int, tile: Tile) -> Tensor:
        return planner.scratch((workers, round_up(rows, QUERY_STEP), round_up(columns, tile.columns) + LINE))

    def panels(depth: int, columns: int, tile: Tile) -> Tensor:
        count = max(ceil_div(columns, tile.columns), 2)
        return planner.scratch((workers, count, tile.padded_depth(depth), tile.columns))

    def as_whole(tensor: Tensor) -> Tensor:
        """Let a core's block stand for the whole matrix in a loop. `_query_operands` puts the block back."""
        return tensor.view((*work.shape[:3], max(keys, 2) if tensor.shape[2] > 1 else 1), (0, 0, 0, 1))

    def row_step(loop: Loop, *blocks: Tensor) -> tuple[Constants, tuple[Tensor | Number, ...]]:
        stages, operands = schedule(loop, device.lanes)
        numbers = {tensor.slot: number for number, tensor in enumerate(blocks)}
        return Constants(
            schedule=stages, sweep=sweep, blocks=tuple(numbers.get(each.slot) for each in operands)
        ), operands

    scores, factors = matrix(block, keys, by_key), planner.scratch((workers, block, 1))
    softmax, softmax_operands = row_step(work.weights(as_whole(scores), as_whole(factors)), scores, factors)
    inputs, left = Heads(work.q, work.k, work.v), matrix(block, max(width, out_width), by_key)
    common = {"by_key": by_key, "by_value": by_value, "causal": work.causal, "softmax": softmax}
    if work.epilogue:
        epilogue, result = work.epilogue.as_program(given=[SUM])
        forward = ForwardScratch(
            scores,
            factors,
            queries=left,
            sums=matrix(block, out_width, by_value),
            key_panels=panels(width, keys, by_key),
            value_panels=panels(keys, out_width, by_value),
        )
        constants = Constants(**common, epilogue=epilogue)
        planner.launch(attend, dispatch, constants, inputs, softmax_operands, result, block, forward)
        return
    blocks = scores, factors, matrix(block, keys, by_key)
    softmax_gradient, gradient_operands = row_step(work.score_gradients(*map(as_whole, blocks)), *blocks)
    backward = BackwardScratch(
        *blocks,
        left,
        dq=matrix(block, width, by_width),
        dk=matrix(keys, width, by_width),
        dv=matrix(keys, out_width, by_value),
        transposed_key_panels=panels(width, keys, by_key),
        transposed_value_panels=panels(out_width, keys, by_key),
        key_panels=panels(keys, width, by_width),
        query_panels=panels(block, width, by_width),
        dy_panels=panels(block, out_width, by_value),
    )
    constants = Constants(**common, by_width=by_width, softmax_gradient=softmax_gradient)
    tensors = inputs, work.y, Heads(*work.gradients)
    planner.launch(attend_backward, dispatch, constants, *tensors, softmax_operands, gradient_operands, block, backward)


VARIANT = Variant("cpu_fused", ON_CPU, plan, validate=validate, tunables={"block": (24, 48, 96)})

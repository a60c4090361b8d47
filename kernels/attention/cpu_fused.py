"""One launch. A core packs a head's keys and values, and takes its queries a block at a time.

Only that block's scores ever exist, so they stay in cache and memory is linear in the length.
"""

from typing import Any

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
    store,
    transposed,
    unravel,
)
from dpprims.kernels.language.tile import LINE, Prefetch, Tile, multiply, rows_of, store_sums, with_stored, zero_sums
from dpprims.kernels.matmul.panels import pack
from dpprims.kernels.reduction.accumulators import through_stages
from dpprims.kernels.reduction.stages import schedule
from dpprims.kernels.reduction.sweep import sweep
from dpprims.selector import (
    ON_CPU,
    Constants,
    Device,
    Loop,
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


@device_function
def _product(tile: Tile, a: View, panels: View, target: View, sizes: Index, adds: bool) -> None:
    """target (+)= a @ panels, in whole tiles, for which `target` has room."""
    height, width, depth = sizes
    for column in range(0, width, tile.columns):
        for k in range(0, depth, DEPTH_STEP):
            b, length = shifted(at(panels, (column // tile.columns,)), (k,)), min(DEPTH_STEP, depth - k)
            for row in range(0, height, tile.rows):
                place, rows = (
                    shifted(target, (row, column)),
                    rows_of(shifted(a, (0, k)), (height,), row, height, tile.rows),
                )
                ahead = as_dense(b, (length, row // tile.rows * length * LINE), 1)
                sums = multiply(tile, zero_sums(tile), rows, b, length, None, (Prefetch(ahead, LINE),))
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
def _row(step: Constants, operands: Any, index: Index, blocks: Any, row: int) -> Any:
    """One query's operands. Those that stand for the whole scores become rows of this core's blocks."""
    group = at(operands, index)
    return tuple(
        each if mine is None else at(blocks[mine], (row,)) for mine, each in zip(step.blocks, group, strict=True)
    )


@device_function
def _each_row(step: Constants, operands: Any, first: Index, blocks: Any, rows: int, keys: int) -> None:
    for row in range(rows):
        group = _row(step, operands, (first[0], first[1], first[2] + row), blocks, row)
        run(step.schedule.finish, group, (), through_stages(step.schedule, step.sweep, group, (keys,), (None, None)))


@kernel
def attend(c: Constants, tensors: Any, operands: Any, block: int, scratch: Any) -> None:
    q, k, v, result = tensors
    scores, factors, queries, sums, keys, values = at(scratch, (item_id(),))
    (_, _, length, width), (_, _, full, out_width) = q.shape, v.shape
    blocks = q.shape[0], q.shape[1], (length + block - 1) // block
    first, last = share(blocks[0] * blocks[1] * blocks[2])
    for number in range(first, last):
        index = unravel(number, blocks)
        head, top = index[:2], index[2] * block
        if top == 0 or number == first:
            pack(c.by_key, transposed(at(k, head)), keys, width, full)
            pack(c.by_value, at(v, head), values, full, out_width)
        rows = min(block, length - top)
        seen = min(top + rows, full) if c.causal else full
        _copy(c.by_key, shifted(at(q, head), (top,)), queries, rows, width)
        _product(c.by_key, queries, keys, scores, (rows, seen, width), False)
        _each_row(c.softmax, operands, (index[0], index[1], top), (scores, factors), rows, seen)
        _product(c.by_value, scores, values, sums, (rows, out_width, seen), False)
        _store_result(c, sums, factors, shifted(at(result, head), (top,)), rows, out_width)


@kernel
def attend_backward(c: Constants, tensors: Any, operands: Any, block: int, scratch: Any) -> None:
    q, k, v, dy, dq, dk, dv = tensors
    scores, factors, slopes, copied, sums, key_sums, value_sums, keys, values, key_rows, query_rows, dy_rows = at(
        scratch, (item_id(),)
    )
    (_, _, length, width), (_, _, full, out_width), blocks = q.shape, v.shape, (scores, factors, slopes)
    first, last = share(q.shape[0] * q.shape[1])
    for number in range(first, last):
        head = unravel(number, q.shape[:2])
        pack(c.by_key, transposed(at(k, head)), keys, width, full)
        pack(c.by_key, transposed(at(v, head)), values, out_width, full)
        pack(c.by_width, at(k, head), key_rows, full, width)
        for top in range(0, length, block):
            rows, my_q, my_dy = min(block, length - top), shifted(at(q, head), (top,)), shifted(at(dy, head), (top,))
            # Whole tiles, as they add to the keys' sums. The first block starts every key's.
            seen = min(top + block, full) if c.causal and top else full
            _copy(c.by_key, my_q, copied, rows, width)
            _product(c.by_key, copied, keys, scores, (rows, seen, width), False)
            _copy(c.by_key, my_dy, copied, rows, out_width)
            _product(c.by_key, copied, values, slopes, (rows, seen, out_width), False)
            _each_row(c.softmax, operands[0], (head[0], head[1], top), blocks, rows, seen)
            _each_row(c.slopes, operands[1], (head[0], head[1], top), blocks, rows, seen)
            _product(c.by_width, slopes, key_rows, sums, (rows, width, seen), False)
            _copy(c.by_key, sums, shifted(at(dq, head), (top,)), rows, width)
            pack(c.by_width, my_q, query_rows, rows, width)
            _product(c.by_width, transposed(slopes), query_rows, key_sums, (seen, width, rows), top > 0)
            pack(c.by_value, my_dy, dy_rows, rows, out_width)
            _product(c.by_value, transposed(scores), dy_rows, value_sums, (seen, out_width, rows), top > 0)
        _copy(c.by_key, key_sums, at(dk, head), full, width)
        _copy(c.by_key, value_sums, at(dv, head), full, out_width)


def validate(params: Params[Attention], device: Device) -> str | None:
    return "does not take empty tensors" if any(tensor.size == 0 for tensor in params.work.main_sources) else None


def plan(params: Params[Attention], planner: Planner, block: int = 0) -> None:
    work, device = params.work, planner.device
    (batch, heads, length, full), width, out_width = work.shape, work.q.shape[3], work.v.shape[3]
    by_key, by_width, by_value = (Tile.fitting(device, 1 << 10, columns) for columns in (1 << 10, width, out_width))
    block = block or min(max(device.cache_bytes // 4 // (4 * full) // 24, 2), 4) * 24
    tasks = batch * heads * (1 if work.gradients else ceil_div(length, block))
    dispatch = core_each(device, tasks, batch * heads * length * full * width // 16)
    workers = max(dispatch.groups, 2)

    def matrix(rows: int, columns: int, tile: Tile) -> Tensor:
        return planner.scratch((workers, round_up(rows, 24), round_up(columns, tile.columns) + LINE))

    def panels(depth: int, columns: int, tile: Tile) -> Tensor:
        return planner.scratch(
            (workers, max(ceil_div(columns, tile.columns), 2), tile.padded_depth(depth), tile.columns)
        )

    blocks = [matrix(block, full, by_key), planner.scratch((workers, block, 1))]
    blocks += [matrix(block, full, by_key)] if work.gradients else []
    whole = [each.view((*work.shape[:3], max(full, 2) if each.shape[2] > 1 else 1), (0, 0, 0, 1)) for each in blocks]

    def step(loop: Loop) -> tuple[Constants, Any]:
        stages, operands = schedule(loop, device.lanes)
        slots = [each.slot for each in blocks]
        mine = tuple(slots.index(each.slot) if each.slot in slots else None for each in operands)
        return Constants(schedule=stages, sweep=sweep, blocks=mine), operands

    softmax, operands = step(work.weights(*whole[:2]))
    common = {"by_key": by_key, "by_value": by_value, "causal": work.causal, "softmax": softmax}
    copied, keys, tensors = (
        matrix(block, max(width, out_width), by_key),
        panels(width, full, by_key),
        (work.q, work.k, work.v),
    )
    if work.epilogue:
        epilogue, result = work.epilogue.as_program(given=[SUM])
        scratch = *blocks, copied, matrix(block, out_width, by_value), keys, panels(full, out_width, by_value)
        planner.launch(
            attend, dispatch, Constants(**common, epilogue=epilogue), (*tensors, result), operands, block, scratch
        )
        return
    slopes, more = step(work.score_gradients(*whole))
    sums = matrix(block, width, by_width), matrix(full, width, by_width), matrix(full, out_width, by_value)
    packs = (
        panels(out_width, full, by_key),
        panels(full, width, by_width),
        panels(block, width, by_width),
        panels(block, out_width, by_value),
    )
    constants = Constants(**common, by_width=by_width, slopes=slopes)
    planner.launch(
        attend_backward,
        dispatch,
        constants,
        (*tensors, work.y, *work.gradients),
        (operands, more),
        block,
        (*blocks, copied, *sums, keys, *packs),
    )


VARIANT = Variant("cpu_fused", ON_CPU, plan, validate=validate, tunables={"block": (24, 48, 96)})

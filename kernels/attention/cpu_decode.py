"""Attention for a few queries, as in generating text. It is bound by memory, so it repacks nothing.

A task reads one part of one head's keys and values, once for all the query heads that share them. It leaves a softmax
over that part alone, and a second launch merges the parts.
"""

import math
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
    zero_vector,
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
    prefetch,
    run,
    select,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.micro_kernel import Sums
from dpprims.kernels.language.tile import LINE, Prefetch, Tile, multiply, rows_of, store_sums, with_stored, zero_sums
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.scatter.rows import position_of
from dpprims.selector import (
    BEST,
    FAIR,
    ON_CPU,
    Constants,
    Device,
    Params,
    Planner,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import SUM, fma

QUERY_BLOCK = 4  # queries in a task; with more than this in all, packing the keys for cpu_fused pays
KEY_TILE = 4  # keys whose dot products are taken together, so that one tree of shuffles adds up their lanes
KEYS_AHEAD = 16  # the prefetch distance in the keys
VALUE_BLOCK = 32  # values that stay in the first-level cache for all tiles, while the next ones are prefetched
MAX_TILE_ROWS = 4
TASKS_PER_CORE = 4  # With this many, an uneven division costs less than cutting the keys into more parts.

T = TypeVar("T")  # a Tensor while planning, and a View in the kernel


class Parts(NamedTuple, Generic[T]):
    """What the tasks leave, as (batch, key head, block of queries, row, part, ...).

    A block has a row for each of its queries in each query head of the group.
    """

    maxima: T  # of the logits; the merge overwrites each with the weight of its part
    totals: T  # of the exponentials
    sums: T  # the exponentials times v


class Scratch(NamedTuple, Generic[T]):
    """Each core's own rows."""

    queries: T
    scores: T


@inline
def _add_products(
    tile: Tile, sums: Sums, queries: tuple[View, ...], keys: tuple[View, ...], d: int, count: int | None
) -> Sums:
    """Add one vector of each dot product. The accumulators are in the order (key, query)."""
    q_vectors, previous = [load(query, (d,), tile.lanes, count, ordered=True) for query in queries], iter(sums)
    k_vectors = (load(key, (d,), tile.lanes, count, ordered=True) for key in keys)
    return tuple(fma(q, k, next(previous)) for k in k_vectors for q in q_vectors)


@inline
def _prefetch_keys(k: View, first: int, d: int) -> None:
    for key in range(KEYS_AHEAD, KEYS_AHEAD + KEY_TILE):
        prefetch(k, (first + key, d))


@inline
def _store_scores(tile: Tile, sums: Sums, scores: View) -> None:
    for row in range(tile.rows):
        store(scores, (row,), reduce_lanes("add", sums[row :: tile.rows]), KEY_TILE)


@device_function
def _score(tile: Tile, own: Scratch[View], k: View, height: int, keys: int) -> None:
    """Store the dot products of `height` queries and `keys` keys."""
    depth = k.shape[1]
    unmasked = depth // tile.lanes * tile.lanes
    for key in range(0, keys, KEY_TILE):
        key_rows = rows_of(k, (keys,), key, keys, tile.vectors)
        for row in range(0, height, tile.rows):
            queries, sums = rows_of(own.queries, (height,), row, height, tile.rows), zero_sums(tile)
            for d in range(0, unmasked, tile.lanes):
                _prefetch_keys(k, key, d)
                sums = _add_products(tile, sums, queries, key_rows, d, None)
            if unmasked < depth:
                sums = _add_products(tile, sums, queries, key_rows, unmasked, depth - unmasked)
            _store_scores(tile, sums, shifted(own.scores, (row, key)))


@inline
def _weighted_block(c: Constants, weights: tuple[View, ...], v: View, keys: int, width: int) -> Sums:
    tile = c.value_tile
    ahead = tuple(Prefetch(as_dense(v, (VALUE_BLOCK, left), 1), v.steps[0]) for left in range(0, tile.columns, LINE))
    return multiply(tile, zero_sums(tile), weights, v, keys, width if c.is_ragged else None, ahead)


@device_function
def _weigh(c: Constants, weights: View, v: View, sums: View, height: int, keys: int) -> None:
    """Store weights @ v in `sums`, which must have room for whole tiles."""
    tile, width = c.value_tile, v.shape[1]
    if keys == 0:
        clear_rows(tile, sums, height, width)
    for key in range(0, keys, VALUE_BLOCK):
        for row in range(0, height, tile.rows):
            rows = rows_of(shifted(weights, (0, key)), (height,), row, height, tile.rows)
            for column in range(0, width, tile.columns):
                block = _weighted_block(
                    c, rows, shifted(v, (key, column)), min(VALUE_BLOCK, keys - key), width - column
                )
                corner = shifted(sums, (row, column))
                store_sums(tile, corner, with_stored(tile, corner, block) if key else block)


@inline
def _one_part(parts: Parts[View], index: Index) -> Parts[View]:
    """Return the rows of the task at `index`. Each statistic keeps a last axis, as `reduce_row` needs."""
    maxima, totals, sums = (select(each, 1, index[-1]) for each in at(parts, index[:-1]))
    maxima, totals = (View.of(x.origin, (*x.shape, 1), (*x.steps, 0), x.kind.dtype) for x in (maxima, totals))
    return Parts(maxima, totals, sums)


@kernel
def attend_to_parts(
    c: Constants,
    q: View,
    k: View,
    v: View,
    lengths: View | Value,
    softmax: KernelOperands,
    grid: Index,
    parts: Parts[View],
    scratch: Scratch[View],
) -> None:
    """`grid` is (batch, key head, block of queries, part), and `softmax` holds the operands of that step."""
    own, (heads, queries, head_dim) = at(scratch, (item_id(),)), q.shape[1:]
    group = heads // grid[1]
    first, last = share(size_of(grid))
    for number in range(first, last):
        index = unravel(number, grid)
        (item, key_head, block, part), results = index, _one_part(parts, index)
        top = block * QUERY_BLOCK
        count = min(QUERY_BLOCK, queries - top)
        visible = visible_keys(c, top + count, queries, position_of(lengths, item, k.shape[2]))
        start = visible * part // grid[3]
        keys, values = visible * (part + 1) // grid[3] - start, shifted(at(v, (item, key_head)), (start,))
        for member in range(group):
            source = shifted(at(q, (item, key_head * group + member)), (top,))
            copy_rows(c.key_tile, source, shifted(own.queries, (member * count,)), count, head_dim)
        _score(c.key_tile, own, shifted(at(k, (item, key_head)), (start,)), group * count, keys)
        for key in range(min(keys, VALUE_BLOCK)):  # these arrive during the softmax
            for column in range(0, values.shape[1], LINE):
                prefetch(values, (key, column))
        for row in range(group * count):
            corner = item, key_head * group + row // count, top + row % count, start
            reduce_row(c.softmax, softmax, corner, (own.scores, results.maxima, results.totals), row, keys)
        _weigh(c, own.scores, values, results.sums, group * count, keys)


@inline
def _add_part(lanes: int, total: Value, parts: Parts[View], part: int, column: int) -> Value:
    return fma(load(parts.sums, (part, column), lanes), load(parts.maxima, (part,)), total)  # type: ignore[no-any-return]


@kernel
def merge_parts(
    c: Constants, parts: Parts[View], merging: KernelOperands, grid: Index, result: KernelOperands, shape: Index
) -> None:
    """Add up each row's parts with their weights, and run the epilogue, whose operands of `shape` are `result`."""
    heads, queries, width = shape[1:]
    group = heads // grid[1]
    first, last = share(size_of(shape[:3]))
    for number in range(first, last):
        item, head, query = unravel(number, shape[:3])
        block = query // QUERY_BLOCK
        rows = at(parts, (item, head // group, block))
        row = head % group * min(QUERY_BLOCK, queries - block * QUERY_BLOCK) + query % QUERY_BLOCK
        reduce_row(c.merging, merging, (item, head, query, 0), (rows.maxima, rows.totals), row, grid[3])
        for column in range(0, width, c.lanes):
            total = zero_vector(c.lanes)
            for part in range(grid[3]):
                total = _add_part(c.lanes, total, at(rows, (row,)), part, column)
            run(c.epilogue, result, (item, head, query, column), (total,), c.lanes, width - column)


def priority(params: Params[Attention], device: Device) -> int:
    work = params.work
    return BEST if work.q.shape[2] <= QUERY_BLOCK and work.k.strides[3] == work.v.strides[3] == 1 else FAIR


def _tiles(work: Attention, device: Device) -> tuple[Tile, Tile]:
    """Return the register tiles for the scores and for the values. Their rows divide a group as evenly as they can."""
    # Beside the accumulators, the scores need a register for each query and one for a key.
    tallest = min((device.registers - 1) // (KEY_TILE + 1), MAX_TILE_ROWS)
    rows = ceil_div(work.group, ceil_div(work.group, tallest))
    # The values need one for each vector of v, and one for a weight. Heads are usually a power of two wide.
    widest = 1 << ((device.registers - 1) // (rows + 1)).bit_length() - 1
    vectors = min(widest, 4, ceil_div(work.v.shape[3], device.lanes))
    return Tile(rows, KEY_TILE, device.lanes), Tile(rows, vectors, device.lanes)


def plan(params: Params[Attention], planner: Planner) -> None:
    work, device, cores = params.work, planner.device, planner.device.compute_units
    (batch, _, queries, keys), key_heads, value_dim = work.shape, work.k.shape[1], work.v.shape[3]
    key_tile, value_tile = _tiles(work, device)
    count = min(cores // math.gcd(key_heads, cores), ceil_div(TASKS_PER_CORE * cores, key_heads))
    grid = batch, key_heads, ceil_div(queries, QUERY_BLOCK), count
    # No axis of the scratch has size 1, which would give it stride 0, and so need another kernel.
    height, workers = round_up(QUERY_BLOCK * work.group, key_tile.rows), max(cores, 2)
    by_part = *grid[:3], height, max(count, 2)
    maxima, totals = (planner.scratch(by_part, order=(0, 1, 2, 4, 3)) for _ in range(2))
    parts = Parts(
        maxima,
        totals,
        planner.scratch((*by_part, round_up(value_dim, max(value_tile.columns, LINE))), order=(0, 1, 2, 4, 3, 5)),
    )
    widths = work.q.shape[3], ceil_div(keys, count)
    scratch = Scratch(*(planner.scratch((workers, height, round_up(width, LINE) + LINE)) for width in widths))

    statistics = (as_whole(each.narrow(4, 0, 1), work.shape) for each in (maxima, totals))
    partial = work.partial_weights(as_whole(scratch.scores, work.shape), *statistics)
    softmax, operands = row_step(partial, device.lanes, scratch.scores, maxima, totals)
    is_ragged = value_dim % value_tile.columns != 0
    constants = Constants(
        key_tile=key_tile, value_tile=value_tile, is_ragged=is_ragged, softmax=softmax, **causal_constants(work)
    )
    dispatch = core_each(device, size_of(grid), (work.k.nbytes + work.v.nbytes) * grid[2])
    inputs = work.q, work.k, work.v, key_lengths(work)
    planner.launch(attend_to_parts, dispatch, constants, *inputs, operands, grid, parts, scratch)

    assert work.epilogue
    shape = (*work.shape[:3], by_part[-1])
    weights = work.part_weights(shape, *(as_whole(each, shape) for each in (maxima, totals)))
    merging, operands = row_step(weights, 1, maxima, totals)
    epilogue, result = work.epilogue.as_program(given=[SUM])
    dispatch = core_each(device, size_of(work.shape[:3]), work.y.nbytes * (count + 1))
    constants = Constants(merging=merging, epilogue=epilogue, lanes=device.lanes)
    planner.launch(merge_parts, dispatch, constants, parts, operands, grid, result, work.y.shape)


VARIANT = Variant("cpu_decode", ON_CPU, plan, priority, validate)

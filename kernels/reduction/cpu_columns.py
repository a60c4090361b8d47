"""One segment for each vector lane, for data whose fastest axis is not reduced.

A segment is the elements that reduce to one output. The data is seen as a matrix whose columns are the segments, and
each core takes blocks of adjacent columns.
"""

from dataclasses import replace
from typing import Any

from dpprims.kernels.elementwise.rows import PREFETCH_DISTANCE
from dpprims.kernels.language import (
    Index,
    KernelOperands,
    View,
    at,
    device_function,
    fetch_operands,
    first_index,
    inline,
    kernel,
    load,
    next_index,
    private,
    run,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.reduction.accumulators import Sums, as_means_if_sampled, combined, identities, swept_shape
from dpprims.kernels.reduction.stages import FLOAT32_SUMS, Schedule, Stage, schedule
from dpprims.selector import (
    FAIR,
    GOOD,
    ON_CPU,
    Constants,
    Device,
    Loop,
    Params,
    Planner,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.sizes import per_shape, sym_max

BLOCK_COLUMNS = 2048  # few enough that their totals stay in the first-level cache
BLOCK_ROWS = 8  # rows that are summed in registers before the totals are updated
MAX_ROWS = 8192  # the totals are plain sums, whose error grows with their length


@inline
def _load_totals(totals: View, first: int, count: int, column: int, lanes: int) -> Sums:
    return tuple(load(totals, (number, column), lanes) for number in range(first, first + count))


@inline
def _store_totals(stage: Stage, totals: View, column: int, sums: Sums) -> None:
    for number, vector in enumerate(sums, stage.earlier):
        store(totals, (number, column), vector, stage.lanes)


@inline
def _add_to_totals(stage: Stage, totals: View, column: int, sums: Sums) -> None:
    old = _load_totals(totals, stage.earlier, len(sums), column, stage.lanes)
    _store_totals(stage, totals, column, combined(stage, old, sums))


@device_function
def _sweep(stage: Stage, totals: View, block: KernelOperands, reduced: Index, columns: int, distance: int) -> None:
    """Run one stage on a block of `columns` segments. `totals` has a row for each reduction, and is updated."""
    for column in range(0, columns, stage.lanes):
        _store_totals(stage, totals, column, identities(stage))
    shape = swept_shape(stage, reduced)
    index = first_index(shape[:-1])
    for _ in range(size_of(shape[:-1])):
        plane = at(block, index)
        for top in range(0, shape[-1], BLOCK_ROWS):
            # The block is read column by column, but prefetched row by row, which is far faster.
            prefetch_row, prefetch_column = top + distance, 0
            for column in range(0, columns, stage.lanes):
                earlier, count = _load_totals(totals, 0, stage.earlier, column, stage.lanes), columns - column
                invariants = run(stage.invariants, plane, (0, column), earlier, stage.lanes, count)
                sums = identities(stage)
                for row in range(top, min(top + BLOCK_ROWS, shape[-1])):
                    fetch_operands(stage.program, plane, (prefetch_row, prefetch_column), 0)
                    prefetch_column += stage.lanes
                    if prefetch_column >= columns:
                        prefetch_row, prefetch_column = prefetch_row + 1, 0
                    sums = combined(
                        stage, sums, run(stage.program, plane, (row, column), invariants, stage.lanes, count)
                    )
                _add_to_totals(stage, totals, column, as_means_if_sampled(stage, sums, shape))
        index = next_index(index, shape[:-1])


@inline
def _sweep_all(stages: Schedule, *args: Any) -> None:
    for stage in stages.stages:
        _sweep(stage, *args)


@kernel
def reduce_columns(
    c: Constants, operands: KernelOperands, blocks: Index, reduced: Index, width: int, block_width: int, distance: int
) -> None:
    """The operands have the axes (*outer, *reduced, column). `distance` is the prefetch distance in rows."""
    totals = private(c.rows_of_totals, c.block_columns)
    first, last = share(size_of(blocks))
    for number in range(first, last):
        index = unravel(number, blocks)
        begin = index[-1] * block_width
        columns = min(block_width, width - begin)
        block = shifted(at(operands, index[:-1]), (*first_index(reduced), begin))
        _sweep_all(c.schedule, totals, block, reduced, columns, distance)
        row = at(block, first_index(reduced))
        for column in range(0, columns, c.lanes):
            results = _load_totals(totals, 0, c.schedule.totals, column, c.lanes)
            run(c.schedule.finish, row, (column,), results, c.lanes, columns - column)


def validate(params: Params[Loop], device: Device) -> str | None:
    rows = size_of(params.work.sizes(params.work.reduced))
    return f"sums at most {MAX_ROWS} elements a segment, got {rows}" if rows > MAX_ROWS else None


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    return GOOD if loop.lead.strides[loop.kept[-1]] == 1 else FAIR


@per_shape
def _block_width(outer: int, width: int, cores: int, lanes: int) -> int:
    """If the `outer` matrices do not divide evenly among the cores, make the blocks of columns do so."""
    blocks = round_up(ceil_div(max(width, 1), BLOCK_COLUMNS), 1 if outer % cores == 0 else cores)
    return round_up(ceil_div(max(width, 1), blocks), lanes)


def plan(params: Params[Loop], planner: Planner) -> None:
    loop, device = params.work.collapsed, planner.device
    *outer, width = loop.sizes(loop.kept)
    order = [*loop.kept[:-1], *loop.reduced, loop.kept[-1]]
    loop = loop.viewed(lambda tensor: tensor.transpose(order), range(len(outer), len(order) - 1))
    stages, operands = schedule(loop, device.lanes)
    cores = core_each(device, device.compute_units, loop.nbytes).groups
    block_width = _block_width(size_of(tuple(outer)), width, cores, device.lanes)
    blocks = (*outer, ceil_div(width, block_width))
    constants = Constants(
        schedule=stages, lanes=device.lanes, rows_of_totals=max(stages.totals, 1), block_columns=BLOCK_COLUMNS
    )
    dispatch = core_each(device, size_of(blocks), loop.nbytes)
    distance = sym_max(BLOCK_ROWS, PREFETCH_DISTANCE // block_width)
    planner.launch(
        reduce_columns, dispatch, constants, operands, blocks, loop.sizes(loop.reduced), width, block_width, distance
    )


VARIANT = Variant("cpu_columns", replace(ON_CPU, accumulator_types=FLOAT32_SUMS), plan, priority, validate)

"""A group for each lane, for data whose fastest axis is kept. Each core takes strips of adjacent groups."""

from dataclasses import replace
from typing import Any

from dpprims.kernels.elementwise.rows import AHEAD
from dpprims.kernels.language import (
    Index,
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
from dpprims.kernels.reduction.accumulators import Sums, combined, extent, finished, identities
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

STRIP = 2048  # groups whose totals stay in the first-level cache
ROWS = 8  # that are summed in registers
MAX_ROWS = 8192  # the totals are plain sums, whose error grows with their length


@inline
def _get(totals: View, first: int, count: int, column: int, lanes: int) -> Sums:
    return tuple(load(totals, (number, column), lanes) for number in range(first, first + count))


@inline
def _put(stage: Stage, totals: View, column: int, sums: Sums) -> None:
    for number, vector in enumerate(sums, stage.earlier):
        store(totals, (number, column), vector, stage.lanes)


@inline
def _add(stage: Stage, totals: View, column: int, sums: Sums) -> None:
    _put(stage, totals, column, combined(stage, _get(totals, stage.earlier, len(sums), column, stage.lanes), sums))


@device_function
def _sweep(stage: Stage, totals: View, strip: Any, reduced: Index, columns: int, ahead: int) -> None:
    for column in range(0, columns, stage.lanes):
        _put(stage, totals, column, identities(stage))
    shape = extent(stage, reduced)
    index = first_index(shape[:-1])
    for _ in range(size_of(shape[:-1])):
        plane = at(strip, index)
        for top in range(0, shape[-1], ROWS):
            ahead_row, ahead_column = top + ahead, 0  # memory is far faster fetched row by row than as we read it
            for column in range(0, columns, stage.lanes):
                earlier, count = _get(totals, 0, stage.earlier, column, stage.lanes), columns - column
                given = run(stage.invariants, plane, (0, column), earlier, stage.lanes, count)
                sums = identities(stage)
                for row in range(top, min(top + ROWS, shape[-1])):
                    fetch_operands(stage.program, plane, (ahead_row, ahead_column), 0)
                    ahead_column += stage.lanes
                    if ahead_column >= columns:
                        ahead_row, ahead_column = ahead_row + 1, 0
                    sums = combined(stage, sums, run(stage.program, plane, (row, column), given, stage.lanes, count))
                _add(stage, totals, column, finished(stage, sums, shape))
        index = next_index(index, shape[:-1])


@inline
def _sweep_all(stages: Schedule, *args: Any) -> None:
    for stage in stages.stages:
        _sweep(stage, *args)


@kernel
def reduce_columns(
    c: Constants, operands: Any, strips: Index, reduced: Index, width: int, strip_width: int, ahead: int
) -> None:
    totals = private(c.rows_of_totals, c.strip)
    first, last = share(size_of(strips))
    for number in range(first, last):
        index = unravel(number, strips)
        begin = index[-1] * strip_width
        columns = min(strip_width, width - begin)
        strip = shifted(at(operands, index[:-1]), (*first_index(reduced), begin))
        _sweep_all(c.schedule, totals, strip, reduced, columns, ahead)
        row = at(strip, first_index(reduced))
        for column in range(0, columns, c.lanes):
            given = _get(totals, 0, c.schedule.totals, column, c.lanes)
            run(c.schedule.finish, row, (column,), given, c.lanes, columns - column)


def validate(params: Params[Loop], device: Device) -> str | None:
    rows = size_of(params.work.sizes(params.work.reduced))
    return f"sums at most {MAX_ROWS} elements a group, got {rows}" if rows > MAX_ROWS else None


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    return GOOD if loop.lead.strides[loop.kept[-1]] == 1 else FAIR


def plan(params: Params[Loop], planner: Planner) -> None:
    loop, device = params.work.collapsed, planner.device
    *outer, width = loop.sizes(loop.kept)
    order = [*loop.kept[:-1], *loop.reduced, loop.kept[-1]]
    loop = loop.viewed(lambda tensor: tensor.transpose(order), range(len(outer), len(order) - 1))
    stages, operands = schedule(loop, device.lanes)
    cores = core_each(device, device.compute_units, loop.nbytes).groups
    across = round_up(ceil_div(max(width, 1), STRIP), 1 if size_of(tuple(outer)) % cores == 0 else cores)
    strip_width = round_up(ceil_div(max(width, 1), across), device.lanes)
    strips = (*outer, ceil_div(width, strip_width))
    constants = Constants(schedule=stages, lanes=device.lanes, rows_of_totals=max(stages.totals, 1), strip=STRIP)
    dispatch = core_each(device, size_of(strips), loop.nbytes)
    ahead = max(ROWS, AHEAD // strip_width)
    planner.launch(
        reduce_columns, dispatch, constants, operands, strips, loop.sizes(loop.reduced), width, strip_width, ahead
    )


VARIANT = Variant("cpu_columns", replace(ON_CPU, accumulator_types=FLOAT32_SUMS), plan, priority, validate)

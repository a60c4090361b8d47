"""`gpu_group` for rows that fit in a work-group's registers, as in softmax and layer norm. Memory is read once."""

from typing import Any

from dpprims.kernels.language import (
    View,
    at,
    device_function,
    group_id,
    inline,
    kernel,
    load,
    local_count,
    local_id,
    private,
    run,
    shifted,
    store,
)
from dpprims.kernels.language.narrow import Divisors, divisors, narrow, narrowed, split_index
from dpprims.kernels.reduction.accumulators import Sums, combined, finished, identities, through_stages
from dpprims.kernels.reduction.gpu_meeting import board_for, meet, shape_of
from dpprims.kernels.reduction.stages import Stage, levels, schedule
from dpprims.selector import Constants, Device, DType, Loop, Planner, Tensor, ceil_div
from dpprims.selector.expression import minimum, where

MAX_HELD = 32  # floats an item


def _places(c: Constants) -> list[Any]:
    return [narrow(local_id() + turn * local_count()) * c.lanes for turn in range(c.turns)]


@inline
def _held(c: Constants, row: Any, width: Any) -> Any:
    """For each of this item's vectors, the operands from there on, with copies in registers for those of `c.held`."""
    turns = []
    for place in _places(c):
        operands = list(shifted(row, (minimum(place, narrow(width) - c.lanes),)))
        for number in c.held:
            vector, operands[number] = load(operands[number], (0,), c.lanes), private(c.lanes)
            store(operands[number], (0,), vector, c.lanes)
        turns.append(tuple(operands))
    return tuple(turns)


@device_function
def _store_if(stage: Stage, operands: Any, given: Any, is_inside: bool) -> None:
    if is_inside:
        run(stage.program, operands, (0,), given, stage.lanes)


@inline
def _sweep(stage: Stage, totals: Sums, c: Constants, row: Any, turns: Any, width: Any, board: View) -> Sums:
    """With the row at hand, a sample is the whole of it."""
    given, sums = run(stage.invariants, row, (), totals), identities(stage)
    for place, operands in zip(_places(c), turns, strict=True):
        if stage.ops:
            added = combined(stage, sums, run(stage.program, operands, (0,), given, c.lanes))
            sums = tuple(where(place < narrow(width), new, old) for new, old in zip(added, sums, strict=True))
        else:
            _store_if(stage, operands, given, place < narrow(width))
    return finished(stage, meet(stage, sums, board), (width,)) if stage.ops else ()


@kernel
def reduce_rows(c: Constants, operands: Any, kept: Divisors, width: int, board: View) -> None:
    row = at(narrowed(operands), split_index(group_id(), kept))
    totals = through_stages(c.schedule, c.sweep, c, row, _held(c, row, width), width, board)
    if local_id() == 0:
        run(c.schedule.finish, row, (), totals)


def _inputs(loop: Loop) -> list[Tensor]:
    """Those worth holding: they differ from row to row, and along each."""
    return [
        t
        for t in loop.sources
        if t.distinct == loop.size and t.dtype in (DType.FLOAT16, DType.FLOAT32) and t.strides[-1]
    ]


def is_worthwhile(loop: Loop, device: Device) -> bool:
    """Whether each group of a collapsed loop `in_parts` is one plain row, which is read more than once and fits."""
    if len(loop.reduced) != 1 or loop.gathers or loop.size == 0 or len(levels(loop)) < 2:
        return False
    dispatch, lanes = shape_of(loop, device)
    return ceil_div(loop.shape[-1], dispatch.group_size * lanes) * lanes * max(len(_inputs(loop)), 1) <= MAX_HELD


def launch(loop: Loop, planner: Planner) -> None:
    (dispatch, lanes), (*kept, width) = shape_of(loop, planner.device), loop.shape
    stages, operands = schedule(loop, lanes, parks=False)
    held = tuple(operands.index(each) for each in _inputs(loop) if each not in loop.targets)
    turns = ceil_div(width, dispatch.group_size * lanes)
    constants = Constants(schedule=stages, sweep=_sweep, lanes=lanes, turns=turns, held=held)
    board = board_for(stages, dispatch, planner.device)
    planner.launch(reduce_rows, dispatch, constants, operands, divisors(tuple(kept)), width, board)

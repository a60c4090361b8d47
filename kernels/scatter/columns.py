"""Adds rows into a table. Each work-item owns some columns and takes the rows in order, so it needs no atomics."""

import functools
from dataclasses import dataclass
from typing import Any

from dpprims.kernels.elementwise import clear, copy
from dpprims.kernels.language import (
    Index,
    Value,
    View,
    at,
    device_function,
    inline,
    item_id,
    kernel,
    load,
    next_index,
    run,
    size_of,
    store,
    unravel,
)
from dpprims.selector import (
    EVERYTHING,
    FALLBACK,
    ON_CPU,
    Constants,
    DType,
    Operands,
    Params,
    ParamsKey,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    item_each,
)
from dpprims.selector.dispatch import MAX_ITEMS
from dpprims.selector.expression import Expr, substitute, tensors_in


@dataclass(frozen=True)
class Scatter:
    """table = start, or 0; then table[index[i]] = table[index[i]] <op> rows[i] for each i in turn.

    `by_element` takes the table as one row-major column. If `apart`, rows that differ in their first index never meet.
    """

    rows: Tensor
    index: Expr
    table: Tensor
    by_element: bool = False
    start: Tensor | None = None
    op: str = "add"  # or another operation, or "set"
    apart: bool = False

    @property
    def sources(self) -> list[Tensor]:
        return [self.rows, *tensors_in([self.index]), *filter(None, [self.start])]

    @property
    def targets(self) -> list[Tensor]:
        return [self.table]


@inline
def _join(c: Constants, source: View, target: View, column: int, count: int) -> None:
    old, new = (load(each, (column,), c.lanes, count if c.lanes > 1 else None) for each in (target, source))
    store(target, (column,), new if c.op == "set" else Value.apply(c.op, old, new), c.lanes, count)


@device_function
def _part_of(rows: View, part: int, parts: int) -> Index:
    """The numbers of the rows in one of `parts` shares of the first axis."""
    if part >= parts:  # a launch is rounded up to whole groups
        return 0, 0
    if parts == 1:
        return 0, size_of(rows.shape[:-1])
    inner = size_of(rows.shape[1:-1])
    return rows.shape[0] * part // parts * inner, rows.shape[0] * (part + 1) // parts * inner


@kernel
def add_rows(c: Constants, rows: View, operands: Any, table: View, owners: Index) -> None:
    """`owners` counts the work-items along the first axis of `rows`, and down and across the table.

    Those down it, a power of two, take its rows in turn.
    """
    width, (part, down, across) = table.shape[1], unravel(item_id(), owners)
    vectors = (width + c.lanes - 1) // c.lanes
    first, last = vectors * across // owners[2], vectors * (across + 1) // owners[2]
    begin, end = _part_of(rows, part, owners[0])
    index = unravel(begin, rows.shape[:-1])
    for _ in range(begin, end):
        row = run(c.index, operands, index)[0]
        if 0 <= row < table.shape[0] and row & (owners[1] - 1) == down:
            for vector in range(first, last):
                _join(c, at(rows, index), at(table, (row,)), vector * c.lanes, width - vector * c.lanes)
        index = next_index(index, rows.shape[:-1])


def plan(kind: str, params: Params[Scatter], planner: Planner) -> None:
    work, device = params.work, planner.device
    in_place = work.table.dtype != DType.FLOAT16 and (not work.by_element or work.table.reshaped((work.table.size,)))
    sums = work.table if in_place else planner.scratch(work.table.shape, work.table.dtype.compute_type)
    if work.start:
        copy(work.start, sums, planner)
    else:
        clear(sums, planner)
    table = sums.reshaped((sums.size, 1)) if work.by_element else sums
    assert table is not None
    width, operands = table.shape[1], Operands()
    lanes = device.lanes if kind == "cpu" and width > 1 else 1
    index = operands.program(results=[substitute(work.index, {}, lambda each: each.broadcast_to(work.rows.shape[:-1]))])
    if kind == "cpu":
        dispatch = core_each(device, work.rows.shape[0] if work.apart else ceil_div(width, lanes), work.rows.nbytes)
        owners = (dispatch.groups, 1, 1) if work.apart else (1, 1, dispatch.groups)
    else:
        down = min(device.busy_items // 4 // max(width, 1), table.shape[0]) if kind == "gpu" else 1
        owners = 1, 1 << max(down, 1).bit_length() - 1, min(width, MAX_ITEMS)
        dispatch = item_each(device, size_of(owners))
    constants = Constants(lanes=lanes, index=index, op=work.op)
    if work.rows.size:
        planner.launch(add_rows, dispatch, constants, work.rows, operands.arguments, table, owners)
    if sums is not work.table:
        copy(sums, work.table, planner)


CPU = Variant("cpu_columns", ON_CPU, functools.partial(plan, "cpu"))
GPU = Variant("gpu_columns", ParamsKey(), functools.partial(plan, "gpu"))
REF = Variant("ref", EVERYTHING, functools.partial(plan, "ref"), FALLBACK)

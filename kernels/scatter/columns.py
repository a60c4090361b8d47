"""Adds rows into a table. Each work-item owns some columns and takes the rows in order, so it needs no atomics."""

import functools
from dataclasses import dataclass

from dpprims.kernels.language import View, at, first_index, inline, kernel, load, next_index, share, size_of, store
from dpprims.kernels.matmul.matrices import clear, copy
from dpprims.selector import (
    EVERYTHING,
    FALLBACK,
    ON_CPU,
    Constants,
    Params,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    item_each,
)


@dataclass(frozen=True)
class Scatter:
    """table = 0, then table[indices[i]] += rows[i] for each i."""

    rows: Tensor
    indices: Tensor
    table: Tensor

    @property
    def sources(self) -> list[Tensor]:
        return [self.rows, self.indices]

    @property
    def targets(self) -> list[Tensor]:
        return [self.table]


@inline
def _add(source: View, target: View, column: int, lanes: int, count: int) -> None:
    value = load(target, (column,), lanes, count) + load(source, (column,), lanes, count)
    store(target, (column,), value, lanes, count)


@kernel
def add_rows(c: Constants, rows: View, indices: View, table: View) -> None:
    width = table.shape[1]
    first, last = share((width + c.lanes - 1) // c.lanes)
    index = first_index(indices.shape)
    for _ in range(size_of(indices.shape)):
        row = load(indices, index)
        if 0 <= row < table.shape[0]:
            for column in range(first * c.lanes, last * c.lanes, c.lanes):
                _add(at(rows, index), at(table, (row,)), column, c.lanes, width - column)
        index = next_index(index, indices.shape)


def plan(vectors: bool, params: Params[Scatter], planner: Planner) -> None:
    work, device = params.work, planner.device
    sums = planner.scratch(work.table.shape) if work.table.dtype == "float16" else work.table
    clear(sums, planner)
    lanes, width = device.lanes if vectors else 1, sums.shape[1]
    dispatch = core_each(device, ceil_div(width, lanes), work.rows.nbytes) if vectors else item_each(device, width)
    planner.launch(add_rows, dispatch, Constants(lanes=lanes), work.rows, work.indices, sums)
    if sums is not work.table:
        copy(sums, work.table, planner)


CPU = Variant("cpu_columns", ON_CPU, functools.partial(plan, True))
REF = Variant("ref", EVERYTHING, functools.partial(plan, False), FALLBACK)

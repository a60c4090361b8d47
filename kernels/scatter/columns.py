"""Scatters rows into a table. Each work-item owns a part of the table and takes the rows in order, with no atomics."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dpprims.kernels import elementwise
from dpprims.kernels.language import (
    Index,
    KernelOperands,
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
    FOR_GPU,
    ON_CPU,
    Constants,
    Device,
    Dispatch,
    DType,
    Loop,
    Number,
    Operands,
    Params,
    Planner,
    Tensor,
    Variant,
    Work,
    ceil_div,
    core_each,
    item_each,
)
from dpprims.selector.dispatch import MAX_ITEMS
from dpprims.selector.expression import SUM, Expr, lift, substitute, tensors_in
from dpprims.selector.sizes import hint

# An epilogue of up to this many elements costs less than a launch, so the scatter's own work-items run it. A larger
# one is faster as an elementwise launch, as that uses the whole device and streams through memory in order.
MAX_INLINE_EPILOGUE = 1 << 14
GPU_UNDERFILL = 4  # Every work-item reads all the indices, so a launch aims to fill only 1 / GPU_UNDERFILL of a GPU.


@dataclass(frozen=True, eq=False)
class Scatter(Work):
    """Fill `table` from `start`, or with zeros. Then do table[index[i]] <op>= rows[i] for each i in turn.

    `by_element` treats the table as one row-major column. If `apart`, rows whose first indices differ never update the
    same element. The epilogue runs over the finished table. It is `result`, or by default a store to `table`.
    """

    rows: Tensor
    index: Expr
    table: Tensor
    by_element: bool = False
    start: Tensor | None = None
    op: str = "add"  # or another binary operation, or "set"
    apart: bool = False
    result: Loop | None = None

    @property
    def main_sources(self) -> list[Tensor]:
        return [self.rows, *tensors_in([self.index]), *filter(None, [self.start])]

    @property
    def epilogue(self) -> Loop:
        return self.result or Loop(self.table.shape, ((self.table, SUM),))

    @property
    def accumulator_type(self) -> DType:
        return self.table.dtype.compute_type

    @property
    def overwritable(self) -> list[Tensor]:
        """No source may be overwritten, since a target may hold the sums before the epilogue has read anything."""
        return []


class Owners(NamedTuple):
    """How the table is divided: the numbers of work-items along three axes, or one work-item's place among them."""

    parts: int  # contiguous ranges of the first axis, if the rows are `apart`
    down: int  # a power of two; these take the table's rows round-robin
    across: int  # contiguous ranges of columns


@inline
def _update(c: Constants, source: View, target: View, column: int, count: int) -> None:
    old, new = (load(each, (column,), c.lanes, count if c.lanes > 1 else None) for each in (target, source))
    store(target, (column,), new if c.op == "set" else Value.apply(c.op, old, new), c.lanes, count)


@inline
def _run_epilogue(c: Constants, row: KernelOperands, column: int, count: int) -> None:
    if c.epilogue:
        run(c.epilogue, row, (column,), (), c.epilogue_lanes, count if c.epilogue_lanes > 1 else None)


@inline
def _first_size(shape: Index) -> int:
    return shape[0] if shape else 1


@device_function
def _own_rows(shape: Index, part: int, parts: int) -> tuple[int, int]:
    """Return the range of flat indices into `shape` that lie in one of `parts` ranges of its first axis."""
    if part >= parts:  # a launch is rounded up to whole work-groups
        return 0, 0
    first, inner = _first_size(shape), size_of(shape[1:])
    return first * part // parts * inner, first * (part + 1) // parts * inner


@device_function
def _own_vectors(width: int, lanes: int, across: int, owners: int) -> tuple[int, int]:
    """Return the start and stop of the vectors of a row that owner number `across`, out of `owners`, takes."""
    vectors = (width + lanes - 1) // lanes
    return vectors * across // owners, vectors * (across + 1) // owners


@kernel
def add_rows(
    c: Constants, rows: View, indices: KernelOperands, table: View, owners: Owners, result: KernelOperands, shape: Index
) -> None:
    """Apply the updates that fall in this work-item's part of the table, and then run the epilogue on that part.

    `result` holds the operands of the epilogue, which runs over `shape` and reads the table as one of them.
    """
    width, (part, down, across) = table.shape[1], unravel(item_id(), owners)
    first, last = _own_vectors(width, c.lanes, across, owners.across)
    begin, end = _own_rows(rows.shape[:-1], part, owners.parts)
    index = unravel(begin, rows.shape[:-1])
    for _ in range(begin, end):
        row = run(c.index, indices, index)[0]
        if 0 <= row < table.shape[0] and row & (owners.down - 1) == down:
            for vector in range(first, last):
                _update(c, at(rows, index), at(table, (row,)), vector * c.lanes, width - vector * c.lanes)
        index = next_index(index, rows.shape[:-1])

    first, last = _own_vectors(shape[-1], c.epilogue_lanes, across, owners.across)
    begin, end = _own_rows(shape[:-1], part, owners.parts)
    for number in range(begin + down, end, owners.down):
        operands = at(result, unravel(number, shape[:-1]))
        for vector in range(first, last):
            _run_epilogue(c, operands, vector * c.epilogue_lanes, shape[-1] - vector * c.epilogue_lanes)


class _Partition(NamedTuple):
    dispatch: Dispatch
    owners: Owners
    lanes: int = 1


def _among_cores(work: Scatter, table: Tensor, device: Device) -> _Partition:
    tasks = work.rows.shape[0] if work.apart else ceil_div(table.shape[1], device.lanes)
    dispatch = core_each(device, tasks, work.rows.nbytes)
    cores = dispatch.groups
    owners = Owners(parts=cores, down=1, across=1) if work.apart else Owners(parts=1, down=1, across=cores)
    return _Partition(dispatch, owners, device.lanes)


def _by_column(work: Scatter, table: Tensor, device: Device, down: int = 1) -> _Partition:
    owners = Owners(parts=1, down=down, across=min(table.shape[1], MAX_ITEMS))
    return _Partition(item_each(device, size_of(owners)), owners)


def _by_row_and_column(work: Scatter, table: Tensor, device: Device) -> _Partition:
    height, width = hint(table.shape)
    down = min(device.busy_items // GPU_UNDERFILL // max(width, 1), height)
    return _by_column(work, table, device, 1 << max(down, 1).bit_length() - 1)


def _accumulator(work: Scatter, planner: Planner) -> Tensor:
    """Return the memory that the sums are kept in: a target that the epilogue does not read, or else scratch."""
    read = {tensor.slot for tensor in work.sources}
    for target in work.targets:
        has_layout = not work.by_element or target.reshaped((target.size,))
        if target.dtype == work.accumulator_type and has_layout and target.slot not in read:
            return target
    return planner.scratch(work.table.shape, work.accumulator_type)


def plan(partition: Callable[[Scatter, Tensor, Device], _Partition], params: Params[Scatter], planner: Planner) -> None:
    work = params.work
    sums = _accumulator(work, planner)
    if work.start:
        elementwise.copy(work.start, sums, planner)
    else:
        elementwise.clear(sums, planner)
    table = sums.reshaped((sums.size, 1)) if work.by_element else sums
    assert table is not None
    dispatch, owners, lanes = partition(work, table, planner.device)

    epilogue = work.epilogue.replaced({SUM: lift(sums)})
    epilogue = epilogue.with_stores((target, value) for target, value in epilogue.stores if value is not lift(target))
    is_inline = bool(epilogue.stores) and work.rows.size > 0 and hint(epilogue.size) <= MAX_INLINE_EPILOGUE
    program, result, shape = None, tuple[Tensor | Number, ...](), tuple[int, ...]((0, 0))
    if is_inline:
        if work.by_element and lanes == 1:  # each element is then a row of the table, with an owner of its own
            epilogue = epilogue.viewed(lambda tensor: tensor.along(range(tensor.rank), tensor.rank + 1))
        (program, result), shape = epilogue.as_program(), epilogue.shape

    indices = Operands()
    index = indices.program(results=[substitute(work.index, {}, lambda each: each.broadcast_to(work.rows.shape[:-1]))])
    constants = Constants(
        lanes=lanes if table.shape[1] > 1 else 1, index=index, op=work.op, epilogue=program, epilogue_lanes=lanes
    )
    if work.rows.size:
        planner.launch(add_rows, dispatch, constants, work.rows, indices.arguments, table, owners, result, shape)
    if epilogue.stores and not is_inline:
        planner.include(epilogue, elementwise.VARIANTS)


CPU = Variant("cpu_columns", ON_CPU, functools.partial(plan, _among_cores))
GPU = Variant("gpu_columns", FOR_GPU, functools.partial(plan, _by_row_and_column))
REF = Variant("ref", EVERYTHING, functools.partial(plan, _by_column), FALLBACK)

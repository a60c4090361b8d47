"""Copies an array into part of a larger one, at a position along one axis that is known only at run time."""

from dataclasses import dataclass

from dpprims.kernels.language import (
    Index,
    Value,
    View,
    inline,
    item_count,
    item_id,
    kernel,
    load,
    share,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.values import as_value
from dpprims.selector import (
    EVERYTHING,
    FALLBACK,
    FOR_GPU,
    ON_CPU,
    Constants,
    DType,
    Number,
    Params,
    Planner,
    Tensor,
    Variant,
    Work,
    core_each,
    item_each,
)
from dpprims.selector.expression import maximum, minimum


@dataclass(frozen=True, eq=False)
class CacheUpdate(Work):
    """Write `x` to `cache`, from `position` on along `axis`. A tensor has a position for each index of axis 0."""

    cache: Tensor
    x: Tensor
    position: Tensor | Number
    axis: int

    @property
    def main_sources(self) -> list[Tensor]:
        return [each for each in (self.x, self.position) if isinstance(each, Tensor)]

    @property
    def targets(self) -> list[Tensor]:
        return [self.cache]


@inline
def position_of(positions: View | Value, item: int, limit: int) -> int:
    """Return a batch item's position. It is clamped, since a graph may run before its bounds checks are read."""
    position = load(positions, (item,)) if isinstance(positions, View) else as_value(positions)
    return minimum(maximum(position.to(DType.INT64), 0), limit)  # type: ignore[no-any-return]


@inline
def _copy(c: Constants, x: View, cache: View, positions: View | Value, index: Index, count: int | None) -> None:
    position = position_of(positions, index[0], cache.shape[c.axis] - x.shape[c.axis])
    moved = tuple(at + position if axis == c.axis else at for axis, at in enumerate(index))
    store(cache, moved, load(x, index, c.lanes, count), c.lanes, count)


@kernel
def write_rows(c: Constants, x: View, cache: View, positions: View | Value) -> None:
    first, last = share(size_of(x.shape[:-1]))
    for number in range(first, last):
        row = unravel(number, x.shape[:-1])
        for column in range(0, x.shape[-1], c.lanes):
            _copy(c, x, cache, positions, (*row, column), x.shape[-1] - column)


@kernel
def write_elements(c: Constants, x: View, cache: View, positions: View | Value) -> None:
    for number in range(item_id(), size_of(x.shape), item_count()):
        _copy(c, x, cache, positions, unravel(number, x.shape), None)


def _plan_rows(params: Params[CacheUpdate], planner: Planner) -> None:
    work, rank = params.work, max(params.work.x.rank, 2)
    x, cache = (each.along(range(rank - each.rank, rank), rank) for each in (work.x, work.cache))
    constants = Constants(axis=work.axis + rank - work.x.rank, lanes=planner.device.lanes if x.shape[-1] > 1 else 1)
    dispatch = core_each(planner.device, size_of(x.shape[:-1]), 2 * x.nbytes)
    planner.launch(write_rows, dispatch, constants, x, cache, work.position)


def _plan_elements(params: Params[CacheUpdate], planner: Planner) -> None:
    work = params.work
    dispatch = item_each(planner.device, work.x.size)
    planner.launch(write_elements, dispatch, Constants(axis=work.axis, lanes=1), work.x, work.cache, work.position)


VARIANTS = [
    Variant("cpu_rows", ON_CPU, _plan_rows),
    Variant("gpu_elements", FOR_GPU, _plan_elements),
    Variant("ref", EVERYTHING, _plan_elements, FALLBACK),
]

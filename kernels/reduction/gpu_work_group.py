"""The work-group reduction: work-items combine their sums within each sub-group, and then through local memory."""

from typing import NamedTuple

from dpprims.kernels.elementwise.gpu_shapes import vector_lanes
from dpprims.kernels.language import (
    View,
    barrier,
    device_function,
    inline,
    load,
    size_of,
    store,
    sub_group_count,
    sub_group_id,
    sub_group_lane,
)
from dpprims.kernels.language.vectors import reduce_sub_group
from dpprims.kernels.reduction.accumulators import Sums, combined, identities, reduced_across_lanes
from dpprims.kernels.reduction.stages import Schedule, Stage, split_stores
from dpprims.selector import (
    Device,
    Dispatch,
    LocalMemory,
    Loop,
)
from dpprims.selector.dispatch import ceil_div, group_each

ELEMENTS_PER_ITEM = 16  # A work-item needs this many to outweigh its part in the work-group reduction.


class LaunchShape(NamedTuple):
    dispatch: Dispatch
    lanes: int


@inline
def _across_sub_group(stage: Stage, sums: Sums) -> Sums:
    return tuple(map(reduce_sub_group, stage.ops, reduced_across_lanes(stage, sums)))


@inline
def _store_partial(stage: Stage, local: View, sub_group: int, sums: Sums) -> None:
    for number, value in enumerate(sums, stage.earlier):
        store(local, (number * sub_group_count() + sub_group,), value)


@inline
def _add_partial(stage: Stage, sums: Sums, local: View, sub_group: int) -> Sums:
    places = ((number * sub_group_count() + sub_group,) for number in range(stage.earlier, stage.earlier + len(sums)))
    return combined(stage, sums, tuple(load(local, place) for place in places))


@inline
def _scalar_identities(stage: Stage) -> Sums:
    return tuple(each.lane(0) for each in identities(stage))


@device_function
def work_group_reduce(stage: Stage, own: Sums, local: View) -> Sums:
    """Return the work-group's totals to every work-item. No two totals share local memory, so one barrier is enough."""
    sums = _across_sub_group(stage, own)
    if sub_group_lane() == 0:
        _store_partial(stage, local, sub_group_id(), sums)
    barrier()
    sums = _scalar_identities(stage)
    for sub_group in range(sub_group_count()):
        sums = _add_partial(stage, sums, local, sub_group)
    return sums


def launch_shape(loop: Loop, device: Device) -> LaunchShape:
    """Choose the dispatch and the vector width for a collapsed loop that has been through `in_parts`."""
    lanes = vector_lanes(loop.shape[-1], loop.values, [target for target, _ in split_stores(loop).per_element])
    items = ceil_div(size_of(loop.sizes(loop.reduced)), ELEMENTS_PER_ITEM * loop.shape[0])
    return LaunchShape(group_each(device, size_of(loop.sizes(loop.kept)), items), lanes)


def local_memory_for(stages: Schedule, dispatch: Dispatch, device: Device) -> LocalMemory:
    """Return room for each sub-group's totals, at the narrowest sub-groups that the compiler may choose."""
    return LocalMemory(max(stages.totals, 1) * dispatch.group_size // min(device.sub_group_sizes))

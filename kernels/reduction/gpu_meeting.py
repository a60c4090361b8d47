"""How the items of a work-group that share one group pool their sums: by sub-groups, then in local memory."""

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
from dpprims.kernels.language.vectors import fold_sub_group
from dpprims.kernels.reduction.accumulators import Sums, combined, folded, identities
from dpprims.kernels.reduction.stages import Schedule, Stage, split_stores
from dpprims.selector import (
    Device,
    Dispatch,
    LocalMemory,
    Loop,
)
from dpprims.selector.dispatch import ceil_div, group_each

ELEMENTS_AN_ITEM = 16


@inline
def _across_sub_group(stage: Stage, sums: Sums) -> Sums:
    return tuple(map(fold_sub_group, stage.ops, folded(stage, sums)))


@inline
def _post(stage: Stage, board: View, sub_group: int, sums: Sums) -> None:
    for number, value in enumerate(sums, stage.earlier):
        store(board, (number * sub_group_count() + sub_group,), value)


@inline
def _with_posted(stage: Stage, sums: Sums, board: View, sub_group: int) -> Sums:
    places = ((number * sub_group_count() + sub_group,) for number in range(stage.earlier, stage.earlier + len(sums)))
    return combined(stage, sums, tuple(load(board, place) for place in places))


@inline
def _nothing(stage: Stage) -> Sums:
    return tuple(each.lane(0) for each in identities(stage))


@device_function
def meet(stage: Stage, mine: Sums, board: View) -> Sums:
    """Each total has its own part of the board, so one barrier a stage is enough."""
    sums = _across_sub_group(stage, mine)
    if sub_group_lane() == 0:
        _post(stage, board, sub_group_id(), sums)
    barrier()
    sums = _nothing(stage)
    for sub_group in range(sub_group_count()):
        sums = _with_posted(stage, sums, board, sub_group)
    return sums


def shape_of(loop: Loop, device: Device) -> tuple[Dispatch, int]:
    """The dispatch and the lanes for a collapsed loop `in_parts`."""
    lanes = vector_lanes(loop.shape[-1], loop.values, [target for target, _ in split_stores(loop).per_element])
    items = ceil_div(size_of(loop.sizes(loop.reduced)), ELEMENTS_AN_ITEM * loop.shape[0])
    return group_each(device, size_of(loop.sizes(loop.kept)), items), lanes


def board_for(stages: Schedule, dispatch: Dispatch, device: Device) -> LocalMemory:
    """With room for the narrowest sub-groups that the compiler may choose."""
    return LocalMemory(max(stages.totals, 1) * dispatch.group_size // min(device.sub_group_sizes))

"""Dispatch sizes that keep to the device's limits."""

from dpprims.selector.device import Device
from dpprims.selector.plan import Dispatch
from dpprims.selector.sizes import hint, sym_min

MAX_ITEMS = (1 << 31) - (1 << 16)  # A launch must have under 2**31 work-items; kernels loop over the rest.
GROUP_SIZE = 256  # work-items; every GPU allows this many, and larger work-groups only lower the occupancy
BYTES_PER_CORE = 48 << 10  # With less work than this for each core, waking another costs more than it saves.


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def group_size(device: Device, items: int) -> int:
    """Return a work-group size of whole sub-groups, with no more of them than `items` work-items need.

    It is one number for all shapes, since kernels loop over their work.
    """
    items = hint(items)
    return min(round_up(max(items, 1), max(device.sub_group_sizes, default=1)), GROUP_SIZE, device.max_work_group_size)


def item_each(device: Device, count: int) -> Dispatch:
    """Launch a work-item for each of `count` tasks. The kernel loops over `range(item_id(), count, item_count())`."""
    size = group_size(device, count)
    return Dispatch(ceil_div(min(count, MAX_ITEMS), size), size)


def group_each(device: Device, count: int, items: int) -> Dispatch:
    """Launch a work-group for each of `count` tasks, each of which can occupy `items` work-items."""
    size = group_size(device, items)
    return Dispatch(min(count, MAX_ITEMS // size), size)


def core_each(device: Device, tasks: int, nbytes: int) -> Dispatch:
    """Launch a work-item for each CPU core that is worth waking. The kernel loops over `share(tasks)`."""
    return Dispatch(sym_min(tasks, device.compute_units, 1 + nbytes // BYTES_PER_CORE), on_cores=True)

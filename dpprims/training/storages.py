"""Arrays that overlap in memory, such as tied weights w and w.T, which a checkpoint must bring back tied."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpprims.core.operands import Array, allocation_of, overlap
from dpprims.runtime.internals import address_of, new_array, numpy_view
from dpprims.runtime.stream import Host, Stream

ALIGNMENT = 16  # bytes; a storage starts at a multiple, so that views of any type stay aligned


def _overlapping_sets(arrays: Mapping[str, Array]) -> list[list[str]]:
    by_allocation = defaultdict[int, list[list[str]]](list)
    for name, array in arrays.items():
        sets = by_allocation[allocation_of(array)]
        touched = [names for names in sets if any(overlap(array, arrays[other]) for other in names)]
        sets[:] = [*(names for names in sets if names not in touched), [x for names in touched for x in names] + [name]]
    return [names for sets in by_allocation.values() for names in sets if len(names) > 1]


def describe_storages(arrays: Mapping[str, Array]) -> list[Any]:
    """Return the "storages" entry of a checkpoint's metadata, whose format `checkpoint.py` describes."""
    storages = []
    for names in _overlapping_sets(arrays):
        views = {name: numpy_view(arrays[name].get_array()) for name in names}
        starts, ends = zip(*map(np.lib.array_utils.byte_bounds, views.values()), strict=True)
        start = min(starts) // ALIGNMENT * ALIGNMENT
        places = {
            name: {"offset": address_of(arrays[name].get_array()) - start, "strides": view.strides}
            for name, view in views.items()
        }
        storages.append({"nbytes": max(ends) - start, "views": places})
    return storages


def restore_storage(storage: Any, hosts: Mapping[str, Host], stream: Stream) -> dict[str, Array]:
    """Views of one new allocation, with the contents of `hosts`."""
    memory, content = stream.pool.allocate(storage["nbytes"]), np.zeros(storage["nbytes"], "uint8")
    arrays = {}
    for name, place in storage["views"].items():
        host = hosts[name]
        np.ndarray(host.shape, host.dtype, content, place["offset"], place["strides"])[...] = host  # checks the bounds
        strides = tuple(stride // host.itemsize for stride in place["strides"])
        arrays[name] = new_array(host.shape, host.dtype.name, strides, memory, place["offset"] // host.itemsize)
    stream.upload(content, memory)
    return arrays

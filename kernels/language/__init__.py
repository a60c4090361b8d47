"""The kernel language: what a kernel needs beyond the Python that numba-dpex compiles."""

from dpprims.kernels.language import maths as maths  # registers its operations
from dpprims.kernels.language.functions import device_function, inline, kernel
from dpprims.kernels.language.indexing import (
    barrier,
    first_index,
    group_count,
    group_id,
    item_count,
    item_id,
    local_count,
    local_id,
    next_index,
    share,
    size_of,
    sub_group_count,
    sub_group_id,
    sub_group_lane,
    unravel,
)
from dpprims.kernels.language.programs import fetch_inputs, run
from dpprims.kernels.language.values import Value, constant
from dpprims.kernels.language.views import (
    Index,
    View,
    at,
    carved,
    flipped,
    load,
    misalignment,
    prefetch,
    private,
    shifted,
    store,
)

__all__ = [
    "Index", "Value", "View", "at", "barrier", "carved", "constant", "device_function", "fetch_inputs", "first_index", "flipped", "group_count",
    "group_id", "inline", "item_count", "item_id", "kernel", "load", "local_count", "local_id", "misalignment",
    "next_index", "prefetch", "private", "run", "share", "shifted", "size_of", "store", "sub_group_count",
    "sub_group_id", "sub_group_lane", "unravel",
]  # fmt: skip

"""Writes an image out with its padding, in one launch."""

from dpprims.kernels.language import (
    View,
    at,
    device_function,
    inline,
    kernel,
    load,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.selector import Constants, Planner, Tensor, core_each


@inline
def _zeros(c: Constants, line: View, first: int, count: int) -> None:
    store(line, (first,), 0.0, c.lanes, count)


@device_function
def _clear(c: Constants, line: View, begin: int, end: int) -> None:
    for first in range(begin, end, c.lanes):
        _zeros(c, line, first, end - first)


@kernel
def pad_rows(c: Constants, source: View, target: View, top: int, left: int) -> None:
    first, last = share(size_of(target.shape[:-1]))
    height, width = source.shape[-2:]
    whole = width // c.lanes * c.lanes
    for number in range(first, last):
        index = unravel(number, target.shape[:-1])
        line, begin, end = at(target, index), 0, 0
        if top <= index[-1] < top + height:
            row, inside, begin, end = (
                at(at(source, index[:-1]), (index[-1] - top,)),
                shifted(line, (left,)),
                left,
                left + width,
            )
            for column in range(0, whole, c.lanes):  # the processor does not fetch ahead of masked loads
                store(inside, (column,), load(row, (column,), c.lanes), c.lanes)
            if whole < width:
                store(inside, (whole,), load(row, (whole,), c.lanes, width - whole), c.lanes, width - whole)
        _clear(c, line, 0, begin)
        _clear(c, line, end, target.shape[-1])


def pad(source: Tensor, target: Tensor, top: int, left: int, planner: Planner) -> None:
    """Both are (..., row, element). `source` goes `top` rows down and `left` elements in, and zeros around it."""
    dispatch = core_each(planner.device, size_of(target.shape[:-1]), source.nbytes + target.nbytes)
    planner.launch(pad_rows, dispatch, Constants(lanes=planner.device.lanes), source, target, top, left)

"""Copies an image into a larger one and zeroes the border, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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
from dpprims.selector.window import WindowAxis


class Padding(NamedTuple):
    """How many rows and columns of zeros precede an image."""

    top: int
    left: int

    @classmethod
    def of(cls, window_axes: Sequence[WindowAxis]) -> Padding:
        return cls(*(window.before for window in window_axes))


@inline
def _store_zeros(c: Constants, row: View, first: int, count: int) -> None:
    store(row, (first,), 0.0, c.lanes, count)


@device_function
def _clear(c: Constants, row: View, begin: int, end: int) -> None:
    for first in range(begin, end, c.lanes):
        _store_zeros(c, row, first, end - first)


@kernel
def pad_rows(c: Constants, source: View, target: View, padding: Padding) -> None:
    first, last = share(size_of(target.shape[:-1]))
    height, width = source.shape[-2:]
    unmasked = width // c.lanes * c.lanes
    for number in range(first, last):
        index = unravel(number, target.shape[:-1])
        row, begin, end = at(target, index), 0, 0
        if padding.top <= index[-1] < padding.top + height:
            data, inside = at(at(source, index[:-1]), (index[-1] - padding.top,)), shifted(row, (padding.left,))
            begin, end = padding.left, padding.left + width
            for column in range(0, unmasked, c.lanes):  # the hardware does not prefetch for masked loads
                store(inside, (column,), load(data, (column,), c.lanes), c.lanes)
            if unmasked < width:
                rest = width - unmasked
                store(inside, (unmasked,), load(data, (unmasked,), c.lanes, rest), c.lanes, rest)
        _clear(c, row, 0, begin)
        _clear(c, row, end, target.shape[-1])


def pad(source: Tensor, target: Tensor, padding: Padding, planner: Planner) -> None:
    """Copy `source` into `target` at the offset `padding`, and zero the rest. Both are (..., row, column)."""
    dispatch = core_each(planner.device, size_of(target.shape[:-1]), source.nbytes + target.nbytes)
    planner.launch(pad_rows, dispatch, Constants(lanes=planner.device.lanes), source, target, padding)

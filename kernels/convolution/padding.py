"""Copies an image into a larger one and fills the border, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dpprims.kernels.language import (
    Value,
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
from dpprims.kernels.language.micro_kernel import MAX_LANES
from dpprims.selector import Constants, DType, Number, Planner, Tensor, core_each
from dpprims.selector.tensor import NO_SLOT
from dpprims.selector.window import WindowAxis


class Padding(NamedTuple):
    """How many rows and columns of padding precede an image."""

    top: int
    left: int

    @classmethod
    def of(cls, window_axes: Sequence[WindowAxis]) -> Padding:
        return cls(*(window.before for window in window_axes))


class InputForm(NamedTuple):
    """How a kernel wants an image: in which type, padded with what, and with what added to it and to its padding."""

    dtype: DType = DType.FLOAT32
    padding_value: Tensor | Number = Number(NO_SLOT, DType.INT32, 0)
    offset: int = 0


@inline
def _store(c: Constants, row: View, first: int, value: Value | View, count: int | None) -> None:
    """Store a number, or the elements of another row from `first` on, plus the offset."""
    vector = load(value, (first,), c.lanes, count) if isinstance(value, View) else value
    store(row, (first,), vector + c.offset if c.offset else vector, c.lanes, count)


@device_function
def _write(c: Constants, row: View, begin: int, end: int, value: Value | View) -> None:
    """Write from `begin` to `end`, by whole vectors if there is room for one, of which the last two may overlap.

    The hardware does not prefetch for masked loads, and AVX2 has no masks for narrow elements.
    """
    if end - begin >= c.lanes:
        for first in range(begin, end, c.lanes):
            _store(c, row, min(first, end - c.lanes), value, None)
    elif begin < end:
        _store(c, row, begin, value, end - begin)


@inline
def scalar(value: Value | View) -> Value:
    return load(value) if isinstance(value, View) else value


@kernel
def pad_rows(c: Constants, source: View, target: View, padding: Padding, value: Value | View) -> None:
    first, last = share(size_of(target.shape[:-1]))
    height, width = source.shape[-2:]
    border = scalar(value)
    for number in range(first, last):
        index = unravel(number, target.shape[:-1])
        row, begin, end = at(target, index), 0, 0
        if padding.top <= index[-1] < padding.top + height:
            data, inside = at(at(source, index[:-1]), (index[-1] - padding.top,)), shifted(row, (padding.left,))
            begin, end = padding.left, padding.left + width
            _write(c, inside, 0, width, data)
        _write(c, row, 0, begin, border)
        _write(c, row, end, target.shape[-1], border)


def pad(source: Tensor, target: Tensor, padding: Padding, form: InputForm, planner: Planner) -> None:
    """Copy `source` into `target` at the position `padding`, and fill the rest. Both are (..., row, column)."""
    dispatch = core_each(planner.device, size_of(target.shape[:-1]), source.nbytes + target.nbytes)
    constants = Constants(lanes=planner.device.lanes if target.dtype.bits == 32 else MAX_LANES, offset=form.offset)
    planner.launch(pad_rows, dispatch, constants, source, target, padding, form.padding_value)

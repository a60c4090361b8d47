"""Concatenation and padding, which are both lists of copies between views."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dpprims.core import checks, windows
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.primitives.eltwise import converted
from dpprims.selector import Loop, Number, Shape, Tensor
from dpprims.selector.dtype import ARRAY_TYPES
from dpprims.selector.expression import Expr, lift, reduce_sum

Widths = int | Sequence[int | Sequence[int]]  # a number, (before, after), or such a pair for each axis

PAD_MODES = ("constant", "reflect", "edge")
INTEGER_TYPES = tuple(np.dtype(dtype) for dtype in ARRAY_TYPES if dtype.is_integer)


def copies(call: Call, pairs: Iterable[tuple[Tensor, Tensor | Expr | float]]) -> Loop:
    """Copies each (target, value) pair in order. Returns the first copy as the main work; the others follow it."""
    first, *rest = (Loop(target.shape, ((target, lift(value)),)) for target, value in pairs)
    for loop in rest:
        call.then(loop, elementwise.VARIANTS)
    return first


def _checked(operands: Sequence[Description], axis: int) -> tuple[list[Tensor], int, Shape]:
    """The inputs, the axis as a non-negative number, and the shape of the result."""
    arrays = [checks.array(f"arrays[{number}]", each) for number, each in enumerate(operands)]
    first, axis = arrays[0], checks.axis_of(axis, arrays[0].rank)
    for each in arrays:
        if each.dtype != first.dtype:
            raise TypeError(f"the arrays must have one type, got {first.dtype} and {each.dtype}")
        if each.rank != first.rank or each.narrow(axis, 0, 1).shape != first.narrow(axis, 0, 1).shape:
            raise ValueError(
                f"the arrays must agree on every axis but {axis}, got shapes {first.shape} and {each.shape}"
            )
    return arrays, axis, first.narrow(axis, 0, sum(each.shape[axis] for each in arrays)).shape


def _parts(whole: Tensor, arrays: list[Tensor], axis: int) -> list[Tensor]:
    """The slice of the concatenation `whole` that each array occupies."""
    sizes = [each.shape[axis] for each in arrays]
    return [whole.narrow(axis, end - size, size) for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]


def _as_operands(caller: str, arrays: object) -> tuple[Array, ...]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{caller}: arrays must be a list of dpnp arrays, got {type(arrays).__name__}")
    if not arrays:
        raise ValueError(f"{caller}: arrays is empty")
    return tuple(arrays)


@primitive(elementwise.VARIANTS)
def _concatenate(call: Call, *arrays: Description, axis: int) -> Loop:
    tensors, axis, shape = _checked(arrays, axis)
    y = call.result(shape, tensors[0].dtype, max(tensors, key=lambda tensor: tensor.shape[axis] > 1).order)
    return copies(call, zip(_parts(y, tensors, axis), tensors, strict=True))


def concatenate(arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None) -> Array:
    """The arrays, one after another along `axis`."""
    return apply(_concatenate, _as_operands("concatenate", arrays), (axis,), out)


@primitive(elementwise.VARIANTS)
def _concatenate_grad(call: Call, dy: Description, *arrays: Description, axis: int) -> Loop:
    tensors, axis, shape = _checked(arrays, axis)
    parts = _parts(checks.shaped("dy", dy, shape, tensors[0]), tensors, axis)
    return copies(call, zip(map(call.result_like, tensors), parts, strict=True))


def concatenate_grad(dy: Array, arrays: Sequence[Array], axis: int = 0) -> list[Array]:
    """The part of `dy` that belongs to each array."""
    parts = apply(_concatenate_grad, (dy, *_as_operands("concatenate_grad", arrays)), (axis,))
    return list(parts) if len(arrays) > 1 else [parts]


class _Border(NamedTuple):
    axis: int
    target: Tensor  # the padding on one side of the axis
    source: Tensor  # the elements that "reflect" or "edge" copy into it


class _Padding:
    """The checked widths of a call, and the views of the padded array that they define."""

    def __init__(self, x: Tensor, widths: Widths, mode: str) -> None:
        if mode not in PAD_MODES:
            raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(PAD_MODES)}")
        listed = widths if isinstance(widths, tuple) and any(isinstance(each, tuple) for each in widths) else (widths,)
        if len(listed) not in (1, x.rank):
            raise ValueError(
                f"widths must be a number, (before, after), or such a pair for each of {x.rank} axes, got {widths}"
            )
        self.widths = [windows.per_axis("widths", each, 2, least=0) for each in listed * (x.rank // len(listed))]
        for size, pair in zip(x.shape, self.widths, strict=True):
            needed = {"constant": 0, "edge": 1, "reflect": max(pair) + 1}[mode]
            if max(pair) and size < needed:
                raise ValueError(f"an axis of size {size} is too short to {mode}-pad by {pair}")
        self.x, self.mode = x, mode
        self.shape = tuple(size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True))

    def inside(self, padded: Tensor, first_axis: int = 0) -> Tensor:
        """The view of `padded` without the padding of the axes from `first_axis` on."""
        for axis in range(first_axis, self.x.rank):
            padded = padded.narrow(axis, self.widths[axis][0], self.x.shape[axis])
        return padded

    def borders(self, padded: Tensor) -> Iterator[_Border]:
        """The borders in order of filling. Each spans the earlier axes' borders, which fills the corners."""
        for axis, (size, (before, after)) in enumerate(zip(self.x.shape, self.widths, strict=True)):
            slab = self.inside(padded, axis + 1)
            for first, count, mirror, edge in (
                (0, before, 2 * before, before),
                (before + size, after, before + size - 2, before + size - 1),
            ):
                source = slab.narrow(axis, mirror, count, -1) if self.mode == "reflect" else slab.narrow(axis, edge, 1)
                if count:
                    yield _Border(axis, slab.narrow(axis, first, count), source)


@primitive(elementwise.VARIANTS)
def _pad(call: Call, x: Description, value: Description, *, widths: Widths, mode: str) -> Loop:
    x = checks.array("x", x)
    if not isinstance(value, Number):
        raise TypeError("value must be a number")
    padding, fill = _Padding(x, widths, mode), converted(value, x.dtype)
    y = call.result(padding.shape, x.dtype, x.order)
    borders = ((border, fill if mode == "constant" else source) for _, border, source in padding.borders(y))
    return copies(call, [(padding.inside(y), x), *borders])


def pad(x: Array, widths: Widths, mode: str = "constant", value: float = 0, *, out: Array | None = None) -> Array:
    """As NumPy's pad: `widths` is (before, after) for each axis, and `mode` is "constant", "reflect" or "edge"."""
    if mode == "constant" and isinstance(value, numbers.Real) and getattr(x, "dtype", None) in INTEGER_TYPES:
        if not abs(value) < math.inf:
            raise ValueError(f"pad: value must be finite for x of type {x.dtype}, got {value}")
        value = int(value)  # a kernel would take it as a float32, which holds only 24 bits
        if not np.iinfo(x.dtype).min <= value <= np.iinfo(x.dtype).max:
            raise ValueError(f"pad: value does not fit in the type of x, {x.dtype}, got {value}")
    return apply(_pad, (x, value), (*windows.hashable("pad", widths=widths), mode), out)


@primitive(elementwise.VARIANTS)
def _pad_grad(call: Call, dy: Description, x: Description, *, widths: Widths, mode: str) -> Loop:
    x = checks.floats("x", x)
    padding = _Padding(x, widths, mode)
    dy = checks.shaped("dy", dy, padding.shape, x)
    dx = call.result_like(x)
    if mode == "constant":
        return copies(call, [(dx, padding.inside(dy))])
    # Copy dy, add each border onto the elements that it was copied from in reverse order, and keep the interior.
    sums = call.slots.new(dy.shape, x.dtype.compute_type, x.order)
    for axis, border, source in reversed(list(padding.borders(sums))):
        if mode == "reflect":
            call.then(Loop(border.shape, ((source, lift(source) + border),)), elementwise.VARIANTS)
        else:
            call.then(Loop(border.shape, ((source, reduce_sum(border) + source),), reduced=(axis,)), reduction.VARIANTS)
    call.then(Loop(dx.shape, ((dx, lift(padding.inside(sums))),)), elementwise.VARIANTS)
    return copies(call, [(sums, dy)])


def pad_grad(
    dy: Array, x: Array, widths: Widths, mode: str = "constant", value: float = 0, *, out: Array | None = None
) -> Array:
    """The gradient of `pad`."""
    return apply(_pad_grad, (dy, x), (*windows.hashable("pad_grad", widths=widths), mode), out)


_concatenate.differentiate_by(gradient_from(_concatenate_grad))
_pad.differentiate_by(lambda dy, forward: (apply(_pad_grad, (dy, forward.arguments.x), forward.options),))

"""Max and average pooling, and their gradient."""

import math
from typing import Any

from dpprims.core import checks, windows
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import reduction
from dpprims.selector import DType, Loop, Shape, Tensor, ceil_div
from dpprims.selector.dtype import promote
from dpprims.selector.expression import (
    Expr,
    affine,
    lift,
    maximum,
    minimum,
    quotient,
    reduce_max,
    reduce_min,
    reduce_sum,
    runtime_scalar,
    take,
    where,
    within,
)
from dpprims.selector.window import WindowAxis, sliding

# The loops run over (batch, feature, y, x, tap y, tap x). A tap is one position of the window.
SPATIAL, TAPS = (2, 3), (4, 5)
MAX_TAPS = 1 << 24  # the gradient of max pooling numbers the taps in float32


def _in_loop_axes(tensor: Tensor) -> Tensor:
    return windows.as_image(tensor).along(range(4), 6)


def _output_count(length: int, axis: WindowAxis, after: int, ceil_mode: bool) -> int:
    """With `ceil_mode` the last window may overhang the padded input, but no window starts in the end padding."""
    slack = axis.before + length + after - axis.size
    steps = ceil_div(slack, axis.stride) if ceil_mode else slack // axis.stride
    return min(steps + 1, ceil_div(axis.before + length, axis.stride))


class _Pool:
    """The checked geometry of one call, shared by the forward pass and the gradient."""

    def __init__(
        self, x: Tensor, mode: str, geometry: tuple[Any, ...], ceil_mode: bool, count_include_pad: bool
    ) -> None:
        size, stride, padding = geometry
        if mode not in ("max", "average"):
            raise ValueError(f'mode must be "max" or "average", got {mode!r}')
        rank = windows.spatial_rank("x", x.shape)
        if 0 in x.shape[2:]:
            raise ValueError(f"x must have something to pool, got shape {x.shape}")
        self.x, self.is_max, self.counts_padding = _in_loop_axes(x), mode == "max", count_include_pad
        self.input_sizes, self.padding = self.x.shape[2:4], windows.paddings(padding, rank)
        self.window = self.input_sizes if size is None else windows.per_axis("size", size, rank)
        strides = self.window if stride is None else windows.per_axis("stride", stride, rank)
        self.window_axes, counts = list[WindowAxis](), []
        for length, taps, step, (before, after) in zip(
            self.input_sizes, self.window, strides, self.padding, strict=True
        ):
            self.window_axes.append(WindowAxis(taps, step, before=before))
            counts.append(_output_count(length, self.window_axes[-1], after, ceil_mode))
            if max(before, after) >= taps or counts[-1] < 1:
                raise ValueError(
                    f"size {size} must be more than the padding, {padding}, and fit x of shape {x.shape} with it"
                )
        self.output_sizes, self.tap_count = tuple(counts), math.prod(self.window)
        self.y_shape = (*x.shape[:2], *counts[-rank:])
        self.shape = (*x.shape[:2], *counts, *self.window)

    def taps(self) -> tuple[Expr, Expr]:
        """The input under each tap, and whether the tap lies inside the image.

        A tap outside reads the nearest element. That is in the same window, so it cannot change a maximum.
        """
        geometry = zip(self.window_axes, self.output_sizes, self.input_sizes, strict=True)
        if all(not axis.before and axis.reach(outputs) <= length for axis, outputs, length in geometry):
            return lift(sliding(self.x.transpose(range(4)), self.window_axes, self.output_sizes)), lift(True)
        inside, indices = lift(True), {}
        for window_axis, axis, tap in zip(self.window_axes, SPATIAL, TAPS, strict=True):
            indices[axis] = window_axis.input_index(self.shape, axis, tap)
            inside &= within(indices[axis], self.x.shape[axis])
        return take(self.x, indices), inside

    def weight(self, outputs: list[Expr]) -> Expr:
        """One over the divisor of the average at `outputs`. The overhang of `ceil_mode` is never counted."""
        area = lift(1)
        for index, window_axis, length, (before, after) in zip(
            outputs, self.window_axes, self.input_sizes, self.padding, strict=True
        ):
            low, high = (-before, length + after) if self.counts_padding else (0, length)
            start = index * window_axis.stride - before
            area *= minimum(start + window_axis.size, runtime_scalar(high)) - maximum(start, runtime_scalar(low))
        return 1.0 / area.to(DType.WEAK_FLOAT)

    def tap_number(self, row: Expr, column: Expr) -> Expr:
        """The row-major position of a tap in its window, as a float."""
        _, width = self.window
        return (row * runtime_scalar(width) + column).to(DType.WEAK_FLOAT)

    @property
    def is_global(self) -> bool:
        return self.output_sizes == (1, 1) and self.window == self.input_sizes and not any(map(sum, self.padding))


@primitive(reduction.VARIANTS, windowed=True)
def _pooling(call: Call, x: Description, *, mode: str, geometry: Any, ceil_mode: bool, count_include_pad: bool) -> Loop:
    x = checks.selectable("x", x) if mode == "max" else checks.floats("x", x)
    pool = _Pool(x, mode, geometry, ceil_mode, count_include_pad)
    value, inside = pool.taps()
    if pool.is_max:
        value = reduce_max(value)
    elif inside is lift(True):
        value = reduce_sum(value) * runtime_scalar(1 / pool.tap_count)
    else:
        value = reduce_sum(where(inside, value, 0.0)) * pool.weight([affine(pool.shape, {axis: 1}) for axis in SPATIAL])
    y = _in_loop_axes(call.result(pool.y_shape, x.dtype, x.order))
    return Loop(pool.shape, ((y, value),), TAPS, promote([DType.FLOAT32, x.dtype]))  # it holds narrow integers exactly


def _options(caller: str, mode: str, size: Any, stride: Any, padding: Any, *flags: bool) -> tuple[Any, ...]:
    return mode, windows.hashable(caller, size=size, stride=stride, padding=padding), *map(bool, flags)


def pooling(
    x: Array,
    mode: str,
    size: Any = None,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Array | None = None,
) -> Array:
    """The "max" or "average" of each window. With no `size` the window is the whole plane; `stride` defaults to it."""
    return apply(_pooling, (x,), _options("pooling", mode, size, stride, padding, ceil_mode, count_include_pad), out)


@primitive(reduction.VARIANTS, windowed=True)
def _pooling_grad(
    call: Call, dy: Description, x: Description, *, mode: str, geometry: Any, ceil_mode: bool, count_include_pad: bool
) -> Loop:
    """Each input element sums over the windows that cover it, so no two work-items write to the same place."""
    x = checks.floats("x", x)
    pool = _Pool(x, mode, geometry, ceil_mode, count_include_pad)
    dy = checks.shaped("dy", dy, pool.y_shape, x)
    if pool.is_max and pool.tap_count > MAX_TAPS:
        raise ValueError(f"a window may have at most 2**24 elements, got {pool.window}")
    max_covering = [
        min(ceil_div(axis.size, axis.stride), count)
        for axis, count in zip(pool.window_axes, pool.output_sizes, strict=True)
    ]
    shape: Shape = (*pool.x.shape[:4], *max_covering)
    # Here the last two axes count the covering windows, backwards from the last one.
    outputs, taps, covered = [], [], lift(True)
    for window_axis, axis, covering in zip(pool.window_axes, SPATIAL, TAPS, strict=True):
        padded = affine(shape, {axis: 1}, window_axis.before)
        last = minimum(quotient(padded, window_axis.stride), runtime_scalar(pool.shape[axis] - 1))
        outputs.append(last - affine(shape, {covering: 1}))
        taps.append(padded - outputs[-1] * window_axis.stride)
        covered &= (outputs[-1] >= 0) & (taps[-1] < window_axis.size)

    def at_outputs(tensor: Tensor) -> Expr:
        return (
            lift(_in_loop_axes(tensor))
            if pool.is_global
            else take(_in_loop_axes(tensor), dict(zip(SPATIAL, outputs, strict=True)))
        )

    dx = _in_loop_axes(call.result_like(x))
    if pool.is_global and not pool.is_max:
        return Loop(shape, ((dx, at_outputs(dy) * runtime_scalar(1 / pool.tap_count)),), TAPS)
    if not pool.is_max:
        return Loop(shape, ((dx, reduce_sum(where(covered, at_outputs(dy) * pool.weight(outputs), 0.0))),), TAPS)
    # A first pass finds the winning tap of each window.
    winners, (value, inside) = call.slots.new(dy.shape, x.dtype.compute_type, x.order), pool.taps()
    tap_index = where(inside, pool.tap_number(*(affine(pool.shape, {tap: 1}) for tap in TAPS)), math.inf)
    is_maximum = (value == reduce_max(value)) | (value != value)  # NaN counts as the maximum
    first = reduce_min(where(is_maximum, tap_index, math.inf))
    gathered = reduce_sum(
        where(at_outputs(winners) == where(covered, pool.tap_number(*taps), -1.0), at_outputs(dy), 0.0)
    )
    call.then(Loop(shape, ((dx, gathered),), TAPS), reduction.VARIANTS)
    return Loop(pool.shape, ((_in_loop_axes(winners), first),), TAPS)


def pooling_grad(
    dy: Array,
    x: Array,
    mode: str,
    size: Any = None,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Array | None = None,
) -> Array:
    """The gradient of `pooling`. Of several equal maxima in a window, the first gets the whole gradient."""
    options = _options("pooling_grad", mode, size, stride, padding, ceil_mode, count_include_pad)
    return apply(_pooling_grad, (dy, x), options, out)


_pooling.differentiate_by(gradient_from(_pooling_grad))

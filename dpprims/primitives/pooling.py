"""Max and average pooling, and their gradient."""

import math
from typing import Any

from dpprims.core import checks, windows
from dpprims.core.apply import apply, through
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import reduction
from dpprims.selector import DType, Loop, Shape, Tensor, ceil_div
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

SPATIAL, TAPS = (2, 3), (4, 5)


def _placed(tensor: Tensor) -> Tensor:
    """Among (batch, feature, y, x, tap y, tap x)."""
    return windows.as_image(tensor).along(range(4), 6)


class _Pool:
    def __init__(
        self, x: Tensor, mode: str, geometry: tuple[Any, ...], ceil_mode: bool, count_include_pad: bool
    ) -> None:
        size, stride, padding = geometry
        if mode not in ("max", "average"):
            raise ValueError(f'mode must be "max" or "average", got {mode!r}')
        rank = windows.spatial_rank("x", x.shape)
        if 0 in x.shape[2:]:
            raise ValueError(f"x must have something to pool, got shape {x.shape}")
        self.x, self.is_max, self.counts_padding = _placed(x), mode == "max", count_include_pad
        self.padding = windows.paddings(padding, rank)
        sizes = self.x.shape[2:4] if size is None else windows.per_axis("size", size, rank)
        strides = sizes if stride is None else windows.per_axis("stride", stride, rank)
        self.window_axes = [
            WindowAxis(k, s, 1, pair[0]) for k, s, pair in zip(sizes, strides, self.padding, strict=True)
        ]
        counts = []
        for length, window_axis, pair in zip(self.x.shape[2:4], self.window_axes, self.padding, strict=True):
            if max(pair) >= window_axis.size or length + sum(pair) < window_axis.size:
                raise ValueError(
                    f"size {size} must be more than the padding, {padding}, and fit x of shape {x.shape} with it"
                )
            count = (
                length + sum(pair) - window_axis.size + (window_axis.stride - 1 if ceil_mode else 0)
            ) // window_axis.stride + 1
            counts.append(
                min(count, ceil_div(length + window_axis.before, window_axis.stride))
            )  # none starts in the last padding
        self.y_shape = (*x.shape[:2], *counts[-rank:])
        self.shape = (*x.shape[:2], *counts, *sizes)

    def taps(self) -> tuple[Expr, Expr]:
        """The input under each tap, and whether it is there. If not, the nearest stands in: the window has it too."""
        x, inside, indices = self.x, lift(True), {}
        for window_axis, axis, tap in zip(self.window_axes, SPATIAL, TAPS, strict=True):
            indices[axis] = window_axis.input_index(self.shape, axis, tap)
            inside &= within(indices[axis], x.shape[axis])
        if all(
            not s.before and s.reach(self.shape[a]) <= x.shape[a]
            for s, a in zip(self.window_axes, SPATIAL, strict=True)
        ):
            return lift(sliding(x.transpose(range(4)), self.window_axes, self.shape[2:4])), lift(True)
        return take(x, indices), inside

    def weight(self, outputs: list[Expr]) -> Expr:
        """Of each tap in the average at `outputs`. What hangs over the padding in ceil_mode never counts."""
        area = lift(1)
        for index, window_axis, length, (before, after) in zip(
            outputs, self.window_axes, self.x.shape[2:4], self.padding, strict=True
        ):
            low, high = (-before, length + after) if self.counts_padding else (0, length)
            start = index * window_axis.stride - before
            area *= minimum(start + window_axis.size, runtime_scalar(high)) - maximum(start, runtime_scalar(low))
        return 1.0 / area.to(DType.WEAK_FLOAT)

    @property
    def is_global(self) -> bool:
        return self.shape[2:] == (1, 1, *self.x.shape[2:4]) and not any(map(sum, self.padding))


@primitive(reduction.VARIANTS, windowed=True)
def _pooling(call: Call, x: Description, *, mode: str, geometry: Any, ceil_mode: bool, count_include_pad: bool) -> Loop:
    x = checks.floats("x", x)
    pool = _Pool(x, mode, geometry, ceil_mode, count_include_pad)
    value, inside = pool.taps()
    if pool.is_max:
        value = reduce_max(value)
    elif inside is lift(True):
        value = reduce_sum(value) * runtime_scalar(1 / math.prod(pool.shape[4:]))
    else:
        value = reduce_sum(where(inside, value, 0.0)) * pool.weight([affine(pool.shape, {axis: 1}) for axis in SPATIAL])
    return Loop(pool.shape, ((_placed(call.result(pool.y_shape, x.dtype, x.order)), value),), TAPS)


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


def _tap_number(pool: _Pool, row: Expr, column: Expr) -> Expr:
    return (row * runtime_scalar(pool.window_axes[1].size) + column).to(DType.WEAK_FLOAT)


@primitive(reduction.VARIANTS, windowed=True)
def _pooling_grad(
    call: Call, dy: Description, x: Description, *, mode: str, geometry: Any, ceil_mode: bool, count_include_pad: bool
) -> Loop:
    """Each input gathers from the windows over it, so nothing is added to twice."""
    x = checks.floats("x", x)
    pool = _Pool(x, mode, geometry, ceil_mode, count_include_pad)
    dy = checks.shaped("dy", dy, pool.y_shape, x)
    if pool.is_max and math.prod(pool.shape[4:]) > 1 << 24:
        raise ValueError(f"a window may have at most 2**24 elements, got {pool.shape[4:]}")
    shape: Shape = (
        *pool.x.shape[:4],
        *(min(ceil_div(s.size, s.stride), n) for s, n in zip(pool.window_axes, pool.shape[2:4], strict=True)),
    )
    outputs, taps, covered = [], [], lift(True)
    for window_axis, axis, back in zip(pool.window_axes, SPATIAL, TAPS, strict=True):
        padded = affine(shape, {axis: 1}, window_axis.before)
        last = minimum(quotient(padded, window_axis.stride), runtime_scalar(pool.shape[axis] - 1))
        outputs.append(last - affine(shape, {back: 1}))
        taps.append(padded - outputs[-1] * window_axis.stride)
        covered &= (outputs[-1] >= 0) & (taps[-1] < window_axis.size)

    def above(tensor: Tensor) -> Expr:
        return (
            lift(_placed(tensor)) if pool.is_global else take(_placed(tensor), dict(zip(SPATIAL, outputs, strict=True)))
        )

    dx = _placed(call.result_like(x))
    if pool.is_global and not pool.is_max:
        return Loop(shape, ((dx, above(dy) * runtime_scalar(1 / math.prod(pool.shape[4:]))),), TAPS)
    if not pool.is_max:
        return Loop(shape, ((dx, reduce_sum(where(covered, above(dy) * pool.weight(outputs), 0.0))),), TAPS)
    winners, (value, inside) = call.slots.new(dy.shape, x.dtype.compute_type, x.order), pool.taps()
    number = where(inside, _tap_number(pool, *(affine(pool.shape, {tap: 1}) for tap in TAPS)), math.inf)
    first = reduce_min(where((value == reduce_max(value)) | (value != value), number, math.inf))
    gathered = reduce_sum(where(above(winners) == where(covered, _tap_number(pool, *taps), -1.0), above(dy), 0.0))
    call.then(Loop(shape, ((dx, gathered),), TAPS), reduction.VARIANTS)
    return Loop(pool.shape, ((_placed(winners), first),), TAPS)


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
    """The gradient of `pooling`. Of equal maxima, the first takes it all."""
    options = _options("pooling_grad", mode, size, stride, padding, ceil_mode, count_include_pad)
    return apply(_pooling_grad, (dy, x), options, out)


_pooling.differentiate_by(through(_pooling_grad))

"""Max and average pooling, and their gradient."""

import math
from typing import Any

from dpprims.kernels import reduction
from dpprims.primitives import checks, windows
from dpprims.primitives.apply import apply, through
from dpprims.primitives.operands import Array
from dpprims.primitives.record import Call, Description, primitive
from dpprims.selector import Feature, Loop, Shape, Tensor, ceil_div
from dpprims.selector.expression import (
    Expr,
    affine,
    fixed,
    largest,
    lift,
    maximum,
    minimum,
    quotient,
    smallest,
    take,
    total,
    where,
    within,
)
from dpprims.selector.window import Slide, sliding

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
        self.slides = [Slide(k, s, 1, pair[0]) for k, s, pair in zip(sizes, strides, self.padding, strict=True)]
        counts = []
        for length, slide, pair in zip(self.x.shape[2:4], self.slides, self.padding, strict=True):
            if max(pair) >= slide.size or length + sum(pair) < slide.size:
                raise ValueError(
                    f"size {size} must be more than the padding, {padding}, and fit x of shape {x.shape} with it"
                )
            count = (length + sum(pair) - slide.size + (slide.stride - 1 if ceil_mode else 0)) // slide.stride + 1
            counts.append(min(count, ceil_div(length + slide.before, slide.stride)))  # none starts in the last padding
        self.y_shape = (*x.shape[:2], *counts[-rank:])
        self.shape = (*x.shape[:2], *counts, *sizes)

    def taps(self) -> tuple[Expr, Expr]:
        """The input under each tap, and whether it is there. If not, the nearest stands in: the window has it too."""
        x, inside, indices = self.x, lift(True), {}
        for slide, axis, tap in zip(self.slides, SPATIAL, TAPS, strict=True):
            indices[axis] = slide.input_index(self.shape, axis, tap)
            inside &= within(indices[axis], x.shape[axis])
        if all(
            not s.before and s.reach(self.shape[a]) <= x.shape[a] for s, a in zip(self.slides, SPATIAL, strict=True)
        ):
            return lift(sliding(x.transpose(range(4)), self.slides, self.shape[2:4])), lift(True)
        return take(x, indices), inside

    def weight(self, outputs: list[Expr]) -> Expr:
        """Of each tap in the average at `outputs`. What hangs over the padding in ceil_mode never counts."""
        area = lift(1)
        for index, slide, length, (before, after) in zip(
            outputs, self.slides, self.x.shape[2:4], self.padding, strict=True
        ):
            low, high = (-before, length + after) if self.counts_padding else (0, length)
            start = index * slide.stride - before
            area *= minimum(start + slide.size, fixed(high)) - maximum(start, fixed(low))
        return 1.0 / area.to("real")

    @property
    def is_global(self) -> bool:
        return self.shape[2:] == (1, 1, *self.x.shape[2:4]) and not any(map(sum, self.padding))


@primitive(reduction.WINDOW_VARIANTS)
def _pooling(call: Call, x: Description, *, mode: str, geometry: Any, ceil_mode: bool, count_include_pad: bool) -> Loop:
    x = checks.floats("x", x)
    pool = _Pool(x, mode, geometry, ceil_mode, count_include_pad)
    value, inside = pool.taps()
    if pool.is_max:
        value = largest(value)
    elif inside is lift(True):
        value = total(value) * fixed(1 / math.prod(pool.shape[4:]))
    else:
        value = total(where(inside, value, 0.0)) * pool.weight([affine(pool.shape, {axis: 1}) for axis in SPATIAL])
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
    return (row * fixed(pool.slides[1].size) + column).to("real")


@primitive(reduction.WINDOW_VARIANTS)
def _pooling_grad(
    call: Call, dy: Description, x: Description, *, mode: str, geometry: Any, ceil_mode: bool, count_include_pad: bool
) -> Loop:
    """Each input gathers from the windows over it, so nothing is added to twice."""
    x = checks.floats("x", x)
    pool = _Pool(x, mode, geometry, ceil_mode, count_include_pad)
    dy = checks.shaped("dy", dy, pool.y_shape, x)
    if pool.is_max and math.prod(pool.shape[4:]) > 1 << 24:
        raise ValueError(f"a window may have at most 2**24 elements, got {pool.shape[4:]}")
    call.features |= Feature.GRADIENT
    shape: Shape = (
        *pool.x.shape[:4],
        *(min(ceil_div(s.size, s.stride), n) for s, n in zip(pool.slides, pool.shape[2:4], strict=True)),
    )
    outputs, taps, covered = [], [], lift(True)
    for slide, axis, back in zip(pool.slides, SPATIAL, TAPS, strict=True):
        padded = affine(shape, {axis: 1}, slide.before)
        last = minimum(quotient(padded, slide.stride), fixed(pool.shape[axis] - 1))
        outputs.append(last - affine(shape, {back: 1}))
        taps.append(padded - outputs[-1] * slide.stride)
        covered &= (outputs[-1] >= 0) & (taps[-1] < slide.size)

    def above(tensor: Tensor) -> Expr:
        return (
            lift(_placed(tensor)) if pool.is_global else take(_placed(tensor), dict(zip(SPATIAL, outputs, strict=True)))
        )

    dx = _placed(call.result_like(x))
    if pool.is_global and not pool.is_max:
        return Loop(shape, ((dx, above(dy) * fixed(1 / math.prod(pool.shape[4:]))),), TAPS)
    if not pool.is_max:
        return Loop(shape, ((dx, total(where(covered, above(dy) * pool.weight(outputs), 0.0))),), TAPS)
    winners, (value, inside) = call.slots.new(dy.shape, checks.statistics_type(x), x.order), pool.taps()
    number = where(inside, _tap_number(pool, *(affine(pool.shape, {tap: 1}) for tap in TAPS)), math.inf)
    first = smallest(where((value == largest(value)) | (value != value), number, math.inf))
    gathered = total(where(above(winners) == where(covered, _tap_number(pool, *taps), -1.0), above(dy), 0.0))
    call.then(Loop(shape, ((dx, gathered),), TAPS), reduction.WINDOW_VARIANTS)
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

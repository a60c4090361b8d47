"""Puts a convolution's weights into the forms that the Winograd kernels read: once if they are constant."""

from dataclasses import replace

from dpprims.kernels import elementwise, reduction
from dpprims.kernels.convolution.winograd import Scheme, transform_2d
from dpprims.kernels.elementwise import clear, copy
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.matmul import scaled
from dpprims.kernels.matmul.packing import packed_as
from dpprims.selector import DType, Loop, Planner, Tensor, ceil_div, round_up
from dpprims.selector.expression import Expr, lift, maximum, reduce_sum, runtime_scalar

ROUNDING_MARGIN = 0.99  # for a bound that is summed in float32


def outputs_last(weights: Tensor, scheme: Scheme, register_tile: Tile, planner: Planner) -> Tensor:
    """Return `weights` with the output features contiguous, zero-padded to whole panels and square windows."""
    (groups, outputs, inputs, *window), square = weights.shape, [scheme.taps, scheme.taps]
    if weights.strides[1] == 1 and outputs % register_tile.columns == 0 and window == square:
        return weights
    axes = (0, 4, 1, 2, 3)  # views (group, input, y, x, output) as (group, output, input, y, x)

    def fill(planner: Planner, target: Tensor) -> None:
        taps = target.transpose(axes)
        clear(taps.narrow(1, outputs, taps.shape[1] - outputs) if window == square else taps, planner)
        copy(weights, taps.view(weights.shape, taps.strides), planner)

    shape = (groups, inputs, *square, round_up(outputs, register_tile.columns))
    return packed_as("outputs last", weights, shape, DType.FLOAT32, fill, planner).transpose(axes)


def _transform(taps: Tensor, scheme: Scheme, target: Tensor, planner: Planner) -> None:
    """Write G g G' for each filter g of `taps` to `target[group, panel, point, input, column]`."""
    groups, panels, _, inputs, columns = target.shape

    def tap(row: int, column: int) -> Expr:
        in_panels = taps.narrow(3, row, 1).narrow(4, column, 1).split(1, (panels, columns))
        # Of (group, panel, column, input, y, x), keep (group, panel, input, column).
        return lift(in_panels.transpose((0, 1, 3, 2)))

    # Each store writes one point, as (group, panel, input, column).
    stores = tuple(
        (target.narrow(2, row * scheme.patch_size + column, 1).transpose((0, 1, 3, 4)), value)
        for row, column, value in transform_2d(scheme.weights, tap)
    )
    planner.include(Loop((groups, panels, inputs, columns), stores), elementwise.VARIANTS)


def transformed(
    weights: Tensor, padded: Tensor | None, scheme: Scheme, register_tile: Tile, planner: Planner
) -> Tensor:
    """Return the transformed weights as (group, panel, point, word of inputs, column).

    `padded` is the result of `outputs_last` for `weights`, if the caller has it.
    """
    (groups, outputs, inputs), micro_kernel, columns = (
        weights.shape[:3],
        register_tile.micro_kernel,
        register_tile.columns,
    )
    matrices = groups, ceil_div(outputs, columns), scheme.points
    # A spare row avoids a power-of-two stride, and holds the columns' scales if there are any.
    shape = (*matrices, ceil_div(inputs, micro_kernel.depth_per_word) + 1, columns)

    def fill(planner: Planner, target: Tensor) -> None:
        # Constant weights are packed by a plan of its own, which can read nothing but them.
        is_at_hand = padded is not None and not weights.packed
        taps = (is_at_hand and padded) or outputs_last(replace(weights, packed=False), scheme, register_tile, planner)
        floats = planner.scratch((*matrices, inputs + 1, columns)) if micro_kernel.has_words else target
        points = floats.narrow(3, 0, inputs)
        _transform(taps, scheme, points, planner)
        if micro_kernel.has_words:
            last_row = replace(target, dtype=DType.FLOAT32).narrow(3, shape[3] - 1, 1).transpose((0, 1, 2, 4))
            scaled.round_panels(points, target, last_row if scheme.divisor == 1 else None, register_tile, planner)

    return packed_as("winograd", weights, shape, micro_kernel.b_word, fill, planner, scheme)


def may_exceed(weights: Tensor, x_type: DType, limit: int, planner: Planner) -> Tensor:
    """Return whether some input of `x_type` makes a sum's magnitude reach `limit`, for each group and output."""
    lowest, highest = x_type.limits

    def fill(planner: Planner, target: Tensor) -> None:
        positive, negative = (reduce_sum(maximum(lift(weights) * sign, 0.0)) for sign in (1.0, -1.0))
        largest = maximum(highest * positive - lowest * negative, highest * negative - lowest * positive)
        stores = ((target.along((0, 1), weights.rank), largest >= runtime_scalar(ROUNDING_MARGIN * limit)),)
        planner.include(Loop(weights.shape, stores, (2, 3, 4), DType.FLOAT32), reduction.VARIANTS)

    return packed_as("range of sums", weights, weights.shape[:2], DType.INT32, fill, planner, (x_type, limit))

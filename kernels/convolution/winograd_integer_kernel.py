"""The kernel of a Winograd convolution of 8-bit integers, which is exact.

The integer matrices give `scheme.divisor` times each sum, modulo 2**32. The divisor's odd part has an inverse modulo
2**32, so only its power of two costs range. Where the weights could give a sum beyond `scheme.exact_range`, the input
features are taken a few at a time, and the partial results are added after the division.
"""

from typing import Generic, NamedTuple

from dpprims.kernels.convolution.channels_last import ImageShape
from dpprims.kernels.convolution.padding import Padding, scalar
from dpprims.kernels.convolution.winograd import split_into_vectors, transform_2d, transform_patch
from dpprims.kernels.convolution.winograd_int16 import WORDS
from dpprims.kernels.convolution.winograd_kernel import Task, finish_tile, multiply_points, task_at
from dpprims.kernels.language import (
    KernelOperands,
    Value,
    View,
    as_dense,
    at,
    device_function,
    inline,
    item_id,
    kernel,
    load,
    select,
    share,
    shifted,
    store,
    unravel,
)
from dpprims.kernels.language.integers import Integers
from dpprims.kernels.matmul.cpu_kernel import Memory
from dpprims.selector import Constants
from dpprims.selector.expression import where


class Limits(NamedTuple, Generic[Memory]):
    """What keeps the sums within the exact range."""

    may_exceed: Memory  # for each group and output, whether some input gives a sum beyond it
    safe_words: int  # so few words of features cannot, whatever the weights


@device_function
def _transform_inputs(c: Constants, task: Task, x: View, padding: Padding, border: Value, x_points: View) -> None:
    size = c.scheme.tile_size
    for t in range(task.tiles):
        image, row, column = unravel(task.first_tile + t, task.tile_grid)
        target = split_into_vectors(select(x_points, 1, t), WORDS)
        top, left = row * size - padding.top, column * size - padding.left
        transform_patch(c.transform, at(x, (task.group, image)), top, left, target, border)


@inline
def _add_output_vector(c: Constants, products: View, column: int, is_first: bool, pixels: View) -> None:
    lanes, shift = c.register_tile.lanes, c.scheme.lost_bits
    inverse = pow(c.scheme.divisor >> shift, -1, 1 << 32)

    def product(i: int, j: int) -> Integers:
        return Integers(load(products, (i * c.scheme.patch_size + j, column), lanes, ordered=True).ir)

    for y, x, value in transform_2d(c.scheme.outputs, product):
        earlier = where(is_first, 0, load(pixels, (y, x, column), lanes))
        store(pixels, (y, x, column), earlier + ((value * inverse).words >> shift), lanes)


@device_function
def _words_at_once(limits: Limits[View], group: int, first_output: int, outputs: int, words: int) -> int:
    for output in range(first_output, first_output + outputs):
        if load(limits.may_exceed, (group, output)):
            return limits.safe_words
    return words


@kernel
def convolve_integer_tiles(
    c: Constants,
    x: View,
    weights: View,
    operands: KernelOperands,
    groups: int,
    shape: ImageShape,
    padding: Padding,
    blocks: int,
    prefetch_stride: int,
    scratch: tuple[View, View, View],
    limits: Limits[View],
    padding_value: Value | View,
) -> None:
    """Run this core's share of the tasks. The arguments are those of `convolve_tiles`, but `weights` holds words."""
    size, columns, words = c.scheme.tile_size, c.register_tile.columns, (x.shape[-1] + 1) // 2
    x_points, products, partial_sums = at(scratch, (item_id(),))
    first, last = share(groups * blocks * weights.shape[1])
    for number in range(first, last):
        task = task_at(c, number, groups, blocks, weights.shape[1], shape)
        if task.panel == 0 or number == first:
            _transform_inputs(c, task, x, padding, scalar(padding_value), x_points)
        first_output = task.panel * columns
        outputs = min(columns, shape.features - first_output)
        step = _words_at_once(limits, task.group, first_output, outputs, words)
        for k in range(0, words, step):
            a, b = shifted(x_points, (0, 0, k)), shifted(weights, (0, 0, 0, k))
            multiply_points(c, task, x, operands[0], b, min(step, words - k), prefetch_stride, a, products, ())
            for t in range(task.tiles):
                pixels = as_dense(partial_sums, (t if step < words else 0,), size, size, columns)
                for column in range(0, outputs, c.register_tile.lanes):
                    _add_output_vector(c, select(products, 1, t), column, k == 0, pixels)
                if k + step >= words:
                    image, row, across = unravel(task.first_tile + t, task.tile_grid)
                    corner = shifted(at(operands, (task.group, image)), (row * size, across * size, first_output))
                    finish_tile(c, pixels, corner, shape.height - row * size, shape.width - across * size, outputs)

"""clDNN's image weights, read from a buffer: row o holds W[o] in texels of four channels, the last zero-filled."""

from dataclasses import replace
from typing import Any

from dpprims.kernels.elementwise import clear, copy
from dpprims.kernels.language import View, constant, inline, item_count, item_id, kernel, load, run
from dpprims.kernels.language.vectors import fold_lanes
from dpprims.kernels.matmul.matrices import Axes, Epilogue, has_unit_stride, matrix, sizes
from dpprims.selector import (
    ON_REQUEST,
    Constants,
    DType,
    Params,
    ParamsKey,
    Planner,
    Product,
    Tensor,
    Variant,
    item_each,
    round_up,
)
from dpprims.selector.expression import fma

CHANNELS = 4


@inline
def _add_texel(sums: Any, x: View, row: int, image: View, output: int, k: int, lanes: int) -> Any:
    return fma(load(x, (row, k), lanes), load(image, (output, k), lanes), sums)


@inline
def _zeros() -> Any:
    return constant(0, DType.FLOAT32, CHANNELS)


@inline
def _total(sums: Any) -> Any:
    return fold_lanes("add", [sums])


@kernel
def multiply_image(c: Constants, x: View, image: View, operands: Any) -> None:
    outputs, depth = image.shape[0], x.shape[1]
    whole = depth // CHANNELS * CHANNELS
    for number in range(item_id(), x.shape[0] * outputs, item_count()):
        row, output, sums = number // outputs, number % outputs, _zeros()
        for k in range(0, whole, CHANNELS):
            sums = _add_texel(sums, x, row, image, output, k, c.channels)
        result = _total(sums)
        for k in range(whole, depth):  # x has no padding to match the last texel's
            result = _add_texel(result, x, row, image, output, k, 1)
        run(c.epilogue, operands, (row, output), (result,))


def plan(params: Params[Product], planner: Planner) -> None:
    product = params.work
    batch, outputs, depth = sizes(product)
    axes = replace(Axes.of(product), depth=(product.reduced,))  # the image is always in logical order
    weights = product.b.transpose([*product.columns, *product.reduced])

    def fill(planner: Planner, image: Tensor) -> None:
        copy(weights, image.narrow(1, 0, depth).split(1, weights.shape[1:]), planner)
        padding = image.narrow(1, depth, image.shape[1] - depth)
        clear(padding, planner)

    image = planner.reordered(weights, "image_c4", (outputs, round_up(depth, CHANNELS)), weights.dtype, fill)
    x = matrix(product.a, axes.of_a, planner, lambda view: has_unit_stride(view, -1))
    epilogue = Epilogue(product, axes, planner)
    constants = Constants(epilogue=epilogue.program, channels=CHANNELS)
    planner.launch(multiply_image, item_each(planner.device, batch * outputs), constants, x, image, epilogue.operands)
    epilogue.finish()


VARIANT = Variant("image_c4", ParamsKey(), plan, ON_REQUEST)

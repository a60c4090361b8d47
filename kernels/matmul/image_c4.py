"""clDNN's image layout of weights, in a buffer: row o holds W[o] in texels of four channels, padded with zeros."""

from dataclasses import replace

from dpprims.kernels.elementwise import clear, copy
from dpprims.kernels.language import (
    KernelOperands,
    Value,
    View,
    constant,
    inline,
    item_count,
    item_id,
    kernel,
    load,
    run,
)
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.matmul.matrices import Axes, Epilogue, Sizes, as_matrix, has_unit_stride, in_memory
from dpprims.kernels.matmul.packing import packed_as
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
def _add_texel(sums: Value, x: View, row: int, image: View, output: int, k: int, lanes: int) -> Value:
    return fma(load(x, (row, k), lanes), load(image, (output, k), lanes), sums)  # type: ignore[no-any-return]


@inline
def _zeros() -> Value:
    return constant(0, DType.FLOAT32, CHANNELS)


@inline
def _sum_channels(sums: Value) -> Value:
    return reduce_lanes("add", [sums])


@kernel
def multiply_image(c: Constants, x: View, image: View, operands: KernelOperands) -> None:
    outputs, depth = image.shape[0], x.shape[1]
    in_whole_texels = depth // CHANNELS * CHANNELS
    for number in range(item_id(), x.shape[0] * outputs, item_count()):
        row, output, sums = number // outputs, number % outputs, _zeros()
        for k in range(0, in_whole_texels, CHANNELS):
            sums = _add_texel(sums, x, row, image, output, k, c.channels)
        result = _sum_channels(sums)
        for k in range(in_whole_texels, depth):  # x has no padding to match that of the last texel
            result = _add_texel(result, x, row, image, output, k, 1)
        run(c.epilogue, operands, (row, output), (result,))


def plan(params: Params[Product], planner: Planner) -> None:
    product = params.work
    batch, outputs, depth = Sizes.of(product)
    axes = replace(Axes.of(product), depth=(product.reduced,))  # the image is always in logical order
    image_axes = product.columns, product.reduced
    weights = in_memory(product.b, image_axes, planner).transpose(sum(image_axes, ()))

    def fill(planner: Planner, image: Tensor) -> None:
        copy(weights, image.narrow(1, 0, depth).split(1, weights.shape[1:]), planner)
        clear(image.narrow(1, depth, image.shape[1] - depth), planner)

    image = packed_as("image_c4", weights, (outputs, round_up(depth, CHANNELS)), weights.dtype, fill, planner)
    x = as_matrix(product.a, axes.of_a, planner, lambda view: has_unit_stride(view, -1))
    epilogue = Epilogue(product, axes, planner)
    constants = Constants(epilogue=epilogue.program, channels=CHANNELS)
    planner.launch(multiply_image, item_each(planner.device, batch * outputs), constants, x, image, epilogue.operands)
    epilogue.finish()


VARIANT = Variant("image_c4", ParamsKey(accumulator_types=frozenset({DType.FLOAT32})), plan, ON_REQUEST)

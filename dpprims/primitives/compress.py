"""Makes compressed weights, and lets a primitive's record take them."""

import functools
import math
import operator
from typing import Any

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array, Compressed
from dpprims.core.primitive import Call, Description, Primitive
from dpprims.core.transfers import downloaded
from dpprims.kernels import elementwise, reduction
from dpprims.primitives.concatenate import pad
from dpprims.primitives.reduce import reduce
from dpprims.selector import DType, Loop, Product, Shape, Tensor, round_up
from dpprims.selector.compression import BITS, PANEL, CompressedMatrix, CompressedProduct, Compression, Encoding
from dpprims.selector.expression import Expr, lift, maximum, minimum, reduce_max, reduce_min, reduce_sum, where

DEFAULT_GROUP_SIZE = 32
# A group's largest weight is tried at each of these distances from zero. Beyond 8 it is clipped, for a finer step.
INT4_REACHES = (8.0, 7.0, 7.5, 7.75, 8.25, 8.5, 9.0)
# A weight's error counts by its square, relative to the group's largest, plus this. Large weights matter more, and of
# the few weightings tried on a language model, this one moved its predictions least.
BASE_IMPORTANCE = 0.1


def _signed_code(steps: Expr, encoding: Encoding) -> Expr:
    return Expr.apply("rint", minimum(maximum(steps, -encoding.middle), encoding.middle - 1))


def _ratio(value: Any, divisor: Expr) -> Any:
    return where(divisor == 0, 0.0, value / divisor)


def _searched_scale(weight: Expr, encoding: Encoding) -> Any:
    """The scale for whichever of `INT4_REACHES` gives the codes with the least weighted squared error.

    The codes reach one step further below zero than above it, so a scale's sign puts the largest weight there.
    """
    highest, lowest = reduce_max(weight), reduce_min(weight)
    largest = where(-lowest > highest, lowest, highest)
    unit = _ratio(weight, largest)  # at most 1, so that no square overflows
    importance = BASE_IMPORTANCE + unit * unit
    best_overlap, best_gain = lift(0.0), lift(0.0)
    for reach in INT4_REACHES:
        code = _signed_code(unit * -reach, encoding)
        overlap = reduce_sum(importance * unit * code)
        gain = _ratio(
            overlap * overlap, reduce_sum(importance * code * code)
        )  # what their best fit takes off the error
        best_overlap, best_gain = where(gain > best_gain, overlap, best_overlap), maximum(gain, best_gain)
    # The best fit would shrink every group a little. This scale leaves the error orthogonal to the weights instead.
    return _ratio(reduce_sum(importance * unit * unit), best_overlap) * largest


def _choose_scales(call: Call, weights: Tensor, *, encoding: Encoding) -> Loop:
    """`weights` is (row, group, element)."""
    if encoding.bits == BITS["int4"]:
        scale = _searched_scale(lift(weights), encoding)
    else:
        scale = reduce_max(abs(lift(weights))) / (encoding.middle - 1)
    return Loop(weights.shape, ((call.result((*weights.shape[:2], 1), DType.FLOAT32), scale),), reduced=(2,))


def _in_panels(tensor: Tensor) -> Tensor:
    """(row, group, element) as (panel, group, element, row of the panel)."""
    return tensor.split(0, (tensor.shape[0] // PANEL, PANEL)).transpose((0, 2, 3, 1))


def _lay_out(
    call: Call, source: Tensor, scales: Tensor | None, zero_points: Tensor | None, *, compression: Compression
) -> Loop:
    """The operands are (row, group, element), padded to whole panels and groups.

    `source` holds the weights, or else bytes that are filled with finished codes from the lowest bits up.
    """
    encoding = compression.encoding
    matrix = CompressedMatrix(call.result((sum(compression.part_words),), DType.INT32), compression)
    for target, values in ((matrix.scales, scales), (matrix.zero_points, zero_points)):
        if target and values:
            call.then(
                Loop(target.shape, ((target, lift(_in_panels(values).transpose((0, 1, 3)))),)), elementwise.VARIANTS
            )
    per_element = 1 if source.dtype.is_float else source.dtype.bits // encoding.bits

    def element(place: int) -> Expr:
        """The one that holds the weight at `place` in each word."""
        step = encoding.per_word // per_element
        return lift(_in_panels(source).narrow(2, place // per_element, matrix.codes.shape[2], step))

    if scales is None:
        halves = matrix.halves
        stores = tuple((halves.narrow(4, place, 1).transpose(range(4)), element(place)) for place in range(2))
        return Loop(matrix.codes.shape, stores)

    def code(place: int) -> Any:
        if not source.dtype.is_float:
            return Expr.apply("lshr", element(place), place % per_element * encoding.bits) & (1 << encoding.bits) - 1
        assert encoding.scale_type
        steps = _ratio(element(place), lift(_in_panels(scales)).to(encoding.scale_type))
        return _signed_code(steps, encoding).to(DType.INT32) + encoding.middle

    fields = (Expr.apply("shl", code(place), encoding.first_bit(place)) for place in range(encoding.per_word))
    return Loop(matrix.codes.shape, ((matrix.codes, functools.reduce(operator.or_, fields)),))


_CHOOSE_SCALES = Primitive("choose_scales", _choose_scales, reduction.VARIANTS)
_LAY_OUT = Primitive("compress", _lay_out, elementwise.VARIANTS)


def _padded_to(x: Array, *shape: int) -> Array:
    return x if x.shape == shape else pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])


def laid_out(compression: Compression, source: Array, scales: Array | None, zero_points: Array | None = None) -> Array:
    """The words of a compressed matrix, from operands as `_lay_out` takes them, but with their rows unpadded."""
    rows = compression.panels * PANEL
    operands = (None if x is None else _padded_to(x, rows, *x.shape[1:]) for x in (source, scales, zero_points))
    return apply(_LAY_OUT, tuple(operands), (compression,))


def _compression_of(shape: Shape, bits: int, group_size: int) -> Compression:
    # The width of a small feature map would make tiny groups, so then all but the first axis are a row.
    columns = math.prod(shape[1:]) if len(shape) > 3 and shape[-1] < DEFAULT_GROUP_SIZE else shape[-1]
    if bits == BITS["bfloat16"]:
        return Compression(Encoding(bits, None), shape, columns, DEFAULT_GROUP_SIZE)
    # bfloat16 scales have float32's range, and the codes are chosen after the scales are rounded.
    whole_row = round_up(columns, DEFAULT_GROUP_SIZE)
    return Compression(
        Encoding(bits, DType.BFLOAT16), shape, columns, whole_row if group_size >= columns else group_size
    )


def compressed(weights: Array, bits: int, group_size: int) -> Compressed:
    """`weights` are float32, and not empty."""
    compression = _compression_of(weights.shape, bits, group_size)
    rows, groups, size = compression.rows, compression.groups, compression.group_size
    grouped = _padded_to(weights.reshape(rows, compression.columns), rows, groups * size).reshape(rows, groups, size)
    scales = None
    if compression.encoding.scale_type:
        scales = apply(_CHOOSE_SCALES, (grouped,), (compression.encoding,))
        if not (math.isfinite(downloaded(reduce(scales, "max"))) and math.isfinite(downloaded(reduce(scales, "min")))):
            raise ValueError(f"pack: weights that hold NaN or infinity cannot be stored as {compression.encoding}")
    return Compressed(
        laid_out(compression, _padded_to(grouped, rows, groups, compression.padded_group), scales), compression
    )


def operand_and_option(weights: Any) -> tuple[Any, Compression | None]:
    """What a public function passes to `apply` for its weights, which may be compressed."""
    return (weights.words, weights.compression) if type(weights) is Compressed else (weights, None)


def described(weights: Description, compression: Compression | None) -> Description:
    """What a record checks, and builds its product with, in place of `weights`."""
    return CompressedMatrix(checks.array("weights", weights), compression).stand_in if compression else weights


def decompressing(product: Product, weights: Description, compression: Compression | None) -> Product:
    """Finish a product whose second factor is a view of `described(weights, compression)`."""
    if compression is None:
        return product
    return CompressedProduct.like(product, CompressedMatrix(checks.array("weights", weights), compression))

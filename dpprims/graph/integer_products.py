"""Traces exact products and convolutions of 8-bit tensors that have zero points.

The kernels multiply the raw integers. With zero points p and q, the sum over the depth is then corrected by

    sum((a - p) * (b - q)) = sum(a * b) - p * sum(b - q) - q * sum(a)
"""

from typing import NamedTuple

from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.rewrite import Operand, is_constant, is_number
from dpprims.primitives.convolution import Geometry, integer_convolution
from dpprims.primitives.gemm import integer_gemm
from dpprims.primitives.quantize import centred_sum
from dpprims.selector import DType

UINT8_MIDDLE = 128  # the zero point of symmetric uint8 weights


class Integers(NamedTuple):
    """The differences `values - zero_point`. The zero point is None, a number, or an array that broadcasts."""

    values: TracedArray
    zero_point: Operand = None

    def subtracted(self) -> TracedArray:
        return self.values if self.zero_point is None else self.values - self.zero_point


def _signed_if_symmetric(weights: Integers) -> Integers:
    """Symmetric uint8 weights become int8 without a zero point, which saves summing the other factor at each run."""
    values, zero_point = weights
    if values.constant and values.dtype == DType.UINT8 and is_number(zero_point) and zero_point == UINT8_MIDDLE:
        return Integers((values - zero_point).astype(DType.INT8))
    return weights


def _split_correction(zero_point: Operand, sums: Operand) -> tuple[Operand, Operand]:
    """Return the sums for the kernel to multiply, or else their product with the zero point, if that is constant."""
    is_folded = sums is not None and sums.constant and is_constant(zero_point)
    return (None, sums * zero_point) if is_folded else (sums, None)


def product(a: Integers, b: Integers) -> Integers:
    """a @ b in int32, for factors of two or more axes whose zero points do not vary along the depth."""
    (a_values, p), (b_values, q) = a, _signed_if_symmetric(b)
    for zero_point, depth_axis in ((p, -1), (q, -2)):
        if (1, 1, *getattr(zero_point, "shape", ()))[depth_axis] != 1:
            raise ValueError(f"a zero point must not vary along the summed axis, got shape {zero_point.shape}")
    b_sums = None if p is None else centred_sum(b_values, q, (b_values.ndim - 2,))
    a_sums = None if q is None else centred_sum(a_values, None, (a_values.ndim - 1,))
    b_sums, offset = _split_correction(p, b_sums)
    return Integers(integer_gemm(a_values, b_values, p, b_sums, q, a_sums), offset)


def along_features(parameter: Operand, rank: int) -> Operand:
    """A parameter with one value for each output feature of a convolution, shaped to broadcast to its result."""
    is_array = isinstance(parameter, TracedArray)
    return parameter.reshape(1, parameter.size, *(1,) * (rank - 2)) if is_array else parameter


def _window_sums(x: Integers, weights: TracedArray, geometry: Geometry) -> TracedArray:
    """For each output, the sum of the raw inputs in its window, padding included."""
    groups, features = geometry.groups, len(weights)
    ones = weights[:groups] * 0 + 1
    sums: TracedArray = integer_convolution(x.values, ones, geometry, x.zero_point)
    if groups in (1, features):
        return sums
    batch, _, *image = sums.shape
    return sums[:, :, None].broadcast_to((batch, groups, features // groups, *image)).reshape(batch, features, *image)


def convolution(x: Integers, weights: Integers, geometry: Geometry) -> Integers:
    """The convolution in int32. `x` has one zero point, and `weights` have one, or one for each output feature."""
    (values, q), p, rank = _signed_if_symmetric(weights), x.zero_point, x.values.ndim
    weight_sums = None if p is None else along_features(centred_sum(values, q, tuple(range(1, values.ndim))), rank)
    x_sums = None if q is None else _window_sums(x, values, geometry)
    weight_sums, offset = _split_correction(p, weight_sums)
    return Integers(
        integer_convolution(x.values, values, geometry, p, weight_sums, along_features(q, rank), x_sums), offset
    )

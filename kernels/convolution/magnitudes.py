"""The largest magnitude among some pixels, and whether Winograd is accurate enough for a window among them.

Winograd mixes a whole patch into each output, so its rounding error follows the largest input of the patch. That is
acceptable only where the output's own window holds an input of similar size.

A magnitude is the bits of a float32 without the sign, as an int32. These are ordered like the absolute values, with
infinity and then NaN above all others.
"""

from dpprims.kernels.language import Value, View, constant, inline, load
from dpprims.selector import DType
from dpprims.selector.expression import maximum, where

MANTISSA_BITS, EXPONENT_BIAS, HIGHEST = 23, 127, (1 << 31) - 1
# A patch may be 2**5 times larger than a window. The error then stays below 1e-4 of the window's largest magnitude
# times the sum of the absolute weights, even for a filter with a single tap.
MAX_RATIO = 5 << MANTISSA_BITS  # subtracting this from a magnitude lowers its exponent by 5
# int16 rounds more, and a trained network's activations stay within 2**3. Its gradients often do not, and would be slow
# to sum directly, so a transposed convolution keeps `MAX_RATIO`.
MAX_SCALED_RATIO = 3 << MANTISSA_BITS
MAY_OVERFLOW = EXPONENT_BIAS + 96 << MANTISSA_BITS  # from 2**96 on, the transforms could overflow where a sum does not
# The range for points that are scaled by their norms, whose squares must neither overflow nor underflow.
SQUARES_UNDERFLOW, SQUARES_OVERFLOW = (EXPONENT_BIAS + exponent << MANTISSA_BITS for exponent in (-45, 48))


@inline
def zero_magnitudes(lanes: int) -> Value:
    return constant(0, DType.INT32, lanes)


@inline
def with_features(largest: Value, pixel: View, feature: int, count: int | None) -> Value:
    """Return the lane-wise maximum of `largest` and the magnitudes of `pixel`'s features from `feature` on."""
    bits = load(pixel, (feature,), largest.lanes, count).bits_as(DType.INT32)
    return Value.apply("max", largest, bits & HIGHEST)


@inline
def least_accurate_window(patch: Value, max_ratio: int = MAX_RATIO, is_scaled: bool = False) -> Value:
    """Return the lowest magnitude for which a window is accurate, given the largest magnitude in its `patch`.

    It is at least 1 unless the whole patch is 0, because a window of zeros must give exactly 0.
    """
    is_out_of_range = (patch < SQUARES_UNDERFLOW) | (patch >= SQUARES_OVERFLOW) if is_scaled else patch >= MAY_OVERFLOW
    lowest = where(is_out_of_range, HIGHEST, maximum(patch - max_ratio, 1))
    return Value.apply("where", patch == 0, 0, lowest)

"""Dropout. The mask is a hash of a key and each element's logical position, so it is never stored."""

import functools
import hashlib
import struct
from collections.abc import Sequence

from dpprims.core import checks
from dpprims.core.apply import apply, gradient_from
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise
from dpprims.selector import DType, Loop, Number, Tensor
from dpprims.selector.expression import Expr, affine, lift, operation, where
from dpprims.selector.tensor import dense_strides

xor, lshr = operation("xor"), operation("lshr")
BITS = 24  # random bits per element: the most that a float32 holds exactly


def _hash32(x: Expr) -> Expr:
    """A bijection of int32 in which each bit changes about half of the result's (Wellons's lowbias32 constants)."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - (1 << 32))):
        x = xor(x, lshr(x, shift)) * factor
    return xor(x, lshr(x, 16))  # type: ignore[no-any-return]


def _dropped(call: Call, x: Tensor, p: Number, gain: Number, key_low: Number, key_high: Number) -> Loop:
    """`gain` is 1 / (1 - p). The key comes as two int32 halves."""
    position = affine(x.shape, dict(enumerate(dense_strides(x.shape))))
    draw = _hash32(_hash32(position.to(DType.INT32) + key_low) + lshr(position, 32).to(DType.INT32) + key_high)
    kept = lshr(draw, 32 - BITS).to(DType.WEAK_FLOAT) >= lift(p) * float(1 << BITS)
    return Loop(x.shape, ((call.result_like(x), lift(x) * where(kept, gain, 0.0)),))


def _key(seed: int, *counter: int) -> tuple[int, ...]:
    """Hash a seed and an RNG counter to two int32s. A zero counter, as in the first step, gives a plain call's key."""
    text = repr((seed, *counter) if any(counter) else seed)
    return struct.unpack("<ii", hashlib.blake2b(text.encode(), digest_size=8).digest())


def _scalar_operands(caller: str, p: float, key: Sequence[object]) -> tuple[object, ...]:
    """The operands after the array: p, the gain and the key, which in a training step is two run-time scalars."""
    p = checks.number(caller, "p", p, high=1)
    return p, 1 / (1 - p) if p < 1 else 0.0, *key


@primitive(elementwise.VARIANTS)
def _dropout(call: Call, x: Description, *numbers: Number) -> Loop:
    return _dropped(call, checks.floats("x", x), *numbers)


def dropout(x: Array, p: float, *, seed: int, out: Array | None = None) -> Array:
    """Each element is 0 with probability `p`, and else x / (1 - p). One seed and shape give one mask.

    Inside `train_step` the mask also depends on the step, on which call this is, and on the MPI rank.
    """
    key, tracer = functools.partial(_key, checks.integer("dropout", "seed", seed)), current_mode.get().tracer
    return apply(_dropout, (x, *_scalar_operands("dropout", p, tracer.random(key) if tracer else key())), (), out)


@primitive(elementwise.VARIANTS)
def _dropout_grad(call: Call, dy: Description, x: Description, *numbers: Number) -> Loop:
    x = checks.floats("x", x)
    return _dropped(call, checks.shaped("dy", dy, x.shape, x), *numbers)


def dropout_grad(dy: Array, x: Array, p: float, *, seed: int, out: Array | None = None) -> Array:
    """`dy` under the mask of `dropout`."""
    key = _key(checks.integer("dropout_grad", "seed", seed))
    return apply(_dropout_grad, (dy, x, *_scalar_operands("dropout_grad", p, key)), (), out)


_dropout.differentiate_by(gradient_from(_dropout_grad))

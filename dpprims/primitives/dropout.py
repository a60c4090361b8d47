"""Dropout. The mask is a hash of a key and each element's logical position, so it is never stored."""

import functools
import hashlib
import struct
from typing import Any

from dpprims.core import checks
from dpprims.core.apply import apply, through
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise
from dpprims.selector import DType, Loop, Number, Tensor
from dpprims.selector.expression import Expr, affine, lift, operation, where
from dpprims.selector.tensor import dense_strides

xor, lshr = operation("xor"), operation("lshr")
BITS = 24  # of each draw, which a float32 holds exactly


def _mixed(x: Expr) -> Expr:
    """A bijection of int32 in which each bit changes about half of the result's (Wellons's lowbias32 constants)."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - (1 << 32))):
        x = xor(x, lshr(x, shift)) * factor
    return xor(x, lshr(x, 16))  # type: ignore[no-any-return]


def _masked(call: Call, x: Tensor, p: Number, gain: Number, low: Number, high: Number) -> Loop:
    position = affine(x.shape, dict(enumerate(dense_strides(x.shape))))
    draw = _mixed(_mixed(position.to(DType.INT32) + low) + lshr(position, 32).to(DType.INT32) + high)
    kept = lshr(draw, 32 - BITS).to(DType.WEAK_FLOAT) >= lift(p) * float(1 << BITS)
    return Loop(x.shape, ((call.result_like(x), lift(x) * where(kept, gain, 0.0)),))


def _key(seed: int, *occasion: int) -> tuple[int, ...]:
    """Training's first mask is that of a plain call."""
    text = repr((seed, *occasion) if any(occasion) else seed)
    return struct.unpack("<ii", hashlib.blake2b(text.encode(), digest_size=8).digest())


def _numbers(caller: str, p: float, key: Any) -> tuple[Any, ...]:
    p = checks.number(caller, "p", p, high=1)
    return p, 1 / (1 - p) if p < 1 else 0.0, *key


@primitive(elementwise.VARIANTS)
def _dropout(call: Call, x: Description, *numbers: Number) -> Loop:
    return _masked(call, checks.floats("x", x), *numbers)


def dropout(x: Array, p: float, *, seed: int, out: Array | None = None) -> Array:
    """Each element is 0 with probability `p`, and else x / (1 - p). One seed and shape give one mask.

    Inside `train_step` the mask also depends on the step, on which call this is, and on the MPI rank.
    """
    key, tracer = functools.partial(_key, checks.integer("dropout", "seed", seed)), current_mode.get().tracer
    return apply(_dropout, (x, *_numbers("dropout", p, tracer.random(key) if tracer else key())), (), out)


@primitive(elementwise.VARIANTS)
def _dropout_grad(call: Call, dy: Description, x: Description, *numbers: Number) -> Loop:
    x = checks.floats("x", x)
    return _masked(call, checks.shaped("dy", dy, x.shape, x), *numbers)


def dropout_grad(dy: Array, x: Array, p: float, *, seed: int, out: Array | None = None) -> Array:
    """`dy` under the mask of `dropout`."""
    key = _key(checks.integer("dropout_grad", "seed", seed))
    return apply(_dropout_grad, (dy, x, *_numbers("dropout_grad", p, key)), (), out)


_dropout.differentiate_by(through(_dropout_grad))

"""The one way that a primitive is run: arrays, then their look, then a prepared call, then its launches."""

import functools
from typing import Any

import dpnp

from dpprims.kernels import elementwise, reduction
from dpprims.primitives.modes import PLAIN, current_mode
from dpprims.primitives.operands import Array, look
from dpprims.primitives.prepared import Prepared, prepare
from dpprims.primitives.record import Call, Primitive
from dpprims.primitives.tuner import fastest
from dpprims.runtime.stream import Stream, refuse_if_forked
from dpprims.selector import Loop, Number, Tensor
from dpprims.selector.expression import lift, total


class Explained(Exception):
    """Ends a call that `explain` made, before anything is run."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared


def apply(
    primitive: Primitive, operands: tuple[Any, ...], options: tuple[Any, ...] = (), out: Any = None, dry: bool = False
) -> Any:
    """Run `primitive`; or with `dry`, check the call and return a function that runs it."""
    if Stream.forked:
        refuse_if_forked()
    mode, values, forced, observer = current_mode.get(), {}, None, None  # type: ignore[var-annotated]
    operands += (out,)
    looks = look(operands, values)
    if mode is not PLAIN:
        forced = dict(mode.forced).get(primitive.name)
    try:
        prepared = prepare(primitive, options, forced, *looks)
    except TypeError as error:
        if "unhashable" in str(error):
            raise TypeError(f"{primitive.name}: an option must be a number or a name, got an {error}") from None
        raise
    if mode.explaining:
        raise Explained(prepared)

    if prepared.written and prepared.out_overlaps(operands, values) and not dry:
        return apply(_COPY, (apply(primitive, operands[:-1], options, dpnp.empty_like(out)),), (), out)
    for indices, limit, name in prepared.call.ranges:
        _check_range(f"{primitive.name}: {name}", operands[indices.slot], limit)
    if mode is not PLAIN:
        if mode.tuning and not (forced or prepared.tuned):
            prepared.remember(fastest(prepared, operands))
            prepared = prepare(primitive, options, forced, *looks)
        if mode.observers:
            observer = functools.partial(_report, mode.observers, primitive.name)
    executable = prepared.executable
    if dry:
        return functools.partial(prepared.run, executable, operands, values, observer)
    return prepared.run(executable, operands, values, observer)


def _report(observers: tuple[Any, ...], *record: Any) -> None:
    for observer in observers:
        observer(*record)


def _copy(call: Call, x: Tensor) -> Loop:
    return Loop(x.shape, ((call.result_like(x), lift(x)),))


def _count_outside(call: Call, indices: Tensor, limit: Number) -> Loop:
    outside = (lift(indices) < 0) | (lift(indices) >= lift(limit))
    return Loop(indices.shape, ((call.result((), "float32"), total(outside.to("real"))),), tuple(range(indices.rank)))


_COPY = Primitive("copy", _copy, elementwise.VARIANTS)
_COUNT_OUTSIDE = Primitive("check_range", _count_outside, reduction.VARIANTS)


def _check_range(name: str, indices: Array, limit: int) -> None:
    if float(apply(_COUNT_OUTSIDE, (indices, limit))):
        host = indices.asnumpy()
        raise ValueError(f"{name} must be from 0 to {limit - 1}, got {host[(host < 0) | (host >= limit)][0]}")

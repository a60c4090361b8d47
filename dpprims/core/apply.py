"""The one way that a primitive is run: arrays, then their signatures, then a prepared call, then its launches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import dpnp

from dpprims.core.modes import PLAIN, current_mode, current_precision
from dpprims.core.operands import Array, signature_of
from dpprims.core.prepared import PreparedCall, forget_choices, prepare
from dpprims.core.primitive import Call, Forward, Gradient, Primitive, Range, hashable_options
from dpprims.core.transfers import downloaded
from dpprims.core.tuner import fastest
from dpprims.kernels import elementwise, reduction
from dpprims.runtime import fork
from dpprims.runtime.stream import Action, Stream
from dpprims.selector import DType, Loop, Shape, Tensor
from dpprims.selector.expression import lift, reduce_sum, runtime_scalar


class Explained(Exception):
    """Ends a call that `explain` made, before anything is run."""

    def __init__(self, prepared: PreparedCall) -> None:
        self.prepared = prepared


class DeferredCall(NamedTuple):
    stream: Stream
    actions: Callable[[], list[Action]]  # to be called and run under the stream's lock


def apply(
    primitive: Primitive,
    operands: tuple[Any, ...],
    options: tuple[Any, ...] = (),
    out: Any = None,
    deferred: bool = False,
) -> Any:
    """Run `primitive`, and return its result, a tuple of several, or None.

    A `deferred` call must have no results. It is only checked, and returned as a `DeferredCall`.
    """
    if fork.device_is_lost:
        fork.check()
    mode, bindings, forced, observer = current_mode.get(), {}, None, None  # type: ignore[var-annotated]
    if mode is not PLAIN:
        if mode.tracer and not mode.explaining:
            return mode.tracer.record(primitive, operands, options, out)
        forced = dict(mode.forced).get(primitive.name)
    operands += (out,)
    signatures = signature_of(operands, bindings)
    try:
        prepared = prepare(primitive, options, forced, current_precision.get(), *signatures)
    except TypeError:
        with hashable_options(primitive.name):
            raise
    if mode is PLAIN and prepared.only_result:
        result = prepared.only_result.new(bindings)
        prepared.executable.run(bindings, operands)
        return result
    if mode.explaining:
        raise Explained(prepared)

    if prepared.written and prepared.out_overlaps(operands, bindings):
        # Compute into a temporary array, and then copy that to `out`.
        return apply(COPY, (apply(primitive, operands[:-1], options, dpnp.empty_like(out)),), (None,), out)
    for limits in prepared.call.ranges:
        check_range(primitive.name, limits, operands[limits.indices.slot])
    if mode is not PLAIN:
        if mode.tuning and not (forced or prepared.selection.tuned):
            prepared.selection.remember(fastest(prepared, operands))
            forget_choices()
            prepared = prepare(primitive, options, forced, current_precision.get(), *signatures)
        if mode.observers:
            observer = functools.partial(_report, mode.observers, primitive.name)
    executable = prepared.executable
    if deferred:
        prepared.allocate(bindings)
        return DeferredCall(prepared.stream, functools.partial(executable.actions, bindings, operands, observer))
    return prepared.run(executable, operands, bindings, observer)


def _report(observers: tuple[Callable[..., None], ...], *record: Any) -> None:
    for observer in observers:
        observer(*record)


def gradient_from(backward: Primitive) -> Gradient:
    """Make a gradient rule that calls `backward` with `dy`, followed by the forward call's operands and options."""

    def rule(dy: Any, forward: Forward) -> Any:
        gradients = apply(backward, (dy, *forward.operands), forward.options)
        return gradients if isinstance(gradients, tuple) else (gradients,)

    return rule


def _copy(call: Call, x: Tensor, *, order: Shape | None) -> Loop:
    return Loop(x.shape, ((call.result(x.shape, x.dtype, x.order if order is None else order), lift(x)),))


def _count_outside(call: Call, indices: Tensor, *, low: int, high: int) -> Loop:
    outside = (lift(indices) < runtime_scalar(low)) | (lift(indices) > runtime_scalar(high))
    store = call.result((), DType.FLOAT32), reduce_sum(outside.to(DType.WEAK_FLOAT))
    return Loop(indices.shape, (store,), reduced=tuple(range(indices.rank)))


COPY = Primitive("copy", _copy, elementwise.VARIANTS, gradient=lambda dy, forward: (dy,))
COUNT_OUTSIDE = Primitive("check_range", _count_outside, reduction.VARIANTS)


def check_range(caller: str, limits: Range, indices: Array) -> None:
    if downloaded(apply(COUNT_OUTSIDE, (indices,), (limits.low, limits.high))).item():
        raise out_of_range(caller, limits, indices)


def out_of_range(caller: str, limits: Range, indices: Array) -> ValueError:
    name, _, low, high = limits
    host = downloaded(indices)
    return ValueError(f"{caller}: {name} must be from {low} to {high}, got {host[(host < low) | (host > high)][0]}")

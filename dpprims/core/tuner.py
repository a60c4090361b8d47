"""Times every way to run one call, on copies of all that the call writes."""

import time
from typing import Any

import dpnp
import numpy as np

from dpprims.core.operands import Array, signature_of
from dpprims.core.prepared import PreparedCall
from dpprims.runtime.internals import element_offset
from dpprims.runtime.log import log
from dpprims.runtime.stream import Bindings, Host
from dpprims.selector import DType
from dpprims.selector.tuning import Choice, choices

ROUNDS = 7
GIVE_UP_RATIO = 4  # a choice that takes this many times as long as the best so far is not timed again
WINNING_RATIO = 0.97  # a choice must take less than this fraction of the best time; a closer result is noise
WARM_UP_SECONDS = 0.05  # allowed for a first run's page faults and reorders
TOLERANCE = {2: 4e-3, 4: 1e-4, 8: 1e-10}  # the relative L2 error allowed, by element size in bytes
BFLOAT16_TOLERANCE = 1e-2  # rounding both factors gives 2.4e-3, and attention chains two products


def fastest(prepared: PreparedCall, operands: tuple[Any, ...]) -> Choice:
    """Return the fastest of the choices whose results agree with those of the reference variant."""
    candidates = choices(prepared.selection.verdicts)
    best = next(choice for choice in candidates if choice.variant.name == "ref")
    expected, best_seconds = _trial(prepared, best, operands, give_up_seconds=0.0)
    for choice in [each for each in candidates if each is not best]:
        results, seconds = _trial(prepared, choice, operands, GIVE_UP_RATIO * best_seconds)
        agrees = all(_agree(*pair, prepared.call.params.precision) for pair in zip(results, expected, strict=True))
        log.info(
            "timed %s %s: %.1f us%s", choice.variant.name, choice.tuning, 1e6 * seconds, "" if agrees else ", wrong"
        )
        if agrees and seconds < WINNING_RATIO * best_seconds:  # a tie goes to the higher priority
            best, best_seconds = choice, seconds
    return best


def _trial(
    prepared: PreparedCall, choice: Choice, operands: tuple[Any, ...], give_up_seconds: float
) -> tuple[list[Host], float]:
    """Return host copies of what one run returns and writes, and the best time of several runs."""
    executable = prepared.build(choice)
    operands = tuple(_strided_copy(each) if slot in prepared.written else each for slot, each in enumerate(operands))
    bindings: Bindings = {}
    signature_of(operands, bindings)

    def timed() -> tuple[Any, float]:
        start = time.perf_counter()
        returned = prepared.run(executable, operands, bindings)
        prepared.stream.wait()
        return returned, time.perf_counter() - start

    returned, seconds = timed()
    written = [operands[slot] for slot in prepared.written]
    arrays = [*(returned if isinstance(returned, tuple) else [returned]), *written]
    results = [array.asnumpy() for array in arrays if array is not None]
    for _ in range(ROUNDS):
        if seconds > give_up_seconds + WARM_UP_SECONDS:
            break
        seconds = min(seconds, timed()[1])
    return results, seconds


def _strided_copy(array: Array) -> Array:
    """A copy with the same strides and offset, so that the same plan fits it."""
    view = array.get_array()
    memory = dpnp.empty(view.usm_data.nbytes, dtype="uint8", sycl_queue=array.sycl_queue).get_array().usm_data
    geometry = {"strides": array.strides, "offset": element_offset(view)}
    copy = dpnp.ndarray(array.shape, array.dtype, memory, sycl_queue=array.sycl_queue, **geometry)
    copy[...] = array
    return copy


def _agree(got: Host, expected: Host, precision: DType) -> bool:
    if got.dtype.kind != "f":
        return bool(np.array_equal(got, expected))
    finite = np.isfinite(expected)
    error = np.linalg.norm(got[finite].astype("f8") - expected[finite])
    norm = np.linalg.norm(expected[finite].astype("f8"))
    tolerance = BFLOAT16_TOLERANCE if precision == DType.BFLOAT16 else TOLERANCE[got.itemsize]
    return np.array_equal(got[~finite], expected[~finite], equal_nan=True) and error <= tolerance * norm

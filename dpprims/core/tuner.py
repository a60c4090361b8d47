"""Times every way to run one call, on copies of all that the call writes."""

import time
from typing import Any

import dpnp
import numpy as np

from dpprims.core.operands import Array, signature_of
from dpprims.core.prepared import PreparedCall
from dpprims.runtime.internals import element_offset
from dpprims.runtime.log import log
from dpprims.selector.tuning import Choice, choices

ROUNDS = 7
HOPELESS = 4  # times the best so far; not worth timing again
WARM_UP_SECONDS = 0.05  # allowed for a first run's page faults and reorders
TOLERANCE = {2: 4e-3, 4: 1e-4, 8: 1e-10}  # in relative norm, by bytes an element


def fastest(prepared: PreparedCall, operands: tuple[Any, ...]) -> Choice:
    """Of the choices whose results agree with the reference variant's."""
    candidates = choices(prepared.selection.verdicts)
    best = next(choice for choice in candidates if choice.variant.name == "ref")
    expected, best_seconds = _trial(prepared, best, operands, 0.0)
    for choice in [each for each in candidates if each is not best]:
        results, seconds = _trial(prepared, choice, operands, HOPELESS * best_seconds)
        agrees = all(map(_agree, results, expected))
        log.info(
            "timed %s %s: %.1f us%s", choice.variant.name, choice.tuning, 1e6 * seconds, "" if agrees else ", wrong"
        )
        if agrees and seconds < 0.97 * best_seconds:  # a tie within the noise goes to the higher priority
            best, best_seconds = choice, seconds
    return best


def _trial(
    prepared: PreparedCall, choice: Choice, operands: tuple[Any, ...], patience: float
) -> tuple[list[Any], float]:
    """What one run returns and writes, and the best time of several."""
    executable = prepared.build(choice)
    operands = tuple(_twin(each) if slot in prepared.written else each for slot, each in enumerate(operands))
    bindings: dict[int, Any] = {}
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
        if seconds > patience + WARM_UP_SECONDS:
            break
        seconds = min(seconds, timed()[1])
    return results, seconds


def _twin(array: Array) -> Array:
    """A copy with the same strides and offset, so that the same plan fits it."""
    view = array.get_array()
    memory = dpnp.empty(view.usm_data.nbytes, dtype="uint8", sycl_queue=array.sycl_queue).get_array().usm_data
    geometry = {"strides": array.strides, "offset": element_offset(view)}
    twin = dpnp.ndarray(array.shape, array.dtype, memory, sycl_queue=array.sycl_queue, **geometry)
    twin[...] = array
    return twin


def _agree(got: np.ndarray[Any, Any], expected: np.ndarray[Any, Any]) -> bool:
    if got.dtype.kind != "f":
        return bool(np.array_equal(got, expected))
    finite = np.isfinite(expected)
    error, size = (
        np.linalg.norm(x) for x in (got[finite].astype("f8") - expected[finite], expected[finite].astype("f8"))
    )
    return np.array_equal(got[~finite], expected[~finite], equal_nan=True) and error <= TOLERANCE[got.itemsize] * size

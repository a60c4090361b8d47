"""Layers at the precision bfloat16 beside the same calls in float32. A ratio below 1 asks for a higher threshold."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import dpprims as dp
from benchmarks.convolutions import OTHERS, THREE_BY_THREE, Layer
from benchmarks.data import label, pair
from benchmarks.harness import Case, Suite
from benchmarks.products import LAYERS

TOLERANCE = 5e-3  # twice the error of rounding both factors to bfloat16
# These are near the thresholds in kernels/matmul/narrow.py.
SMALL_PRODUCTS = [(64, 64, 64), (3136, 64, 64), (256, 256, 64), (256, 64, 256)]
SMALL_CONVOLUTIONS = [Layer(8, 16, 32, 32), Layer(32, 64, 64, 16), Layer(32, 256, 256, 8), Layer(1, 128, 32, 14)]


def _case(name: str, call: Callable[[], Any]) -> Case:
    def at(precision: str) -> Any:
        with dp.precision(precision):
            return call()

    peers: dict[str, Callable[[], Any]] = {"dpprims float32": lambda: at("float32")}
    return Case(name, lambda: at("bfloat16"), peers, tolerance=TOLERANCE)


def _products() -> Iterator[Case]:
    for batch, inputs, outputs in LAYERS + SMALL_PRODUCTS:
        (x, _), (weights, _) = pair(batch, inputs), pair(outputs, inputs)
        for name, form in (("packed", dp.pack(weights)), ("plain", weights)):
            yield _case(label((batch, inputs, outputs), name), functools.partial(dp.fully_connected, x, form))


def _convolutions() -> Iterator[Case]:
    for layer in [*(Layer(8, *each) for each in THREE_BY_THREE[:4]), *OTHERS[:7], *SMALL_CONVOLUTIONS]:
        x, _ = pair(layer.batch, layer.inputs, layer.side, layer.side, layout="byxf")
        weights, _ = pair(layer.outputs, layer.inputs, layer.size, layer.size, layout="byxf")
        options: dict[str, Any] = {"stride": layer.stride, "padding": layer.size // 2}
        for name, form in (("packed", dp.pack(weights)), ("plain", weights)):
            yield _case(f"{layer} {name}", functools.partial(dp.convolution, x, form, **options))
        dy = dp.convolution(x, weights, **options)
        yield _case(f"{layer} grad_weights", lambda: dp.convolution_grad_weights(dy, x, weights, **options)[0])  # noqa: B023


SUITES = [Suite("16-bit products", _products), Suite("16-bit convolutions", _convolutions)]

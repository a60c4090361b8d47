"""The commands that take an ONNX model."""

from __future__ import annotations

import itertools
import json
import statistics
import sys
import time
from argparse import Namespace
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dpprims.commands.files import Arrays, check_output, write_outputs
from dpprims.commands.inputs import generate_inputs, read_inputs
from dpprims.control import Record, autotune, profile
from dpprims.core.transfers import downloaded
from dpprims.graph.explanation import printable
from dpprims.models import load_onnx

if TYPE_CHECKING:
    from dpprims.onnx import Network

PROFILED_RUNS = 5  # each launch is reported at its best time over these
MIN_TIMED_RUNS = 3
TUNING_COMPARISON_SECONDS = 0.5


class _Layer(NamedTuple):
    primitive: str
    kernel: str
    name: str


def _load_with_inputs(arguments: Namespace) -> tuple[Network, Arrays]:
    """Generates the inputs that have no file. A size of 1 suits a batch but seldom an image, so others are reported."""
    network = load_onnx(arguments.model, device=arguments.device, precision=arguments.precision)
    inputs, guessed = generate_inputs(network.inputs, arguments.shape, read_inputs(network, arguments.inputs))
    if guessed:
        port = guessed[0]
        example = ",".join(str(size if isinstance(size, int) else size or "SIZE") for size in port.shape or ())
        advice = f"the free sizes of {port} were taken as 1: give them with --shape {port.name}={example}"
        try:
            network.explain(inputs)
        except ValueError as error:
            raise ValueError(f"{advice} ({error})") from None
        if any(not isinstance(size, int) for each in guessed for size in (each.shape or ())[1:]):
            print(f"dpprims: {printable(advice)}", file=sys.stderr)
    return network, inputs


def _outputs(network: Network, inputs: Arrays) -> Arrays:
    return {name: downloaded(array) for name, array in network.run(inputs).items()}


def _latencies(network: Network, inputs: Arrays, seconds: float) -> list[float]:
    """The time of each run from NumPy inputs to NumPy outputs, after one warm-up run."""
    _outputs(network, inputs)
    moments = [time.perf_counter()]
    while len(moments) <= MIN_TIMED_RUNS or moments[-1] - moments[0] < seconds:
        _outputs(network, inputs)
        moments.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(moments)]


def run(arguments: Namespace) -> None:
    """run a model on arrays from files"""
    network = load_onnx(arguments.model, device=arguments.device, precision=arguments.precision)
    if arguments.output:
        check_output(arguments.output, len(network.outputs))
    outputs = _outputs(network, read_inputs(network, arguments.inputs))
    if arguments.output:
        write_outputs(arguments.output, outputs)
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}")
        if not arguments.output:
            print(np.array2string(array, threshold=100))


def bench(arguments: Namespace) -> None:
    """time a model, and each of its layers"""
    network, inputs = _load_with_inputs(arguments)
    latencies = _latencies(network, inputs, arguments.seconds)
    median, batch = statistics.median(latencies), next((len(x) for x in inputs.values() if x.ndim), 1)
    print("inputs     ", ", ".join(f"{printable(name)}: {x.dtype}{list(x.shape)}" for name, x in inputs.items()))
    spread = f"{1e3 * min(latencies):.3f} at best, {1e3 * np.percentile(latencies, 90):.3f} at the 90th percentile"
    print(f"latency     {1e3 * median:.3f} ms ({spread}, {len(latencies)} runs)")
    print(f"throughput  {batch / median:.1f} samples/s")

    with profile() as profiled:
        for _ in range(PROFILED_RUNS):
            network.run(inputs)
    count = len(profiled.records) // PROFILED_RUNS
    launches = [min(profiled.records[n::count], key=lambda record: record.seconds) for n in range(count)]
    layers = defaultdict[_Layer, float](float)
    for each in launches:
        layers[_Layer(each.primitive, each.kernel, each.layer)] += each.seconds
    total = sum(layers.values())
    print(f"\n{'ms':>9} {'share':>6}  {'primitive':18} {'kernel':18} layer, with each launch waited for")
    for layer in sorted(layers, key=layers.__getitem__, reverse=True):
        timing = f"{1e3 * layers[layer]:9.3f} {layers[layer] / total:6.1%}"
        print(f"{timing}  {layer.primitive:18} {layer.kernel:18} {printable(layer.name)}")
    if arguments.trace:
        arguments.trace.write_text(json.dumps({"traceEvents": _trace_events(launches), "displayTimeUnit": "ms"}))


def _trace_events(launches: list[Record]) -> list[dict[str, object]]:
    """The launches in Chrome's trace format, laid end to end."""
    starts = itertools.accumulate((each.seconds for each in launches), initial=0.0)
    return [
        {"name": each.layer or each.primitive, "cat": each.primitive, "ph": "X", "pid": 0, "tid": 0}
        | {"ts": 1e6 * start, "dur": 1e6 * each.seconds, "args": {"kernel": each.kernel}}
        for each, start in zip(launches, starts, strict=False)
    ]


def explain(arguments: Namespace) -> None:
    """show the kernel and the fusions of each node"""
    network, inputs = _load_with_inputs(arguments)
    explanation = network.explain(inputs)
    print(explanation)
    if arguments.dot:
        arguments.dot.write_text(explanation.graphviz(), encoding="utf-8")


def tune(arguments: Namespace) -> None:
    """time the variants of each layer, and store the best for later runs"""
    network, inputs = _load_with_inputs(arguments)
    before = statistics.median(_latencies(network, inputs, TUNING_COMPARISON_SECONDS))
    with autotune():
        network.run(inputs)
    after = statistics.median(_latencies(network, inputs, TUNING_COMPARISON_SECONDS))
    print(f"latency {1e3 * before:.3f} ms before tuning, {1e3 * after:.3f} ms after")

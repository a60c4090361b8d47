"""The commands that take an ONNX model."""

from __future__ import annotations

import itertools
import json
import statistics
import time
from argparse import Namespace
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from dpprims.commands.arrays import Arrays, check_output, made_up_inputs, read_inputs, write_outputs
from dpprims.control import Record, autotune, profile
from dpprims.core.transfers import downloaded
from dpprims.graph.explanation import printable
from dpprims.models import load_onnx

if TYPE_CHECKING:
    from dpprims.onnx import Network

PROFILED_RUNS = 5


def _with_inputs(arguments: Namespace) -> tuple[Network, Arrays]:
    network = load_onnx(arguments.model, device=arguments.device)
    return network, made_up_inputs(network.inputs, arguments.shape, read_inputs(network.inputs, arguments.inputs))


def _outputs(network: Network, inputs: Arrays) -> Arrays:
    return {name: downloaded(array) for name, array in network.run(inputs).items()}


def _latencies(network: Network, inputs: Arrays, seconds: float) -> list[float]:
    """From NumPy to NumPy, after a run that compiles."""
    _outputs(network, inputs)
    moments = [time.perf_counter()]
    while len(moments) < 4 or moments[-1] - moments[0] < seconds:
        _outputs(network, inputs)
        moments.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(moments)]


def run(arguments: Namespace) -> None:
    """run a model on arrays from files"""
    network = load_onnx(arguments.model, device=arguments.device)
    if arguments.output:
        check_output(arguments.output, len(network.outputs))
    outputs = _outputs(network, read_inputs(network.inputs, arguments.inputs))
    if arguments.output:
        write_outputs(arguments.output, outputs)
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}")
        if not arguments.output:
            print(np.array2string(array, threshold=100))


def bench(arguments: Namespace) -> None:
    """time a model, and each of its layers"""
    network, inputs = _with_inputs(arguments)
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
    layers = Counter[tuple[str, str, str]]()
    for each in launches:
        layers[each.primitive, each.kernel, each.layer] += each.seconds  # type: ignore[assignment]
    print(f"\n{'ms':>9} {'share':>6}  {'primitive':18} {'kernel':18} layer, with each launch waited for")
    for (primitive, kernel, layer), seconds in layers.most_common():
        print(f"{1e3 * seconds:9.3f} {seconds / layers.total():6.1%}  {primitive:18} {kernel:18} {printable(layer)}")
    if arguments.trace:
        arguments.trace.write_text(json.dumps({"traceEvents": _events(launches), "displayTimeUnit": "ms"}))


def _events(launches: list[Record]) -> list[dict[str, object]]:
    """In Chrome's trace format, end to end."""
    starts = itertools.accumulate((each.seconds for each in launches), initial=0.0)
    return [
        {"name": each.layer or each.primitive, "cat": each.primitive, "ph": "X", "pid": 0, "tid": 0}
        | {"ts": 1e6 * start, "dur": 1e6 * each.seconds, "args": {"kernel": each.kernel}}
        for each, start in zip(launches, starts, strict=False)
    ]


def explain(arguments: Namespace) -> None:
    """show the kernel and the fusions of each node"""
    network, inputs = _with_inputs(arguments)
    explanation = network.explain(inputs)
    print(explanation)
    if arguments.dot:
        arguments.dot.write_text(explanation.graphviz(), encoding="utf-8")


def tune(arguments: Namespace) -> None:
    """time the variants of each layer, and store the best for later runs"""
    network, inputs = _with_inputs(arguments)
    before = statistics.median(_latencies(network, inputs, 0.5))
    with autotune():
        network.run(inputs)
    after = statistics.median(_latencies(network, inputs, 0.5))
    print(f"latency {1e3 * before:.3f} ms before tuning, {1e3 * after:.3f} ms after")

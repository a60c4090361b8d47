"""Random programs and ONNX graphs, each compiled once and then run at several sizes, against fresh traces.

DPPRIMS_FUZZ_CASES and DPPRIMS_FUZZ_SEED apply as in the other fuzzers.
"""

import copy
import logging
import math
import random
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import dpprims as dp
from dpprims.graph.compiled_graph import CompiledGraph
from dpprims.selector import Tensor
from dpprims.selector.tensor import NO_SLOT
from tests.fuzz import test_onnx_graphs
from tests.fuzz.onnx_graphs import random_case
from tests.fuzz.operations import generate
from tests.fuzz.programs import FLOATS, NAMESPACE
from tests.fuzz.test_programs import NOISE, distance, reporting, seeds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
REFUSALS = (ValueError, TypeError, IndexError)


class Resizable:
    """A program in which one size is a parameter: in the shapes of its inputs, and in its source as the argument n."""

    def __init__(self, seed):
        self.program, generator = generate(seed), random.Random(seed)
        sizes = [size for leaf in self.program.leaves.values() for size in leaf.host.shape if size > 1]
        self.size = size = generator.choice(sizes or [2])
        header, body = self.program.source.split("\n", 1)
        body = re.sub(rf"(?<![\w.]){size}(?![\w.])", "n", body) if size > 4 else body  # smaller numbers are often axes
        scope = dict(NAMESPACE)
        exec(f"{header.replace('(', '(n, ')}\n{body}", scope)
        self._function = scope["program"]
        self.differentiates = seed % 3 == 0
        self.sizes = [size, size + 1, *generator.sample([0, 1, 2, size + 2, 2 * size, 2 * size + 5], 6), size]

    def function(self, n, arrays):
        if not self.differentiates:
            return self._function(n, **arrays)
        written = self.program.written
        parameters = {name: x for name, x in arrays.items() if x.dtype.kind == "f" and name not in written}

        def loss(parameters):
            outputs = self._function(n, **arrays | parameters)
            return sum((y * y).sum() for y in outputs if y.dtype.kind == "f")

        return list(dp.value_and_grad(loss)(parameters)[1].values())

    def arrays(self, n):
        leaves = {
            name: replace(
                leaf, host=np.resize(leaf.host, [n if size == self.size else size for size in leaf.host.shape])
            )
            for name, leaf in self.program.leaves.items()
        }
        return replace(self.program, leaves=leaves).arrays()


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except REFUSALS as error:
        return error


def is_refused_alike(got, expected):
    if isinstance(got, Exception) or isinstance(expected, Exception):
        assert (type(got), str(got)) == (type(expected), str(expected))
        return True
    return False


@pytest.fixture
def plans_only():
    """Graphs are planned and sized, but their kernels are not built. Deciding on a fold would run some."""

    def without_kernels(caller, lowered, feeds, stream, *rest):
        stream = copy.copy(stream)
        stream.kernel, stream._build_all = mock.Mock(return_value=0), mock.Mock()
        return CompiledGraph(caller, lowered, feeds, stream, *rest)

    with (
        mock.patch("dpprims.graph.cache.CompiledGraph", without_kernels),
        mock.patch.object(CompiledGraph, "_bind_leaves", return_value={}),
        mock.patch("dpprims.graph.passes.weights._keeps_results", return_value=True),
        mock.patch("dpprims.graph.lowering.check_range"),
        mock.patch("dpprims.graph.lowering.evaluate"),
    ):
        yield


def tensors_in(item):
    if isinstance(item, Tensor):
        return [item] * (item.slot != NO_SLOT)
    return [tensor for each in item for tensor in tensors_in(each)] if isinstance(item, tuple) else []


def checked_shapes(found):
    """Returns the shapes of a graph's outputs, after checking that its launches stay inside their temporaries."""
    entry, sizing = found
    graph = entry.graph
    owned = [*graph._lowered.slots.tensors, *(x for each in graph.planned for x in each.plan.scratch)]
    views = tensors_in(tuple(launch.arguments for each in graph.planned for launch in each.plan.launches))
    geometry = tuple((x.slot, x.start, x.shape, x.strides) for x in views)
    shapes, geometry = graph.sizer.resolve((tuple((x.slot, x.shape) for x in owned), geometry), sizing)
    sizes = {slot: math.prod(shape) for slot, shape in shapes}
    for slot, start, shape, strides in geometry:
        assert min(shape, default=0) >= 0
        if slot in sizes and all(shape):
            reaches = np.multiply(np.subtract(shape, 1), strides)
            assert 0 <= start + reaches.clip(max=0).sum() <= start + reaches.clip(min=0).sum() < sizes[slot]
    return [each.shape for each in sizing.outputs]


def assert_no_trace_needed_fixed_sizes(caplog):
    assert not [each.message for each in caplog.records if "fixed sizes" in each.message]


@pytest.mark.parametrize("seed", seeds(range(20)))
def test_resized_programs_can_be_planned(seed, plans_only, caplog):
    case = Resizable(seed)
    compiled = dp.compile(case.function)
    caplog.set_level(logging.INFO, "dpprims")
    for n in case.sizes:
        with reporting(case.program, f"{case.size} -> {n}, in {case.sizes}"):
            caplog.clear()
            got, expected = (outcome(f._find, (n, case.arrays(n)), {}) for f in (compiled, dp.compile(case.function)))
            if not is_refused_alike(got, expected):
                assert checked_shapes(got[0]) == checked_shapes(expected[0])
                assert_no_trace_needed_fixed_sizes(caplog)


@pytest.mark.parametrize("seed", seeds(range(20)))
def test_resized_onnx_graphs_can_be_planned(seed, plans_only, caplog):
    case = random_case(seed)
    net = dp.load_onnx(case.model)
    caplog.set_level(logging.INFO, "dpprims")
    for run in case.runs:
        with test_onnx_graphs.describing(seed, case, run):
            found = net._find([run.inputs[port.name] for port in net.inputs])
            assert checked_shapes(found) == [y.expected.shape for y in run.outputs.values()]
            assert_no_trace_needed_fixed_sizes(caplog)


@pytest.mark.parametrize("seed", seeds([1, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (2, 3))]))
def test_resized_programs_match_fresh_traces(seed):
    case = Resizable(seed)
    compiled = dp.compile(case.function)
    noise = NOISE[next((each for each in FLOATS if each in case.program.dtypes), "float32")]
    for n in case.sizes:
        with reporting(case.program, f"{case.size} -> {n}, in {case.sizes}"):
            ours, theirs = case.arrays(n), case.arrays(n)
            got, expected = outcome(compiled, n, ours), outcome(dp.compile(case.function), n, theirs)
            if is_refused_alike(got, expected):
                continue
            for y, wanted in zip([*got, *ours.values()], [*expected, *theirs.values()], strict=True):
                assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
                y, wanted = y.asnumpy(), wanted.asnumpy()
                # The two may use different variants, and so differ in rounding.
                largest = np.abs(np.nan_to_num(wanted.astype("f8"), posinf=0, neginf=0)).max(initial=1)
                assert (distance(y, wanted) <= 16 * noise * largest * (y.dtype.kind == "f")).all()

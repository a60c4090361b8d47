"""Random ONNX graphs against ONNX Runtime, each at several shapes, optimised and not.

DPPRIMS_FUZZ_CASES sets how many graphs each test takes, and DPPRIMS_FUZZ_SEED the seed of the first.
"""

import os
from contextlib import contextmanager

import numpy as np
import pytest

import dpprims as dp
from dpprims.core.transfers import row_major
from dpprims.graph.planning import plan_steps
from dpprims.graph.tracer import Tracer
from tests.fuzz.onnx_graphs import random_case


def seeds(default_count):
    first = int(os.environ.get("DPPRIMS_FUZZ_SEED", 0))
    return range(first, first + int(os.environ.get("DPPRIMS_FUZZ_CASES", default_count)))


@contextmanager
def describing(seed, case, run=None):
    try:
        yield
    except Exception as error:
        shapes = {name: x.shape for name, x in run.inputs.items()} if run else "any"
        error.add_note(f"DPPRIMS_FUZZ_SEED={seed}, input shapes {shapes}\n{case}")
        raise


def assert_matches(name, got, sample):
    if sample.tolerance:
        np.testing.assert_allclose(got, sample.expected, rtol=0, atol=sample.tolerance, err_msg=name, strict=True)
    else:
        np.testing.assert_array_equal(got, sample.expected, err_msg=name, strict=True)


@pytest.mark.parametrize("seed", seeds(25))
def test_graphs_load_and_plan(seed):
    """This stops short of compiling the kernels, so it can cover many more graphs."""
    case = random_case(seed)
    with describing(seed, case):
        net = dp.load_onnx(case.model, optimize=seed % 4 != 0)
    for run in case.runs:
        with describing(seed, case, run):
            tracer = Tracer("run", net._stream.queue)
            inputs = [tracer.input(row_major(x.shape, x.dtype)) for x in run.inputs.values()]
            tracer.graph.outputs = net._traced(tracer, inputs)
            expected = [(y.expected.shape, y.expected.dtype) for y in run.outputs.values()]
            assert [(y.shape, y.dtype) for y in tracer.graph.outputs] == expected
            plan_steps(net._graphs.lowered(tracer), net._stream.device, {})


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("seed", seeds(1))
def test_graphs_match_onnx_runtime(seed, optimize):
    case = random_case(seed)
    with describing(seed, case):
        net = dp.load_onnx(case.model, optimize=optimize)
    for run in case.runs:
        with describing(seed, case, run):
            for name, y in net.run(run.inputs).items():
                assert_matches(name, y.asnumpy(), run.outputs[name])

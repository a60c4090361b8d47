"""ONNX's own suite. Each case passes, or is refused at load time."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from dpprims.onnx import backend

PARTS = 4
PASSING = set(Path(__file__).with_name("passing_node_cases.txt").read_text().split())
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def arrays(items):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in items]


@functools.cache
def loadable_cases():
    return [case for case in cases() if backend.is_compatible(case.model)]


@pytest.mark.exhaustive
def test_no_listed_case_is_refused():
    listed = PASSING & {case.name for case in cases()}  # other versions of onnx have other cases
    assert len(listed) > len(PASSING) / 2
    assert listed - {case.name for case in loadable_cases()} == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_that_loads_passes(part):
    count = len(loadable_cases())
    for case in loadable_cases()[count * part // PARTS : count * (part + 1) // PARTS]:
        for inputs, outputs in case.data_sets:
            for got, expected in zip(backend.run_model(case.model, arrays(inputs)), arrays(outputs), strict=True):
                rtol = case.rtol
                if got.dtype.name == expected.dtype.name == "bfloat16":  # as ONNX's own runner compares these
                    got, expected, rtol = got.astype("float32"), expected.astype("float32"), max(rtol, 2**-6)
                np.testing.assert_allclose(got, expected, rtol, case.atol, err_msg=case.name, strict=True)


@pytest.mark.exhaustive
def test_the_classic_models():
    paths = sorted(LIGHT.glob("*.onnx"))
    assert len(paths) == 9
    for path in paths:
        prepared = backend.prepare(onnx.load(path))
        (port,) = prepared.network.inputs
        x = np.linspace(0, 1, np.prod(port.shape), endpoint=False, dtype="float32").reshape(port.shape)
        expected = onnx.numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
        np.testing.assert_allclose(prepared.run(x)[0], expected, rtol=2e-3, atol=1e-7, err_msg=path.name)


def test_the_rest_of_the_interface():
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.float16([1, -2])])
    np.testing.assert_array_equal(y, np.float16([-1, 2]), strict=True)
    assert (backend.supports_device("CPU"), backend.supports_device("CUDA")) == (True, False)
    assert not backend.is_compatible(next(case.model for case in cases() if case.name == "test_lstm_defaults"))

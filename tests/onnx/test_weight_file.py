"""Large weights stay on disk until they are packed."""

import tempfile

import numpy as np
import onnx
import pytest

import dpprims as dp
from dpprims.onnx.reading import read_model, read_tensor
from tests.support import assert_close, random

WEIGHTS, BIAS = random(300, 100), random(100, seed=1)


@pytest.fixture
def path(tmp_path):
    helper, tensors = onnx.helper, {"w": WEIGHTS, "b": BIAS, "unused": np.arange(20000)}
    x, y = (helper.make_tensor_value_info(name, 1, ["n", size]) for name, size in (("x", 300), ("y", 100)))
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = helper.make_graph([helper.make_node("Gemm", ["x", "w", "b"], ["y"])], "g", [x], [y], initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check(network, rows):
    x = random(rows, 300, seed=2)
    assert_close(network(x), x.astype("float64") @ WEIGHTS + BIAS, 300)


def test_a_file_is_parsed_as_protobuf_does_but_for_its_large_weights(path):
    (ours, _), theirs = read_model(path), onnx.load(path)
    assert ours.ByteSize() < 2000
    for got, expected in zip(ours.graph.initializer, theirs.graph.initializer, strict=True):
        np.testing.assert_array_equal(read_tensor(got, path), onnx.numpy_helper.to_array(expected), strict=True)
    del ours.graph.initializer[:], theirs.graph.initializer[:]
    assert ours == theirs


@pytest.mark.parametrize("length", [0, 1, 40, 100_000, -30])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        dp.load_onnx(path)


def test_the_models_file_may_change_once_it_is_loaded(path):
    network = dp.load_onnx(path)
    path.write_bytes(bytes(path.stat().st_size))
    check(network, 1)
    path.unlink()
    check(network, 50)


def test_with_no_temporary_folder_the_weights_stay_in_memory(path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "missing"))
    check(dp.load_onnx(path), 1)

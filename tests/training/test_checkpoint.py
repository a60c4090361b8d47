import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import dpprims as dp
from tests.support import assert_close, device, random

HOST = random(2, 3, 4, 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.safetensors"


def test_structure_layouts_and_ties_come_back(path):
    w = device(HOST, "byxf")
    params = {"a.b": w, "a": {"b": device(HOST, "reversed"), 3: (w, None)}, "é": [device(np.int64(7)), 0.5, "text"]}
    dp.save(path, params)
    loaded = dp.load(path)
    assert list(loaded) == list(params)
    assert loaded["a"][3][0] is loaded["a.b"]
    assert (dp.layout_of(loaded["a.b"]), loaded["a"][3][1], loaded["é"][1:]) == ("byxf", None, [0.5, "text"])
    assert (loaded["é"][0].shape, int(loaded["é"][0])) == ((), 7)
    for array in (loaded["a.b"].asnumpy(), loaded["a"]["b"].asnumpy(), safetensors.numpy.load_file(path)["a.b"]):
        assert np.array_equal(array, HOST)


def test_format_1_opens(path):
    record = {
        "format": 1,
        "tree": {"dict": [["w", {"tensor": "w", "order": [1, 0]}]]},
        "optimizer": {
            "kind": "SGD",
            "progress": {"steps": 9, "loss_scale": 512.0, "steps_at_scale": 4},
            "states": {"w": {"steps": 8, "buffers": {"momentum": "optimizer/w/momentum"}}},
        },
    }
    tensors = {"w": HOST[0, 0], "optimizer/w/momentum": HOST[0, 1]}
    safetensors.numpy.save_file(tensors, path, {"dpprims": json.dumps(record)})
    optimizer = dp.SGD(0.1, 0.9)
    w = dp.load(path, optimizer)["w"]
    assert (dp.layout_of(w), optimizer.state(w)["step"], optimizer.progress.loss_scale) == ("fb", 8, 512)
    assert np.array_equal(w.asnumpy(), HOST[0, 0])
    assert np.array_equal(optimizer.state(w)["momentum"].asnumpy(), HOST[0, 1])


def test_a_file_from_elsewhere_gives_a_dict(path):
    safetensors.numpy.save_file({"fc.weight": HOST, "half": np.array([1.5], ml_dtypes.bfloat16)}, path)
    loaded = dp.load(str(path))
    assert np.array_equal(loaded["fc.weight"].asnumpy(), HOST)
    assert (loaded["half"].dtype, float(loaded["half"][0])) == ("float32", 1.5)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    dp.save(path, {"w": device(HOST)})
    before = path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    with pytest.raises(TypeError, match=r"'w' is a numpy\.ndarray"):
        dp.save(path, {"w": HOST})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        dp.save(path, {"v": device(HOST)})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_bad_files_leave_the_optimizer_alone(path):
    w, optimizer, other = device(HOST), dp.SGD(0.1, 0.9), dp.Adam()
    optimizer.step(w, device(HOST))
    with pytest.raises(ValueError, match="none of these arrays"):
        dp.save(path, {"w": w.copy()}, optimizer)
    dp.save(path, {"w": w}, optimizer)
    with pytest.raises(ValueError, match="state of SGD, not of Adam"):
        dp.load(path, other)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        dp.load(path, other)
    with pytest.raises(FileNotFoundError):
        dp.load(path.with_name("missing"), other)
    assert not other.states


def test_views_that_overlap_come_back_tied(tmp_path):
    host, path = random(5, 4), tmp_path / "tied.safetensors"
    w, flat = device(host), device(random(8))
    dp.save(path, {"enc": w, "dec": w.T, "rows": w[:0:-2], "apart": [flat[:4], flat[4:]]})
    loaded = dp.load(path)
    loaded["enc"] += 1
    assert_close(loaded["dec"], host.T + 1)
    assert_close(loaded["rows"], host[:0:-2] + 1)
    assert_close(dp.concatenate(loaded["apart"]), random(8))
    assert np.array_equal(safetensors.numpy.load_file(path)["dec"], host.T)


def test_a_checkpoint_may_be_loaded_into_the_optimizer_that_is_in_use(tmp_path):
    w, optimizer = device(random(3)), dp.Adam()
    optimizer.step(w, w.copy())
    dp.save(tmp_path / "run.safetensors", w, optimizer)
    for _ in range(3):
        w = dp.load(tmp_path / "run.safetensors", optimizer)
        other = w.copy()
        optimizer.step(other, w)
    assert len(optimizer.states) <= 3

"""Files that released versions wrote still open. These were written by version 0.1.0, and must never be remade."""

import dataclasses
from pathlib import Path

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.optimizers.optimizer import Progress
from tests.support import assert_close, described_as

FOLDER = Path(__file__).parent


def test_a_checkpoint_of_format_1():
    optimizer = dp.Adam()
    params = dp.load(FOLDER / "checkpoint-1.safetensors", optimizer)
    w, (half, (integers, text)) = params["w"], params["layers"]
    assert list(params) == ["w", "tied", "layers", 7] and params["tied"] is w and params[7] is None
    assert dp.layout_of(w) == "fb" and text == "relu"
    assert_close(w, np.arange(6).reshape(3, 2).T - 0.5)
    np.testing.assert_array_equal(half.asnumpy(), np.float16([1.5, -2]), strict=True)
    np.testing.assert_array_equal(integers.asnumpy(), np.arange(3), strict=True)
    state = optimizer.state(w)
    assert state["step"] == 1 and optimizer.progress == Progress(5, 1024.0, 3)
    for name in ("exp_avg", "exp_avg_sq"):
        assert_close(state[name], np.ones((2, 3)))


@pytest.mark.parametrize("quota", [4, 3])
def test_tuning_records_of_format_1(monkeypatch, quota):
    def ones(*shape, dtype="float32"):
        return dpnp.ones(shape, dtype=dtype)

    q, weights = ones(1, 2, 5, 4), dp.pack(ones(16, 16, 3, 3))
    monkeypatch.setenv("DPPRIMS_CACHE_DIR", str(FOLDER))
    recorded = {"name": "Recorded CPU", "compute_units": quota, "withheld_units": 4 - quota, "lanes": 16}
    with described_as(lambda cpu: dataclasses.replace(cpu, **recorded)):
        explanations = {
            "cpu_tile": dp.explain("fully_connected", ones(2, 256), ones(8, 256), ones(8), activation="relu"),
            "cpu_winograd_2x2": dp.explain("convolution", ones(1, 16, 12, 12), weights, padding=1),
            "cpu_fused": dp.explain("attention", q, q, q, causal=True),
            "cpu_columns": dp.explain("softmax", ones(3, 5, dtype="float16")),
        }
    for variant, explanation in explanations.items():
        assert explanation.reasons[variant] == "chosen: the fastest when tuned"

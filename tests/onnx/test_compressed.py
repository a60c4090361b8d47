"""MatMulNBits against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import dpprims as dp
from dpprims.onnx.errors import UnsupportedModelError
from tests.onnx.models import assert_matches_onnx_runtime, model_of
from tests.support import random, slow

K, N = 75, 37


def model(bits=4, block_size=32, zero_points=None, bias=False, dtype="float32", **changes):
    generator, groups = np.random.default_rng(bits), -(-K // block_size)
    weights = {
        "w": generator.integers(0, 256, (N, groups, block_size * bits // 8), "uint8"),
        "scales": random(N, groups, dtype=dtype) / 2**bits,
    }
    if zero_points == "packed":
        weights["zero_points"] = generator.integers(0, 256, (N, -(-groups * bits // 8)), "uint8")
    elif zero_points:
        weights["zero_points"] = generator.uniform(0, 2**bits, (N, groups)).astype(dtype)
    if bias:
        weights["bias"] = random(N, dtype=dtype)
    made = model_of("y = Identity(a)", np.zeros(0, dtype), **weights)
    inputs = ["a", *(name if name in weights else "" for name in ("w", "scales", "zero_points", "g_idx", "bias"))]
    attributes = {"K": K, "N": N, "bits": bits, "block_size": block_size} | changes
    made.graph.node[0].CopyFrom(helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attributes))
    made.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return made


@pytest.mark.parametrize(
    ("bits", "block_size", "zero_points", "bias", "dtype"),
    [
        (4, 32, "packed", True, "float32"),
        slow(4, 128, None, False, "float32"),
        slow(4, 16, "float", False, "float32"),
        slow(4, 32, None, True, "float16"),
        slow(8, 64, "packed", True, "float32"),
        slow(8, 16, None, False, "float32"),
    ],
)
def test_it_matches_onnx_runtime(bits, block_size, zero_points, bias, dtype):
    feeds = ({"a": random(*shape, K, dtype=dtype)} for shape in [(1, 1), (2, 9)])
    tolerance = 1e-4 if dtype == "float32" else 2e-3
    net = assert_matches_onnx_runtime(model(bits, block_size, zero_points, bias, dtype), *feeds, tolerance=tolerance)
    with dp.profile() as profile:
        net(random(1, 1, K, dtype=dtype))
    assert [record.kernel for record in profile.records if record.primitive != "reorder"] == ["cpu_tile"]


def test_refusals():
    with pytest.raises(UnsupportedModelError, match="with bits=2"):
        dp.load_onnx(model(bits=2))
    with pytest.raises(UnsupportedModelError, match="with K=0"):
        dp.load_onnx(model(K=0))
    with pytest.raises(ValueError, match=r"B must have shape \(36, 3, 16\)"):
        dp.load_onnx(model(N=36))(random(1, K))
    with pytest.raises(ValueError, match="A must have K=75 columns"):
        dp.load_onnx(model())(random(1, K + 1))

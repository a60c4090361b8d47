"""Resize against ONNX Runtime. The sweeps check the taps that are computed on the host, so they compile nothing."""

import itertools
import typing

import numpy as np
import onnxruntime
import pytest

import dpprims as dp
from dpprims.frontend.resize import Filter, ResizedAxis, Rounding, Transform
from dpprims.onnx.operators.resize import sizes_and_scales
from tests.onnx.models import assert_matches_onnx_runtime, model_of, parsed
from tests.support import random

TRANSFORMS = typing.get_args(Transform)
SCALES = np.float32([*np.arange(1, 41) / 10, 1 / 3, 2 / 3, 4 / 3, 1 / 7, 1.15, 18 / 14, 7, 41])
CROP = (0.1, 1.2)


def session_for(attributes, by_sizes):
    target = "int64[2] target) => (float[a, b] y) {" if by_sizes else "float[2] target) => (float[a, b] y) {"
    text = f"g (float[2, n] x, {target} y = Resize<{attributes}>(x, roi, {', ' * by_sizes}target) }}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = parsed(text, 19, roi=np.float32([0, CROP[0], 1, CROP[1]]))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def sweep(attributes, filter, rounding, lengths):
    """Yields our result and ONNX Runtime's, for each length and each target size or scale."""
    attributes += f', mode="{filter.mode}", coordinate_transformation_mode="{filter.transform}"'
    is_crop = filter.transform == "tf_crop_and_resize"
    for by_sizes in (True, False) if not is_crop else (True,):
        session = session_for(attributes, by_sizes)
        for length, target in itertools.product(lengths, range(1, 40) if by_sizes else SCALES):
            sizes, scales = ([target], None) if by_sizes else (None, np.float32([target]))
            ((outputs, scale),) = sizes_and_scales([length], scales, sizes, "stretch")
            if outputs in (0, length):
                continue
            x, axis = random(2, length), ResizedAxis(length, outputs, scale, rounding, CROP if is_crop else (0, 1))
            taps = axis.taps(filter)
            ours = (x[:, taps.indices] * (1 if taps.weights is None else taps.weights)).sum(1)
            ours = np.where(axis.outside() & is_crop, 0, ours)
            (theirs,) = session.run(
                None, {"x": x, "target": np.array([2, target]) if by_sizes else np.float32([1, target])}
            )
            yield ours, theirs, f"{length} to {target}"


@pytest.mark.parametrize("rounding", typing.get_args(Rounding))
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nearest_picks_the_same_inputs(transform, rounding):
    for ours, theirs, case in sweep(
        f'nearest_mode="{rounding}"', Filter("nearest", transform), rounding, [1, 2, 7, 14, 100]
    ):
        assert np.array_equal(ours, theirs), case


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mode", "antialias", "exclude_outside"),
    [("linear", 0, 0), ("cubic", 0, 0), ("cubic", 0, 1), ("linear", 1, 1), ("cubic", 1, 1)],
)
@pytest.mark.parametrize("transform", [each for each in TRANSFORMS if not each.endswith("for_nn")])
def test_interpolation_has_the_same_weights(transform, mode, antialias, exclude_outside):
    filter = Filter(mode, transform, bool(antialias), exclude_outside=bool(exclude_outside))
    for ours, theirs, case in sweep(
        f"antialias={antialias}, exclude_outside={exclude_outside}", filter, "floor", [1, 5, 50]
    ):
        assert ours.shape == theirs.shape, case
        assert np.abs(ours - theirs).max() < 1e-4, case


def resized(node, x, opset=18, **constants):
    return dp.load_onnx(model_of(f"y = {node}", x, opset=opset, **constants))(x).asnumpy()


FLOOR = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'


def test_a_scale_that_float32_cannot_hold():
    y = resized(f"{FLOOR}(a, , s)", np.arange(36, dtype="float32").reshape(6, 6), s=np.float32([1 / 3, 1 / 3]))
    assert y.ravel().tolist() == [0, 3, 18, 21]
    assert resized(f"{FLOOR}(a, , , s)", np.arange(14, dtype="float32")[None], s=np.array([1, 18]))[0, 9] == 7


def test_opset_10_rounds_each_axis_by_its_own_scale():
    x = np.arange(10, dtype="float32").reshape(2, 5)
    assert resized("Resize(a, s)", x, 10, s=np.float32([2, 0.6])).tolist() == [[0, 2, 4]] * 2 + [[5, 7, 9]] * 2


@pytest.mark.parametrize(
    ("node", "s"), [("Resize(a, , s)", np.float32([1, 1, 2, 1.5])), ("Resize(a, , , s)", np.array([0, 3, 8, 6]))]
)
def test_an_empty_batch(node, s):
    assert resized(node, np.zeros((0, 3, 4, 4), "float32"), s=s).shape == (0, 3, 8, 6)


def test_integers_stay_exact():
    node = 'Resize<coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0>(a, roi, , s)'
    y = resized(node, np.array([2**40 + 1, 2**40 + 3]), roi=np.float32([0, 2]), s=np.array([3]))
    assert y.tolist() == [2**40 + 1, 2**40 + 3, 7]


@pytest.mark.exhaustive
def test_antialiasing_over_many_inputs():
    text = 'g (float[2, 1200] x) => (float[2, 3] y) { y = Resize<mode="linear", antialias=1>(x, , , s) }'
    assert_matches_onnx_runtime(parsed(text, s=np.array([2, 3])), {"x": random(2, 1200)})

"""Corners of the operators, with their right values."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

import dpprims as dp
from tests.onnx.models import assert_matches_onnx_runtime, model_of, parsed
from tests.support import assert_close, check_primitive, device, random


def run(body, *inputs, opset=18, optimize=True, **constants):
    return dp.load_onnx(model_of(body, *inputs, opset=opset, **constants), optimize=optimize)(*inputs).asnumpy()


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_auto_pad_fixes_the_output_size_whatever_ceil_mode_is(operator):
    x = np.arange(5, dtype="float32")[None, None]
    y = run(f'y = {operator}<auto_pad="VALID", ceil_mode=1, kernel_shape=[2], strides=[2]>(a)', x)
    assert y.ravel().tolist() == ([1, 3] if operator == "MaxPool" else [0.5, 2.5])


@pytest.mark.exhaustive
def test_a_ceil_mode_window_may_be_larger_than_the_image():
    x = np.float32([[[[1, 2], [3, 6]]]])
    assert run("y = MaxPool<ceil_mode=1, kernel_shape=[3, 3], strides=[2, 2]>(a)", x).tolist() == [[[[6]]]]
    for mode, theirs in (("max", F.max_pool2d), ("average", F.avg_pool2d)):
        options = {"stride": 2, "ceil_mode": True}
        check_primitive(
            "pooling", lambda x, f=theirs, o=options: f(x, 3, **o), [random(1, 2, 2, 5)], mode, 3, **options
        )
    with pytest.raises(ValueError, match="fit x of shape"):
        dp.pooling(device(x), "max", 4, stride=2, ceil_mode=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("length", "scale", "mode"),
    [
        *[(length, scale, "nearest") for length, scale in [(6, 1 / 3), (333, 1.15), (100, 1.35), (4, 1.2), (3, 2.2)]],
        (4, 1.2, "bilinear"),
    ],
)
def test_upsample_reads_the_inputs_that_pytorch_reads(length, scale, mode):
    x = torch.tensor(random(1, 2, 3, length))
    y = F.interpolate(x, scale_factor=(1, scale), mode=mode)
    dy = random(*y.shape)
    ours = device(x.numpy())
    assert_close(dp.upsample(ours, (1, scale), mode), y)
    selection = F.interpolate(torch.eye(length).expand(1, 1, -1, -1), scale_factor=(1, scale), mode=mode)[0, 0]
    assert_close(dp.upsample_grad(device(dy), ours, (1, scale), mode), dy @ selection.numpy().T)


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.int64([4097]), np.float32(2), [16785409]),
        (np.int32([4097, 9]), np.float32([2, 0.5]), [16785409, 3]),
        (np.int64([3]), np.int32([39]), [3**39]),
        (np.float32([-1, -1]), np.int64([2**24 + 1, 2**24 + 2]), [-1, 1]),
    ],
)
def test_powers_keep_integers_exact(base, exponent, expected):
    for y in (run("y = Pow(a, b)", base, np.asarray(exponent)), run("y = Pow(a, e)", base, e=np.asarray(exponent))):
        assert (y.tolist(), y.dtype) == (expected, base.dtype)


def test_integer_reductions_are_exact():
    x = np.int64([2**60 + 1, 2**60 + 4])
    assert run("y = ReduceMean(a)", x).tolist() == [2**60 + 2]
    assert run("y = ArgMax(a)", x).tolist() == [1]


@pytest.mark.exhaustive
def test_operators_whose_onnx_definitions_assume_float32_vectors():
    assert run("y = Celu<alpha=2.0>(a)", np.array(3, "float32")).tolist() == 3
    np.testing.assert_allclose(run("y = MeanVarianceNormalization<axes=[0]>(a)", np.float64([1, 5])), [-1, 1])


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("cast", ["Cast<to=10>(a)", "CastLike(a, b)", "CastLike(a, half)"])
def test_a_cast_to_float16_rounds(cast, optimize):
    body = f"h = {cast}  back = Cast<to=1>(h)  wide = Cast<to=1>(b)  y = Add(back, wide)"
    y = run(body, np.float32([2049, 1e5]), np.float16([0, 0]), optimize=optimize, half=np.float16([1]))
    assert y.tolist() == [2048, np.inf]


def test_a_cpu_keeps_float16_intermediates_in_float32():
    x = np.float16([[300, 1]])
    y = run("big = MatMul(a, w)  y = Div(big, a)", x, w=np.float16([[300, 0], [0, 1]]))
    assert (y.tolist(), y.dtype) == ([[300, 1]], np.float16)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ab,ab->a", [(2, 3), (2, 1)]),
        ("ab,bc", [(2, 1), (3, 2)]),
        ("...ii,...j->...ij", [(1, 3, 3), (2, 2)]),
    ],
)
def test_einsum_broadcasts_and_takes_diagonals(equation, shapes):
    operands = [random(*shape, seed=number) for number, shape in enumerate(shapes)]
    np.testing.assert_allclose(
        run(f'y = Einsum<equation="{equation}">(a, b)', *operands), np.einsum(equation, *operands), atol=1e-5
    )


@pytest.mark.exhaustive
def test_padding_by_more_than_the_axis_and_with_a_computed_value():
    x = np.float32([1, 2, 3])
    assert np.array_equal(run('y = Pad<mode="reflect">(a, p)', x, p=np.array([5, 4])), np.pad(x, (5, 4), "reflect"))
    assert run("v = ReduceSum<keepdims=0>(a)  y = Pad(a, p, v)", x, p=np.array([1, -1])).tolist() == [6, 1, 2]


@pytest.mark.exhaustive
def test_a_deconvolution_may_be_asked_for_any_output_shape():
    x, w, bias = np.float32([[[1, 2]]]), np.float32([[[1, 10]]]), np.float32([5])
    assert run("y = ConvTranspose<output_shape=[5]>(a, w, c)", x, w=w, c=bias).ravel().tolist() == [6, 17, 25, 5, 5]


@pytest.mark.exhaustive
def test_seeded_dropout_follows_its_training_input():
    model = model_of("y = Dropout<seed=3>(a, r, b)", x := random(4, 5), np.array(True), r=np.float32(0.25)[...])
    for training in (False, True):
        (expected,) = ReferenceEvaluator(model).run(None, {"a": x, "b": np.array(training)})
        assert_close(dp.load_onnx(model)(x, np.array(training)), expected)


def test_an_initializer_that_is_also_an_input_can_be_given():
    text = "g (float[n, 2] x, float[2] b, int64[1] shape) => (float[m] y) { s = Add(x, b)  y = Reshape(s, shape) }"
    model, x = parsed(text, b=np.float32([1, 2]), shape=np.array([-1])), random(3, 2)
    feeds = {"x": x}, {"x": x, "b": np.float32([10, 20])}, {"x": x, "shape": np.array([6])}, {"x": x}
    net = assert_matches_onnx_runtime(model, *feeds)
    assert [[port.name for port in ports] for ports in (net.inputs, net.optional_inputs)] == [["x"], ["b", "shape"]]
    assert_close(net(x, b=np.float32([0, 0])), x.ravel())


def test_a_bfloat16_model_takes_and_gives_float32_and_its_casts_round():
    text = """g (bfloat16[3] x, float[3] z) => (bfloat16[3] y) {
        half = Constant<value=bfloat16 {16128}>()  scaled = Mul(w, half)  rounded = CastLike(z, x)
        y = Sum(x, scaled, rounded)
    }"""
    net = dp.load_onnx(parsed(text, w=np.array([2, 4, -8], ml_dtypes.bfloat16)))
    y = net(np.float32([1, 2, 3]), np.float32([1 + 2**-8, 1 + 3 * 2**-8, np.nan]))
    np.testing.assert_array_equal(y.asnumpy(), np.float32([3, 5 + 2**-6, np.nan]), strict=True)

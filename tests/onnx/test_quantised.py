"""Models as ONNX Runtime's quantiser writes them: their results, and the steps that they are compiled to."""

import contextlib
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import dpprims as dp
from dpprims.core.transfers import row_major
from dpprims.graph.planning import plan_steps
from dpprims.graph.tracer import Tracer
from tests.onnx.models import assert_matches_onnx_runtime, model_of, parsed
from tests.recorded_devices import ARC
from tests.support import slow

U8, S8 = QuantType.QUInt8, QuantType.QInt8
RESIDUAL = """g (float[n, 3, 18, 14] x) => (float[n, 10] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  r = Relu(c)
    p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r)
    d = Conv<pads=[1, 1, 1, 1]>(p, w2, b2)  e = Relu(d)  f = Conv(e, w3)  s = Add(f, p)  t = Relu(s)
    m = GlobalAveragePool(t)  flat = Flatten(m)  y = Gemm<transB=1>(flat, w4, b4)
}"""
BRANCHES = """g (float[n, 3, 18, 14] x) => (float[n, 10] y) {
    c = Conv<strides=[2, 1]>(x, w1, b1)  l = LeakyRelu<alpha=0.2>(c)
    d = Conv<group=20, pads=[1, 1, 1, 1]>(l, depthwise, b2)  gate = Sigmoid(d)  gated = Mul(gate, l)
    joined = Concat<axis=1>(gated, d)  p = AveragePool<kernel_shape=[4, 4], strides=[4, 4]>(joined)
    flat = Flatten(p)  logits = MatMul(flat, w5)  y = Softmax(logits)
}"""
PROJECTIONS = """g (float[n, 7, 20] x) => (float[n, 7, 20] y) {
    q0 = MatMul(x, wq)  q = Add(q0, b1)  k0 = MatMul(x, wk)  k = Add(b2, k0)  v0 = MatMul(x, wv)  v = Add(v0, b1)
    kt = Transpose<perm=[0, 2, 1]>(k)  scores = MatMul(q, kt)  p = Softmax(scores)  y = MatMul(p, v)
}"""
SHAPES = {
    "w1": (20, 3, 3, 3), "w2": (20, 20, 3, 3), "w3": (20, 20, 1, 1), "w4": (10, 20), "w5": (240, 10),
    "depthwise": (20, 1, 3, 3), "wq": (20, 20), "wk": (20, 20), "wv": (20, 20), "b1": (20,), "b2": (20,), "b4": (10,),
}  # fmt: skip


def sample(model, seed=0):
    sizes = [each.dim_value or 2 for each in model.graph.input[0].type.tensor_type.shape.dim]
    return np.random.default_rng(seed).standard_normal(sizes, "float32")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, model):
        self._feeds = iter([{"x": sample(model, seed)} for seed in range(2)])

    def get_next(self):
        return next(self._feeds, None)


@pytest.fixture
def quantised(tmp_path):
    """Quantises a model from text: statically in a `form`, and otherwise dynamically."""

    def quantise(text, form=None, activations=U8, weights=S8, per_channel=True):
        generator, path = np.random.default_rng(0), tmp_path / "quantised.onnx"
        arrays = {
            name: generator.standard_normal(shape, "float32") * max(math.prod(shape[1:]), 20) ** -0.5
            for name, shape in SHAPES.items()
            if name in text
        }
        model, options = parsed(text, **arrays), {"weight_type": weights, "per_channel": per_channel}
        if form is None:
            quantization.quantize_dynamic(model, path, **options)
        else:
            quantization.quantize_static(model, path, Calibration(model), form, activation_type=activations, **options)
        return onnx.load(path)

    return quantise


def expected(model, inputs):
    """Without VNNI, ONNX Runtime's sums of uint8 times int8 saturate. So it must not fuse, or else must convert."""
    options = onnxruntime.SessionOptions()
    if any(node.op_type in ("Conv", "MatMul") and "Dequantize" in node.input[1] for node in model.graph.node):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_agrees(model, optimize=True):
    """A value near a tie may round the other way, which moves a few later ones by a step of 1/255 of their range."""
    x = sample(model)
    got, (wanted,) = dp.load_onnx(model, optimize=optimize)(x).asnumpy(), expected(model, {"x": x})
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2.01 * np.ptp(wanted) / 255, strict=True)


def lowered(model):
    net, tracer = dp.load_onnx(model), Tracer("run")
    tracer.graph.outputs = net._traced(tracer, [tracer.input(row_major(sample(model).shape, np.dtype("float32")))])
    return net._graphs.lowered(tracer)


def outline(model):
    """Each step's primitive, and the types that it stores."""
    return [(step.nodes[0].op.name, *(each.dtype for each in step.work.targets)) for step in lowered(model).steps]


@pytest.mark.parametrize("form", QuantFormat)
def test_a_static_model_keeps_bytes_between_its_layers(quantised, form):
    convolution = "integer_convolution", "uint8"
    assert outline(quantised(RESIDUAL, form)) == [
        ("quantize", "uint8"),
        convolution,
        ("pooling", "uint8"),
        convolution,
        convolution,
        ("reduce", "uint8"),
        ("integer_gemm", "float32"),
    ]


def test_dynamic_projections_are_one_integer_product(quantised):
    names = [name for name, *_ in outline(quantised(PROJECTIONS))]
    assert names == ["quantization_parameters", "quantize", "integer_gemm", "attention"]


@pytest.mark.parametrize(
    ("text", "form", "activations", "weights", "per_channel"),
    [
        (RESIDUAL, QuantFormat.QDQ, U8, S8, True),
        (PROJECTIONS, None, U8, S8, False),
        slow(RESIDUAL, QuantFormat.QDQ, S8, S8, False),
        slow(RESIDUAL, QuantFormat.QOperator, U8, U8, False),
        slow(RESIDUAL, None, U8, U8, False),
        slow(BRANCHES, QuantFormat.QOperator, U8, S8, True),
        slow(BRANCHES, QuantFormat.QDQ, U8, U8, True),
        slow(PROJECTIONS, QuantFormat.QDQ, S8, S8, True),
        slow(PROJECTIONS, QuantFormat.QOperator, U8, S8, False),
        slow(PROJECTIONS, None, U8, U8, True),
    ],
    ids=lambda each: {RESIDUAL: "residual", BRANCHES: "branches", PROJECTIONS: "projections"}.get(each, str(each)),
)
def test_results_agree_with_onnx_runtime(quantised, text, form, activations, weights, per_channel):
    assert_agrees(quantised(text, form, activations, weights, per_channel))


@pytest.mark.exhaustive
def test_an_unoptimised_model_agrees_too(quantised):
    assert_agrees(quantised(RESIDUAL, QuantFormat.QOperator), optimize=False)


def test_a_static_model_can_be_planned_for_a_gpu(quantised):
    planned = plan_steps(lowered(quantised(BRANCHES, QuantFormat.QDQ)), ARC, {})
    assert all(each.variant.startswith("gpu_") for each in planned)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("text", "form"), [(RESIDUAL, QuantFormat.QDQ), (PROJECTIONS, None)], ids=["static", "dynamic"]
)
def test_the_gpu_variants_agree(quantised, text, form):
    model = quantised(text, form)
    chosen = {each.step.nodes[0].op.name: each.variant for each in plan_steps(lowered(model), ARC, {})}
    with contextlib.ExitStack() as stack:
        for name in chosen.keys() - {"attention"}:
            stack.enter_context(dp.force_kernel(name, chosen[name]))
        assert_agrees(model)


# Scales are powers of 2, so both runtimes compute exactly, and must break ties in the same way.
CONSTANTS = {
    "s": np.float32(0.25), "t": np.float32(0.5), "big": np.float32(8), "z": np.uint8(131), "wz": np.int8(0),
    "w": np.arange(-15, 15, dtype="int8").reshape(6, 5), "ws": np.float32([1, 2, 4, 2, 1]) / 8,
    "wzs": np.int8([0, 1, -2, 0, 3]), "c": np.int32([7, -900, 0, 31, 2]), "bias": np.float32([1, 2, 3, 4, 5]),
}  # fmt: skip


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.QGemm<alpha=0.5>(a, s, z, w, ws, wzs, c, big, z)",
        "y = com.microsoft.QLinearAdd(a, s, z, a, t, z, t)",
        slow("y = com.microsoft.QGemm<transA=1>(a, s, z, w, s, wz)"),
        slow("y = com.microsoft.MatMulIntegerToFloat(a, w, s, ws, z, wzs, bias)"),
        slow("f = Cast<to=1>(a)  y = com.microsoft.DynamicQuantizeMatMul(f, w, ws, , bias)"),
        slow("f = com.microsoft.DequantizeLinear(a, s, z)  y = com.microsoft.QuantizeLinear(f, t, wz)"),
        slow("y = com.microsoft.QLinearConcat<axis=0>(t, z, a, s, z, a, t, z)"),
        slow("m = Less(a, z)  y = com.microsoft.QLinearWhere(m, a, s, z, a, t, z, t, z)"),
    ],
)
def test_operators_of_onnx_runtime_agree_exactly(body):
    a = np.linspace(0, 255, 36).astype("uint8").reshape(6, 6)
    model = model_of(body, a, **{name: np.asarray(each) for name, each in CONSTANTS.items()})
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    np.testing.assert_array_equal(dp.load_onnx(model)(a).asnumpy(), session.run(None, {"a": a})[0], strict=True)


def test_selections_run_on_the_bytes():
    a = np.linspace(0, 255, 48).astype("uint8").reshape(1, 3, 4, 4)
    body = """x = DequantizeLinear(a, s, z)  r = Relu(x)  u = Resize(r, , twice)  p = Pad(u, pads)
        g = Gather<axis=1>(p, picks)  y = QuantizeLinear(g, s, z)"""
    constants = {
        "twice": np.float32([1, 1, 2, 2]),
        "pads": np.int64([0, 0, 1, 0, 0, 0, 0, 2]),
        "picks": np.int64([2, 0]),
    }
    model = model_of(body, a, s=np.array(0.3, "float32"), z=np.array(100, "uint8"), **constants)
    net = assert_matches_onnx_runtime(model, {"a": a}, tolerance=0)
    assert "float32" not in str(net.explain({"a": a}))


@pytest.mark.parametrize(("groups", "features"), [(2, 6), slow(1, 5), slow(4, 4), slow(4, 8)])
def test_a_convolution_with_a_zero_point_for_each_feature_is_exact(groups, features):
    generator = np.random.default_rng(0)
    a = generator.integers(-128, 128, (2, 4, 9, 7), "int8")
    w, zeros = (generator.integers(0, 256, shape, "uint8") for shape in ((features, 4 // groups, 3, 2), features))
    body = f"y = ConvInteger<group={groups}, pads=[2, 1, 2, 1], strides=[2, 1], dilations=[1, 2]>(a, w, b, zeros)"
    b = np.array(-77, "int8")
    centred = torch.tensor(a).double() + 77, torch.tensor(w).double() - torch.tensor(zeros).reshape(-1, 1, 1, 1)
    exact = torch.nn.functional.conv2d(*centred, None, (2, 1), (2, 1), (1, 2), groups).int().numpy()
    got = dp.load_onnx(model_of(body, a, b, w=w, zeros=zeros))(a, b)
    np.testing.assert_array_equal(got.asnumpy(), exact, strict=True)


def test_integer_sums_are_exact_beyond_float32():
    a, b = np.full((3, 2001), 255, "uint8"), np.full((2001, 5), -128, "int8")
    a[1], b[::2, 2] = 254, 127
    rows, columns = np.uint8([0, 1, 200]), np.int8([127, 0, -3, 5, -128])
    model = model_of("y = MatMulInteger(a, b, rows, columns)", a, b, rows=rows, columns=columns)
    exact = (a.astype("int32") - rows[:, None]) @ (b.astype("int32") - columns)
    np.testing.assert_array_equal(dp.load_onnx(model)(a, b).asnumpy(), exact, strict=True)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = QuantizeLinear(a, scales)", "needs 1 or 4 scales and zero points, got 3"),
        ("y = QuantizeLinear<axis=2>(a, scales)", "axis 2 is out of range"),
        ("y = QuantizeLinear<block_size=2>(a, scales)", r"need parameters of shape \(2, 2\)"),
        ("y = QuantizeLinear<output_dtype=22>(a, scales)", "QuantizeLinear to int4"),
        ("i = Cast<to=2>(a)  t = Transpose(i)  y = MatMulInteger(i, t, i)", "must not vary along the summed axis"),
        ("y = com.microsoft.QLinearAdd(a, scales, , , scales, , scales)", "'b' is required"),
        ("y = com.microsoft.DynamicQuantizeMatMul(a, a, scales)", "must be uint8 or int8, got float32"),
    ],
)
def test_bad_models_are_explained(body, words):
    model = model_of(body, np.zeros((), "float32"), opset=21, scales=np.ones(3, "float32"))
    with pytest.raises((ValueError, dp.onnx.UnsupportedModelError), match=words):
        dp.load_onnx(model).explain({"a": (2, 4)})

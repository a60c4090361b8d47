"""A model is refused when it is loaded, or not at all."""

import numpy as np
import pytest

import dpprims as dp
from dpprims.onnx import UnsupportedModelError
from tests.onnx.models import parsed

FUNCTION = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
CONSTANTS = {
    "w": np.ones((1, 1, 2, 2, 2), "float32"),
    "yes": np.array(True),
    "half": np.array(0.5, "float32"),
    "zero": np.array(0),
    "one": np.array(1),
    "huge": np.array(2**30),
    "axes": np.arange(8),
    "scales": np.float32([2]),
}


def load(inputs, body, functions=""):
    return dp.load_onnx(parsed(f"g ({inputs}) => (float[] y) {{ {body} }} {functions}", 23, **CONSTANTS))


def branches(then, otherwise="t = Identity(x)"):
    return f"If<then_branch = a () => (float[] t) {{ {then} }}, else_branch = b () => (float[] t) {{ {otherwise} }}>"


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        ("float[] x", "y = Dropout(x, half, yes)", "training mode"),
        ("float[] x, bool t", "y = Dropout(x, , t)", "training mode"),
        ("int32[] x", "y = MatMul(x, x)", "MatMul of int32"),
        ("float[] x", "s = Shape(x)  i = CastLike(x, s)  y = Gemm(i, i)", "Gemm of int64"),
        ("int64[n] x", 'y = Einsum<equation="i,i">(x, x)', "Einsum of int64"),
        ("float[] x", "y = Conv(x, w)", "Conv over three"),
        (
            "float[a, b, c, d] x, float[] k",
            "e = Constant<value_ints=[0]>()  u = Unsqueeze(x, e)  y = ConvTranspose(u, k)",
            "over three",
        ),
        ("float[] x", "y = MaxPool<kernel_shape=[2], pads=[2, 0]>(x)", "padding as large"),
        ("float[] x", "y, i = MaxPool<kernel_shape=[2]>(x)", "with indices"),
        ("float[] x", 'y = Resize<mode="area">(x, , scales)', "mode='area'"),
        ("float[] x", 'y = Resize<coordinate_transformation_mode="new">(x, , scales)', "'new'"),
        ("float[] x", 'y = Pad<mode="symmetric">(x, axes)', "mode='symmetric'"),
        ("float[] x", "y = LRN<size=3, beta=-1.0>(x)", "beta=-1"),
        ("float[] x", "y, z = Relu(x)", "2 outputs"),
        ("float[n] x", "y = Unsqueeze(x, axes)", "over 8 axes"),
        ("float[] x", "y = Range(zero, huge, one)", r"2\*\*24"),
        ("float[] x", "y = RMSNormalization<shiny=1>(x, x)", "'shiny'"),
        ("float[] x", "y = Cast<to=17>(x)", "float8e4m3fn"),
        ("float[] x, bool c", f"y = {branches('i = Cast<to=6>(x)  t = MatMul(i, i)')}(c)", "MatMul of int32"),
        ("float[n, 100] x", f"m = ReduceMax(x)  c = Less(m, half)  y = {branches('t = Neg(x)')}(c)", "contents of 'x'"),
        ("int64[65] x", "n = ReduceSum(x)  y = ConstantOfShape(n)", "contents of 'x'"),
    ],
)
def test_refusals(inputs, body, words):
    with pytest.raises(UnsupportedModelError, match=words):
        load(inputs, body)


def test_attributes_that_come_through_functions_are_checked():
    functions = f"""{FUNCTION} Outer<e>(a) => (b) {{ b = own.Pool<d: ints = @e>(a) }}
        {FUNCTION} Pool<d>(a) => (b) {{ b = MaxPool<kernel_shape=[2], dilations: ints = @d>(a) }}"""
    with pytest.raises(UnsupportedModelError, match="MaxPool with dilations"):
        load("float[] x", "y = own.Outer<e=[2]>(x)", functions)
    for call in ("own.Outer<e=[1]>", "own.Outer"):
        assert load("float[] x", f"y = {call}(x)", functions).explain({"x": (1, 1, 5)}).layers


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        ("int64[] x", "y = Sigmoid(x)", "Sigmoid node 'y'"),
        ("float[] x", "y = Add(x, one)", "Add node 'y'"),
        ("float[] x", "y = Concat(x, x)", "axis"),
        ("float[] x", "y = Relu(x, x)", "too many"),
        ("float[] x", 'y = Where("", x, x)', "'condition' is required"),
    ],
)
def test_invalid_nodes(inputs, body, words):
    with pytest.raises(ValueError, match=words):
        load(inputs, body)


def test_a_type_that_only_an_old_opset_allows():
    net = dp.load_onnx(parsed("g (int32[2] x) => (int32[2] y) { y = Erf(x) }", opset=9))
    assert net(np.int32([0, -30])).asnumpy().tolist() == [0, -1]


def test_a_shape_input_of_free_size_may_have_any_size():
    net = load("int64[n] x", "n = ReduceSum(x)  y = ConstantOfShape(n)")
    assert [net(np.ones(size, "int64")).shape for size in (3, 100)] == [(3,), (100,)]


def test_reading_only_the_shape_or_the_type_makes_no_shape_input():
    body = "s = Shape(x)  f = CastLike(s, x)  n = Cast<to=7>(f)  y = Reshape(x, n)"
    load("float[n, 100] x", body).prepare({"x": (2, 100)})

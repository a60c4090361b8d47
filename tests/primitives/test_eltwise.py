import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import dpprims as dp
from dpprims.primitives.eltwise import MODES
from tests.support import assert_close, device, forced, random

NAMES = {"max": "maximum", "min": "minimum", "mod": "fmod", "and": "logical_and", "or": "logical_or"}
TRUNC_DIV = functools.partial(torch.div, rounding_mode="trunc")


def check(mode, *inputs, forms=(None, None, None)):
    operands = [torch.tensor(each) if isinstance(each, np.ndarray) else each for each in inputs]
    expected = functools.reduce(
        TRUNC_DIV if mode == "trunc_div" else getattr(torch, NAMES.get(mode, mode)), operands
    ).numpy()
    got = dp.eltwise(
        mode, *(device(x, form) if isinstance(x, np.ndarray) else x for x, form in zip(inputs, forms, strict=False))
    )
    assert got.dtype == expected.dtype
    if got.dtype.kind == "f":
        assert_close(got, expected)
    else:
        np.testing.assert_array_equal(got.asnumpy(), expected, strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("variant", ["ref", "cpu_vector"])
def test_floats_with_nan_and_ties(mode, variant):
    a, b = random(5, 37), random(37, seed=1)
    a[0], a[1, 3], b[5], a[2, :9] = b, np.nan, np.nan, 0
    with forced(variant, "eltwise"):
        check(mode, a, b)


@pytest.mark.parametrize("mode", MODES)
def test_integers_are_exact(mode):
    a = np.array([2**62 + 1, -(2**62) - 3, 7, -7, 0, 1, -1, 2**53 + 1] * 3)
    check(mode, a, np.array([3, 2, -2 if mode != "pow" else 20, 3, 5, 1, 7, 2**53 if mode != "pow" else 1] * 3))


def test_integer_remainders_that_would_trap():
    a, b = np.array([5, -(2**31)], "int32"), np.array([0, -1], "int32")
    assert dp.eltwise("mod", device(a), device(b)).asnumpy().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("mode", "first", "second"),
    [
        ("add", "float16", "float32"),
        ("add", "float16", 0.5),
        ("mul", "int32", "int64"),
        ("mul", "int32", 2.5),
        ("sub", "int32", 3),
        ("add", "bool", "bool"),
        ("add", "bool", 2),
        ("mul", "float32", "bool"),
        ("and", "bool", "int32"),
        ("max", "bool", "bool"),
        ("div", "float64", 0.1),
    ],
)
def test_promotion_follows_pytorch(mode, first, second):
    def operand(kind, seed):
        return (2 * random(3, 21, seed=seed)).astype("int32").astype(kind) if isinstance(kind, str) else kind

    check(mode, operand(first, 1), operand(second, 2))


@pytest.mark.parametrize("variant", dp.variants("eltwise"))
def test_three_operands_in_three_layouts(variant):
    with forced(variant, "eltwise"):
        check("sub", *(random(18, 5, 3, 21, seed=n) for n in range(3)), forms=("byxf", "yxfb", "bfyx"))


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=19))
def test_broadcasting(shapes):
    check("sub", *(random(*shape, seed=n) for n, shape in enumerate(shapes.input_shapes)))


def test_a_number_first_and_an_activation_after():
    x = random(4, 6)
    assert_close(dp.eltwise("sub", 1, device(x), activation="relu"), np.maximum(1 - x, 0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dp.eltwise("plus", x, x), ValueError, "eltwise: there is no mode 'plus'"),
        (lambda x: dp.eltwise("add", x), ValueError, "takes 2 to 16 inputs, got 1"),
        (lambda x: dp.eltwise("add", 1, 2), TypeError, "at least one array"),
        (lambda x: dp.eltwise("add", x, x.T), ValueError, r"shapes \(2, 3\), \(3, 2\) do not broadcast"),
        (lambda x: dp.eltwise("add", x, [1]), TypeError, r"inputs\[1\] must be a dpnp array"),
        (lambda x: dp.eltwise("add", x.astype("int32"), 2**40), ValueError, "does not fit"),
        (lambda x: dp.eltwise("add", x, x.astype("complex64")), TypeError, "got complex64"),
        (lambda x: dp.eltwise("lt", x, x, activation="relu"), TypeError, "needs a floating result"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(device(random(2, 3)))


@pytest.mark.parametrize("mode", ["eq", "le", "gt", "mod", "remainder"])
def test_a_number_is_taken_in_the_arrays_type(mode):
    host = np.float16([0.3, 0.9, 2048])
    theirs = getattr(torch, "fmod" if mode == "mod" else mode)
    for number in (0.3, 2049):
        assert dp.eltwise(mode, device(host), number).asnumpy().tolist() == theirs(torch.tensor(host), number).tolist()


def test_a_number_that_is_selected_is_rounded_inside_a_fused_kernel_too():
    x = device(np.float16([0.1, 0.9]))
    compiled = dp.compile(lambda x: (dp.where(x > 0.5, 0.3, x) - 0.3) * 1000)
    assert compiled(x).asnumpy()[1] == pytest.approx((float(np.float16(0.3)) - 0.3) * 1000, rel=1e-2)


def test_an_element_can_equal_a_bound_of_clamp():
    x = device(np.float16([0.3, 0.9]))
    assert dp.activation_grad(device(np.float16([1, 1])), x, "clamp", b=0.3).asnumpy().tolist() == [1, 0]


def test_integer_padding_does_not_pass_through_float32():
    assert dp.pad(device(np.int32([1])), (1, 0), value=16777217.0).asnumpy().tolist() == [16777217, 1]
    for value, cause in ((2**40, "does not fit"), (float("inf"), "must be finite")):
        with pytest.raises(ValueError, match=cause):
            dp.pad(device(np.int32([1])), 1, value=value)

"""Softmax, the normalisations and reduce, which all run on the reduction variants."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import assert_close, check_primitive, check_with_gradients, device, forced, random

EVERY = [
    ("cpu_planes", "bfyx", "float32"),
    ("cpu_columns", "byxf", "float16"),
    ("cpu_split", "yxfb", "float32"),
    ("gpu_group", "fyxb", "float32"),
    ("gpu_columns", "byxf", "float32"),
    ("gpu_split", "bfyx", "float16"),
    ("ref", "reversed", "float64"),
]
SOME = [EVERY[0], ("cpu_columns", "yxfb", "float32")]


@pytest.mark.parametrize(("variant", "form", "dtype"), EVERY)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "normalize"])
def test_along_one_axis(name, variant, form, dtype):
    with forced(variant, name, f"{name}_grad"):
        check_primitive(
            name, lambda x: getattr(F, name)(x, dim=3), [3 * random(3, 5, 4, 37, dtype=dtype)], -1, form=form
        )


@pytest.mark.parametrize("variant", ["cpu_planes", "cpu_columns"])
def test_softmax_after_thousands_of_minus_infinity_in_place(variant):
    x = device(np.array([[-np.inf] * 4096 + [0, 0]] * 2, "float32"))
    with forced(variant, "softmax"):
        assert dp.softmax(x, out=x).asnumpy().tolist() == [[0] * 4096 + [0.5, 0.5]] * 2


@pytest.mark.parametrize(("variant", "form", "dtype"), EVERY)
def test_layer_norm(variant, form, dtype):
    hosts = random(3, 5, 4, 37, dtype=dtype) + 5, random(4, 37, dtype=dtype), random(4, 37, dtype=dtype, seed=1)
    with forced(variant, "layer_norm", "layer_norm_grad"):
        check_primitive("layer_norm", lambda x, *affine: F.layer_norm(x, (4, 37), *affine), hosts, form=form, axis=2)


def test_layer_norm_without_parameters_far_from_zero():
    x = device(10000 + np.arange(4, dtype="float32")[None])
    assert_close(dp.layer_norm(x), [[-1.341635, -0.447212, 0.447212, 1.341635]])
    assert dp.layer_norm_grad(x, x)[1:] == (None, None)


@pytest.mark.parametrize(("form", "groups"), [("bfyx", 4), ("byxf", 4), ("byxf", 1), ("stepped", 24)])
def test_group_norm(form, groups):
    check_with_gradients(
        lambda x, *affine: dp.group_norm(x, groups, *affine),
        lambda dy, x, *affine: dp.group_norm_grad(dy, x, groups, *affine),
        lambda x, *affine: F.group_norm(x, groups, *affine),
        *(random(3, 24, 31, 33) + 2, random(24), random(24, seed=1)),
        form=form,
    )


@pytest.mark.parametrize(
    ("variant", "form", "size"),
    [("cpu_unrolled", "bfyx", 5), ("cpu_unrolled", "byxf", 4), ("cpu_columns", "bfyx", 99), ("ref", "stepped", 2)],
)
def test_lrn(variant, form, size):
    with forced(variant, "lrn", "lrn_grad"):
        theirs = torch.nn.LocalResponseNorm(size, 0.5, 0.6, 2.0)
        check_primitive("lrn", theirs, [random(2, 19, 5, 7)], size, form=form, alpha=0.5, beta=0.6, k=2)


@pytest.mark.parametrize(("variant", "form", "dtype"), SOME)
@pytest.mark.parametrize(
    ("mode", "theirs"), [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax), ("min", torch.amin)]
)
def test_reduce(mode, theirs, variant, form, dtype):
    with forced(variant, "reduce", "reduce_grad"):
        check_primitive(
            "reduce",
            lambda x: theirs(x, (1, 3)),
            [np.rint(random(19, 5, 4, 21, dtype=dtype))],
            mode,
            [1, -1],
            form=form,
        )


@pytest.mark.parametrize("variant", dp.variants("reduce"))
def test_a_maximum_keeps_nan(variant):
    x = random(3, 700)
    x[1, 433] = np.nan
    with forced(variant, "reduce"):
        assert_close(dp.reduce(device(x), "max", 1, keepdims=True), x.max(1, keepdims=True))


def test_a_product_with_zeros_and_a_sum_of_everything():
    x = np.array([[2, 3, 4], [0, 3, 4], [0, 0, 4]], "float32")
    check_primitive("reduce", lambda x: x.prod(1), [x], "prod", 1)
    check_primitive("reduce", torch.mean, [random(7, 100003) + 1], "mean")


def test_bad_input():
    x = device(random(2, 6))
    for call, message in [
        (lambda: dp.softmax(x, 2), "softmax: axis 2 is out of range"),
        (lambda: dp.layer_norm(x, x), r"gamma must have shape \(6,\)"),
        (lambda: dp.group_norm(x, 4), "groups must be a divisor of the 6 features"),
        (lambda: dp.lrn(x, 0), "size must be at least 1"),
        (lambda: dp.reduce(x, "sum", (1, -1)), "names an axis twice"),
        (lambda: dp.reduce(x[:0], "max"), "over an empty axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("variant", ["cpu_planes", "cpu_columns", "gpu_group"])
def test_softmax_keeps_nan_in_its_row(variant):
    x = random(3, 70)
    x[0, 0] = x[1, 69] = np.nan
    with forced(variant, "softmax"):
        assert_close(dp.softmax(device(x)), torch.tensor(x).double().softmax(-1))


@pytest.mark.parametrize("overwritten", [0, 1])
def test_a_softmax_gradient_may_overwrite_either_input(overwritten):
    arrays = device(random(3, 70)), device(random(3, 70, seed=1))
    expected = dp.softmax_grad(*arrays).asnumpy()
    np.testing.assert_array_equal(dp.softmax_grad(*arrays, out=arrays[overwritten]).asnumpy(), expected)

"""Arrays of uint8, int8 and int16, against PyTorch."""

import numpy as np
import pytest
import torch

import dpprims as dp
from tests.support import device


def integers(dtype, *shape):
    return np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_same(got, expected):
    np.testing.assert_array_equal(got.asnumpy(), expected.numpy(), strict=True)


def test_types_are_promoted_and_each_step_wraps_in_plain_calls_and_fused():
    a, b = integers("uint8", 3, 37), integers("int8", 37)
    x, y = torch.from_numpy(a), torch.from_numpy(b)

    def function(a, b):
        wrapped = dp.eltwise("mul", a, 3)
        return dp.eltwise("add", wrapped, b), dp.eltwise("lt", wrapped, 256), dp.eltwise("div", wrapped, 2)

    for run in (function, dp.compile(function)):
        for got, expected in zip(run(device(a), device(b)), (x * 3 + y, x >= 0, x * 3 / 2), strict=True):
            assert_same(got, expected)


def test_the_absolute_value_of_an_unsigned_array_is_itself():
    a = integers("uint8", 37)
    assert_same(dp.compile(lambda a: abs(a))(device(a)), torch.from_numpy(a))


def test_sums_widen_and_maxima_do_not():
    a = integers("int8", 2, 19, 6, 7)
    x = torch.from_numpy(a)
    assert_same(dp.reduce(device(a), "sum", 1), x.sum(1))
    assert_same(dp.cumsum(device(a), 1), x.cumsum(1))
    pooled = torch.nn.functional.max_pool2d(x.float(), 3, 2, 1).to(x.dtype)
    assert_same(dp.pooling(device(a, "byxf"), "max", 3, stride=2, padding=1), pooled)


def test_what_does_not_fit_is_refused():
    x = device(integers("uint8", 1, 1, 4))
    with pytest.raises(ValueError, match="does not fit in the type of x, uint8"):
        dp.pad(x, 1, value=-1)
    with pytest.raises(ValueError, match="does not fit in the arrays' type, uint8"):
        dp.eltwise("add", x, 1 << 40)
    with pytest.raises(TypeError, match="got uint8"):
        dp.pooling(x, "average")

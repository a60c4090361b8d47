import itertools

import numpy as np
import pytest

import dpprims as dp
from tests.support import FORMS, device, forced, random


@pytest.mark.parametrize(("form", "layout"), list(itertools.product(FORMS, FORMS[:4])))
def test_between_layouts(form, layout):
    x = random(17, 35, 3, 70)
    y = dp.reorder(device(x, form), layout)
    assert dp.layout_of(y) == layout
    assert y.strides == device(x, layout).strides
    np.testing.assert_array_equal(y.asnumpy(), x)


@pytest.mark.parametrize("variant", dp.variants("reorder"))
@pytest.mark.parametrize(
    ("source", "target"), [("float32", "float16"), ("float16", "float32"), ("float32", "int64"), ("float32", "bool")]
)
def test_conversions_are_exact(variant, source, target):
    x = (random(67, 130) * np.geomspace(1e-9, 1e4, 130)).astype(source)
    with forced(variant, "reorder"):
        np.testing.assert_array_equal(
            dp.reorder(device(x), "fb", dtype=target).asnumpy(), x.astype(target), strict=True
        )


def test_every_float16_survives_a_round_trip():
    x = np.arange(2**16, dtype="uint16").view("float16")
    np.testing.assert_array_equal(dp.reorder(dp.reorder(device(x), dtype="float32"), dtype="float16").asnumpy(), x)


def test_float64_is_rounded_to_float16_once():
    x = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, -1 - 2**-11, np.inf, np.nan, 1e-60])
    np.testing.assert_array_equal(dp.reorder(device(x), dtype="float16").asnumpy(), x.astype("float16"))


def test_integers_keep_every_bit():
    x = np.arange(40).reshape(5, 8) + 2**60
    np.testing.assert_array_equal(dp.reorder(device(x), "fb").asnumpy(), x)


def test_layout_names():
    assert dp.layout_of(device(random(2, 3, 4, 5), "padded")) == "bfyx"
    assert dp.layout_of(device(random(2, 3, 1, 1), "byxf")) == "bfyx"
    assert dp.layout_of(device(random(2, 3)).T) == "fb"
    assert dp.layout_of(device(random(2, 3, 4, 5)).transpose(0, 1, 3, 2)) is None
    assert dp.layout_of(device(random(2, 3, 4))) is None


def test_bad_input():
    x = device(random(2, 3))
    with pytest.raises(ValueError, match="layout byxf has 4 axes"):
        dp.reorder(x, "byxf")
    with pytest.raises(ValueError, match="there is no layout 'nchw'"):
        dp.reorder(x, "nchw")
    with pytest.raises(ValueError, match="out must have layout fb"):
        dp.reorder(x, "fb", out=x.copy())

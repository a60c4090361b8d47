import dpnp
import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dpprims as dp
from tests.support import assert_close, check_primitive, device, forced, random


def check(x, mode, size, form="byxf", **options):
    theirs = getattr(F, f"{'max' if mode == 'max' else 'avg'}_pool{x.ndim - 2}d")
    check_primitive(
        "pooling", lambda x: theirs(x, size or x.shape[2:], **options), [x], mode, size, form=form, **options
    )


@pytest.mark.parametrize("mode", ["max", "average"])
@pytest.mark.parametrize(
    ("variant", "form", "dtype"),
    [
        ("cpu_unrolled", "byxf", "float32"),
        ("cpu_unrolled", "bfyx", "float16"),
        ("cpu_interleaved", "bfyx", "float32"),
        ("cpu_interleaved", "bfyx", "float16"),
        ("cpu_columns", "yxfb", "float32"),
        ("cpu_planes", "padded", "float32"),
        ("gpu_group", "fyxb", "float32"),
        ("gpu_unrolled", "byxf", "float16"),
        ("ref", "reversed", "float64"),
    ],
)
def test_every_variant(mode, variant, form, dtype):
    with forced(variant, "pooling", "pooling_grad"):
        check(
            np.rint(2 * random(3, 19, 10, 21, dtype=dtype)),
            mode,
            (3, 4),
            form,
            stride=2,
            padding=(1, 2),
            ceil_mode=True,
        )


@pytest.mark.parametrize("mode", ["max", "average"])
@pytest.mark.parametrize(
    ("shape", "size", "form"), [((2, 19, 7, 9), None, "byxf"), ((2, 19, 7, 9), 2, "bfyx"), ((2, 3, 40), 7, None)]
)
def test_windows_that_need_no_padding(mode, shape, size, form):
    check(random(*shape), mode, size, form)


@settings(max_examples=8)
@given(st.integers(3, 12), st.integers(1, 4), st.integers(0, 1), st.booleans(), st.booleans())
def test_edges_follow_pytorch(length, stride, padding, ceil_mode, counts):
    check(
        random(2, 17, length, 8),
        "average",
        3,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=counts,
    )


def test_edge_cases():
    windows = np.where(np.eye(4), np.nan, 1).astype("float32").reshape(4, 1, 2, 2)
    assert np.isnan(dp.pooling(device(windows), "max", 2).asnumpy()).all()
    assert (
        dp.pooling(dpnp.full((1, 1, 3, 3), -np.inf, dtype="float32"), "max", 2, padding=1).asnumpy() == -np.inf
    ).all()
    assert dp.pooling(dpnp.ones((1, 1, 64, 64), dtype="float16"), "average").asnumpy() == 1
    assert_close(
        dp.pooling(device(np.arange(1, 6, dtype="float32")[None, None]), "average", 2, ceil_mode=True),
        [[[1.5, 3.5, 5]]],
    )
    assert dp.explain("pooling", device(random(1, 1, 9, 9)), "max", 4, padding=2, ceil_mode=True).plan.launches
    assert dp.pooling(device(random(1, 1, 9, 9)), "max", 4, padding=2, ceil_mode=True).shape == (1, 1, 3, 3)


def test_bad_input():
    x = device(random(1, 1, 4, 4))
    with pytest.raises(ValueError, match='pooling: mode must be "max" or "average"'):
        dp.pooling(x, "avg", 2)
    for size, padding in [(5, 0), (2, 2)]:
        with pytest.raises(ValueError, match="must be more than the padding"):
            dp.pooling(x, "max", size, padding=padding)

"""Choice, gathers, scatters, running sums, integer reductions and dropout."""

import dpnp
import numpy as np
import pytest

import dpprims as dp
from tests.support import assert_close, device, forced, random

X = random(5, 37)
BIG = (1 << 60) + np.arange(70).reshape(2, 35) * 7 % 31


def same(got, expected):
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.asnumpy(), expected)


def test_where_broadcasts_and_keeps_integers_exact():
    same(dp.where(device(BIG[0] % 2 == 0), device(BIG), -1), np.where(BIG[0] % 2 == 0, BIG, -1))
    with pytest.raises(TypeError, match="condition must be bool"):
        dp.where(device(X), 1, 2)


def test_integer_division_and_remainder():
    a, b = np.array([7, -7, 7, -(1 << 63), 5]), np.array([2, 2, -2, -1, 0])
    same(dp.eltwise("trunc_div", device(a), device(b)), np.array([3, -3, -3, -(1 << 63), 0]))
    same(dp.eltwise("remainder", device(a), device(b)), np.array([1, 1, -1, 0, 0]))


@pytest.mark.parametrize("variant", ["cpu_planes", "ref"])
def test_integer_reductions_are_exact(variant):
    with forced(variant, "reduce", "argmax"):
        same(dp.reduce(device(BIG[:, :5]), "sum", 1), BIG[:, :5].sum(1))
        same(dp.reduce(device(-BIG), "max", 1), (-BIG).max(1))
        same(dp.argmax(device(BIG)), BIG.argmax(1))


@pytest.mark.parametrize("variant", ["cpu_planes", "cpu_columns", "gpu_group", "ref"])
def test_argmax_takes_the_first_and_nan(variant):
    x = np.round(X)
    x[1, 20], x[2] = np.nan, -np.inf
    with forced(variant, "argmax"):
        same(dp.argmax(device(x)), x.argmax(1))
        same(dp.argmax(device(x), smallest=True, last=True), 36 - x[:, ::-1].argmin(1))


@pytest.mark.parametrize("variant", ["cpu_vector", "gpu_vector", "ref"])
@pytest.mark.parametrize(("axis", "shape"), [(0, (9, 1)), (1, (5, 22))])
def test_gather(variant, axis, shape):
    indices = np.random.default_rng(0).integers(-5, 5, shape)
    with forced(variant, "gather"):
        same(dp.gather(device(X, "reversed"), device(indices), axis), np.take_along_axis(X, indices, axis))
    with pytest.raises(ValueError, match=r"gather: indices must be from -\d+ to \d+, got 40"):
        dp.gather(device(X), device(indices * 0 + 40), axis)


@pytest.mark.parametrize("variant", dp.variants("scatter"))
def test_scatter_takes_its_updates_in_order(variant):
    x, indices, updates = (device(np.array(each)) for each in ([1, 2, 3], [0, -1, 0], [10, 20, 5]))
    with forced(variant, "scatter"):
        same(dp.scatter(x, indices, updates), np.array([5, 2, 20]))
        same(dp.scatter(x, indices, updates, mode="max"), np.array([10, 2, 20]))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_scatter_loses_no_update_between_the_cores(axis):
    indices, expected = np.random.default_rng(0).integers(3, size=(401, 301)), np.zeros((401, 301), "float32")
    places = list(np.indices(indices.shape))
    places[axis] = indices
    np.add.at(expected, tuple(places), 1)
    ones = dpnp.ones(indices.shape, dtype="float32")
    same(dp.gather_grad(ones, ones, device(indices), axis), expected)


def test_one_index_or_none_has_a_gradient():
    table = dpnp.zeros((2, 3), dtype="float32")
    same(dp.embed_grad(table[0] + 1, device(np.int64(1)), table), np.float32([[0] * 3, [1] * 3]))
    same(dp.embed_grad(table[:0], device(np.zeros(0, "int64")), table), np.zeros((2, 3), "float32"))


@pytest.mark.parametrize("variant", dp.variants("cumsum"))
def test_cumsum(variant):
    long = np.abs(random(3, 100_003))
    with forced(variant, "cumsum"):
        assert_close(dp.cumsum(device(long)), long.astype("f8").cumsum(1))
        assert_close(dp.cumsum(device(X), 0), X.astype("f8").cumsum(0))
        same(dp.cumsum(device(BIG >> 8), 1, reverse=True), (BIG >> 8)[:, ::-1].cumsum(1)[:, ::-1])


def test_dropout_is_seeded_fair_and_blind_to_layout():
    ones = dpnp.ones((8, 16, 32, 32), dtype="float32")
    first, other = (dp.dropout(ones, 0.25, seed=seed).asnumpy() for seed in (1, 2))
    assert set(np.unique(first)) == {0, np.float32(1 / 0.75)}
    dropped = first == 0
    for both in (dropped & (other == 0), dropped & np.roll(dropped, 1), dropped & np.roll(dropped, 1, 1)):
        assert abs(both.mean() - 0.25**2) < 0.003
    same(dp.dropout(dp.reorder(ones, "byxf"), 0.25, seed=1), first)
    same(dp.dropout_grad(ones, ones, 0.25, seed=1), first)
    assert dp.dropout(ones, 0, seed=1).all()
    assert not dp.dropout(ones, 1, seed=1).any()
    with pytest.raises(ValueError, match="p must be from 0 to 1"):
        dp.dropout(ones, 1.5, seed=1)

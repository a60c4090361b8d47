"""`pack(dtype=)`. Products are compared with float64 on the weights that were stored, which `embed` reads back."""

import functools
import gc

import dpnp
import ml_dtypes
import numpy as np
import pytest
import torch

import dpprims as dp
from dpprims.core.operands import count_holders
from dpprims.selector import Capability
from tests.kernels.micro_kernels import OF_AVX2, OF_AVX512, depths_per_word, emulated
from tests.recorded_devices import ARC
from tests.support import assert_close, described_as, device, exact, forced, random

TYPES = ("bfloat16", "int8", "int4")
INT16_ERROR = 2e-4  # of the typical result: ten standard deviations of the error of rounding x to int16


def stored(packed):
    """The float64 values of packed weights."""
    return dp.embed(dpnp.arange(packed.shape[0]), packed).asnumpy().astype("float64")


@functools.cache
def weights(dtype, rows=37, columns=75, group_size=32):
    packed = dp.pack(device(random(rows, columns)), dtype=dtype, group_size=group_size)
    return packed, stored(packed)


def assert_product(got, expected):
    expected = np.asarray(expected.detach() if isinstance(expected, torch.Tensor) else expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.asnumpy(), expected, rtol=0, atol=INT16_ERROR * np.sqrt(np.mean(expected**2)))


def test_bfloat16_rounds_to_nearest():
    np.testing.assert_array_equal(weights("bfloat16")[1], random(37, 75).astype(ml_dtypes.bfloat16).astype("float64"))


def test_int8_is_within_half_a_step_of_its_own_group():
    host = random(37, 96) * np.repeat(np.float32([1e-30, 1, 1e30]), 32)
    host[5, :64] = 0
    step = np.abs(host).reshape(37, 3, 32).max(2).repeat(32, 1) / 127
    assert (np.abs(stored(dp.pack(device(host), dtype="int8")) - host) <= 0.505 * step).all()


def test_int4_errs_less_than_scaling_by_the_largest_weight():
    groups = random(37, 96).reshape(-1, 32)
    step = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    plain = np.rint(groups / step).clip(-8, 7) * step
    ours = weights("int4", 37, 96)[1].reshape(-1, 32)
    assert np.linalg.norm(ours - groups) < np.linalg.norm(plain - groups)


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 16), ("int8", 8.5), ("int4", 4.5)])
def test_only_the_narrow_form_is_kept(dtype, bits):
    original = device(random(48, 96))
    holders = count_holders(original)
    packed = dp.pack(original, dtype=dtype)
    gc.collect()
    assert (packed.shape, packed.dtype, packed.nbytes) == ((48, 96), dtype, 48 * 96 * bits / 8)
    assert count_holders(original) == holders
    for rows in (1, 50):
        assert not dp.explain("fully_connected", device(random(rows, 96)), packed).plan.reorders


@pytest.mark.parametrize("rows", [1, 3, 29])
@pytest.mark.parametrize("dtype", TYPES)
def test_a_layer(dtype, rows):
    (packed, matrix), x, bias = weights(dtype), random(rows, 75), random(37)
    with forced("cpu_tile", "fully_connected"):
        y = dp.fully_connected(device(x, "padded"), packed, device(bias))
    assert_product(y, x @ matrix.T + bias)


@pytest.mark.parametrize("rows", [1, 29])
@pytest.mark.parametrize("dtype", TYPES)
def test_gemm(dtype, rows):
    (packed, matrix), x = weights(dtype), random(rows, 37)
    with forced("cpu_tile", "gemm"):
        assert_close(dp.gemm(device(x, "padded"), packed), x @ matrix)


@pytest.mark.parametrize("variant", ["ref", "gpu_tile", pytest.param("image_c4", marks=pytest.mark.exhaustive)])
def test_variants_that_do_not_know_the_format(variant):
    (packed, matrix), x = weights("int4"), random(5, 75)
    with forced(variant, "fully_connected"):
        assert_close(dp.fully_connected(device(x), packed), x @ matrix.T)


def test_gradients_reach_the_input_and_the_bias_in_a_compiled_function():
    (packed, matrix), hosts = weights("int4"), [random(3, 75), random(37)]

    def loss(params):
        x, bias, frozen = params
        return (dp.fully_connected(x, frozen, bias, activation="tanh") @ frozen).sum()

    x, bias = exact(*hosts)
    (torch.tanh(x @ exact(matrix).T + bias) @ exact(matrix)).sum().backward()
    _, (dx, dbias, dweights) = dp.compile(dp.value_and_grad(loss))([*map(device, hosts), packed])
    assert dweights is None
    for got, leaf in ((dx, x), (dbias, bias)):
        np.testing.assert_allclose(got.asnumpy(), leaf.grad, atol=1e-3 * leaf.grad.abs().max())


def test_a_frozen_graph_fuses_the_epilogue_and_folds_nothing_into_the_codes():
    (packed, matrix), x, scale = weights("int4"), random(1, 75), random(37)
    on_device = device(scale)
    layer = dp.compile(lambda x: dp.activation(dp.fully_connected(x, packed) * on_device, "abs"), freeze=True)
    assert_product(layer(device(x)), abs(x @ matrix.T * scale))
    with dp.profile() as profile:
        layer(device(x))
    assert len(profile.records) == 1


@pytest.mark.parametrize("rows", [3, 29])
def test_each_chunk_of_x_has_its_own_range_and_nan_stays_in_its_row(rows):
    (packed, matrix), x, bias = weights("int8"), random(rows, 75), np.zeros(37, "float32")
    x[0, :32], x[0, 32:] = 0, 1e-25 * x[0, 32:]
    x[1, 40], x[2, 74] = np.nan, np.inf
    y = dp.fully_connected(device(x, "padded"), packed, device(bias))
    assert_product(y[0], x[0] @ matrix.T)
    assert np.isnan(y.asnumpy()[1]).all() and not np.isfinite(y.asnumpy()[2]).any()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda w, p: dp.pack(w, dtype="int2"), ValueError, "dtype must be one of 'bfloat16', 'int8', 'int4'"),
        (lambda w, p: dp.pack(w, dtype="int4", group_size=0), ValueError, "group_size must be at least 1"),
        (lambda w, p: dp.pack(w, dtype="int4", group_size=1.5), TypeError, "group_size must be an integer"),
        (lambda w, p: dp.pack(p, dtype="int8"), TypeError, "weights are int4 already"),
        (lambda w, p: dp.pack(w / 0, dtype="int4"), ValueError, "NaN or infinity cannot be stored as int4"),
        (lambda w, p: dp.pack(dpnp.where(w > 2, np.nan, w), dtype="int4"), ValueError, "NaN or infinity"),
        (lambda w, p: dp.convolution(w, p), TypeError, "convolution: weights was packed with a dtype"),
        (lambda w, p: dp.compile(lambda w: w + p)(w), TypeError, "was packed with a dtype"),
        (lambda w, p: dp.gemm(p, w), TypeError, "gemm: a was packed with a dtype"),
        (lambda w, p: dp.fully_connected(w[:, 1:], p), ValueError, "weights must have 74 inputs"),
        (lambda w, p: dp.embed(dpnp.asarray([37]), p), ValueError, "indices must be from 0 to 36"),
    ],
)
def test_refusals(use, error, message):
    with pytest.raises(error, match=message):
        use(device(random(37, 75)), weights("int4")[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "group_size"),
    [
        ("int4", 1, 1, 32),
        ("int4", 70, 203, 13),
        ("int8", 16, 200, 48),
        ("int8", 300, 1300, 10**6),
        ("bfloat16", 3, 1, 32),
    ],
)
def test_any_shape_and_group_size(dtype, rows, columns, group_size):
    packed, matrix = weights(dtype, rows, columns, group_size)
    assert np.linalg.norm(matrix - random(rows, columns)) < (0.1 if dtype == "int4" else 0.01) * np.linalg.norm(matrix)
    for height in (2, 0, 215):
        x, dy = random(height, columns), random(height, rows, seed=1)
        y, dx = dp.fully_connected(device(x), packed), dp.fully_connected_grad_input(device(dy), packed)
        assert (y.shape, dx.shape) == (dy.shape, x.shape)
        if height:
            assert_product(y, x @ matrix.T)
            assert_close(dx, dy @ matrix)


@pytest.mark.exhaustive
def test_more_axes():
    batched, a = random(3, 20, 40), random(2, 3, 5, 20)
    values = stored(dp.pack(device(batched.reshape(60, 40)), dtype="int8")).reshape(batched.shape)
    assert_close(dp.gemm(device(a), dp.pack(device(batched), dtype="int8")), a @ values)
    maps, x = random(9, 5, 3, 3), random(6, 5, 3, 3)
    values = stored(dp.pack(device(maps.reshape(9, 45)), dtype="int8"))
    y = dp.fully_connected(device(x, "byxf"), dp.pack(device(maps, "reversed"), dtype="int8"))
    assert_product(y, x.reshape(6, 45) @ values.T)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("sets", "lanes"), [(Capability.NONE, 4), (OF_AVX2 | OF_AVX512, 16)])
def test_other_vector_widths(sets, lanes, monkeypatch):
    packed, matrix = weights("int4")
    with described_as(lambda _: emulated(monkeypatch, sets, lanes)):
        for x in (random(1, 75), random(29, 75)):
            assert_product(dp.fully_connected(device(x), packed), x @ matrix.T)
        assert_close(dp.gemm(device(x[:2, :37]), packed), x[:2, :37] @ matrix)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [1, 29])
def test_bfloat16_weights_use_the_bfloat16_instruction_where_it_is_permitted(rows, monkeypatch):
    (packed, matrix), x = weights("bfloat16"), random(rows, 75)
    with described_as(lambda _: emulated(monkeypatch, OF_AVX2 | OF_AVX512, 16)):
        assert depths_per_word(dp.explain("fully_connected", device(x), packed).plan) == {1}
        with dp.precision("bfloat16"):
            assert_close(dp.fully_connected(device(x), packed), x.astype(ml_dtypes.bfloat16).astype("d") @ matrix.T)


@pytest.mark.parametrize("rows", [1, 29])
def test_a_gpu_takes_them(rows):
    (packed, matrix), x = weights("int8"), random(rows, 75)
    with described_as(lambda _: ARC), dp.profile() as profile:
        assert_close(dp.fully_connected(device(x), packed), x @ matrix.T)
        np.testing.assert_array_equal(stored(packed), matrix)
    assert all(record.kernel.startswith("gpu_") for record in profile.records)


def test_a_compiled_layer_takes_any_number_of_rows():
    (packed, matrix), bias = weights("int4"), device(np.zeros(37, "float32"))
    layer = dp.compile(lambda x: dp.fully_connected(x, packed, bias))
    for rows in (4, 3, 29, 7, 500, 3, 1):
        assert_product(layer(device(random(rows, 75))), random(rows, 75) @ matrix.T)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", TYPES)
def test_a_gpu_packs_them_and_takes_gradients(dtype):
    dy = random(29, 37)
    with described_as(lambda _: ARC):
        packed = dp.pack(device(random(37, 75)), dtype=dtype)
        assert_close(dp.fully_connected_grad_input(device(dy), packed), dy @ weights(dtype)[1])


def test_a_training_step_leaves_them_alone():
    (packed, matrix), x, bias = weights("int4"), random(3, 75), device(np.zeros(37, "float32"))
    step = dp.train_step(lambda p, x: (dp.fully_connected(x, *p) ** 2).sum() / 2, [packed, bias], dp.SGD(1))
    step(device(x))
    assert_product(bias, -(x @ matrix.T).sum(0))
    np.testing.assert_array_equal(stored(packed), matrix)

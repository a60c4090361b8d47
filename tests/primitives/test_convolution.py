import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dpprims as dp
from tests.support import assert_close, check_primitive, device, exact, forced, random

FORWARD, INPUT, WEIGHTS = "convolution", "convolution_grad_input", "convolution_grad_weights"


def assert_near(got, expected):
    """Winograd's error is spread over a tile, so it is measured in norm."""
    got, expected = got.asnumpy(), expected.detach().numpy()
    assert got.shape == expected.shape
    assert np.linalg.norm(got - expected) <= {2: 6e-4, 4: 1e-5, 8: 1e-13}[got.itemsize] * np.linalg.norm(expected)


def check(x_shape, weights_shape, form="byxf", dtype="float32", packed=False, padding=0, **options):
    x, weights = random(*x_shape, dtype=dtype), random(*weights_shape, dtype=dtype, seed=1)
    bias = random(weights_shape[0], dtype=dtype)
    leaves, rank = exact(x, weights, bias), len(x_shape) - 2
    pairs = np.broadcast_to(padding, (rank, 2))
    expected = (F.conv1d, F.conv2d)[rank - 1](F.pad(leaves[0], pairs[::-1].ravel().tolist()), *leaves[1:], **options)
    dy, residual = (random(*expected.shape, dtype=dtype, seed=seed) for seed in (2, 3))
    expected.backward(exact(dy))
    x, dy, weights, bias, options = (
        device(x, form),
        device(dy, form),
        device(weights),
        device(bias),
        options | {"padding": padding},
    )
    frozen = dp.pack(weights) if packed else weights
    got = dp.convolution(x, frozen, bias, residual=device(residual, form), activation="relu", **options)
    assert_near(got, (expected + exact(residual)).relu())
    assert_near(dp.convolution_grad_input(dy, frozen, x_shape, **options), leaves[0].grad)
    for got, leaf in zip(dp.convolution_grad_weights(dy, x, weights, bias, **options), leaves[1:], strict=True):
        assert_near(got, leaf.grad)


GENERAL = {"stride": (2, 3), "dilation": (1, 2), "padding": ((2, 0), (1, 3)), "groups": 2}


@pytest.mark.parametrize(
    ("variant", "form", "dtype"),
    [
        ("ref", "reversed", "float64"),
        ("gpu_group", "yxfb", "float16"),
        ("gpu_implicit", "stepped", "float32"),
        ("cpu_direct", "byxf", "float32"),
        ("cpu_direct", "bfyx", "float16"),
        ("cpu_direct", "stepped", "float32"),
    ],
)
def test_every_option_at_once(variant, form, dtype):
    with forced(variant, FORWARD, INPUT, WEIGHTS):
        check((3, 6, 11, 14), (10, 3, 3, 4), form, dtype, **GENERAL)


@pytest.mark.parametrize("variant", ["cpu_winograd_4x4", "cpu_winograd_2x2"])
@pytest.mark.parametrize(("form", "dtype", "packed"), [("byxf", "float32", True), ("bfyx", "float16", False)])
def test_winograd_with_ragged_tiles_and_features(variant, form, dtype, packed):
    with forced(variant, FORWARD, INPUT, *[WEIGHTS] * (variant in dp.variants(WEIGHTS))):
        check((3, 53, 13, 18), (117, 53, 3, 3), form, dtype, packed, padding=1)
        check((5, 106, 31, 26), (114, 53, 3, 3), form, dtype, packed, padding=((0, 3), (2, 0)), groups=2)


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((5, 5), {"padding": 2, "packed": True}),
        ((4, 2), {"padding": ((0, 3), (2, 0)), "groups": 2}),
        ((3, 3), {"padding": ((9, 8), (1, 2)), "dilation": (8, 2), "form": "bfyx"}),
    ],
)
def test_winograd_with_other_windows(window, options):
    with forced("cpu_winograd", FORWARD, INPUT):
        check((2, 18, 7, 17), (18, 18 // options.get("groups", 1), *window), **options)


@pytest.mark.parametrize("size", [4, 5])
def test_winograd_on_the_phases_of_a_stride(size):
    with forced("cpu_winograd", INPUT):
        check((2, 18, 16, 23), (18, 18, size, size), stride=2, padding=1)


@pytest.mark.parametrize("form", ["byxf", "bfyx", "padded"])
def test_pointwise(form):
    with forced("cpu_pointwise", FORWARD, INPUT):
        check((3, 38, 7, 9), (70, 19, 1, 1), form, packed=form == "byxf", groups=2)


@pytest.mark.parametrize(
    ("size", "form", "options"),
    [(3, "byxf", {"padding": 1}), (3, "bfyx", {"padding": 1, "stride": 2}), (5, "byxf", {"dilation": 2})],
)
def test_depthwise(size, form, options):
    with forced("cpu_depthwise", FORWARD, INPUT, WEIGHTS):
        check((2, 37, 14, 21), (37, 1, size, size), form, packed=True, groups=37, **options)


@pytest.mark.parametrize(("width", "form", "stride"), [(2, "bfyx", 2), (4, "byxf", 1), (8, "byxf", 2)])
def test_narrow_groups_share_a_vector(width, form, stride):
    with forced("cpu_depthwise", FORWARD, INPUT):
        check((2, 9 * width, 9, 19), (9 * width, width, 3, 3), form, groups=9, padding=1, stride=stride)


def test_a_nan_stays_in_its_group():
    x = random(1, 16, 6, 6)
    x[0, 5] = np.nan
    y = dp.convolution(device(x, "byxf"), device(random(16, 4, 3, 3)), groups=4, padding=1).asnumpy()
    assert np.isnan(y).any(axis=(0, 2, 3)).tolist() == [False] * 4 + [True] * 4 + [False] * 8


@pytest.mark.parametrize(
    ("x_shape", "weights_shape", "options"),
    [
        ((2, 3, 61, 67), (64, 3, 7, 7), {"stride": 2, "padding": 3, "packed": True}),
        ((2, 150, 9, 9), (70, 150, 3, 3), {"stride": 2, "padding": 1, "packed": True}),
        ((2, 20, 9, 8), (30, 20, 1, 1), {"stride": 2}),
        ((3, 5, 40), (7, 5, 4), {"stride": 3, "padding": (1, 2), "form": None}),
    ],
)
def test_default_choices(x_shape, weights_shape, options):
    check(x_shape, weights_shape, **options)


@settings(max_examples=10)
@given(st.data())
def test_small_integers_give_exact_results(data):
    batch, groups, inputs, outputs, *sizes = (data.draw(st.integers(1, most)) for most in (2, 2, 5, 5, 9, 9, 3, 3))
    options = {
        name: data.draw(st.integers(least, least + 2))
        for name, least in (("stride", 1), ("padding", 0), ("dilation", 1))
    }
    assume(
        all(n + 2 * options["padding"] > (k - 1) * options["dilation"] for n, k in zip(sizes, sizes[2:], strict=False))
    )
    x, weights = (
        np.rint(2 * random(batch, groups * inputs, *sizes[:2])),
        np.rint(2 * random(groups * outputs, inputs, *sizes[2:])),
    )
    y = F.conv2d(*(leaves := exact(x, weights)), groups=groups, **options)
    y.backward(y.detach())
    with dp.force_kernel(FORWARD, "cpu_direct"), dp.force_kernel(INPUT, "cpu_direct"):
        got = dp.convolution(device(x, "byxf"), device(weights), groups=groups, **options)
        dx = dp.convolution_grad_input(got, device(weights), x.shape, groups=groups, **options)
    np.testing.assert_array_equal(got.asnumpy(), y.detach().numpy())
    np.testing.assert_array_equal(dx.asnumpy(), leaves[0].grad.numpy())


@pytest.mark.parametrize("variant", ["cpu_winograd_4x4", "cpu_winograd_2x2", "cpu_direct"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_never_gives_a_finite_wrong_output(variant, special):
    x, weights = random(2, 53, 13, 18), random(117, 53, 3, 3)
    x[0, 3, 5, 6] = x[1, 52, 0, 0] = special
    with forced(variant, FORWARD):
        got = dp.convolution(device(x, "byxf"), device(weights), padding=1, activation="relu").asnumpy()
    expected = F.conv2d(*exact(x, weights), padding=1).relu().detach().numpy()
    finite = np.isfinite(got)
    assert finite.mean() > 0.7
    np.testing.assert_allclose(got[finite], expected[finite], atol=2e-3)


@pytest.mark.parametrize("variant", ["ref", "cpu_direct"])
def test_deconvolution(variant):
    options = {"stride": (2, 3), "padding": 1, "output_padding": (1, 0), "dilation": (2, 1), "groups": 2}
    hosts = random(2, 6, 5, 7), random(6, 4, 3, 2), random(8)
    with forced(variant, "deconvolution", "deconvolution_grad"):
        check_primitive(
            "deconvolution",
            lambda *a: F.conv_transpose2d(*a, **options).tanh(),
            hosts,
            terms=1024,
            activation="tanh",
            **options,
        )


@pytest.mark.parametrize("variant", ["cpu_winograd_4x4", "cpu_direct"])
def test_fused_update_follows_pytorch(variant):
    hosts = random(70, 5, 3, 3), random(70)
    leaves, parameters = exact(*hosts), [device(each) for each in hosts]
    theirs, ours = torch.optim.SGD(leaves, 0.01, 0.9), dp.SGD(0.01, 0.9)
    for step in range(2):
        x, dy = random(2, 5, 9, 9, seed=step), random(2, 70, 7, 7, seed=step)
        theirs.zero_grad()
        F.conv2d(exact(x), *leaves).backward(exact(dy))
        theirs.step()
        with forced(variant, WEIGHTS):
            dp.convolution_grad_weights(device(dy, "byxf"), device(x, "byxf"), *parameters, optimizer=ours)
    for parameter, leaf in zip(parameters, leaves, strict=True):
        assert_near(parameter, leaf)


def test_a_weights_gradient_over_a_million_pixels_does_not_drift():
    x, dy = abs(random(16, 2, 256, 256)), np.full((16, 4, 256, 256), 0.1, "float32")
    dweights, _ = dp.convolution_grad_weights(device(dy, "byxf"), device(x, "byxf"), device(random(4, 2, 1, 1)))
    assert_near(dweights, torch.einsum("boyx,biyx->oi", *exact(dy, x))[:, :, None, None])


def test_winograd_on_images_larger_than_the_caches():
    x, weights = random(3, 16, 470, 450), random(8, 16, 3, 3)
    with forced("cpu_winograd_4x4", FORWARD):
        assert_near(dp.convolution(device(x, "byxf"), device(weights)), F.conv2d(*exact(x, weights)))


def test_an_empty_batch():
    x, weights = dpnp.empty((0, 3, 5, 5), dtype="float32"), device(random(4, 3, 3, 3))
    y = dp.convolution(x, weights)
    assert y.shape == (0, 4, 3, 3)
    assert_close(dp.convolution_grad_weights(y, x, weights)[0], np.zeros((4, 3, 3, 3)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": 2}, ValueError, "convolution: x must have 4 axes and 6 features"),
        ({"groups": 3}, ValueError, "groups must be a divisor"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"stride": (1, 1, 1)}, ValueError, "one for each of 2 spatial axes"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"padding": "same"}, TypeError, "padding must be made of integers"),
        ({"dilation": 3}, ValueError, "is larger than x"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        dp.convolution(device(random(1, 3, 5, 5)), device(random(4, 3, 3, 3)), **options)

"""An output of a Winograd convolution depends only on its own window.

No NaN or infinity outside the window reaches it, a window of zeros gives exactly the bias, and the error is at most
1e-4 of the window's largest magnitude times the sum of the absolute weights. In int16, which the precision bfloat16
permits, that factor is `IN_INT16`.
"""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from dpprims.kernels.matmul.narrow import int16_for_floats
from dpprims.runtime.streams import stream_on
from tests.support import device, forced, random

IN_INT16 = 2**-9 * 19**0.5
SHAPE = (2, 19, 14, 17)
OUTLIERS = (np.nan, np.inf, -np.inf, np.finfo("float32").min, 1e30, 1e6, 1e3, 100, 20)


def images():
    generator = np.random.default_rng(0)
    for outlier in OUTLIERS:
        for features in (slice(None), slice(18, None)):
            for pixels in ([(0, 0)], [(13, 5)], [(6, 16)], generator.integers((14, 17), size=(3, 2))):
                x = random(*SHAPE)
                for row, column in pixels:
                    x[1, features, row, column] = outlier
                yield x
    spots = (generator.random((2, 1, 14, 17)) < 0.04).astype("float32")
    yield np.broadcast_to(spots, SHAPE)
    yield random(*SHAPE) * (generator.random(SHAPE) < 0.004)
    yield random(*SHAPE) * np.float32(10) ** generator.integers(-12, 12, spots.shape).astype("float32")
    for ratio in (7, 15.9, 31.9, 63.9):  # small windows in a large surround, on both sides of the threshold
        holes = F.max_pool2d(torch.tensor(spots), 3, 1, 1).numpy()
        yield (generator.uniform(0.9, 1, SHAPE) * np.sign(random(*SHAPE)) * np.where(holes, 1, ratio)).astype("float32")


def filters(shape):
    single = np.zeros(shape, "float32")
    for output in range(shape[0]):
        single[output].flat[output * 7 % single[0].size] = 1.1
    return random(*shape), np.ones(shape, "float32"), single


def check(got, convolve, x, weights, window_maximum, bias=0, factor=1e-4):
    exact, finite = (
        torch.tensor(np.ascontiguousarray(each), dtype=torch.float64)
        for each in (x, np.nan_to_num(x, posinf=0, neginf=0))
    )
    weights = torch.tensor(weights, dtype=torch.float64)
    expected, got = convolve(finite, weights).numpy(), got.asnumpy()
    reached = convolve((~exact.isfinite()).double(), torch.ones_like(weights)).numpy() > 0
    assert not np.isfinite(got[reached]).any()
    bound = factor * window_maximum(finite.abs(), weights.abs()).numpy()
    fits = ~reached & (bound < 1e34)  # or else float32 itself may overflow
    error = np.abs(got - (expected + bias))
    assert (error <= bound + np.where(bound > 0, 1e-7 * np.abs(bias), 0))[fits].all()


def largest_in_window(convolve, x, weights):
    """Times the sum of each filter. `convolve` with one tap at a time shows what lies under that tap."""
    size = weights.shape[2:]
    taps = torch.eye(size.numel(), dtype=x.dtype).reshape(-1, 1, 1, *size)
    return torch.stack([convolve(x.amax(1, keepdim=True), tap) for tap in taps]).amax(0)


@pytest.mark.parametrize(
    ("variant", "window", "options", "packed"),
    [
        ("cpu_winograd_4x4", (3, 3), {"padding": 1}, True),
        ("cpu_winograd_2x2", (3, 3), {"padding": 3}, False),
        *(
            pytest.param("cpu_winograd", *case, marks=pytest.mark.exhaustive)
            for case in [
                ((2, 2), {}, False),
                ((4, 4), {"padding": 2}, True),
                ((5, 5), {"padding": 2}, False),
                ((1, 5), {}, True),
                ((3, 2), {"dilation": 2, "padding": 1}, False),
            ]
        ),
    ],
)
def test_forward(variant, window, options, packed):
    convolve, bias = functools.partial(F.conv2d, **options), random(21)

    def bound(x, weights):
        return largest_in_window(convolve, x, weights) * weights.sum((1, 2, 3))[:, None, None]

    for weights in filters((21, 19, *window)):
        ours = dp.pack(device(weights)) if packed else device(weights)
        for x in images():
            with forced(variant, "convolution"):
                got = dp.convolution(device(x, "byxf"), ours, device(bias), **options)
            check(got, convolve, x, weights, bound, bias[:, None, None])


@pytest.mark.parametrize(
    ("variant", "size"), [("cpu_winograd_4x4", 3), pytest.param("cpu_winograd", 5, marks=pytest.mark.exhaustive)]
)
def test_forward_in_int16(variant, size):
    convolve, errors = functools.partial(F.conv2d, padding=1), []

    def bound(x, weights):
        return largest_in_window(convolve, x, weights) * weights.sum((1, 2, 3))[:, None, None]

    for weights in filters((96, 19, size, size)):
        ours = dp.pack(device(weights))
        for x in (*(random(*SHAPE) * np.float32(scale) for scale in (1, 1e-25, 1e-13, 1e13, 1e25)), *images()):
            with forced(variant, "convolution"), dp.precision("bfloat16"):
                got = dp.convolution(device(x, "byxf"), ours, padding=1)
            check(got, convolve, x, weights, bound, factor=IN_INT16)
            if not errors:
                expected = convolve(torch.tensor(x), torch.tensor(weights)).numpy()
                errors.append(np.linalg.norm(got.asnumpy() - expected) / np.linalg.norm(expected))
    assert errors[0] < 1e-3  # less than half of bfloat16's
    assert errors[0] > 1e-5 or not int16_for_floats(stream_on(None).device)


@pytest.mark.parametrize(
    ("variant", "size", "stride"),
    [("cpu_winograd_4x4", 3, 1), pytest.param("cpu_winograd", 4, 2, marks=pytest.mark.exhaustive)],
)
def test_transposed(variant, size, stride):
    convolve, weights = functools.partial(F.conv_transpose2d, stride=stride, padding=1), random(19, 21, size, size)

    def bound(x, weights):
        return largest_in_window(convolve, x, weights) * weights.sum((0, 2, 3))[:, None, None]

    for x in images():
        with forced(variant, "deconvolution"):
            got = dp.deconvolution(device(x, "byxf"), device(weights), stride=stride, padding=1)
        check(got, convolve, x, weights, bound)


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_weights_gradient(padding):
    dy, shape = random(2, 21, 12 + 2 * padding, 15 + 2 * padding), (21, 19, 3, 3)

    def convolve(x, dy):
        return torch.nn.grad.conv2d_weight(x, shape, dy, padding=padding)

    def bound(x, dy):
        under_taps = F.unfold(x, dy.shape[2:], padding=padding).amax((0, 1)).reshape(3, 3)
        return under_taps * dy.sum((0, 2, 3))[:, None, None, None].expand(shape)

    corner = np.zeros(SHAPE, "float32")
    corner[0, :, 0, 0] = 1
    for x in (*images(), corner):
        with forced("cpu_winograd_4x4", "convolution_grad_weights"):
            got, _ = dp.convolution_grad_weights(
                device(dy, "byxf"), device(x, "byxf"), device(random(*shape)), padding=padding
            )
        check(got, convolve, x, dy, bound)

"""One compiled graph serves many sizes, and gives what a fresh trace would."""

import gc
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from dpprims.graph import cache
from tests.support import assert_close, device, exact, forced, random

W = random(24, 16)


def graphs(compiled):
    return sum(map(len, compiled._graphs._entries.values()))


def test_new_sizes_need_no_new_graph_or_kernel(caplog):
    weights, table = device(W), device(random(64, 16))

    def layer(x):
        batch, length, _ = x.shape
        y = dp.fully_connected((x + table[:length]).reshape(batch * length, -1), weights).reshape(batch, length, -1)
        return dp.softmax(y, 1) * (length**-0.5), length - 1

    compiled = dp.compile(layer)
    for number, (batch, length) in enumerate([(2, 5), (3, 9), (4, 64), (7, 16), (24, 24), (2, 33), (3, 9)]):
        caplog.set_level(logging.INFO if number > 1 else logging.WARNING, "dpprims")
        x = random(batch, length, 16)
        y, last = compiled(device(x))
        assert_close(y, ((exact(x) + exact(random(64, 16))[:length]) @ exact(W).T).softmax(1) / length**0.5, terms=4096)
        assert (type(last), last) == (int, length - 1)
        assert compiled.explain(device(x)).layers[-1].result == f"float32[{batch}, {length}, 24]"
    assert graphs(compiled) == 2
    assert not caplog.records
    with pytest.raises(ValueError, match=r"\(2, 65, 16\), \(64, 16\) do not broadcast"):
        compiled(device(random(2, 65, 16)))


def test_a_function_that_branches_on_a_size_gets_a_graph_for_each_side():
    compiled = dp.compile(lambda x: x * 2 if x.shape[0] % 2 else x * 3)
    for size in [*range(2, 30), 1, 0]:
        assert_close(compiled(device(random(size))), random(size) * (2 if size % 2 else 3))
    assert graphs(compiled) == 5  # the first call's, odd, even, 1 and 0


@pytest.mark.parametrize(
    "factor",
    [
        lambda n: sum(range(n)),
        lambda n: {3: 10, 6: 20}.get(n, 1),
        lambda n: len(str(10**n)),
        lambda n: float(np.float32(0.1) * n),
        lambda n: 2 if isinstance(n, int) else 0,
        lambda n: int.bit_length(n),
        lambda n: max(n, 5) / n,
    ],
)
def test_python_sees_sizes_as_integers(factor):
    compiled = dp.compile(lambda x: x * (factor(x.shape[0]) * 1.0))
    for size in (2, 4, 3, 5, 6, 7, 4):
        assert_close(compiled(device(random(size))), random(size) * factor(size))


def test_integer_arguments_and_strides_are_sizes_too():
    def record(history, x, position):
        history[position] = x.sum(0)
        return history[: position + 1].mean(0)

    compiled, history, expected = dp.compile(record), dpnp.zeros((12, 3), dtype="float32"), np.zeros((12, 3))
    for position in range(11):
        x = random(3, position + 4)
        expected[position] = x[:, :-1].sum(1)
        assert_close(compiled(history, device(x)[:, :-1].T, position), expected[: position + 1].mean(0))
    assert graphs(compiled) <= 3
    with pytest.raises(IndexError, match="index 12 is out of range"):
        compiled(history, device(x)[:, :-1].T, 12)


def test_a_size_inside_an_activation_or_a_returned_object_never_goes_stale():
    constant = device(W)
    in_activation = dp.compile(lambda x: dp.activation(constant, lambda w: w / x.shape[0]) + x.sum(), freeze=True)
    in_object = dp.compile(lambda x: (x + 1, slice(x.shape[0])))
    for size in (2, 3, 4, 5):
        assert_close(in_activation(device(random(size))), W / size + random(size).sum())
        assert in_object(device(random(size)))[1] == slice(size)


def test_new_arrays_take_symbolic_sizes():
    def shifted(x):
        total = dpnp.ones(x.shape, dtype="float32")
        total += x * dpnp.arange(1, 2 * x.shape[0], 2, dtype="float32")
        return total

    compiled = dp.compile(shifted)
    for size in (3, 4, 9, 9, 2):
        assert_close(compiled(device(random(size))), 1 + random(size) * np.arange(1, 2 * size, 2))
    assert graphs(compiled) == 2


def test_an_index_is_checked_against_the_size_of_its_own_call():
    compiled = dp.compile(dp.embed)
    for rows in (9, 8, 5):
        assert_close(compiled(device(np.array([4, 0])), device(random(rows, 3))), random(rows, 3)[[4, 0]])
    with pytest.raises(ValueError, match="from 0 to 3, got 4"):
        compiled(device(np.array([4, 0])), device(random(4, 3)))


KERNEL, BIAS = random(16, 16, 3, 3) / 12, random(16)
# Each has a plan that depends on the sizes: ours, PyTorch's, and the shapes to run them at.
LAYERS = {
    "short rows": (lambda x, w, b: x * b, lambda x, w, b: x * b, [(n, 16) for n in (5000, 8192, 4099, 700, 30001)]),
    "split sum": (
        lambda x, w, b: x.sum(0),
        lambda x, w, b: x.sum(0),
        [(n, 16) for n in (5000, 8192, 4099, 700, 30001)],
    ),
    "product": (
        lambda x, w, b: x.T @ x,
        lambda x, w, b: x.T @ x,
        [(300, 40), (513, 70), (31, 33), (1100, 17), (256, 129)],
    ),
    "convolution": (
        lambda x, w, b: dp.pooling(dp.convolution(x, w, b, padding=1), "max", 3, stride=2, padding=1),
        lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, padding=1), 3, 2, 1),
        [(2, 16, 20, 20), (3, 16, 24, 24), (2, 16, 9, 31), (5, 16, 33, 12), (4, 16, 16, 16)],
    ),
    "strided convolution": (
        lambda x, w, b: dp.deconvolution(dp.convolution(x, w, b, stride=2, padding=1), w, stride=2),
        lambda x, w, b: F.conv_transpose2d(F.conv2d(x, w, b, 2, 1), w, stride=2),
        [(2, 16, 20, 20), (3, 16, 24, 24), (2, 16, 9, 31), (5, 16, 33, 12), (4, 16, 16, 16)],
    ),
    "depthwise": (
        lambda x, w, b: dp.convolution(x, w[:, :1], b, padding=1, groups=16),
        lambda x, w, b: F.conv2d(x, w[:, :1], b, padding=1, groups=16),
        [(2, 16, 20, 20), (3, 16, 40, 40), (2, 16, 9, 31), (2, 16, 3, 5)],
    ),
    "attention": (
        lambda x, w, b: dp.attention(x, x, x, causal=True),
        lambda x, w, b: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        [(2, 2, 40, 16), (3, 2, 50, 16), (2, 2, 5, 16), (4, 2, 130, 16), (2, 2, 24, 16)],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_at_sizes_that_they_were_not_planned_for(name):
    ours, theirs, shapes = LAYERS[name]
    compiled = dp.compile(ours)
    compiled.explain(device(random(*shapes[0])), device(KERNEL), device(BIAS))
    for x in (random(*shape) for shape in shapes[1:]):
        assert_close(compiled(*map(device, (x, KERNEL, BIAS))), theirs(*exact(x, KERNEL, BIAS)), terms=1 << 14)
    assert graphs(compiled) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_at_sizes_that_they_were_not_planned_for(name):
    ours, theirs, shapes = LAYERS[name]
    compiled = dp.compile(dp.value_and_grad(lambda arrays: (ours(*arrays) ** 2).mean()))
    for x in (random(*shape) for shape in shapes):
        tensors = exact(x, KERNEL, BIAS)
        expected = torch.autograd.grad((theirs(*tensors) ** 2).mean(), tensors, materialize_grads=True)
        for got, wanted in zip(compiled(list(map(device, (x, KERNEL, BIAS))))[1], expected, strict=True):
            assert_close(got, wanted, terms=1 << 16)
    assert graphs(compiled) <= 3


def test_kernels_that_the_driver_launches_take_new_sizes():
    compiled = dp.compile(lambda x: dp.softmax(x))
    for variant in ("ref", "gpu_group"):
        with forced(variant, "softmax"):
            for shape in ((3, 70), (4, 90), (300, 65), (2, 200)):
                assert_close(compiled(device(random(*shape))), exact(random(*shape)).softmax(-1))
    assert graphs(compiled) < 8


def test_a_training_step_follows_pytorch_on_changing_batches():
    weights, reference = device(W), exact(W)
    step = dp.train_step(lambda w, x, labels: dp.softmax_loss(dp.fully_connected(x, w), labels), weights, dp.Adam(0.01))
    optimizer = torch.optim.Adam([reference], 0.01)
    for batch in (40, 50, 7, 64, 33, 40):
        x, labels = random(batch, 16), np.arange(batch) % 24
        optimizer.zero_grad()
        (loss := F.cross_entropy(exact(x) @ reference.T, torch.tensor(labels))).backward()
        optimizer.step()
        assert_close(step(device(x), device(labels)), loss)
    assert_close(weights, reference)
    assert graphs(step._whole_step) == 2


def test_threads_run_one_graph_at_different_sizes():
    compiled, sizes = dp.compile(lambda x: dp.softmax(x * 2) + 1), [2 + 37 * n % 500 for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for size, y in zip(sizes, pool.map(lambda size: compiled(device(random(size, 8))), sizes), strict=True):
            assert_close(y, (2 * exact(random(size, 8))).softmax(-1) + 1)


def test_the_least_recently_used_graph_is_dropped(monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 3)
    compiled = dp.compile(lambda x: x * len(range(x.shape[0])))
    for size in (2, 3, 4, 2, 5):
        compiled(device(random(size)))
    (entries,) = compiled._graphs._entries.values()
    assert [entry.template.sizes for entry in entries] == [(2,), (4,), (5,)]


def test_memory_stays_level_over_ten_thousand_shapes():
    compiled, data = dp.compile(lambda x: dp.softmax(x * 2) + 1), dpnp.zeros(110 * 110, dtype="float32")

    def used_after(rows):
        for shape in ((height, width) for height in rows for width in range(110, 10, -1)):
            compiled(data[: shape[0] * shape[1]].reshape(shape))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    used_after(range(110, 30, -1))
    tracemalloc.start()
    try:
        assert -used_after(range(30, 18, -1)) + used_after(range(18, 10, -1)) < 1 << 19
    finally:
        tracemalloc.stop()
    assert graphs(compiled) <= 3

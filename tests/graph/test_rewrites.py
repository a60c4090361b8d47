"""No rewrite changes a result or a gradient beyond rounding, on the inputs where a careless one would."""

import math
import sys

import numpy as np
import pytest
import torch

import dpprims as dp
from dpprims.graph.constants import ConstantPool
from dpprims.graph.passes import optimise
from dpprims.graph.tracer import Tracer
from dpprims.training.backward import backward
from tests.support import assert_close, device, exact, forced, random

LOWEST = float(np.finfo("float32").min)


def primitives_of(compiled, *arrays):
    return [layer.primitive for layer in compiled.explain(*arrays).layers]


def assert_frozen_matches_plain(function, *hosts):
    """Returns the primitives that remain."""
    arrays, frozen = [device(np.asarray(each, "float32")) for each in hosts], dp.compile(function, freeze=True)
    got, expected = frozen(*arrays), function(*arrays)
    assert got.dtype == expected.dtype
    assert_close(got, expected.asnumpy())
    return primitives_of(frozen, *arrays)


def masked_attention(library, masking, fill, guarded, q, k, v, mask):
    scores = q @ k.mT * 0.5
    logits = {
        "keep": lambda: library.where(mask, scores, fill),
        "drop": lambda: library.where(~mask, fill, scores),
        "add": lambda: scores + library.where(mask, 0.0, fill),
    }[masking]()
    weights = library.softmax(logits, -1)
    return (library.where(weights != weights, 0.0, weights) if guarded else weights) @ v


@pytest.mark.parametrize("variant", ["cpu_fused", "cpu_decode", pytest.param("gpu_tile", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
@pytest.mark.parametrize("masking", ["keep", "drop", pytest.param("add", marks=pytest.mark.exhaustive)])
def test_recognised_attention_keeps_masked_rows_and_nan(masking, fill, guarded, variant):
    hosts = [random(2, 2, 3, 4, seed=seed) for seed in range(3)]
    hosts[1][1, 0, 2] = math.nan  # a key that is masked
    hosts[0][1, 1, 1] = math.nan  # a query that is not
    mask = np.array([[False, False, False], [True, False, False], [True, True, False]])
    leaves = exact(*hosts)
    expected = masked_attention(torch, masking, fill, guarded, *leaves, torch.tensor(mask))
    (expected * expected).sum().backward()

    def loss(arrays, mask):
        y = masked_attention(dp, masking, fill, guarded, *arrays, mask)
        return (y * y).sum(), y

    with forced(variant, *(name for name in ("attention", "attention_grad") if variant in dp.variants(name))):
        (_, y), gradients = dp.value_and_grad(loss, has_aux=True)(list(map(device, hosts)), device(mask))
    assert_close(y, expected)
    for got, leaf in zip(gradients, leaves, strict=True):
        assert_close(got, leaf.grad, terms=1024)


def test_a_masked_nan_key_does_not_reach_the_result():
    keep = device([True, False])

    def function(q, k, v):
        return dp.softmax(dp.where(keep, q @ k, -math.inf)) @ v

    assert assert_frozen_matches_plain(function, [[[1]]], [[[1, math.nan]]], [[[10], [20]]]) == ["attention"]


@pytest.mark.parametrize("mode", ["mul", "div"])
@pytest.mark.parametrize("factor", [0, math.inf, math.nan, 3e38, 1e-38])
def test_extreme_factors_are_not_folded_into_weights(mode, factor):
    weights, factors = device(np.float32([[4, -4], [1, 1]])), device(np.float32([factor, 2]))
    inputs = [[3, 1], [1, 1]]
    assert_frozen_matches_plain(lambda x: dp.eltwise(mode, dp.fully_connected(x, weights), factors), inputs)
    assert_frozen_matches_plain(lambda x: dp.eltwise(mode, dp.fully_connected(x, weights), float(factor)), inputs)


@pytest.mark.exhaustive
def test_a_batch_norm_without_variance_and_huge_weights_are_not_folded():
    weights, zeros = device(np.float32([[1, -1], [1, 1]])), device(np.zeros(2, "float32"))
    assert_frozen_matches_plain(lambda x: dp.batch_norm(dp.fully_connected(x, weights), zeros, zeros, eps=0), [[3, 1]])
    huge = device(np.float32([[1e37, -1e37], [1, 1]]))
    assert_frozen_matches_plain(lambda x: dp.eltwise("mul", dp.fully_connected(x, huge), 1e3), [[3e-10, 1e-10]])


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "float64"])
@pytest.mark.exhaustive
def test_constants_of_other_types_after_a_layer(dtype):
    weights, shift = device(random(2, 2)), device(np.array([1, 3], dtype))
    assert_frozen_matches_plain(lambda x: dp.eltwise("add", dp.fully_connected(x, weights), shift), [[3, 1]])


@pytest.mark.exhaustive
def test_factors_that_prevent_an_overflow_stay_in_place():
    def function(q, k, v):
        return dp.softmax(dp.gemm(dp.eltwise("mul", q, 1e-30), k)) @ v

    assert_frozen_matches_plain(function, [[[1e30]]], [[[1e10, 2e10]]], [[[10], [20]]])


@pytest.mark.exhaustive
def test_log_softmax_is_recognised_only_where_exp_cannot_overflow():
    def naive(x):
        total = dp.reduce(dp.activation(x, "exp"), "sum", -1, keepdims=True)
        return dp.eltwise("sub", x, dp.activation(total, "log"))

    def shifted(x):
        return naive(dp.eltwise("sub", x, dp.reduce(x, "max", -1, keepdims=True)))

    rows = [[100, 1], [-200, -300], [1, 2], [-math.inf, 0], [-math.inf, -math.inf], [math.inf, 0]]
    assert "log_softmax" not in assert_frozen_matches_plain(naive, rows)
    assert assert_frozen_matches_plain(shifted, rows) == ["log_softmax"]


@pytest.mark.exhaustive
def test_recognised_layer_norm_overflows_as_its_pieces_do():
    def function(x):
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / dp.activation((centred * centred).mean(axis=-1, keepdims=True) + 1e-5, "sqrt")

    rows = [[1e30, 1, 2], [1, 2, -1e30], [1, math.inf, 2], [1, 1, 1], [1, 2, 4]]
    assert assert_frozen_matches_plain(function, rows) == ["layer_norm"]


@pytest.mark.exhaustive
def test_float16_overflows_as_in_plain_calls():
    x = device(np.float16([[[300, -300], [1, 2]]]))
    weights = device(np.float16([[300, 0], [0, 1]]))

    def function(x):
        centred = x - dp.reduce(x, "mean", -1, keepdims=True)
        variance = dp.reduce(centred * centred, "mean", -1, keepdims=True)
        normalised = centred / dp.activation(variance + 1e-3, "sqrt")
        return normalised, dp.softmax(dp.gemm(x, x.mT) * 0.01) @ x, dp.fully_connected(x[0], weights) * 0.01

    frozen = dp.compile(function, freeze=True)
    for got, expected in zip(frozen(x), function(x), strict=True):
        assert_close(got, expected.asnumpy())
    assert "attention" in primitives_of(frozen, x)


def test_a_value_that_was_rewritten_for_the_gradient_keeps_its_views():
    def loss(x):
        square = x**2
        return square.sum(), (square, square[1:])

    def function(x):
        (_, (square, tail)), _ = dp.value_and_grad(loss, has_aux=True)(x)
        dp.eltwise("add", square, 1.0, out=square)
        return tail

    assert dp.compile(function)(device(np.float32([1, 2, 3]))).asnumpy().tolist() == [5, 10]


def test_gradients_pass_through_writes_in_place():
    def loss(x, scratch):
        y = dp.activation(x, "exp")
        tail = y[1:]  # a view that is made before the writes and read after them
        dp.eltwise("mul", y, y, out=y)  # the gradient needs the contents that this overwrites
        dp.eltwise("mul", x[:1], 3, out=y[2:])
        dp.eltwise("add", dp.reorder(tail, out=scratch), 1, out=scratch)
        return scratch.sum()

    for function in (dp.value_and_grad(loss), dp.compile(dp.value_and_grad(loss))):
        _, gradient = function(device(np.float32([0, 1, 2])), device(np.zeros(2, "float32")))
        assert_close(gradient, [3, 2 * math.e**2, 0])


def test_the_weights_gradient_comes_last_so_that_an_update_can_fuse_into_it():
    tracer = Tracer("test")
    x, weights = (tracer.argument(device(random(4, 4, seed=seed))) for seed in range(2))
    with tracer.active():
        backward(tracer, dp.fully_connected(x, weights).sum(), [x, weights])
    assert tracer.graph.nodes[-1].op.name == "fully_connected_grad_weights"


def many_slices(x, count):
    return dp.concatenate([x[row : row + 1] for row in range(count)])


def nested_concatenations(x, count):
    y = x[:1]
    for row in range(1, count):
        y = dp.concatenate([y, x[row : row + 1] * 2])
    return y


def many_gradients(x, count):
    for _ in range(count // 4):
        x = dp.value_and_grad(lambda x: (x**2).sum())(x)[1]
    return x


def calls_to_differentiate_and_optimise(function, count):
    """Counts function calls, which unlike seconds do not depend on the machine's load."""
    tracer, calls = Tracer("test"), 0

    def on_event(frame, event, argument):
        nonlocal calls
        calls += 1

    x = tracer.argument(device(random(count, 2)))
    sys.setprofile(on_event)
    try:
        with tracer.active():
            y = function(x, count)
            tracer.graph.outputs = [y] if function is many_gradients else backward(tracer, y.sum(), [x])
        optimise(tracer, ConstantPool())
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("function", [many_slices, nested_concatenations, many_gradients])
def test_the_passes_take_time_in_proportion_to_the_graph(function):
    small, large = (calls_to_differentiate_and_optimise(function, count) for count in (100, 400))
    assert large < 4.4 * small

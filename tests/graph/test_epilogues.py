"""Every kind of epilogue operand on every elementwise, reduction, attention and scatter variant."""

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import assert_close, device, exact, forced, random

SHAPE = (2, 6, 9, 20)  # the rows end in a partial vector
X, TABLE = random(*SHAPE), random(1, 1, 1, 2)
KEYS, VALUES = random(2, 6, 7, 20, seed=1), random(2, 6, 7, 20, seed=2)
PLACES = np.random.default_rng(0).integers(20, size=(2, 6, 9, 5))
UPDATES, ROWS = random(*PLACES.shape), np.random.default_rng(0).integers(108, size=30)
IMAGE = random(1, 8, 18, 40)


class Host:
    """The calls that `epilogue` makes, in NumPy."""

    where = staticmethod(np.where)

    @staticmethod
    def dropout(x, p, seed):
        return x * dp.dropout(dpnp.ones(x.shape, dtype="float32"), p, seed=seed).asnumpy()

    @staticmethod
    def gather(x, indices):
        return np.take_along_axis(x, indices, -1)


def operands_for(shape):
    integers = np.random.default_rng(1).integers
    return {
        "full": random(*shape, seed=3),
        "per_feature": random(shape[1], 1, 1),
        "per_row": random(*shape[:3], 1, seed=4),
        "scalar": random(),
        "half": random(*shape, dtype="float16", seed=5),
        "mask": integers(4, size=shape) > 0,
        "integers": integers(-3, 3, shape[-1:], dtype="int32"),
        "transposed": random(*shape[:1:-1], seed=6),
    }


def epilogue(lib, y, operands, table, without):
    """Three results of different types. `without` names the kinds of operand that a variant refuses."""
    y = (y + operands["full"]) * operands["per_feature"] + operands["per_row"] - operands["scalar"]
    y = y * 0.75 + operands["half"] + operands["transposed"].T
    if "integers" in without:
        return y, y * y
    y = lib.dropout(lib.where(operands["mask"], y, 0.5) + operands["integers"], 0.25, seed=1)
    signs = (y > 0.125).astype("int32")
    return (y if "gather" in without else y + lib.gather(table, signs)), signs, y.astype("float16")


def check(primitive, variant, ours, theirs, hosts, without=()):
    """Compare the values, check that the epilogue joined the variant's step, and return that step."""
    plain = theirs(*(torch.tensor(h.astype("f8") if h.dtype.kind == "f" else h) for h in hosts)).numpy()
    operands = operands_for(plain.shape)
    on_device = {name: device(host, "padded" if name == "full" else None) for name, host in operands.items()}
    function = dp.compile(lambda arrays, more, table: epilogue(dp, ours(*arrays), more, table, without))
    arguments = [device(host) for host in hosts], on_device, device(TABLE)
    with dp.force_kernel(primitive, variant):
        results, layers = function(*arguments), function.explain(*arguments).layers
    for got, expected in zip(results, epilogue(Host, plain, operands, TABLE, without), strict=True):
        if got.dtype.kind == "f":
            assert_close(got, expected)
        else:
            np.testing.assert_array_equal(got.asnumpy(), expected)
    (layer,) = (each for each in layers if each.primitive != "check_range")
    assert layer.kernel == variant
    return layer


def exhaustive(*variants):
    return [pytest.param(variant, marks=pytest.mark.exhaustive) for variant in variants]


@pytest.mark.parametrize("variant", ["cpu_vector", "gpu_vector", *exhaustive("ref")])
def test_elementwise(variant):
    assert check("activation", variant, lambda x: dp.activation(x, "relu"), torch.relu, [X]).launches == 1


@pytest.mark.parametrize("variant", exhaustive("cpu_transpose", "gpu_transpose"))
def test_transposition(variant):
    def ours(x):
        return dp.reorder(x.swapaxes(2, 3), "bfyx")

    hosts = [random(2, 6, 20, 9)]
    assert check("reorder", variant, ours, lambda x: x.transpose(2, 3), hosts, ["gather"]).launches == 1


@pytest.mark.parametrize("variant", ["cpu_split", *exhaustive(*sorted(set(dp.variants("softmax")) - {"cpu_split"}))])
def test_the_elements_of_a_reduction(variant):
    check("softmax", variant, lambda x: dp.softmax(x, axis=-1), lambda x: x.softmax(-1), [X])


@pytest.mark.parametrize("variant", ["cpu_columns", *exhaustive(*sorted(set(dp.variants("reduce")) - {"cpu_columns"}))])
def test_the_results_of_a_reduction(variant):
    check("reduce", variant, lambda x: dp.reduce(x, "sum", 1), lambda x: x.sum(1), [random(2, 5, 6, 9, 20)])


@pytest.mark.exhaustive
def test_a_split_reduction_takes_positions_and_gathers():
    x, labels = random(301, 5), np.arange(301) % 5
    with forced("cpu_split", "argmax", "softmax_loss"):
        np.testing.assert_array_equal(dp.argmax(device(x), 0).asnumpy(), x.argmax(0))
        assert_close(dp.softmax_loss(device(x), device(labels)), F.cross_entropy(exact(x), torch.tensor(labels)))


@pytest.mark.parametrize("variant", exhaustive("cpu_interleaved", "cpu_unrolled", "gpu_unrolled"))
def test_windows(variant):
    def ours(x):
        return dp.pooling(x, "max", 2, stride=2, padding=1)

    without = ["integers"] if variant == "cpu_interleaved" else []
    check("pooling", variant, ours, lambda x: F.max_pool2d(x, 2, 2, 1), [IMAGE], without)


@pytest.mark.parametrize("variant", ["cpu_fused", "cpu_decode", *exhaustive("gpu_tile", "ref")])
def test_attention(variant):
    layer = check("attention", variant, dp.attention, F.scaled_dot_product_attention, [X, KEYS, VALUES])
    assert layer.launches == {"cpu_fused": 1, "cpu_decode": 2}.get(variant, 3)


@pytest.mark.parametrize("variant", ["cpu_columns", *exhaustive("gpu_columns", "ref")])
def test_a_scatter_of_elements(variant):
    def ours(x, places, updates):
        return dp.scatter(x, places, updates, mode="add")

    layer = check("scatter", variant, ours, lambda x, *rest: x.scatter_add(3, *rest), [X, PLACES, UPDATES])
    assert layer.launches == 2  # one to copy x


@pytest.mark.parametrize("variant", exhaustive("cpu_columns", "gpu_columns", "ref"))
@pytest.mark.parametrize(("height", "launches"), [(108, 2), (1080, 3)])
def test_a_scatter_of_rows(variant, height, launches):
    """A large table's epilogue is a launch of its own, which uses the whole device."""
    dy, table, scale = random(30, 20), device(random(height, 20)), random(20)
    function = dp.compile(lambda dy, rows, scale: dp.activation(dp.embed_grad(dy, rows, table) * scale + 1, "relu"))
    arrays = device(dy), device(ROWS), device(scale)
    expected = np.zeros(table.shape)
    np.add.at(expected, ROWS, dy)
    with dp.force_kernel("embed_grad", variant):
        assert_close(function(*arrays), np.maximum(expected * scale + 1, 0))
        _, layer = function.explain(*arrays).layers
    assert (layer.kernel, layer.launches) == (variant, launches)

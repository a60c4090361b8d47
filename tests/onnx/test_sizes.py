"""Free sizes in ONNX models: shape arithmetic, `prepare` with ranges, and caches that grow in place."""

import logging

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.core.operands import allocation_of
from tests.graph.test_sizes import graphs
from tests.onnx.models import assert_matches_onnx_runtime, parsed
from tests.support import assert_close, device, random

IMAGES = [(2, 3, 12, 12), (3, 3, 14, 6), (2, 3, 7, 9), (4, 3, 16, 10)]
BODIES = {
    "reshape": "s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, minus) r = Reshape(x, t) y = Softmax(r)",
    "range": "s = Shape(x) w = Gather(s, three) f = Cast<to=1>(w) r = Range(start, f, step) y = Add(x, r)",
    "size as data": "s = Size(x) f = Cast<to=1>(s) q = Sqrt(f) y = Div(x, q)",
    "shape as data": "s = Shape(x) f = Cast<to=1>(s) m = ReduceSum(x) y = Mul(m, f)",
    "mask": "s = Shape<start=2>(x) m = ConstantOfShape<value=float[1]{2}>(s) t = Trilu(m) y = Mul(x, t)",
    "slice": "s = Shape<start=3>(x) h = Div(s, two) y = Slice(x, h, s, minus)",
    "whole scale": 'y = Resize<mode="nearest">(x, "", doubled)',
    "fractional scale": 'y = Resize<mode="linear">(x, "", stretched)',
    "to a size": 's = Shape(x) t = Add(s, extra) y = Resize<mode="cubic">(x, "", "", t)',
    "pad": "s = Shape(x) p = Concat<axis=0>(extra, s) y = Pad(x, p)",
}
CONSTANTS = {
    **{name: np.array([number]) for name, number in (("zero", 0), ("one", 1), ("two", 2), ("minus", -1))},
    "three": np.array(3), "extra": np.array([0, 0, 3, 5]), "start": np.array(0, "f4"), "step": np.array(1, "f4"),
    "doubled": np.array([1, 1, 2, 2], "f4"), "stretched": np.array([1, 1, 1.7, 0.8], "f4"),
}  # fmt: skip


@pytest.mark.parametrize("name", BODIES)
def test_one_graph_serves_every_size(name):
    model = parsed(f"g (float[n, 3, h, w] x) => (y) {{ {BODIES[name]} }}", **CONSTANTS)
    assert graphs(assert_matches_onnx_runtime(model, *({"x": random(*shape)} for shape in IMAGES))) == 1


def test_the_contents_of_a_shape_input_are_sizes():
    model = parsed("g (float[n] x, int64[2] shape) => (y) { r = Reshape(x, shape) y = Softmax(r) }")
    shapes = [(3, 8), (5, 6), (2, 9), (4, 7), (6, 6)]
    feeds = ({"x": random(rows * columns), "shape": np.array([rows, columns])} for rows, columns in shapes)
    assert graphs(assert_matches_onnx_runtime(model, *feeds)) == 2


def test_after_prepare_with_ranges_nothing_is_traced_or_compiled(caplog):
    text = (
        "g (float[n, length, 8] x, float[n, length, 1] mask) => (y) { h = MatMul(x, w) m = Add(h, mask) y = Tanh(m) }"
    )
    net = dp.load_onnx(parsed(text, w=random(8, 24)))
    batches, lengths = range(1, 4), range(1, 70)
    net.prepare({"x": (batches, lengths, 8), "mask": (batches, lengths, 1)})
    count, (arena,) = graphs(net), net._graphs._arenas.values()
    nbytes = arena.nbytes
    caplog.set_level(logging.INFO, "dpprims")
    for shape in ((batch, length) for batch in batches for length in lengths):
        x, mask = random(*shape, 8), random(*shape, 1)
        assert_close(net(x, mask), np.tanh(x.astype("f8") @ random(8, 24) + mask))
    assert (graphs(net), arena.nbytes, caplog.records) == (count, nbytes, [])
    with pytest.raises(ValueError, match="axis 0 of 'x' has the empty range"):
        net.prepare({"x": (range(3, 3), 2, 8), "mask": (2, 2, 1)})


@pytest.fixture
def decoder():
    text = """g (float[1, 2, new, 4] x, float[1, 2, old, 4] past) => (total, present) {
        twice = Add(x, x) present = Concat<axis=2>(past, twice) total = ReduceSum(present, axes) }"""
    return dp.load_onnx(parsed(text, axes=np.array([2])))


def step(decoder, past, rows=1, seed=0):
    """Returns the new cache, after checking both outputs."""
    x = random(1, 2, rows, 4, seed=seed)
    expected = np.concatenate([dpnp.asnumpy(past), 2 * x], 2)
    total, present = decoder(x, past)
    np.testing.assert_array_equal(present.asnumpy(), expected)
    assert_close(total, expected.sum(2, "f8", keepdims=True), terms=4096)
    return present


def test_a_cache_that_is_fed_back_grows_in_place_and_earlier_results_stay(decoder):
    caches = [step(decoder, np.zeros((1, 2, 0, 4), "float32"), rows=5)]
    assert caches[0].flags.c_contiguous and caches[0].flags.writable
    for token in range(400):
        caches.append(step(decoder, caches[-1], seed=token))
    assert len(set(map(allocation_of, caches))) <= 4
    assert graphs(decoder) == 2
    longest = step(decoder, caches[-1], rows=900).asnumpy()
    for cache in caches:
        np.testing.assert_array_equal(cache.asnumpy(), longest[:, :, : cache.shape[2]])
    with pytest.raises(ValueError, match="read-only"):
        caches[5][...] = 0


def test_prepare_covers_a_cache_that_is_fed_back(decoder, caplog):
    decoder.prepare({"x": (1, 2, range(1, 8), 4), "past": (1, 2, range(200), 4)})
    count, cache = graphs(decoder), np.zeros((1, 2, 0, 4), "float32")
    caplog.set_level(logging.INFO, "dpprims")
    for rows in (5, *[1] * 190):
        cache = step(decoder, cache, rows)
    assert graphs(decoder) == count
    assert not [each for each in caplog.messages if each.startswith("compiled")]


@pytest.mark.parametrize("rows", [0, 1])
def test_a_cache_may_start_with_one_row_or_none(decoder, rows):
    cache = step(decoder, np.zeros((1, 2, 0, 4), "float32"), rows)
    for token in range(3):
        cache = step(decoder, cache, seed=token)


def test_branching_from_an_earlier_cache_changes_no_other(decoder):
    shared = step(decoder, step(decoder, device(random(1, 2, 3, 4))))
    first = step(decoder, shared, seed=1)
    before = first.asnumpy()
    others = [step(decoder, past, seed=2) for past in (shared, first[:, :, :-2], first[:, ::-1], first[:, :, 1:])]
    assert allocation_of(first) not in map(allocation_of, others)
    assert allocation_of(step(decoder, first, seed=3)) == allocation_of(first) == allocation_of(shared)
    np.testing.assert_array_equal(first.asnumpy(), before)

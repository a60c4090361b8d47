"""Loading, refusing and serving."""

import ctypes
import logging
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import dpprims as dp
from dpprims.onnx import UnsupportedModelError
from tests.onnx.models import assert_matches_onnx_runtime, parsed
from tests.support import assert_close, device, random

W, X = random(32, 32), random(6, 32)
LAYERS = "g (float[batch, 32] x) => (float[batch, 32] y) { h = MatMul(x, w) r = Softmax(h) y = MatMul(r, w) }"


@pytest.fixture
def net():
    return dp.load_onnx(parsed(LAYERS, w=W))


def expected(x):
    grown = np.exp(x.astype("f8") @ W)
    return grown / grown.sum(1, keepdims=True) @ W


def test_the_ways_to_describe_and_call_it(net):
    assert (*net.inputs, *net.outputs) == (("x", ("batch", 32), "float32"), ("y", ("batch", 32), "float32"))
    for y in (
        net(X),
        net(x=device(X, "reversed")),
        net.run({"x": np.asfortranarray(X)})["y"],
        dp.compile(net)(device(X)),
    ):
        assert_close(y, expected(X), terms=4096)


def test_outputs_have_their_own_memory_inside_a_compiled_function():
    net = dp.load_onnx(parsed("g (float[6, 32] x) => (float[6, 32] y) { y = Identity(x) }"))

    def doubled(x):
        y = net(x)
        return dp.eltwise("mul", y, 2.0, out=y)

    assert_close(dp.compile(doubled)(x := device(X)), 2 * X)
    assert_close(x, X)


def test_numpy_inputs_are_copied_and_results_stay(net):
    x = X.copy()
    first = net(x)
    x[...] = 0
    net(x)
    assert_close(first, expected(X), terms=4096)


def test_nothing_is_read_past_the_end_of_a_numpy_input():
    text = """g (float[1, 4, 7, 9] x) => (float[1, 4, 7, 9] a, float[1, 4, 7, 9] b, float[9, 7, 4, 1] c) {
        a = Softmax(x) b = Conv <pads = [1, 1, 1, 1]> (x, w) c = Transpose(x) }"""
    memory, host = mmap.mmap(-1, 2 * mmap.PAGESIZE), random(1, 4, 7, 9)
    x = np.ndarray(host.shape, host.dtype, memory, mmap.PAGESIZE - host.nbytes)
    x[...] = host
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.ctypes.data + x.nbytes), mmap.PAGESIZE, 0) == 0
    assert_matches_onnx_runtime(parsed(text, w=random(4, 4, 3, 3)), {"x": x})


def test_serving_compiles_nothing_twice_and_shares_its_memory(net, caplog):
    batches = np.random.default_rng(0).permutation(64) + 1
    for batch in batches:
        net.prepare({"x": (batch, 32)})
    caplog.set_level(logging.INFO, "dpprims")
    with ThreadPoolExecutor(4) as pool:
        for batch, y in zip(batches, pool.map(lambda batch: net(random(batch, 32)), batches), strict=True):
            assert_close(y, expected(random(batch, 32)), terms=4096)
    assert not caplog.records
    (arena,) = net._graphs._arenas.values()
    assert arena.nbytes <= 1.5 * net.explain({"x": (64, 32)}).nbytes


def test_float16_integers_and_bools():
    text = """g (float16[n, 32] x, int32[n] ids, bool[n, 1] keep) => (float16[n, 32] y, int64[n] top, bool[n] odd) {
        rows = Gather(w, ids)  h = MatMul(x, w)  y = Where(keep, h, rows)  top = ArgMax<axis=1, keepdims=0>(rows)
        two = Constant<value = int32 {2}>()  rest = Mod(ids, two)  odd = Cast<to=9>(rest) }"""
    inputs = {"x": X.astype("f2"), "ids": np.arange(-3, 3, dtype="int32"), "keep": X[:, :1] > 0}
    net = assert_matches_onnx_runtime(parsed(text, w=W.astype("f2")), inputs, tolerance=1e-3)
    with pytest.raises(ValueError, match="gather at 'rows': indices must be from -32 to 31, got 32"):
        net.run(inputs | {"ids": inputs["ids"] + 30})


def test_an_input_may_decide_shapes():
    net = dp.load_onnx(parsed("g (float[6, 32] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"))
    for shape in ((2, 96), (-1, 3), (2, 96)):
        assert_close(net(X, np.array(shape)), X.reshape(shape))
    with pytest.raises(ValueError, match="contents of 'shape' decide"):
        net.prepare()


def test_a_models_own_functions_and_nodes_out_of_order():
    text = """g (float[6, 32] x) => (float[6, 32] y) { y = Neg(h)  h = own.Leak<slope=0.5>(x) }
        <domain: "own", opset_import: ["" : 18]> Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    assert_close(dp.load_onnx(parsed(text).SerializeToString())(X), -np.maximum(X, X / 2))


def test_one_error_lists_all_that_is_missing():
    text = """g (uint32[2] x) => (float[2] y) {
        a = NonZero(x)  b = own.Magic(a)  c = MaxPool<kernel_shape=[2, 2, 2]>(b)  d = Relu<shiny=1>(c)  y = Det(d) }"""
    with pytest.raises(UnsupportedModelError) as refused:
        dp.load_onnx(parsed(text, opset=6))
    for words in ("NonZero", "own.Magic", "Det", "MaxPool over three", "'shiny'", "uint32", "opset 6"):
        assert words in str(refused.value)


def with_huge_weights():
    model = parsed(LAYERS, w=W)
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 19]
    return model


def with_functions(body):
    """Each calls the next as `body` says."""
    header = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    functions = [f"{header} F{n} (a) => (c) {{ {body.format(f'own.F{n + 1}')} }}" for n in range(30)]
    return parsed(
        f"g (float x) => (float y) {{ y = own.F0(x) }} {' '.join(functions)} {header} F30 (a) => (c) {{ c = Neg(a) }}"
    )


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (b"", "not an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1", "not an ONNX file"),
        (parsed(LAYERS, w=W).SerializeToString()[:2000], "truncated"),
        (parsed("g (float x) => (float y) { a = Add(x, y) y = Neg(a) }"), "cycle"),
        (parsed("g (float x) => (float y) { y = Add(x, z) }"), r"nothing defines: \['z'\]"),
        (parsed("g (float x) => (float y) { y = Neg(x) y = Abs(x) }"), "'y' is defined twice"),
        (with_huge_weights(), "the tensor 'w' of shape"),
        (with_functions("b = {0}(a) c = {0}(b)"), "at most 100000 nodes"),
        (with_functions("c = own.F0(a)"), "calls itself"),
    ],
    ids=range(9),
)
def test_broken_models(model, words):
    with pytest.raises(ValueError, match=words):
        dp.load_onnx(model)


@pytest.mark.parametrize(("size", "error"), [(1 << 38, MemoryError), (1 << 50, ValueError)])
def test_a_result_beyond_any_memory(size, error):
    model = parsed("g (float x) => (float[n] y) { z = ConstantOfShape(size) y = Add(x, z) }", size=np.array([size]))
    with pytest.raises(error, match=r"at most"):
        dp.load_onnx(model)(np.float32(1))


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"z": X}, ValueError, r"no input 'z': it takes x: float32\[batch, 32\]"),
        ({}, ValueError, "'x' is missing"),
        ({"x": X[:, :5]}, ValueError, r"cannot have shape \(6, 5\)"),
        ({"x": X[0]}, ValueError, r"cannot have shape \(32,\)"),
        ({"x": X.astype("f8")}, TypeError, "must be float32, got float64"),
        ({"x": X.tolist()}, TypeError, "dpnp or NumPy array"),
        ([X], TypeError, "dict by name"),
    ],
)
def test_wrong_inputs(net, inputs, error, words):
    with pytest.raises(error, match=words):
        net.run(inputs)


def test_inputs_must_agree_on_a_named_size():
    net = dp.load_onnx(parsed("g (float[batch, 32] a, float[batch, 32] b) => (float[batch, 32] y) { y = Add(a, b) }"))
    with pytest.raises(ValueError, match="batch is 6 in the input 'a', but 1 in 'b'"):
        net(X, X[:1])


def test_external_weights_come_only_from_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(parsed(LAYERS, w=W), folder / "m.onnx", save_as_external_data=True, location="m.data")
    assert_close(dp.load_onnx(folder / "m.onnx")(X), expected(X), terms=4096)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):  # as in the hub's cache
        (snapshot / name).symlink_to(folder / name)
    assert_close(dp.load_onnx(snapshot / "m.onnx")(X), expected(X), terms=4096)

    (tmp_path / "outside").write_bytes(W.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "short").write_bytes(b"0" * 100)
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    with pytest.raises(ValueError, match="by its path"):
        dp.load_onnx(model)
    refusals = dict.fromkeys(["../outside", str(tmp_path / "outside"), "link"], "model's folder")
    for location, words in (refusals | {"short": "truncated", "none": "missing"}).items():
        model.graph.initializer[0].external_data[0].value = location
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=words):
            dp.load_onnx(folder / "m.onnx")

"""Attention, caches and the operators of ONNX Runtime's own domain, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import dpprims as dp
from dpprims.onnx import UnsupportedModelError
from tests.onnx.models import assert_matches_onnx_runtime
from tests.support import random

GQA, MHA = "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention"
HEADS, KEY_HEADS, WIDTH = 4, 2, 32
exhaustive = pytest.mark.exhaustive


def single(operator, inputs, outputs=("y",), before=(), shapes=None, **attributes):
    """A model of one node, and its feed. An input is an array, None, or a name that the nodes `before` define."""
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else x if isinstance(x, str) else f"x{n}" for n, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs, strict=True) if isinstance(x, np.ndarray)}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(name))
        for name, x in feed.items()
    ]
    nodes = [*map(onnx.parser.parse_node, before), helper.make_node(name, names, outputs, domain=domain, **attributes)]
    results = [
        helper.make_tensor_value_info(each, ports[0].type.tensor_type.elem_type, None) for each in outputs if each
    ]
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "g", ports, results), opset_imports=opsets, ir_version=10), feed


def check(*args, **options):
    model, feed = single(*args, **options)
    return assert_matches_onnx_runtime(model, feed, tolerance=1e-5).explain(feed)


def tokens(batch, count, heads, seed=0):
    return random(batch, count, heads * WIDTH, seed=seed)


def caches(batch, length, heads=KEY_HEADS):
    return [random(batch, heads, length, WIDTH, seed=seed) for seed in (5, 6)]


def tables(width=WIDTH // 2):
    return [np.cos(random(20, width)), np.sin(random(20, width))]


def grouped_inputs(count, past, lengths, packed=False):
    batch = len(lengths)
    new = [tokens(batch, count, heads, seed) for seed, heads in enumerate((HEADS, KEY_HEADS, KEY_HEADS))]
    new = [np.concatenate(new, -1), None, None] if packed else new
    return [*new, *caches(batch, past), np.int32(lengths) - 1, np.array(max(lengths), "int32")]


def check_grouped(inputs, **options):
    return check(GQA, inputs, ("y", "keys", "values"), num_heads=HEADS, kv_num_heads=KEY_HEADS, **options)


@pytest.mark.parametrize(
    ("count", "past", "lengths"),
    [
        pytest.param(1, 6, [7], id="a token"),
        pytest.param(5, 0, [5, 5], id="a prompt"),
        pytest.param(1, 12, [4, 9], id="a cache with room"),
        pytest.param(1, 6, [7, 3], id="a ragged batch", marks=exhaustive),
        pytest.param(3, 4, [7], id="a second prompt", marks=exhaustive),
        pytest.param(5, 12, [5, 5], id="a prompt in a cache with room", marks=exhaustive),
    ],
)
def test_group_query_attention(count, past, lengths):
    check_grouped([*grouped_inputs(count, past, lengths, packed=True), *tables()], do_rotary=1)


@exhaustive
@pytest.mark.parametrize(("count", "past"), [(1, 6), (7, 0)])
def test_the_options_of_group_query_attention(count, past):
    inputs = grouped_inputs(count, past, [7, 7])
    positions, bias = np.arange(3, 3 + 2 * count).reshape(2, count), random(2, 1, count, 7)
    check_grouped(inputs, scale=0.3, local_window_size=3)
    check_grouped(inputs, causal=0)
    check_grouped([*inputs, *tables(8), positions, bias], do_rotary=1, rotary_interleaved=1)


@pytest.mark.parametrize(("past", "shapes"), [(6, {}), (12, {"x3": [1, KEY_HEADS, 12, WIDTH]})])
def test_a_total_length_that_is_computed_from_data(past, shapes):
    before = ["one = Constant<value = int32 {1}>()", "last = ReduceMax<keepdims=0>(x5)", "total = Add(last, one)"]
    check_grouped([*grouped_inputs(1, past, [7])[:-1], "total"], before=before, shapes=shapes)


def test_a_length_that_contradicts_the_total_is_refused():
    inputs = grouped_inputs(1, 6, [7])
    model, feed = single(GQA, inputs, num_heads=HEADS, kv_num_heads=KEY_HEADS)
    with pytest.raises(ValueError, match=r"seqlens_k \+ 1 - total_sequence_length must be from 0 to 0, got -2"):
        dp.load_onnx(model).run(feed | {"x5": np.int32([4])})


@pytest.mark.parametrize(
    "padding",
    [
        np.int32([[0, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1, 0]]),
        pytest.param(np.int32([7, 3]), marks=exhaustive),
        pytest.param((random(2, 3, 7) > -1).astype("int32"), marks=exhaustive),
        pytest.param(None, marks=exhaustive),
    ],
)
def test_multi_head_attention(padding):
    new = [tokens(2, 3, HEADS, seed) for seed in range(3)]
    inputs = [*new, random(3 * HEADS * WIDTH), padding, random(1, HEADS, 3, 7), *caches(2, 4, HEADS)]
    check(MHA, inputs, ("y", "keys", "values"), num_heads=HEADS, unidirectional=1)


@exhaustive
def test_cross_attention_to_cached_heads():
    check(MHA, [tokens(2, 3, HEADS), *caches(2, 9, HEADS)], num_heads=HEADS, scale=0.2)


def test_packed_multi_head_attention():
    """ONNX Runtime takes these forms only on a GPU."""
    q, k, v = (tokens(2, 3, HEADS, seed) for seed in range(3))
    packed = np.stack([each.reshape(2, 3, HEADS, WIDTH) for each in (q, k, v)], 3)
    expected, *others = (
        dp.load_onnx(model).run(feed)["y"].asnumpy()
        for model, feed in (
            single(MHA, each, num_heads=HEADS) for each in ([q, k, v], [packed], [q, packed[:, :, :, 1:]])
        )
    )
    np.testing.assert_allclose(others, [expected] * 2, atol=1e-6)


@pytest.mark.parametrize("positions", [np.int64([4]), np.int64([[3, 1, 2], [0, 7, 8]])])
def test_rotary_embedding(positions):
    check("com.microsoft.RotaryEmbedding", [tokens(2, 3, HEADS), positions, *tables()])
    options = {"num_heads": HEADS, "rotary_embedding_dim": 8, "interleaved": 1}
    check("com.microsoft.RotaryEmbedding", [random(2, HEADS, 3, WIDTH), positions, *tables(4)], **options)


def test_norms_and_activations():
    x, skip, (gamma, beta, bias) = random(2, 3, 40), random(1, 3, 40), random(3, 40)
    outputs = "y", "", "", "sum"
    assert check("com.microsoft.SkipSimplifiedLayerNormalization", [x, skip, gamma], outputs).launches == 2
    check("com.microsoft.SkipLayerNormalization", [x, skip, gamma, beta, bias], outputs, epsilon=0.1)
    check("SimplifiedLayerNormalization", [x, gamma], ("y", "inverse"), epsilon=0.1)
    for name, inputs in {"BiasGelu": [x, bias], "FastGelu": [x, bias], "Gelu": [x], "QuickGelu": [x]}.items():
        check(f"com.microsoft.{name}", inputs)


def test_attention_to_an_external_cache_is_one_primitive():
    inputs = [random(2, HEADS, 1, WIDTH), *caches(2, 12), None, None, None, np.int64([4, 9])]
    layers = check("Attention", inputs, is_causal=1).layers
    assert [layer.primitive for layer in layers] == ["check_range", "attention"]


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(mode):
    check("TensorScatter", [caches(2, 12)[0], caches(2, 3)[1], np.int64([9 if mode == "linear" else 11, 2])], mode=mode)


@pytest.mark.parametrize(
    ("operator", "extra", "attributes", "words"),
    [
        (GQA, [], {"softcap": 30.0}, "GroupQueryAttention with softcap=30"),
        (GQA, [], {"k_quant_type": "PER_TENSOR"}, "k_quant_type='PER_TENSOR'"),
        (GQA, [None] * 4 + [random(HEADS)], {}, "with the input head_sink"),
        (MHA, [None, None, np.int32([0])], {}, "with the input cache_indirection"),
    ],
)
def test_refusals(operator, extra, attributes, words):
    model, _ = single(operator, [*grouped_inputs(1, 6, [7]), *extra], num_heads=HEADS, **attributes)
    with pytest.raises(UnsupportedModelError, match=words):
        dp.load_onnx(model)

"""Each pass alone, and then what it does to the values and the launches of a whole function."""

import math

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.graph import passes
from dpprims.graph.constants import ConstantPool
from dpprims.graph.passes import patterns, simplify, weights
from dpprims.graph.passes.rewrite import rewrite
from dpprims.graph.tracer import Tracer
from tests.support import assert_close, device, random

X, IMAGE = device(random(6, 32)), device(random(2, 16, 6, 6), "byxf")
MATRIX, FILTERS = device(random(32, 32) / 6), device(random(16, 16, 1, 1) / 4)
FEATURES = [device(np.abs(random(16, seed=seed)) + 0.5) for seed in range(4)]
Q, K, V = (device(random(2, 3, 8, 16, seed=seed)) for seed in range(3))


def traced(function, *arrays):
    """Traces `function`, and marks the arrays that it captures as constants."""
    tracer = Tracer("test")
    with tracer.active():
        tracer.graph.outputs = [function(*map(tracer.argument, arrays))]
    for value in tracer.captured.values():
        value.constant = True
    return tracer


def names(tracer):
    """Each node's operation, or for an eltwise its mode and for an activation its function."""
    option = {"eltwise": "mode", "activation": "function"}
    return [str(getattr(node.arguments, option.get(node.op.name, ""), node.op.name)) for node in tracer.graph.nodes]


def after_rules(rules, function, *arrays):
    tracer = traced(function, *arrays)
    simplify.fold_constants(tracer.graph, ConstantPool())
    rewrite(tracer, rules)
    simplify.remove_dead_nodes(tracer.graph)
    simplify.fold_constants(tracer.graph, ConstantPool())
    return names(tracer)


def launches(function, *arrays):
    """The numbers of launches without and with the passes, after checking that the results agree."""
    counts, results = [], []
    for optimize in (False, True):
        compiled = dp.compile(function, freeze=True, optimize=optimize)
        compiled(*arrays)
        with dp.profile() as profile:
            results.append(compiled(*arrays))
        counts.append(len(profile.records))
        assert counts[-1] == compiled.explain(*arrays).launches
    assert_close(results[1], results[0].asnumpy(), terms=1024)
    assert results[1].strides == results[0].strides
    return tuple(counts)


def test_dead_nodes_go():
    def function(x):
        dp.softmax(x)
        return x + 1

    tracer = traced(function, X)
    simplify.remove_dead_nodes(tracer.graph)
    assert names(tracer) == ["add"]
    assert launches(function, X) == (2, 1)


def test_equal_nodes_merge_but_not_across_the_sign_of_zero():
    tracer = traced(lambda x: (x * 0.0 + x * 0.0) + x * -0.0, X)
    simplify.merge_duplicates(tracer.graph)
    assert names(tracer) == ["mul", "add", "mul", "add"]


def test_constants_fold_once_for_all_traces():
    def function(x):
        return x + dp.softmax(X)

    constants, tracer = ConstantPool(), traced(function, X)
    simplify.fold_constants(tracer.graph, constants)
    assert names(tracer) == ["add"]
    assert launches(function, X) == (2, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dp.batch_norm(dp.convolution(x, FILTERS), *FEATURES),
        lambda x: dp.scale(dp.convolution(x, FILTERS, FEATURES[0]), *FEATURES[1:3]),
        lambda x: dp.batch_norm(dp.deconvolution(x, FILTERS), *FEATURES[:2]) / 3,
    ],
)
def test_norms_and_scales_fold_into_weights(function):
    tracer = traced(function, IMAGE)
    passes.optimise(tracer, ConstantPool())
    assert [name.removeprefix("de") for name in names(tracer)] == ["convolution"]
    assert launches(function, IMAGE)[1] == 1


def test_weights_are_left_alone_if_their_result_has_another_reader():
    def function(x):
        y = dp.fully_connected(x, MATRIX)
        return y * 2 + y

    assert after_rules([weights.fold_into_weights], function, X) == ["fully_connected", "mul", "add"]


def layer_norm_in_pieces(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / dp.activation((centred**2).mean(-1, keepdims=True) + 1e-5, "sqrt")


def attention_in_pieces(q, k, v):
    return dp.softmax(q @ k.mT / 4 + k[:, :1, None, :, 0]) @ v


@pytest.mark.parametrize(
    ("function", "arrays", "found"),
    [
        (layer_norm_in_pieces, [X], "layer_norm"),
        (lambda x: x * (dp.activation(x / math.sqrt(2), "erf") + 1) * 0.5, [X], "gelu"),
        (lambda x: 0.5 * x * (1 + dp.activation(0.7978845608 * (x + 0.044715 * x**3), "tanh")), [X], "gelu_tanh"),
        (attention_in_pieces, [Q, K, V], "attention"),
        (lambda q, k, v: dp.softmax((q[0] * 0.5) @ (k[0].mT * 0.5)) @ v[0], [Q, K, V], "attention"),
        (lambda q, k, v: dp.softmax(dp.where(k[:, :1, None, :, 0] > 1, -1e38, q @ k.mT)) @ v, [Q, K, V], "attention"),
    ],
)
def test_layers_are_recognised_in_their_pieces(function, arrays, found):
    left = after_rules(passes.PATTERNS, function, *arrays)
    assert found in left
    assert not {"softmax", "gemm", "reduce", "erf", "tanh"} & set(left)
    before, after = launches(function, *arrays)
    assert after <= 2 < before


def test_what_only_looks_like_a_layer_is_not():
    def near_gelu(x):
        return x * (dp.activation(x / 1.41, "erf") + 1) * 0.5

    assert "erf" in after_rules([patterns.recognise_gelu], near_gelu, X)
    assert "softmax" in after_rules([patterns.recognise_attention], lambda q: dp.softmax(q @ q.mT, 2) @ q, Q)


def test_projections_of_one_input_become_one_product():
    def function(x):
        first, second = (x @ MATRIX[:, part] + MATRIX[0, part] for part in (slice(16), slice(16, 32)))
        return dp.softmax(first) @ dp.softmax(second).T

    assert launches(function, X) == (7, 4)


def test_bias_residual_and_activation_fuse_into_their_producer():
    assert launches(lambda x: dp.activation(x @ MATRIX + MATRIX[0] + x, "silu"), X) == (4, 1)


def test_a_tree_of_elementwise_operations_is_one_kernel():
    assert launches(lambda x: dp.activation(x * x, "tanh") * (x - 1) + dp.where(x > 0, x, 2), X) == (7, 1)


def test_fusing_keeps_conversions():
    x = dpnp.asarray([1.0004, -2.7, 70000.0], dtype="float32")
    half, whole = dp.compile(lambda x: (x.astype("float16").astype("float32") * 1, x.astype("int32") * 1.0 + 0))(x)
    assert half.asnumpy().tolist() == [1.0, np.float16(-2.7), math.inf]
    assert whole.asnumpy().tolist() == [1, -2, 70000]


def test_layouts_change_only_at_the_edges():
    filters, planes = device(random(16, 16, 3, 3) / 12), device(random(2, 16, 16, 16))

    def function(x):
        for _ in range(3):
            x = dp.convolution(x, filters, padding=1, activation="relu")
        return x

    assert launches(function, planes) == (12, 5)


def test_concatenation_crop_and_reshape_copy_nothing():
    def function(x):
        parts = [dp.convolution(x, FILTERS)]
        for _ in range(3):
            parts.append(dp.convolution(dp.concatenate(parts, 1)[:, -16:], FILTERS, activation="relu"))
        return dp.concatenate(parts, 1).transpose(0, 2, 3, 1).reshape(2, 36, 64)

    assert launches(function, IMAGE) == (17, 4)


def test_a_widening_moves_into_every_reader():
    def function(x):
        wide = x.astype("float32")
        return dp.softmax(wide) + dp.layer_norm(wide)

    assert launches(function, X.astype("float16")) == (4, 2)


def test_buffers_are_shared_by_lifetime():
    def chain(x, length):
        for _ in range(length):
            x = dp.softmax(x)
        return x

    compiled = dp.compile(chain)
    assert compiled.explain(X, 20).nbytes == compiled.explain(X, 3).nbytes == 2 * X.nbytes


def test_weights_are_packed_once_for_all_shapes():
    compiled = dp.compile(lambda x: dp.fully_connected(x, MATRIX), freeze=True)
    compiled(X), compiled(X[:5])
    (_, snapshot), *others = compiled._graphs.constants._snapshots.values()
    assert not others
    assert len(snapshot.reordered) == 1

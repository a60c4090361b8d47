"""Grouped attention on a cache, and the layers of a decoder around it."""

import dataclasses
import math
from unittest import mock

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from dpprims.graph.lowering import lower
from tests.support import assert_close, check_primitive, described_as, device, exact, forced, random


def attended(q, k, v, lengths, causal=False, mask=None):
    queries, keys, lengths = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2]), torch.tensor(lengths)
    lengths = lengths.reshape(-1, 1, 1, 1)
    last = {False: math.inf, True: queries, "end": queries + lengths - q.shape[2]}[causal]
    bias = torch.where((keys < lengths) & (keys <= last), 0.0, -math.inf).double()
    return F.scaled_dot_product_attention(q, k, v, bias if mask is None else bias + mask, enable_gqa=True)


def heads(queries, keys, counts=(6, 2), widths=(20, 35), batch=3, dtype="float32"):
    shapes = (counts[0], queries, widths[0]), (counts[1], keys, widths[0]), (counts[1], keys, widths[1])
    return [random(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def poisoned(host, lengths):
    return device(np.where(np.arange(host.shape[2])[:, None] < np.reshape(lengths, (-1, 1, 1, 1)), host, np.nan))


@pytest.mark.parametrize("variant", dp.variants("attention"))
def test_grouped_heads_on_a_partly_filled_cache(variant):
    for queries, keys, lengths in (5, 90, [90, 3, 0]), (110, 150, [149, 70, 111]):
        q, k, v = heads(queries, keys)
        leaves, dy = exact(q, k, v), random(*q.shape[:3], v.shape[3])
        expected = attended(*leaves, lengths, "end")
        arrays = device(q), poisoned(k, lengths), poisoned(v, lengths)
        options = {"causal": "end", "key_length": device(lengths)}
        with forced(variant, "attention"):
            assert_close(dp.attention(*arrays, **options), expected, 4 * keys)
        if variant in dp.variants("attention_grad"):
            expected.backward(exact(dy))
            with forced(variant, "attention_grad"):
                for got, leaf in zip(dp.attention_grad(device(dy), *arrays, **options), leaves, strict=True):
                    assert_close(got, leaf.grad, 16 * keys)


def test_one_query_at_every_length_of_a_cache():
    q, k, v = heads(1, 70, (9, 3), (64, 64), batch=1)
    with dp.profile() as profile:
        for length in range(71):
            got = dp.attention(device(q), poisoned(k, length), poisoned(v, length), causal="end", key_length=length)
            assert_close(got, attended(*exact(q, k, v), length))
    assert {record.kernel for record in profile.records} == {"cpu_decode"}


@pytest.mark.parametrize("cores", [2, 13])
def test_the_keys_of_few_heads_are_split_among_the_cores(cores):
    q, k, v = heads(1, 1000, (9, 3), (64, 64), batch=1)
    with described_as(lambda cpu: dataclasses.replace(cpu, compute_units=cores)):
        arrays = device(q), device(k), device(v)
        assert dp.explain("attention", *arrays).plan.launches[0].dispatch.groups == cores
        assert_close(dp.attention(*arrays, causal="end", key_length=999), attended(*exact(q, k, v), 999), 1000)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["cpu_decode", "cpu_fused"])
@pytest.mark.parametrize(
    ("counts", "widths", "causal", "dtype", "form"),
    [
        ((7, 1), (128, 128), True, "float32", "padded"),
        ((4, 4), (3, 5), False, "float32", "stepped"),
        ((8, 2), (80, 48), "end", "float16", "byxf"),
    ],
)
def test_other_groups_with_a_mask(variant, counts, widths, causal, dtype, form):
    hosts, mask = heads(3, 77, counts, widths, dtype=dtype), random(3, counts[0], 3, 77)
    with forced(variant, "attention"):
        got = dp.attention(*(device(each, form) for each in hosts), mask=device(mask), causal=causal, key_length=60)
    assert_close(got, attended(*exact(*hosts), 60, causal, exact(mask)))


def test_the_gradient_of_a_mask_on_grouped_heads():
    (q, k, v), mask = heads(3, 9), random(6, 3, 9)
    leaf = exact(mask)
    (attended(*exact(q, k, v), 7, mask=leaf) ** 2).sum().backward()
    arrays = device(q), poisoned(k, 7), poisoned(v, 7)
    _, got = dp.value_and_grad(lambda mask: (dp.attention(*arrays, mask=mask, key_length=7) ** 2).sum())(device(mask))
    assert_close(got, leaf.grad, 1024)


def test_bad_groups_and_lengths():
    q, k, v = map(device, heads(2, 5))
    for error, message, options in [
        (ValueError, "key_length must be from 0 to 5, got 6", {"key_length": 6}),
        (ValueError, "key_length must be from 0 to 5, got -1", {"key_length": device([1, -1, 2])}),
        (ValueError, r"key_length must broadcast to shape \(3,\)", {"key_length": device([1, 2])}),
        (TypeError, "key_length must be an integer", {"key_length": 2.0}),
        (TypeError, "key_length must be int32 or int64", {"key_length": device(random(3))}),
        (ValueError, "causal must be True, False or", {"causal": "start"}),
    ]:
        with pytest.raises(error, match=message):
            dp.attention(q, k, v, **options)
    with pytest.raises(ValueError, match="the 2 heads of k and v must divide the 5 heads of q"):
        dp.attention(q[:, :5], k, v)


@pytest.mark.parametrize(("axis", "has_gamma"), [(-1, True), (1, False)])
def test_rms_norm(axis, has_gamma):
    x = random(3, 5, 37)

    def theirs(x, gamma=None):
        return F.rms_norm(x, x.shape[axis:], gamma, 1e-3)

    check_primitive("rms_norm", theirs, [x, *[random(*x.shape[axis:])] * has_gamma], axis=axis, eps=1e-3)


def rotated(x, cos, sin, interleaved=False):
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    if interleaved:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize(("table", "interleaved"), [((5, 10), False), ((3, 5, 20), False), ((3, 1, 5, 10), True)])
def test_rotary_and_the_gradients_of_its_tables(table, interleaved):
    hosts, weights = [random(3, 3, 5, 20), random(*table), random(*table, seed=1)], random(3, 3, 5, 20, seed=2)
    x, *tables = leaves = exact(*hosts)
    expected = rotated(x, *(each[:, None] if each.ndim == 3 else each for each in tables), interleaved)
    expected.backward(exact(weights))
    arrays, dy = list(map(device, hosts)), device(weights)
    assert_close(dp.rotary(*arrays, interleaved=interleaved), expected)
    assert len(dp.explain("rotary", *arrays, interleaved=interleaved).plan.launches) == 1
    _, gradients = dp.value_and_grad(lambda xs: (dp.rotary(*xs, interleaved=interleaved) * dy).sum())(arrays)
    for got, leaf in zip(gradients, leaves, strict=True):
        assert_close(got, leaf.grad)
    assert_close(dp.rotary(*arrays, interleaved=interleaved, out=arrays[0]), expected)


def test_bad_rotary():
    x = device(random(2, 4, 6))
    with pytest.raises(ValueError, match="even number of features"):
        dp.rotary(x[..., :5], x, x)
    with pytest.raises(ValueError, match="must be 3 or 6 wide"):
        dp.rotary(x, x[..., :2], x[..., :2])
    with pytest.raises(ValueError, match="cos and sin must broadcast"):
        dp.rotary(x, x[:, :3], x[:, :3])


def updated(cache, x, positions, axis=2):
    result = cache.clone() if isinstance(cache, torch.Tensor) else cache.copy()
    for item, position in enumerate(np.broadcast_to(positions, len(x))):
        result[(item, *[slice(None)] * (axis - 1), slice(position, position + x.shape[axis]))] = x[item]
    return result


@pytest.mark.parametrize("variant", dp.variants("update_cache"))
def test_a_cache_is_written_in_place(variant):
    host, x = random(3, 2, 9, 21), random(3, 2, 2, 21)
    cache = device(host, "padded")
    with forced(variant, "update_cache"):
        assert dp.update_cache(cache, device(x), 7) is cache
        dp.update_cache(cache, device(-x), device([0, 6, 3]))
    np.testing.assert_array_equal(cache.asnumpy(), updated(updated(host, x, 7), -x, [0, 6, 3]))


def test_a_cache_of_another_type_along_another_axis():
    cache, x = dpnp.zeros((2, 3, 11), dtype="float16"), random(2, 3, 4)
    dp.update_cache(cache, device(x), 5, axis=-1)
    np.testing.assert_array_equal(cache.asnumpy(), updated(np.zeros((2, 3, 11), "float16"), x, 5))


@pytest.mark.parametrize("wrap", [lambda function: function, dp.compile])
def test_a_bad_position_changes_nothing(wrap):
    host, x = random(3, 2, 9, 21), device(random(3, 2, 2, 21))
    cache, update = device(host), wrap(lambda cache, x, position: dp.update_cache(cache, x, position))
    for position in 8, -1, device([0, 8, 0]):
        with pytest.raises(ValueError, match="position must be from 0 to 7"):
            update(cache, x, position)
    with pytest.raises(ValueError, match="x must have the cache's shape"):
        update(cache, x[:, :1], 0)
    np.testing.assert_array_equal(cache.asnumpy(), host)


def test_gradients_pass_through_a_cache():
    hosts, weights, positions = [random(3, 2, 9, 4), random(3, 2, 2, 4)], random(3, 2, 9, 4, seed=1), [0, 7, 3]
    leaves = exact(*hosts)
    (updated(leaves[0] * 2, leaves[1], positions) * exact(weights)).sum().backward()

    def loss(arrays, positions, weights):
        return (dp.update_cache(arrays[0] * 2, arrays[1], positions) * weights).sum()

    _, gradients = dp.value_and_grad(loss)(list(map(device, hosts)), device(positions), device(weights))
    for got, leaf in zip(gradients, leaves, strict=True):
        assert_close(got, leaf.grad)


def test_a_compiled_step_decodes_as_one_causal_call():
    (q, k, v), tables = heads(12, 12, (9, 3), (64, 64), batch=1), [random(12, 32, seed=seed) for seed in range(2)]
    keys, values = (dpnp.full((1, 3, 16, 64), np.nan, dtype="float32") for _ in range(2))
    cos, sin = map(device, tables)

    def step(q, k, v, position):
        turned = dp.rotary(k, cos[position : position + 1], sin[position, None])
        cached = dp.update_cache(keys, turned, position), dp.update_cache(values, v, position)
        return dp.attention(q, *cached, causal="end", key_length=position + 1)

    step = dp.compile(step, freeze=True)
    with mock.patch("dpprims.graph.cache.lower", wraps=lower) as lowering:
        rows = [step(*(device(each[:, :, n : n + 1]) for each in (q, k, v)), n) for n in range(12)]
    assert lowering.call_count <= 3
    q, k, v, *tables = exact(q, k, v, *tables)
    assert_close(dpnp.concatenate(rows, axis=2), attended(q, rotated(k, *tables), v, 12, True), 1024)

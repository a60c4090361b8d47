"""embed, concatenate, pad and upsample."""

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import check_primitive, check_with_gradients, device, forced, random


@pytest.mark.parametrize(
    ("variants", "form", "dtype", "shape"),
    [
        (("cpu_vector", "cpu_columns"), None, "float32", (5, 9)),
        (("cpu_vector", "cpu_columns"), "fb", "float16", (40,)),
        (("gpu_vector", "gpu_columns"), "padded", "float32", ()),
        (("ref", "ref"), "reversed", "float64", (5, 9)),
    ],
)
def test_embed_with_repeated_indices(variants, form, dtype, shape):
    indices = np.asarray(np.abs(random(*shape) * 10).astype("int32") % 11)
    with forced(variants[0], "embed"), forced(variants[1], "embed_grad"):
        check_with_gradients(
            lambda table: dp.embed(device(indices, form), table),
            lambda dy, table: dp.embed_grad(dy, device(indices, form), table),
            lambda table: F.embedding(torch.tensor(indices), table),
            random(11, 37, dtype=dtype),
            form=form,
        )


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_an_index_out_of_range_changes_nothing(index):
    table, out = device(random(4, 3)), dpnp.zeros((2, 3), dtype="float32")
    with pytest.raises(ValueError, match=f"embed: indices must be from 0 to 3, got {index}"):
        dp.embed(device([0, index]), table, out=out)
    with pytest.raises(ValueError, match="embed_grad: indices must be from 0 to 3"):
        dp.embed_grad(out, device([0, index]), table)
    assert not out.asnumpy().any()


@pytest.mark.parametrize(("form", "axis"), [("bfyx", 1), ("byxf", 1), ("stepped", -1)])
def test_concatenate(form, axis):
    hosts = [random(*(size if each == axis % 4 else 5 for each in range(4))) for size in (19, 1, 7)]
    check_with_gradients(
        lambda *arrays: dp.concatenate(arrays, axis),
        lambda dy, *arrays: dp.concatenate_grad(dy, arrays, axis),
        lambda *tensors: torch.cat(tensors, axis),
        *hosts,
        form=form,
    )


@pytest.mark.parametrize("form", ["bfyx", "byxf"])
@pytest.mark.parametrize(("mode", "theirs"), [("constant", "constant"), ("reflect", "reflect"), ("edge", "replicate")])
def test_pad(form, mode, theirs):
    widths, value = [(0, 0), (0, 0), (3, 1), (2, 4)], 1.5 if mode == "constant" else 0
    check_primitive(
        "pad", lambda x: F.pad(x, (2, 4, 3, 1), theirs, value), [random(2, 19, 4, 5)], widths, mode, value, form=form
    )


def test_pad_takes_numpys_short_forms_and_integers():
    x = np.arange(6).reshape(2, 3) + 2**60
    for widths in (1, (1, 2), ((1, 0),)):
        np.testing.assert_array_equal(
            dp.pad(device(x), widths, value=2**61 + 1).asnumpy(), np.pad(x, widths, constant_values=2**61 + 1)
        )


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize(("scale", "form"), [(2, "byxf"), (2, "bfyx"), ((1.5, 3), "byxf"), ((0.5, 2.25), "byxf")])
def test_upsample(mode, scale, form):
    check_primitive(
        "upsample",
        lambda x: F.interpolate(x, scale_factor=scale, mode=mode),
        [random(2, 19, 7, 9)],
        scale,
        mode,
        form=form,
    )


@pytest.mark.parametrize("shape", [(2, 64, 5, 9), (1, 131, 6, 5), (3, 2, 20, 17)])
def test_upsample_with_interleaved_planes(shape):
    with forced("cpu_interleaved", "upsample", "upsample_grad"):
        check_primitive(
            "upsample", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [random(*shape)], 2, "bilinear"
        )


def test_bad_input():
    x = device(random(1, 2, 3))
    for call, error, message in [
        (lambda: dp.concatenate([x, x[:, :1]], 2), ValueError, "must agree on every axis but 2"),
        (lambda: dp.concatenate([], 0), ValueError, "arrays is empty"),
        (lambda: dp.concatenate([x, x.astype("float16")], 0), TypeError, "must have one type"),
        (lambda: dp.pad(x, 1, "reflect"), ValueError, "an axis of size 1 is too short"),
        (lambda: dp.pad(x, -1), ValueError, "widths must be from 0"),
        (lambda: dp.upsample(x, 0), ValueError, "scale must be above 0"),
        (lambda: dp.embed(x, x[0]), TypeError, "indices must be int32 or int64"),
    ]:
        with pytest.raises(error, match=message):
            call()

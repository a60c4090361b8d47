import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import assert_close, device, exact, forced, random


def check(logits, labels, form=None):
    expected = F.cross_entropy(leaf := exact(logits), torch.tensor(labels).long())
    expected.backward()
    assert_close(dp.softmax_loss(device(logits, form), device(labels, form)), expected)
    assert_close(dp.softmax_loss_grad(device(logits, form), device(labels, form)), leaf.grad)


@pytest.mark.parametrize("variant", ["ref", "cpu_planes", "cpu_columns", "gpu_group", "gpu_columns"])
@pytest.mark.parametrize(
    ("form", "dtype", "label_type"),
    [("bf", "float32", "int64"), ("fb", "float16", "int32"), ("stepped", "float32", "int32")],
)
def test_against_pytorch(variant, form, dtype, label_type):
    with forced(variant, "softmax_loss", "softmax_loss_grad"):
        for batch, classes in [(3, 10), (100, 37), (5, 2500)]:
            check(4 * random(batch, classes, dtype=dtype), (np.arange(batch) * 7 % classes).astype(label_type), form)


def test_a_label_for_each_pixel():
    check(random(2, 5, 3, 7), np.arange(42).reshape(2, 3, 7) % 5)


def test_huge_and_masked_logits():
    logits = np.full((2, 4098), -np.inf, "float32")
    logits[0, -2:], logits[1, :2] = 0, (1e4, -1e4)
    check(logits, np.array([4097, 1]))


@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_label_out_of_range_changes_nothing(label):
    out = dpnp.zeros((2, 3), dtype="float32")
    with pytest.raises(ValueError, match=f"softmax_loss_grad: labels must be from 0 to 2, got {label}"):
        dp.softmax_loss_grad(device(random(2, 3)), device([0, label]), out=out)
    assert not out.asnumpy().any()


def test_bad_labels():
    with pytest.raises(TypeError, match="labels must be int32 or int64"):
        dp.softmax_loss(device(random(2, 3)), device(random(2)))
    with pytest.raises(ValueError, match=r"labels must have shape \(2,\)"):
        dp.softmax_loss(device(random(2, 3)), device([0]))

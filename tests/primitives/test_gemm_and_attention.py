import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import assert_close, check_primitive, device, forced, random


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3, 19, 40), (2, 3, 40, 70)),
        ((2, 1, 19, 40), (3, 40, 70)),
        ((5, 19, 40), (40, 70)),
        ((40,), (3, 40, 7)),
        ((19, 40), (40,)),
        ((40,), (40,)),
    ],
)
def test_gemm_broadcasts_like_matmul(a, b):
    check_primitive("gemm", torch.matmul, [random(*a), random(*b, seed=1)])


@pytest.mark.parametrize(
    ("variant", "form"), [("cpu_tile", "fyxb"), ("gpu_group", "padded"), ("gpu_tile", "stepped"), ("ref", "reversed")]
)
def test_gemm_in_float16(variant, form):
    with forced(variant, "gemm", "gemm_grad"):
        check_primitive(
            "gemm",
            torch.matmul,
            [random(2, 3, 9, 20, dtype="float16"), random(2, 3, 20, 21, dtype="float16")],
            form=form,
        )


def test_gemm_into_its_own_operand_and_against_packed_weights():
    a = random(40, 40)
    shared = device(a)
    assert_close(dp.gemm(shared, dp.pack(shared), activation="relu"), np.maximum(a.astype("d") @ a, 0))
    assert_close(dp.gemm(shared, shared, out=shared), a.astype("d") @ a)
    with pytest.raises(ValueError, match="has 40 columns"):
        dp.gemm(shared, shared[1:])


def check_attention(queries, keys, widths=(24, 70), mask=None, dtype="float32", form=None, **options):
    hosts = [
        random(2, 3, n, w, dtype=dtype, seed=s)
        for s, (n, w) in enumerate([(queries, widths[0]), (keys, widths[0]), (keys, widths[1])])
    ]
    their_mask = None if mask is None else torch.tensor(mask if mask.dtype == bool else mask.astype("d"))

    def theirs(*args):
        return F.scaled_dot_product_attention(
            *args, their_mask, is_causal=options.get("causal", False), scale=options.get("scale")
        )

    check_primitive("attention", theirs, hosts, form=form, terms=4 * max(queries, keys), mask=device(mask), **options)


@pytest.mark.parametrize("variant", dp.variants("attention_grad"))
def test_causal_attention_over_several_blocks(variant):
    with forced(variant, "attention", "attention_grad"):
        check_attention(201, 150, causal=True, form="byxf")
        check_attention(110, 290, causal=True, form="byxf")


@pytest.mark.parametrize("variant", dp.variants("attention_grad"))
def test_a_mask_that_hides_a_whole_row(variant):
    mask = random(37, 45) > 0
    mask[5] = False
    with forced(variant, "attention", "attention_grad"):
        check_attention(37, 45, mask=mask, scale=0.3)


def test_an_added_mask_in_float16():
    check_attention(37, 45, (64, 64), random(2, 1, 1, 45), "float16")


def test_attention_to_one_key():
    check_attention(3, 1, (5, 1))


def test_attentions_memory_is_linear_in_the_length():
    def scratch(length):
        q = dpnp.empty((1, 2, length, 64), dtype="float32")
        return sum(tensor.nbytes for tensor in dp.explain("attention_grad", q, q, q, q).plan.scratch)

    assert scratch(16384) <= 4.1 * scratch(4096)


def test_bad_attention():
    q = device(random(1, 2, 3, 4))
    with pytest.raises(ValueError, match="with k as wide as q"):
        dp.attention(q, q[..., :2], q)
    with pytest.raises(ValueError, match="mask must broadcast"):
        dp.attention(q, q, q, mask=q)


def test_an_integer_mask_is_told_to_become_bool():
    q = device(random(1, 1, 2, 4))
    with pytest.raises(TypeError, match=r"astype\(bool\)"):
        dp.attention(q, q, q, mask=device(np.ones((2, 2), "int64")))

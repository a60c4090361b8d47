"""Random products with compressed weights, against float64 on the weights that were stored."""

import random

import numpy as np
import pytest

import dpprims as dp
from tests.fuzz.test_programs import seeds
from tests.primitives.test_compressed import INT16_ERROR, TYPES, stored
from tests.support import FORMS, TOLERANCE, device

SIZES = (1, 2, 5, 16, 17, 32, 33, 64, 100, 257)
BFLOAT16_ERROR = 2.0**-8


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", seeds(range(6)))
def test_products_match_float64(seed):
    draw, normal = random.Random(seed), np.random.default_rng(seed).standard_normal
    rows, columns, height = (draw.choice(SIZES) for _ in range(3))
    host = (normal((rows, columns)) * 10 ** draw.uniform(-8, 1)).astype(draw.choice(["float32", "float64"]))
    options = {"dtype": draw.choice(TYPES), "group_size": draw.choice([32, 32, 1, 7, 16, 40, 128])}
    packed = dp.pack(device(host, draw.choice(FORMS)), **options)
    matrix, is_layer, precision = stored(packed), draw.random() < 0.6, draw.choice(["float32", "bfloat16"])
    assert np.abs(matrix - host).max() <= np.abs(host).max() * (0.25 if options["dtype"] == "int4" else 0.004)

    b = matrix.T if is_layer else matrix
    x = normal((height, len(b))).astype(draw.choice(["float32", "float32", "float16"]))
    residual = (normal((height, b.shape[1])) * np.abs(b).mean()).astype("float32")

    def function(x, residual):
        with dp.precision(precision):
            return (dp.fully_connected if is_layer else dp.gemm)(x, packed, activation="relu") + residual

    arrays = device(x, draw.choice(FORMS)), device(residual, draw.choice(FORMS))
    got = draw.choice([function, dp.compile(function), dp.compile(function, freeze=True)])(*arrays)
    error = INT16_ERROR + TOLERANCE[x.dtype.name] + 2 * BFLOAT16_ERROR * (precision == "bfloat16")
    bound = error * (np.abs(x).max(1, keepdims=True) * np.linalg.norm(b, axis=0) * 4 + np.abs(residual))
    bound += np.finfo(x.dtype).smallest_subnormal
    assert (np.abs(got.asnumpy() - (np.maximum(x @ b, 0) + residual)) <= bound).all()

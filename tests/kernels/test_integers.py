"""Products and convolutions of 8-bit factors give the exact int32 sums, on every variant."""

import dataclasses

import numpy as np
import pytest

from dpprims.selector.expression import INTEGER_SUM
from tests.kernels.problems import Buffers, Forward, Matmul, Transposed

U8, S8 = "uint8", "int8"


def check(problem, name, dtypes=(U8, S8), device=None, fill=None, order=None):
    """Compare the sums, less a correction, with NumPy's. A forward convolution pads with a zero point."""
    buffers = Buffers()
    factors, target = problem.factors(buffers, dtypes), buffers.empty(problem.shape, "int32", order or problem.order)
    for factor, value in zip(factors, fill or (), strict=False):
        buffers[factor][...] = value
    correction = buffers.random((1,), "int32")
    work, (a, b) = problem.work(factors, [(target, INTEGER_SUM - correction)]), map(buffers.exact, factors)
    if type(problem) is Forward:
        zero_point, margin = buffers.random((1,), dtypes[0]), problem.padding
        work = dataclasses.replace(work, padding_value=zero_point)
        a = np.pad(a, [(0, 0)] * 3 + [(margin, margin)] * 2, constant_values=buffers[zero_point].item())
        problem = dataclasses.replace(problem, size=a.shape[3:], padding=0)
    plan = buffers.plan(problem.variant(name), work, device)
    buffers.run(plan, [target])
    np.testing.assert_array_equal(buffers[target], problem.reference(a, b) - buffers[correction])
    return plan


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (Matmul(5, 7, 2001), "ref"),
        (Matmul(37, 20, 2001, batch=2), "gpu_tile"),
        (Forward(70, 5), "ref"),
        (Forward(72, 12, stride=2), "gpu_implicit"),
        pytest.param(Transposed(8, 12, stride=2), "gpu_implicit", marks=pytest.mark.exhaustive),
    ],
)
def test_portable_variants_are_exact_beyond_the_integers_of_float32(problem, name):
    random = np.random.default_rng(0)
    shapes = [factor.shape for factor in problem.factors(Buffers())]
    check(problem, name, (U8, U8), fill=[random.integers(200, 256, shape) for shape in shapes])

"""Products and convolutions of 8-bit factors give the exact int32 sums, on every variant."""

import dataclasses

import numpy as np
import pytest

from dpprims.selector import Capability, DType
from dpprims.selector.expression import INTEGER_SUM
from tests.kernels.micro_kernels import depths_per_word
from tests.kernels.problems import PLANAR, Buffers, Forward, Matmul, Transposed
from tests.kernels.test_gpu import assert_built_without_spills
from tests.recorded_devices import ARC
from tests.support import slow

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


SIGNS = [(U8, S8), (S8, S8), (U8, U8), (S8, U8)]


@pytest.mark.parametrize(
    ("problem", "name", "dtypes"),
    [
        (Matmul(70, 37, 50, packed=True), "cpu_tile", (U8, S8)),
        (Matmul(9, 21, 203, batch=2, b_transposed=True), "cpu_tile", (S8, S8)),
        (Forward(3, 20, (5, 5), stride=2, padding=2, packed=True, image_order=PLANAR), "cpu_direct", (S8, S8)),
        slow(Matmul(70, 37, 204, a_transposed=True), "cpu_tile", (U8, U8)),
        slow(Matmul(3, 1, 1), "cpu_tile", (S8, U8)),
        slow(Matmul(13, 40, 20001, packed=True), "cpu_tile", (U8, S8)),
        slow(Forward(72, 24, padding=0), "cpu_direct", (U8, S8)),
        slow(Forward(1, 3, groups=4, dilation=2), "cpu_direct", (U8, S8)),
        slow(Forward(10, 24, (1, 1), stride=2, padding=0, groups=2), "cpu_direct", (S8, S8)),
        slow(Forward(24, 20, (1, 1), padding=0, packed=True), "cpu_pointwise", (U8, S8)),
        slow(Transposed(8, 12, stride=2), "cpu_direct", (S8, S8)),
    ],
)
def test_each_micro_kernel_is_exact(problem, name, dtypes, cpu):
    plan = check(problem, name, dtypes, cpu)
    has_quads = dtypes[1] == S8 and Capability.AVX_VNNI in cpu.capabilities
    assert has_quads <= (depths_per_word(plan) == {4}) and depths_per_word(plan) <= {2, 4}


@pytest.mark.parametrize("dtypes", [SIGNS[0], *(slow(each) for each in SIGNS[1:])])
def test_no_sum_saturates(dtypes, cpu):
    extremes = [max(DType(dtype).limits, key=abs) for dtype in dtypes]
    check(Matmul(70, 37, 50, packed=True), "cpu_tile", dtypes, cpu, fill=extremes)


@pytest.mark.parametrize(
    ("problem", "dtypes"),
    [
        (Forward(1, 1, groups=19, size=(7, 7)), (U8, S8)),
        slow(Forward(1, 1, (7, 7), groups=16, stride=2, padding=3, image_order=PLANAR), (U8, U8)),
        slow(Forward(4, 4, groups=6), (S8, S8)),
    ],
)
def test_depthwise_is_exact(problem, dtypes):
    check(problem, "cpu_depthwise", dtypes)


@pytest.mark.parametrize(
    ("problem", "name", "x_type"),
    [
        (Forward(35, 21, size=(13, 14), packed=True), "cpu_winograd_4x4", U8),
        slow(Forward(6, 9, groups=2, padding=3, image_order=PLANAR), "cpu_winograd_2x2", S8),
        slow(Transposed(16, 32), "cpu_winograd_4x4", S8),
    ],
)
def test_winograd_is_exact(problem, name, x_type, cpu):
    assert depths_per_word(check(problem, name, (x_type, S8), cpu)) == {2}


@pytest.mark.parametrize("x_type", [U8, slow(S8)])
def test_winograd_is_exact_where_its_sums_or_points_are_largest(x_type):
    problem, (lowest, highest) = Forward(300, 21, size=(13, 14), packed=True), DType(x_type).limits
    checkerboard = np.where(np.indices(problem.size).sum(0) % 4 < 2, lowest, highest)
    # The first panels of outputs stay within the exact range, and the last does not.
    weights = np.where(np.arange(21) < 20, 3, -128)[:, None, None, None]
    for x in (max(lowest, highest, key=abs), checkerboard):
        check(problem, "cpu_winograd_4x4", (x_type, S8), fill=[x, weights])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("problem", "name"), [(Matmul(256, 256, 256), "gpu_tile"), (Forward(64, 64), "gpu_implicit")])
def test_intels_compiler_builds_the_gpus_integer_tile(problem, name, require_tool, tmp_path):
    require_tool("ocloc")
    assert_built_without_spills(check(problem, name, device=ARC).launches, tmp_path)

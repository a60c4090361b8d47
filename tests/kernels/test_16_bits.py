"""The micro-kernels that the precision bfloat16 permits: pairs of bfloat16, and pairs of int16 with scales."""

import dataclasses

import numpy as np
import pytest
import torch

from dpprims.selector import Capability, DType
from dpprims.selector.expression import SUM
from tests.kernels.micro_kernels import OF_AVX2, OF_AVX512, depths_per_word, emulated
from tests.kernels.problems import PLANAR, Buffers, Forward, Matmul, Transposed, Weights
from tests.recorded_devices import AVX2, AVX512, RYZEN_8, XEON_32
from tests.support import slow

WIDE = Matmul(67, 70, 101, packed=True)
PROBLEMS = [
    (WIDE, "cpu_tile"),
    (Forward(18, 130, stride=2, packed=True), "cpu_direct"),
    slow(Matmul(260, 70, 77, batch=2, a_transposed=True, b_transposed=True), "cpu_tile"),
    slow(Matmul(7, 65, 9000, packed=True), "cpu_tile"),
    slow(Forward(66, 70, (1, 1), padding=0, groups=2, packed=True), "cpu_pointwise"),
    slow(Forward(66, 260, (1, 1), padding=0, image_order=PLANAR), "cpu_pointwise"),
    slow(Forward(66, 70, (1, 1), (17, 19), stride=2, padding=0, packed=True), "cpu_direct"),
    slow(Transposed(130, 66, size=(17, 19), stride=2, packed=True), "cpu_direct"),
    slow(Weights(30, 130, size=(17, 19), stride=2), "cpu_direct"),
]


def run(problem, name, device, change=lambda a, b: None):
    """Return the sums of random factors, the factors, and the micro-kernels' depths per word."""
    buffers, random = Buffers(), np.random.default_rng(0)
    factors, target = problem.factors(buffers), buffers.empty(problem.shape, order=problem.order)
    for factor in factors:
        buffers[factor][...] = random.standard_normal(factor.shape)
    change(*(buffers[factor] for factor in factors))
    plan = buffers.plan(problem.variant(name), problem.work(factors, [(target, SUM)]), device, DType.BFLOAT16)
    buffers.run(plan, [target])
    return buffers.exact(target), [buffers.exact(factor) for factor in factors], depths_per_word(plan)


@pytest.mark.parametrize(("problem", "name"), PROBLEMS)
def test_bfloat16_pairs_sum_the_products_of_the_rounded_factors(problem, name, monkeypatch):
    got, factors, depths = run(problem, name, emulated(monkeypatch, OF_AVX2 | OF_AVX512, 16))
    expected = problem.reference(*(torch.tensor(each).bfloat16().double().numpy() for each in factors))
    assert depths == {2}
    assert np.linalg.norm(got - expected) < 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(("problem", "name"), PROBLEMS)
def test_scaled_int16_is_as_accurate_as_bfloat16(problem, name, monkeypatch):
    got, factors, depths = run(problem, name, emulated(monkeypatch, Capability.AVX2 | Capability.FAST_VPMADDWD, 8))
    expected = problem.reference(*factors)
    assert 2 in depths
    assert np.linalg.norm(got - expected) < 1.5e-3 * np.linalg.norm(expected)


def test_each_row_and_column_keeps_its_own_accuracy(cpu):
    def change(a, b):
        a[0, :7] *= np.float32([0, 1e-30, 1e-15, 1e15, 1e25, 1, 1])[:, None]
        b[0, :, :3] *= np.float32([0, 1e-6, 1e10])
        a[0, 5, -1], a[0, 6, 0], b[0, -1, 3] = np.nan, np.inf, np.nan
        a[0, 7], b[0, :, 4] = 3, -3  # parallel vectors give the largest sum
        a[0, 8], a[0, 8, 9] = 0, 1  # and a lone element the largest integer

    got, (a, b), _ = run(WIDE, "cpu_tile", cpu, change)
    with np.errstate(invalid="ignore"):
        expected, bound = a @ b, 2**-7 * np.linalg.norm(a, axis=2, keepdims=True) * np.linalg.norm(b, axis=1)
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))
        assert (abs(got - expected) <= bound)[np.isfinite(expected)].all()


@pytest.mark.parametrize("device", [RYZEN_8, XEON_32], ids=["avx2", "avx512"])
def test_a_cpu_without_a_faster_instruction_plans_float32(device):
    device = dataclasses.replace(device, capabilities=AVX2 if device.lanes == 8 else AVX512)
    for problem, name in [(WIDE, "cpu_tile"), (Forward(64, 64, size=(56, 56), packed=True), "cpu_winograd_4x4")]:
        buffers = Buffers()
        work = problem.work(problem.factors(buffers), [(buffers.empty(problem.shape, order=problem.order), SUM)])
        assert depths_per_word(buffers.plan(problem.variant(name), work, device, DType.BFLOAT16)) == {1}

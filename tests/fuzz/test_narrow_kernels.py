"""Random products and convolutions, in 8 bits and at the precision bfloat16, on every CPU variant that takes them."""

import os

import numpy as np
import pytest

from dpprims.selector import DType, Params
from dpprims.selector.expression import SUM
from dpprims.selector.variant import rank
from tests.kernels.micro_kernels import CPUS, emulated
from tests.kernels.problems import FEATURES_LAST, PLANAR, Buffers, Forward, Matmul, Transposed

SEED, CASES = int(os.environ.get("DPPRIMS_FUZZ_SEED", "0")), int(os.environ.get("DPPRIMS_FUZZ_CASES", "0"))
SIZES = (1, 2, 3, 7, 16, 33, 64, 70, 130)


def draw(seed, monkeypatch):
    """Yield each suitable variant's plan, with its buffers, its target and the expected sums."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    if pick(True, False, False):
        problem = Matmul(
            pick(*SIZES, 260), pick(*SIZES), pick(0, *SIZES), pick(1, 2), *(pick(False, True) for _ in range(3))
        )
    else:
        groups, window = pick(1, 1, 3), pick((1, 1), (3, 3), (3, 3), (1, 3), (2, 1), (5, 5))
        features = pick((1, 1), *[(pick(*SIZES), pick(*SIZES))] * 4)
        problem = pick(Forward, Forward, Transposed)(
            *features,
            window,
            size=(pick(9, 12), pick(9, 14)),
            batch=pick(1, 2),
            groups=groups,
            stride=pick(1, 1, 2),
            dilation=pick(1, 1, 2),
            padding=pick(0, 1, 2),
            packed=pick(False, True),
            image_order=pick(FEATURES_LAST, FEATURES_LAST, PLANAR),
        )
    dtypes = pick(("float32", "float32"), (pick("uint8", "int8"), pick("uint8", "int8", "int8")))
    device, buffers = emulated(monkeypatch, *pick(*CPUS.values())), Buffers()
    factors = problem.factors(buffers, dtypes)
    target = buffers.empty(problem.shape, factors[0].dtype.compute_type, problem.order)
    work, expected = problem.work(factors, [(target, SUM)]), problem.reference(*map(buffers.exact, factors))
    precision = DType.FLOAT32 if work.is_integer else DType.BFLOAT16
    for verdict in rank(problem.variants, Params("test", work, precision=precision), device):
        if verdict.rejection is None and verdict.variant.name.startswith("cpu"):
            yield buffers.plan(verdict.variant, work, device, precision), buffers, target, expected


def test_every_problem_is_planned(monkeypatch):
    for seed in range(SEED, SEED + (CASES or 100)):
        with monkeypatch.context() as patch:
            assert [plan for plan, *_ in draw(seed, patch) if plan.launches], seed


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(SEED, SEED + (CASES or 2)))
def test_results(seed, monkeypatch):
    for plan, buffers, target, expected in draw(seed, monkeypatch):
        buffers[target][...] = 77
        buffers.run(plan, [target])
        tolerance = 2e-3 if target.dtype.is_float else 0
        assert np.linalg.norm(buffers[target] - expected) <= tolerance * np.linalg.norm(expected)

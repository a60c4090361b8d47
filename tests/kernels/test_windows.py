"""A NaN or an infinity reaches the outputs whose windows hold it, and no others.

Padding, skipped inputs, masked lanes and neighbouring groups must be left out, not multiplied by zero.
"""

import numpy as np
import pytest

from dpprims.selector.expression import SUM
from tests.kernels.problems import PLANAR, Buffers, Forward, Transposed, Weights

DEPTHWISE = {"inputs": 1, "outputs": 1, "groups": 19, "size": (9, 19)}
SPARSE = {"window": (2, 3), "stride": 3, "dilation": 2, "padding": 2}  # no tap reads some of the inputs
GROUPED = {"inputs": 5, "outputs": 7, "groups": 2}
POINTWISE = {"window": (1, 1), "padding": 0}
QUICK = [
    ("cpu_direct", Forward(**GROUPED, **SPARSE)),
    ("cpu_depthwise", Forward(**DEPTHWISE)),
    ("cpu_depthwise", Forward(4, 4, groups=5, stride=2)),
    ("gpu_implicit", Forward(**GROUPED, **SPARSE)),
]
SLOW = [
    ("cpu_direct", Forward(3, 21, (5, 5), stride=2, padding=2, packed=True, image_order=PLANAR)),
    ("cpu_direct", Transposed(**GROUPED, **SPARSE)),
    ("cpu_direct", Weights(**GROUPED, **SPARSE)),
    ("cpu_pointwise", Forward(**GROUPED, **POINTWISE)),
    ("cpu_pointwise", Forward(**GROUPED, **POINTWISE, image_order=PLANAR)),
    ("cpu_depthwise", Forward(**DEPTHWISE, **SPARSE)),
    ("cpu_depthwise", Transposed(**DEPTHWISE, stride=2)),
    ("cpu_depthwise", Weights(**DEPTHWISE, **SPARSE)),
    ("gpu_implicit", Transposed(**GROUPED, **SPARSE)),
    ("gpu_implicit", Weights(**GROUPED, **SPARSE)),
    *(("gpu_depthwise", kind(**DEPTHWISE, **SPARSE)) for kind in (Forward, Transposed, Weights)),
    *((name, kind(**GROUPED, **SPARSE)) for name in ("gpu_group", "ref") for kind in (Forward, Transposed, Weights)),
]


@pytest.mark.parametrize(
    ("name", "problem"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in SLOW)], ids=str
)
def test_special_values_stay_in_their_windows(name, problem):
    buffers = Buffers()
    factors, target = problem.factors(buffers), buffers.empty(problem.shape, order=problem.order)
    plan = buffers.plan(problem.variant(name), problem.work(factors, [(target, SUM)]))
    image, random = buffers[factors[0]], np.random.default_rng(1)
    corners = [(0,) * 5, (-1,) * 5, (0, 0, -1, 0, -1), (-1, -1, 0, -1, 0)]
    reached = 0
    for number, index in enumerate([*corners, *map(tuple, random.integers(image.shape, size=(12, 5)))]):
        ordinary, image[index] = image[index], (np.nan, np.inf, -np.inf)[number % 3]
        buffers.run(plan, [target])
        with np.errstate(invalid="ignore"):
            expected = problem.reference(*map(buffers.exact, factors))
        np.testing.assert_array_equal(buffers[target], expected)
        image[index], reached = ordinary, reached + (not np.isfinite(expected).all())
    assert reached

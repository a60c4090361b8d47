"""Products whose factors are expressions, on every variant."""

import numpy as np
import pytest

from dpprims.selector import Loop, Product, Tensor
from dpprims.selector.expression import SUM, affine, lift, maximum, runtime_scalar, take, where, within
from dpprims.selector.loop import restride
from tests.kernels.problems import Buffers, Matmul

ROW, COLUMN, DEPTH = 1, 2, 3


def dequantising(problem, buffers):
    """relu(a) + 1 times (b - zero point) * scale. Neither factor is 0 where its tensors are, as masked lanes are."""
    a, b = problem.factors(buffers, ("float16", "int32"))
    zero, scale = buffers.random((1, 1, problem.columns), "int32"), buffers.random((1, problem.depth, 1))
    expected = (np.maximum(buffers.exact(a), 0) + 1) @ ((buffers.exact(b) - buffers[zero]) * (buffers[scale] + 0.5))
    b, zero, scale = (lift(each.along((0, DEPTH, COLUMN), 4)) for each in (b, zero, scale))
    return maximum(a.along((0, ROW, DEPTH), 4), 0.0) + 1.0, (b - zero) * (scale + 0.5), expected


def run(name, problem, a, b, buffers, **tuning):
    """Return the product plus a bias, minus that bias, and the plan."""
    y, bias = buffers.empty(problem.shape), buffers.random((problem.columns,))
    stores = restride(Loop(problem.shape, ((y, SUM + bias),)).stores, lambda tensor: tensor.along((0, ROW, COLUMN), 4))
    rows = (0, ROW)[problem.batch > 1 :]
    product = Product.of((*problem.shape, problem.depth), stores, (DEPTH,), a, b, rows, (COLUMN,))
    plan = buffers.plan(problem.variant(name), product, **tuning)
    buffers.run(plan, [y])
    return buffers[y] - buffers[bias], plan


CASES = [
    ("cpu_tile", Matmul(13, 83, 300, batch=2, b_transposed=True), {"depth_step": 128}, 1),
    ("cpu_tile", Matmul(37, 83, 21), {}, 1),
    ("cpu_dot", Matmul(5, 23, 70, b_transposed=True), {}, 2),  # A is small, and is computed beforehand
    ("gpu_tile", Matmul(37, 84, 70, batch=2), {"tile": 1, "parts": 1}, 1),
    ("gpu_group", Matmul(2, 23, 70, b_transposed=True), {}, 1),
    ("gpu_columns", Matmul(2, 24, 70), {}, 1),
    ("image_c4", Matmul(5, 23, 70), {}, 5),  # both factors are computed beforehand
    ("ref", Matmul(5, 23, 70, batch=2), {}, 1),
]


def test_the_cases_cover_every_variant():
    assert {name for name, *_ in CASES} == {variant.name for variant in Matmul.variants}


@pytest.mark.parametrize(("name", "problem", "tuning", "launches"), CASES, ids=[name for name, *_ in CASES])
def test_dequantising_is_a_prologue(name, problem, tuning, launches):
    buffers = Buffers()
    a, b, expected = dequantising(problem, buffers)
    got, plan = run(name, problem, a, b, buffers, **tuning)
    np.testing.assert_array_equal(got, expected)
    assert len(plan.launches) == launches


@pytest.mark.parametrize("name", ["cpu_tile", "gpu_tile"])
def test_a_depthwise_layer_is_the_prologue_of_a_pointwise_one(name):
    buffers, (height, width, outputs, inputs) = Buffers(), (5, 7, 21, 19)
    shape = height, width, outputs, inputs
    x, taps, weights = (buffers.random(each) for each in ((height, width, inputs), (3, 3, inputs), (outputs, inputs)))
    image, depthwise = x.along((0, 1, 3), 4), lift(0.0)
    for row, column in np.ndindex(3, 3):
        y_index, x_index = affine(shape, {0: 1}, row - 1), affine(shape, {1: 1}, column - 1)
        tap = taps.narrow(0, row, 1).narrow(1, column, 1).along((0, 1, 3), 4)
        is_data = within(y_index, height) & within(x_index, width)
        depthwise += where(is_data, take(image, {0: y_index, 1: x_index}), 0.0) * tap
    y = buffers.empty(shape[:3])
    stores = [(y.along((0, 1, 2), 4), SUM)]
    product = Product.of(shape, stores, (3,), maximum(depthwise, 0.0), weights.along((2, 3), 4), (0, 1), (2,))
    plan = buffers.plan(Matmul(1, 1, 1).variant(name), product)
    buffers.run(plan, [y])

    padded = np.pad(buffers.exact(x), [(1, 1), (1, 1), (0, 0)])
    hidden = sum(padded[i : i + height, j : j + width] * buffers[taps][i, j] for i, j in np.ndindex(3, 3))
    np.testing.assert_array_equal(buffers[y], np.maximum(hidden, 0) @ buffers[weights].T)
    assert len(plan.launches) == 1


@pytest.mark.parametrize("name", ["cpu_tile", "gpu_tile"])
def test_weights_with_a_scale_for_each_block_of_the_depth(name):
    """The two axes of the depth cannot be merged, and the prologue needs all 64 bits of its integers."""
    buffers, shape = Buffers(), (9, 21, 3, 8)  # rows, columns, blocks, and the depth of a block
    a, b, scale = buffers.random((9, 3, 8)), buffers.random((21, 3, 8), "int64"), buffers.random((21, 3, 1))
    y, shift = buffers.empty(shape[:2]), runtime_scalar(1 << 40)
    factor = where(lift(b.along((1, 2, 3), 4)) * shift > 0, 1.0, -1.0) * scale.along((1, 2, 3), 4)
    product = Product.of(shape, [(y.along((0, 1), 4), SUM)], (2, 3), a.along((0, 2, 3), 4), factor, (0,), (1,))
    buffers.run(buffers.plan(Matmul(1, 1, 1).variant(name), product), [y])
    expected = np.einsum("mgk,ngk->mn", buffers[a], np.where(buffers[b] > 0, 1, -1) * buffers[scale])
    np.testing.assert_array_equal(buffers[y], expected)


def test_an_expression_that_only_loads_is_a_plain_factor():
    a, b = (Buffers().random(shape) for shape in ((3, 1, 5), (1, 4, 5)))
    product = Product.of((3, 4, 5), [(Buffers().empty((3, 4, 1)), SUM)], (2,), lift(a), b, (0,), (1,))
    assert isinstance(product.a, Tensor)
    assert product.a == a.broadcast_to((3, 4, 5))


def test_a_factor_without_a_tensor_is_refused():
    y, b = Buffers().empty((3, 4, 1)), Buffers().random((1, 4, 5))
    with pytest.raises(ValueError, match="must read a tensor"):
        Product.of((3, 4, 5), [(y, SUM)], (2,), lift(1.0), b, (0,), (1,))

"""Every kind of epilogue operand on every product and convolution variant, in values and in number of launches."""

import math

import numpy as np
import pytest

import dpprims as dp
from dpprims.selector import DType
from dpprims.selector.expression import SUM, affine, fma, lift, maximum, runtime_scalar, take, where
from dpprims.selector.tensor import dense_strides
from tests.kernels.problems import PLANAR, Buffers, Forward, Matmul, Transposed, Weights
from tests.support import device, random

WINOGRAD_ERROR = 0.02  # on sums of small integers, where any slip costs at least 0.5


class Epilogue:
    """Stores of expressions of `SUM`, each with the values that NumPy gives for it.

    Each method adds one kind of operand. Those that are read add a term to `value`, each with a factor of its own.
    """

    def __init__(self, problem, buffers, sums):
        self.problem, self.buffers, self.shape, self.sums = problem, buffers, problem.shape, sums
        self.value, self.expected, self.stores, self._terms = SUM, sums, [], 0

    def _add(self, value, expected):
        self._terms += 1
        self.value, self.expected = fma(value, float(self._terms), self.value), self.expected + self._terms * expected

    def _read(self, tensor):
        self._add(lift(tensor), self.buffers.exact(tensor))

    def _full(self, dtype="float32"):
        return self.buffers.random(self.shape, dtype, self.problem.order)

    def _along(self, axes, dtype="float32"):
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.shape)]
        return self.buffers.random(shape, dtype, self.problem.order)

    def _part(self, axis, first, step=1, order=None):
        """A view of a tensor that is larger along one axis."""
        shape = [2 * size if each == axis else size for each, size in enumerate(self.shape)]
        whole = self.buffers.empty(shape, order=order or self.problem.order)
        return self.buffers.filled(whole.narrow(axis, first, self.shape[axis], step))

    @property
    def _row_axes(self):
        return [axis for axis in range(len(self.shape)) if axis not in self.problem.feature_axes]

    def full(self):
        self._read(self._full())

    def per_feature(self):
        self._read(self._along(self.problem.feature_axes))

    def strided_per_feature(self):
        vector = self._along(self.problem.feature_axes)
        whole = self.buffers.empty((2 * vector.size,))
        self._read(self.buffers.filled(whole.narrow(0, whole.size - 1, vector.size, -2).reshaped(vector.shape)))

    def per_row(self):
        self._read(self._along(self._row_axes))

    def per_image(self):
        """As the gate of a squeeze-and-excitation block."""
        self._read(self._along((0, *self.problem.feature_axes)))

    def scalar(self):
        self._read(self._along(()))

    def number(self):
        self._add(runtime_scalar(1.5), 1.5)

    def position(self):
        """Each element's logical position, which dropout hashes."""
        positions = affine(self.shape, dict(enumerate(dense_strides(self.shape))))
        self._add(positions & 7, np.arange(math.prod(self.shape)).reshape(self.shape) & 7)

    def boolean(self):
        mask = self._full("bool")
        self._add(where(mask, 1.0, -1.0), np.where(self.buffers[mask], 1, -1))

    def integers(self):
        self._read(self._full("int32"))
        self._read(self._along(self.problem.feature_axes, "int64"))

    def half(self):
        self._read(self._full("float16"))

    def gather(self):
        """The lanes of a vector read at different indices."""
        table, indices = self.buffers.random((5,)), self._along(self.problem.feature_axes, "int32")
        self._add(take(table, {0: lift(indices) + 2}), self.buffers.exact(table)[self.buffers[indices] + 2])

    def gather_rows(self):
        """All the lanes of a vector read at one index, as in an embedding."""
        row, indices = self._along(self.problem.feature_axes), self._along(self._row_axes, "int64")
        table = self.buffers.random((5, row.size))
        first_row = table.narrow(0, 0, 1).reshaped(row.shape)
        axis = self._row_axes[0]
        rows = first_row.view(
            [5 if each == axis else size for each, size in enumerate(row.shape)],
            [row.size if each == axis else stride for each, stride in enumerate(first_row.strides)],
        )
        chosen = np.take_along_axis(self.buffers.exact(rows), self.buffers[indices] + 2, axis)
        self._add(take(rows, {axis: lift(indices) + 2}), chosen)

    def window_of_features(self):
        """A residual that is a slice of a wider tensor."""
        self._read(self._part(self._wide_axis, 1))

    @property
    def _wide_axis(self):
        return next((axis for axis in self.problem.feature_axes if self.shape[axis] > 1), self.problem.feature_axes[-1])

    def other_layouts(self):
        self._read(self.buffers.random(self.shape, order=self.problem.other_order))
        self._read(self._part(self.problem.order[-1], 1, 2))
        self._read(self._part(self._row_axes[-1], self.shape[self._row_axes[-1]], -1))

    def store(self):
        self.stores.append((self.buffers.empty(self.shape, order=self.problem.order), self.value, self.expected))

    def store_in_concatenation(self):
        self.stores.append((self._part(self._wide_axis, 2), self.value, self.expected))

    def store_other_types(self):
        half, mask, integer = (self._full(dtype) for dtype in ("float16", "bool", "int32"))
        self.stores.append((half, maximum(SUM, 0.0), np.maximum(self.sums, 0)))
        self.stores.append((mask, SUM > 0.5, self.sums > 0.5))
        self.stores.append((integer, (abs(SUM) + 0.5).to(DType.INT32), abs(self.sums)))

    def store_other_layouts(self):
        transposed = self.buffers.empty(self.shape, order=self.problem.other_order)
        self.stores.append((transposed, self.value, self.expected))
        self.stores.append((self._part(self.problem.order[-1], 1, 2), SUM, self.sums))

    def update(self):
        """SGD with momentum. It reads what it writes, so an element that is finished twice shows."""
        parameter, velocity = self._full(), self._full()
        new, expected = fma(runtime_scalar(0.5), velocity, SUM), 0.5 * self.buffers.exact(velocity) + self.sums
        self.stores.append((parameter, lift(parameter) - new, self.buffers.exact(parameter) - expected))
        self.stores.append((velocity, new, expected))


BROADCASTS = ("per_feature", "strided_per_feature", "per_row", "per_image", "scalar", "number", "position")
TENSORS = ("full", "boolean", "integers", "half", "gather", "gather_rows", "window_of_features")
FUSIBLE = (*BROADCASTS, *TENSORS, "store_in_concatenation", "store_other_types", "update")
CROSSING = ("other_layouts", "per_feature", "position", "store_other_layouts", "update")
# A shallow product runs a short epilogue straight from its registers, so there the kinds come a few at a time.
SHORT = [
    ("per_feature", "per_row", "position", "store_in_concatenation"),
    ("strided_per_feature", "scalar", "number", "half", "store"),
    ("boolean", "integers", "store"),
    ("gather", "store"),
    ("gather_rows", "store"),
    ("store_other_types",),
    ("full", "store", "update"),
]


def run(name, problem, kinds, **tuning):
    """Check the values of an epilogue of these kinds. Return its plan, and the plan that only stores the sums."""
    buffers = Buffers()
    factors = problem.factors(buffers)
    epilogue = Epilogue(problem, buffers, problem.reference(*map(buffers.exact, factors)))
    for kind in kinds:
        getattr(epilogue, kind)()
    only_sums = [(buffers.empty(problem.shape, order=problem.order), SUM)]
    plan, plain = (
        buffers.plan(problem.variant(name), problem.work(factors, stores), **tuning)
        for stores in ([(target, value) for target, value, _ in epilogue.stores], only_sums)
    )
    buffers.run(plan, [target for target, _, _ in epilogue.stores])
    for target, _, expected in epilogue.stores:
        np.testing.assert_allclose(buffers.exact(target), expected, rtol=0, atol=WINOGRAD_ERROR * ("winograd" in name))
    return plan, plain


def case(name, problem, slow=False, **tuning):
    return pytest.param(name, problem, tuning, marks=[pytest.mark.exhaustive] * slow, id=f"{name}-{problem}-{tuning}")


DEPTHWISE = {"inputs": 1, "outputs": 1, "groups": 37}
POINTWISE = {"window": (1, 1), "padding": 0}
CASES = [
    case("cpu_tile", Matmul(37, 83, 70, packed=True)),
    case("cpu_tile", Matmul(37, 83, 20, packed=True), slow=True),
    case("cpu_tile", Matmul(13, 83, 300, batch=2, b_transposed=True), slow=True, depth_step=128),
    case("cpu_tile", Matmul(13, 83, 21, batch=2, a_transposed=True), slow=True),
    case("cpu_dot", Matmul(5, 23, 70, b_transposed=True)),
    case("image_c4", Matmul(5, 23, 70, b_transposed=True)),
    case("gpu_tile", Matmul(37, 84, 70, batch=2), tile=1, parts=1),
    case("gpu_tile", Matmul(37, 83, 70), slow=True, tile=1, parts=1),
    case("gpu_tile", Matmul(37, 84, 70), slow=True, tile=1, parts=4),
    case("gpu_group", Matmul(2, 23, 70, b_transposed=True)),
    case("gpu_columns", Matmul(2, 24, 70), slow=True),
    case("ref", Matmul(5, 23, 70, batch=2)),
    case("cpu_pointwise", Forward(19, 70, **POINTWISE)),
    case("cpu_pointwise", Transposed(19, 70, groups=2, packed=True, **POINTWISE), slow=True),
    case("cpu_direct", Forward(3, 70, stride=2, packed=True)),
    case("cpu_direct", Transposed(21, 40, (3, 1), groups=2, stride=2, padding=0), slow=True),
    case("cpu_direct", Weights(19, 21)),
    case("cpu_depthwise", Forward(**DEPTHWISE, size=(9, 19))),
    case("cpu_depthwise", Transposed(4, 4, (2, 2), groups=9, stride=2, padding=0, size=(8, 38)), slow=True),
    case("cpu_depthwise", Weights(**DEPTHWISE)),
    case("cpu_winograd_4x4", Forward(19, 83, packed=True)),
    case("cpu_winograd_2x2", Transposed(21, 19, groups=2), slow=True),
    case("cpu_winograd", Forward(19, 21, (2, 4), dilation=2, size=(9, 12)), slow=True),
    case("cpu_winograd_4x4", Weights(19, 83), slow=True),
    case("gpu_implicit", Forward(8, 20), tile=1, parts=1),
    case("gpu_implicit", Transposed(7, 6, (2, 2), groups=2, stride=2, padding=0, size=(8, 10)), slow=True, tile=1),
    case("gpu_implicit", Weights(8, 20), slow=True, tile=1, parts=4),
    case("gpu_depthwise", Forward(**DEPTHWISE), slow=True),
    case("gpu_depthwise", Transposed(**DEPTHWISE, stride=2), slow=True),
    case("gpu_depthwise", Weights(**DEPTHWISE), slow=True),
    *(
        case(name, kind(3, 5, groups=2, stride=2), slow=True)
        for name in ("gpu_group", "ref")
        for kind in (Forward, Transposed, Weights)
    ),
]


def test_the_cases_cover_every_variant():
    covered = {(each.values[1].variants, each.values[0]) for each in CASES}
    assert covered == {(kind.variants, each.name) for kind in (Matmul, Forward, Weights) for each in kind.variants}


@pytest.mark.parametrize(("name", "problem", "tuning"), CASES)
def test_every_kind_of_operand_fuses(name, problem, tuning):
    plan, plain = run(name, problem, FUSIBLE, **tuning)
    assert len(plan.launches) == len(plain.launches), plan.notes


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "problem", "tuning"), CASES)
def test_operands_and_targets_in_other_layouts(name, problem, tuning):
    run(name, problem, CROSSING, **tuning)


@pytest.mark.parametrize("kinds", [SHORT[0], *(pytest.param(k, marks=pytest.mark.exhaustive) for k in SHORT[1:])])
def test_short_epilogues_run_straight_from_the_registers(kinds):
    plan, _ = run("cpu_tile", Matmul(37, 23, 20, packed=True), kinds)
    (launch,) = plan.launches
    assert launch.arguments[0].from_registers


@pytest.mark.exhaustive
def test_a_pointwise_convolution_of_planes():
    run("cpu_pointwise", Forward(19, 21, image_order=PLANAR, **POINTWISE), FUSIBLE)


@pytest.mark.parametrize(
    ("layer", "variant", "shapes"),
    [
        (dp.fully_connected, "cpu_tile", [(64, 256), (128, 256)]),
        (dp.convolution, "cpu_pointwise", [(2, 19, 5, 7), (21, 19, 1, 1)]),
    ],
)
def test_dropout_fuses_into_a_compiled_layer(layer, variant, shapes):
    def block(x, weights):
        return dp.dropout(layer(x, weights, activation="relu"), 0.3, seed=1)

    x, weights = device(random(*shapes[0]), "byxf"), device(random(*shapes[1]))
    compiled = dp.compile(block)
    with dp.profile() as profile:
        got = compiled(x, weights)
    assert [record.kernel for record in profile.records] == [variant]
    np.testing.assert_array_equal(got.asnumpy(), block(x, weights).asnumpy())

"""Products and convolutions built directly as works, so that a test can give any variant any epilogue."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import dpnp
import numpy as np

from dpprims.kernels import convolution, matmul
from dpprims.kernels.matmul import image_c4
from dpprims.runtime.executable import Executable
from dpprims.runtime.streams import stream_on
from dpprims.selector import DType, Loop, Params, Planner, Product, Tensor
from dpprims.selector.expression import SUM
from dpprims.selector.loop import restride
from dpprims.selector.tensor import dense_strides
from dpprims.selector.variant import rank
from dpprims.selector.window import Convolution, WeightsGradient, WindowAxis

GUARD = 32  # elements on each side of a buffer, which no kernel may use or change
FEATURES_LAST, PLANAR = (0, 3, 4, 1, 2), (0, 1, 2, 3, 4)  # orders of (batch, group, feature, y, x)


class Buffers:
    """Host memory, one buffer a slot, which `run` copies to the device and back."""

    def __init__(self):
        self.hosts, self._random = [], np.random.default_rng(0)

    def empty(self, shape, dtype="float32", order=None):
        """Filled with NaN, or 77 if the type has none."""
        self.hosts.append(np.full(math.prod(shape) + 2 * GUARD, np.nan if DType(dtype).is_float else 77, dtype))
        return Tensor(len(self.hosts) - 1, tuple(shape), dense_strides(shape, order), dtype, start=GUARD)

    def filled(self, tensor):
        """With small integers, whose sums are exact, so that no slip can hide inside a tolerance."""
        limits = (0, 2) if tensor.dtype == "bool" else tensor.dtype.limits if tensor.dtype.bits == 8 else (-2, 2)
        self[tensor][...] = self._random.integers(*limits, tensor.shape, endpoint=True)
        return tensor

    def random(self, shape, dtype="float32", order=None, packed=False):
        return dataclasses.replace(self.filled(self.empty(shape, dtype, order)), packed=packed)

    def __getitem__(self, tensor):
        """A writable NumPy view of the tensor."""
        host = self.hosts[tensor.slot]
        strides = [stride * host.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, host.dtype, host, tensor.start * host.itemsize, strides)

    def exact(self, tensor):
        return self[tensor].astype("float64")

    def plan(self, variant, work, device=None, precision=DType.FLOAT32, **tuning):
        params, device = Params("test", work, precision=precision), device or stream_on(None).device
        (verdict,) = rank([variant], params, device)
        assert verdict.rejection is None, verdict.rejection
        planner = Planner(device, len(self.hosts))
        planner.run(variant, params, **tuning)
        return planner.finish()

    def run(self, plan, targets):
        """Also checks that nothing but the targets' own elements was written."""
        arrays = [dpnp.asarray(host) for host in self.hosts]
        memory = {slot: array.get_array().usm_data for slot, array in enumerate(arrays)}
        Executable(plan, stream_on(None)).run(memory, [SimpleNamespace(reordered={}) for _ in arrays])
        after = Buffers()
        after.hosts = [array.asnumpy() for array in arrays]
        for target in targets:
            self[target][...] = after[target]
        for expected, got in zip(self.hosts, after.hosts, strict=True):
            np.testing.assert_array_equal(got, expected)


class Problem:
    """The sums of a product or convolution. They have `shape`, and the fast kernels want them in `order`."""

    def variant(self, name):
        return next(variant for variant in self.variants if variant.name == name)

    def check(self, name, device=None, atol=0, **tuning):
        """Store the sums with the named variant, compare them with the reference, and return the plan."""
        buffers = Buffers()
        factors, target = self.factors(buffers), buffers.empty(self.shape, order=self.order)
        plan = buffers.plan(self.variant(name), self.work(factors, [(target, SUM)]), device, **tuning)
        buffers.run(plan, [target])
        np.testing.assert_allclose(buffers[target], self.reference(*map(buffers.exact, factors)), rtol=0, atol=atol)
        return plan


@dataclass(frozen=True)
class Matmul(Problem):
    """(batch, rows, depth) times (batch, depth, columns). A transposed matrix has its last two axes exchanged."""

    rows: int
    columns: int
    depth: int
    batch: int = 1
    packed: bool = False
    a_transposed: bool = False
    b_transposed: bool = False

    variants = (*matmul.VARIANTS, image_c4.VARIANT)
    order, other_order, feature_axes = (0, 1, 2), (2, 1, 0), (2,)

    @property
    def shape(self):
        return self.batch, self.rows, self.columns

    def factors(self, buffers, dtypes=("float32", "float32")):
        orders = [(0, 2, 1) if transposed else None for transposed in (self.a_transposed, self.b_transposed)]
        return (
            buffers.random((self.batch, self.rows, self.depth), dtypes[0], orders[0]),
            buffers.random((self.batch, self.depth, self.columns), dtypes[1], orders[1], self.packed),
        )

    def work(self, factors, stores):
        stores = restride(Loop(self.shape, tuple(stores)).stores, lambda tensor: tensor.along((0, 1, 2), 4))
        a, b = factors[0].along((0, 1, 3), 4), factors[1].along((0, 3, 2), 4)
        return Product.of((*self.shape, self.depth), stores, (3,), a, b, (0, 1)[self.batch > 1 :], (2,))

    def reference(self, a, b):
        return a @ b


@dataclass(frozen=True)
class Forward(Problem):
    """A convolution of an image of `size`, with `inputs` and `outputs` features in each group."""

    inputs: int
    outputs: int
    window: tuple = (3, 3)
    size: tuple = (9, 11)
    batch: int = 2
    groups: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 1
    packed: bool = False
    image_order: tuple = FEATURES_LAST

    variants = tuple(convolution.VARIANTS)
    other_order, feature_axes = PLANAR, (1, 2)

    @property
    def window_axes(self):
        return tuple(WindowAxis(taps, self.stride, self.dilation, self.padding) for taps in self.window)

    @property
    def x_shape(self):
        return self.batch, self.groups, self.inputs, *self.size

    @property
    def weights_shape(self):
        return self.groups, self.outputs, self.inputs, *self.window

    @property
    def y_shape(self):
        pairs = zip(self.size, self.window_axes, strict=True)
        sizes = ((size + 2 * self.padding - axis.span) // self.stride + 1 for size, axis in pairs)
        return self.batch, self.groups, self.outputs, *sizes

    shape = y_shape

    @property
    def order(self):
        return self.image_order

    def factors(self, buffers, dtypes=("float32", "float32")):
        x = buffers.random(self.x_shape, dtypes[0], self.image_order)
        return x, buffers.random(self.weights_shape, dtypes[1], packed=self.packed)

    def work(self, factors, stores):
        return Convolution(*factors, self.window_axes, Loop(self.shape, tuple(stores)))

    def taps(self):
        """For each tap: its index, the slices of the outputs for which it is not padding, and their inputs' slices."""

        def along(axis, size, outputs):
            for tap in range(axis.size):
                places = np.arange(outputs) * axis.stride + tap * axis.dilation - axis.before
                if (inside := np.flatnonzero((places >= 0) & (places < size))).size:
                    first, last = inside[0], inside[-1]
                    yield tap, slice(first, last + 1), slice(places[first], places[last] + 1, axis.stride)

        for pair in itertools.product(*map(along, self.window_axes, self.size, self.y_shape[3:])):
            yield tuple((..., *both) for both in zip(*pair, strict=True))

    def reference(self, x, weights):
        """From the definition, with no product by padding, so it also says where a NaN belongs."""
        y = np.zeros(self.y_shape)
        for tap, outputs, inputs in self.taps():
            y[outputs] += np.einsum("bgiyx,goi->bgoyx", x[inputs], weights[tap])
        return y


class Transposed(Forward):
    """The gradient of `Forward` in its input, which is also a deconvolution."""

    shape = Forward.x_shape

    def factors(self, buffers, dtypes=("float32", "float32")):
        dy = buffers.random(self.y_shape, dtypes[0], self.image_order)
        return dy, buffers.random(self.weights_shape, dtypes[1], packed=self.packed)

    def work(self, factors, stores):
        dy, weights = factors
        return Convolution(
            dy, weights.transpose((0, 2, 1, 3, 4)), self.window_axes, Loop(self.shape, tuple(stores)), True
        )

    def reference(self, dy, weights):
        dx = np.zeros(self.x_shape)
        for tap, outputs, inputs in self.taps():
            dx[inputs] += np.einsum("bgoyx,goi->bgiyx", dy[outputs], weights[tap])
        return dx


class Weights(Forward):
    """The gradient of `Forward` in its weights."""

    variants = tuple(convolution.WEIGHTS_VARIANTS)
    shape = Forward.weights_shape
    order, other_order, feature_axes = (0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (0, 1)

    def factors(self, buffers):
        return tuple(buffers.random(shape, order=self.image_order) for shape in (self.x_shape, self.y_shape))

    def work(self, factors, stores):
        return WeightsGradient(*factors, self.window_axes, Loop(self.shape, tuple(stores)))

    def reference(self, x, dy):
        dweights = np.zeros(self.weights_shape)
        for tap, outputs, inputs in self.taps():
            dweights[tap] = np.einsum("bgiyx,bgoyx->goi", x[inputs], dy[outputs])
        return dweights

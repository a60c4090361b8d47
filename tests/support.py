"""Arrays in every form, comparison with float64, and forcing that proves which variant ran."""

import contextlib
from unittest import mock

import dpnp
import numpy as np
import pytest
import torch

import dpprims as dp
from dpprims.core.prepared import forget_choices
from dpprims.runtime.streams import stream_on
from dpprims.selector.tensor import LAYOUTS
from tests.processes import python as python

torch.set_num_threads(1)
TOLERANCE = {"float16": 1.5e-3, "float32": 4e-6, "float64": 1e-12}  # of each element, or of the typical one
QUANTISED_PRIMITIVES = (
    "quantize", "dequantize", "quantization_parameters", "centred_sum", "integer_gemm", "integer_convolution",
)  # fmt: skip
FORMS = ("bfyx", "byxf", "yxfb", "fyxb", "padded", "stepped", "reversed")


def slow(*values):
    """A case of a parametrised test that runs only with the exhaustive ones."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def random(*shape, dtype="float32", seed=None):
    """Seeded by the shape unless told otherwise, so give arrays of one shape different seeds."""
    return np.asarray(np.random.default_rng([*shape, seed or 0]).standard_normal(shape), dtype=dtype)


def device(host, form=None):
    """`host` on the device: dense in a named layout, or as a view whose surroundings are NaN or 77."""
    if host is None:
        return None
    host = np.asarray(host)
    if form is None or host.ndim == 0:
        return dpnp.asarray(host, order="C")
    if form in LAYOUTS:
        order = [axis for axis in LAYOUTS[form] if axis < host.ndim] + list(range(len(form), host.ndim))
        return dpnp.asarray(np.ascontiguousarray(host.transpose(order))).transpose(np.argsort(order).tolist())
    shape, index = {
        "padded": ([n + 3 for n in host.shape], tuple(slice(1, n + 1) for n in host.shape)),
        "stepped": ([2 * n for n in host.shape], (slice(1, None, 2),) * host.ndim),
        "reversed": (host.shape, (slice(None, None, -1),) * host.ndim),
    }[form]
    whole = np.full(shape, np.nan if host.dtype.kind == "f" else 77, host.dtype)
    whole[index] = host
    return dpnp.asarray(whole)[index]


def exact(*hosts):
    """As float64 tensors that record gradients."""
    tensors = [None if h is None else torch.tensor(np.asarray(h, "float64"), requires_grad=True) for h in hosts]
    return tensors if len(tensors) > 1 else tensors[0]


def assert_close(got, expected, terms=1):
    """Each element within the tolerance of `got`'s type, relative to itself plus the root mean square of all.

    The rounding of a float32 sum grows with the root of its `terms`; the tolerance allows for 256.
    """
    expected = np.asarray(expected.detach() if isinstance(expected, torch.Tensor) else expected, "float64")
    got, tolerance = (
        got.asnumpy(),
        TOLERANCE[got.dtype.name] * (max(terms / 256, 1) ** 0.5 if got.dtype == "float32" else 1),
    )
    assert got.shape == expected.shape
    finite = expected[np.isfinite(expected)]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    np.testing.assert_allclose(got.astype("float64"), expected, rtol=tolerance, atol=tolerance * typical)


@contextlib.contextmanager
def forced(variant, *primitives):
    with contextlib.ExitStack() as stack:
        for primitive in primitives:
            stack.enter_context(dp.force_kernel(primitive, variant))
        profile = stack.enter_context(dp.profile())
        yield
    for primitive in primitives:
        kernels = {record.kernel for record in profile.records if record.primitive == primitive}
        assert variant in kernels, profile


@contextlib.contextmanager
def described_as(change):
    """Plan for another description of the device, and run on the real one."""
    stream = stream_on(None)
    try:
        with mock.patch.object(stream, "device", change(stream.device)):
            forget_choices()
            yield
    finally:
        forget_choices()


def check_with_gradients(ours, our_gradients, theirs, *hosts, form=None, terms=1):
    """`ours(*arrays)` and `our_gradients(dy, *arrays)` against `theirs` and its autograd in float64."""
    leaves = [exact(host) for host in hosts]
    expected = theirs(*leaves)
    dy = random(*expected.shape, dtype=hosts[0].dtype, seed=99)
    expected.backward(exact(dy))
    arrays = [device(host, form) for host in hosts]
    assert_close(ours(*arrays), expected, terms)
    gradients = our_gradients(device(dy, form), *arrays)
    for got, leaf in zip(gradients if isinstance(gradients, tuple | list) else [gradients], leaves, strict=False):
        assert_close(got, leaf.grad, terms)


def check_primitive(name, theirs, hosts, *args, form=None, terms=1, **options):
    """For a primitive whose arrays come first, and whose gradient is `<name>_grad`."""
    ours, gradients = getattr(dp, name), getattr(dp, f"{name}_grad")
    functions = (
        lambda *arrays, function=function: function(*arrays, *args, **options) for function in (ours, gradients)
    )
    check_with_gradients(*functions, theirs, *hosts, form=form, terms=terms)

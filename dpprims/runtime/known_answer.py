"""Checks a dot-product instruction against NumPy, on this CPU and through this driver, before any plan uses it."""

import warnings

import numpy as np

from dpprims.kernels.language.micro_kernel import MicroKernel
from dpprims.kernels.matmul.known_answer import multiply_words
from dpprims.runtime.internals import new_array, numpy_view
from dpprims.runtime.stream import Host, Stream
from dpprims.selector import Constants, Dispatch, DType, Launch
from dpprims.selector.tensor import Slots

ROWS = 16
EXACT_IN_BFLOAT16 = -128, 128


def _members(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Host:
    """Return random integers of the type. The first two rows hold its limits, where a saturating sum would show."""
    lowest, highest = EXACT_IN_BFLOAT16 if dtype.is_float else dtype.limits
    members = random.integers(lowest, highest, shape, endpoint=True)
    members[0], members[1] = lowest, highest
    return members


def _words(members: Host, dtype: DType) -> Host:
    stored = (
        (members.astype("float32").view("uint32") >> 16).astype("uint16") if dtype.is_float else members.astype(dtype)
    )
    return stored.view("int32")[..., 0]


def gives_known_answer(micro_kernel: MicroKernel, stream: Stream) -> bool:
    """Return whether the instruction's results are right, and warn if they are not."""
    lanes, depth, random = stream.device.lanes, micro_kernel.depth_per_word, np.random.default_rng(0)
    a = _members(micro_kernel.a_type, (ROWS, depth), random)
    b = _members(micro_kernel.b_type, (ROWS, lanes, depth), random)
    sums = random.integers(-1000, 1000, (ROWS, lanes))
    expected = (sums + np.einsum("rk,rlk->rl", a, b)).astype(micro_kernel.accumulator)
    hosts = _words(a, micro_kernel.a_type), _words(b, micro_kernel.b_type), sums.astype(micro_kernel.accumulator)
    slots, memory = Slots(0), [stream.pool.allocate(host.nbytes) for host in hosts]
    tensors = [slots.new(host.shape, DType(host.dtype.name)) for host in hosts]
    arguments = Constants(micro_kernel=micro_kernel, lanes=lanes), *tensors
    commands = stream.load([Launch("known_answer", multiply_words, arguments, Dispatch(1, on_cores=True))])
    with stream.lock:
        for host, block in zip(hosts, memory, strict=True):
            stream.upload(host, block)
        commands.run(dict(enumerate(memory)))
    got = numpy_view(new_array(sums.shape, expected.dtype.str, (lanes, 1), memory[-1]).get_array())
    if not (is_right := np.array_equal(got, expected)):
        message = f"{micro_kernel.mnemonic} gave a wrong result on {stream.device.name}, so dpprims does not use it"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return is_right

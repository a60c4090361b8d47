"""Work divides evenly among many cores. This is worked out from the plans, and nothing is timed.

To find a core's share, a kernel's own source is run as Python with that core's `item_id`. It is stopped short of the
arithmetic on tensors, so only the code that hands out the tasks runs.
"""

import dataclasses
import functools
import math
import types
from typing import NamedTuple

import dpnp
import numpy as np
import optree
import pytest
import torch.nn.functional as F
from torch import nn

import dpprims as dp
from benchmarks import translation
from benchmarks.architectures import IMAGE_MODELS
from dpprims.graph.planning import plan_steps
from dpprims.kernels.attention.formulas import Attention
from dpprims.kernels.language.functions import Function
from dpprims.kernels.matmul.matrices import MULTIPLY_ADDS_PER_BYTE
from dpprims.runtime.streams import stream_on
from dpprims.selector import Product, Tensor, ceil_div
from dpprims.selector.dispatch import BYTES_PER_CORE
from dpprims.selector.window import Convolution
from tests.kernels.lowering import lowered_by
from tests.kernels.problems import Forward, Matmul
from tests.recorded_devices import EPYC_96, RYZEN_8, XEON_32
from tests.support import assert_close, described_as, device, exact, random

MAX_IMBALANCE = 1.3

# For the kernels whose tasks differ in size: the function that is called once a task, and that task's size. A ragged
# register tile costs as much as a whole one.
TASK_SIZES = {
    "multiply_blocks": (
        "_multiply_block",
        lambda c, block, *_: ceil_div(block.bottom - block.top, c.tile.rows) * ceil_div(block.columns, c.tile.columns),
    ),
    "convolve_tiles": ("_transform_outputs", lambda c, task, *_: ceil_div(task.tiles, c.register_tile.rows)),
    "convolve_depthwise": (
        "_convolve_band",
        lambda c, band, *_: (band.bottom - band.top) * ceil_div(band.end_feature - band.first_feature, c.lanes),
    ),
    "attend": ("_each_row", lambda step, operands, head, top, blocks, rows, keys: rows * keys),
}
MULTIPLYING_KERNELS = {*TASK_SIZES, "multiply_rows"}
TASK_ARITHMETIC = {"share", "size_of", "_next_band", "task_at", "visible_keys"}  # these run; all others do nothing


class _Shared(Exception):
    """Stops a kernel whose tasks are equal, as soon as it has asked for its share of them."""


def _as_python(function, replacements):
    source = function.source
    names = {name: each for name, each in source.__globals__.items() if name in source.__code__.co_names}
    for name, each in names.items():
        if name in replacements:
            names[name] = replacements[name]
        elif isinstance(each, Function):
            names[name] = _as_python(each, replacements) if name in TASK_ARITHMETIC else lambda *_: None
    return types.FunctionType(source.__code__, names)


def work_of_core(launch, core):
    replacements = {
        "item_id": lambda: core,
        "item_count": lambda: launch.dispatch.groups,
        "unravel": np.unravel_index,
        "position_of": lambda length, item, limit: length,
        "at": lambda operands, index: operands,
    }
    sizes = []
    if launch.kernel.__name__ in TASK_SIZES:
        name, size = TASK_SIZES[launch.kernel.__name__]
        _as_python(launch.kernel, replacements | {name: lambda *args: sizes.append(size(*args))})(*launch.arguments)
        return sum(sizes)

    def share(count):
        first, last = _as_python(launch.kernel.source.__globals__["share"], replacements)(count)
        raise _Shared(last - first)

    with pytest.raises(_Shared) as shared:
        _as_python(launch.kernel, replacements | {"share": share})(*launch.arguments)
    return shared.value.args[0]


def busiest_fraction(launch):
    work = [work_of_core(launch, core) for core in range(launch.dispatch.groups)]
    return max(work) / sum(work)


def multiply_adds(work):
    if isinstance(work, Convolution):
        return work.result.size * math.prod(work.weights.shape[2:])
    if isinstance(work, Attention):
        return math.prod(work.shape) * (work.q.shape[3] + work.v.shape[3])
    assert isinstance(work, Product)
    return work.size


def cost_of(launch, work):
    """In bytes moved, with multiply-adds converted at the selector's rate."""
    if launch.kernel.__name__ in MULTIPLYING_KERNELS:
        return sum(each.nbytes for each in work.sources + work.targets) + multiply_adds(work) / MULTIPLY_ADDS_PER_BYTE
    return sum(each.nbytes for each in optree.tree_leaves(launch.arguments) if isinstance(each, Tensor))


class Layer(NamedTuple):
    cost: float
    busiest: float  # the cost of the busiest core's share
    launch: object


def layers_on(cpu, name):
    launches = [
        (launch, each.step.work) for each in plan_steps(lowered(name), cpu, {}) for launch in each.plan.launches
    ]
    return [Layer(cost := cost_of(launch, work), cost * busiest_fraction(launch), launch) for launch, work in launches]


def minilm():
    """The encoder of all-MiniLM-L6-v2."""
    layers = (nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True) for _ in range(6))
    return nn.Sequential(nn.LayerNorm(384), *layers)


NETWORKS = {
    "ResNet-50": (IMAGE_MODELS["ResNet-50"], (1, 3, 224, 224)),
    "MobileNetV2": (IMAGE_MODELS["MobileNetV2"], (1, 3, 224, 224)),
    "MiniLM": (minilm, (1, 128, 384)),
}


@functools.cache
def lowered(name):
    make, shape = NETWORKS[name]
    model = make().eval()
    params = translation.parameters_of(model)
    network = dp.compile(lambda x: translation.forward(model, params, x), freeze=True)
    return lowered_by(lambda: network(dpnp.empty(shape, dtype="float32")))


@pytest.mark.parametrize("cpu", [RYZEN_8, XEON_32, EPYC_96], ids=lambda cpu: f"{cpu.compute_units} cores")
@pytest.mark.parametrize("name", NETWORKS)
def test_the_busiest_core_has_nearly_an_even_share(name, cpu):
    """A core is worth waking for `BYTES_PER_CORE` of work, so a layer is large if it has that much for every core.

    The bound holds for the large layers alone. It also holds for all layers, where the even share of a small one is
    `BYTES_PER_CORE`.
    """
    layers, cores = layers_on(cpu, name), cpu.compute_units
    large = [layer for layer in layers if layer.cost >= cores * BYTES_PER_CORE]
    for chosen in (large, layers):
        even = sum(max(layer.cost / cores, min(layer.cost, BYTES_PER_CORE)) for layer in chosen)
        assert sum(layer.busiest for layer in chosen) <= MAX_IMBALANCE * even


def test_a_small_depthwise_layer_uses_more_cores_than_it_has_rows():
    launches = [layer.launch for layer in layers_on(XEON_32, "MobileNetV2")]
    last = next(launch for launch in reversed(launches) if launch.variant == "cpu_depthwise")
    assert last.arguments[4] == (1, 7, 7, 960)
    assert last.dispatch.groups > 7


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("cpu_tile", Matmul(49, 200, 1100, packed=True)),
        ("cpu_tile", Matmul(150, 200, 90)),
        ("cpu_depthwise", Forward(1, 1, groups=1001, size=(7, 7), batch=1, packed=True)),
        ("cpu_winograd_4x4", Forward(70, 90, size=(14, 14), batch=1, packed=True)),
    ],
    ids=str,
)
def test_plans_for_many_cores_give_right_values(name, problem):
    for cores in (8, 32, 96):
        cpu = dataclasses.replace(stream_on(None).device, compute_units=cores)
        plan = problem.check(name, cpu, atol=0.02 * ("winograd" in name))
        assert plan.launches[-1].dispatch.groups > 7


def test_calls_that_are_planned_for_96_cores_give_right_values():
    heads, x, weights = [random(1, 12, 128, 32, seed=seed) for seed in range(3)], random(1, 1280), random(1000, 1280)
    with described_as(lambda cpu: dataclasses.replace(cpu, compute_units=96)), dp.profile() as profile:
        attended, logits = dp.attention(*map(device, heads)), dp.fully_connected(device(x), dp.pack(device(weights)))
    assert {"cpu_fused", "cpu_dot"} <= {record.kernel for record in profile.records}
    assert_close(attended, F.scaled_dot_product_attention(*exact(*heads)))
    assert_close(logits, F.linear(*exact(x, weights)), terms=1280)

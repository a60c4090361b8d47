"""Types, the `Work` protocol, and what keys decide."""

import struct
from dataclasses import dataclass, replace

import numpy as np
import pytest

import dpprims as dp
from dpprims.core.primitive import PRIMITIVES, Primitive
from dpprims.graph.fusion import fuse
from dpprims.graph.lowering import lower
from dpprims.graph.tracer import Tracer
from dpprims.kernels import elementwise, reduction
from dpprims.kernels.activations import FORMULAS
from dpprims.kernels.language import barrier, kernel, load, private_of, store
from dpprims.selector import (
    EVERYTHING,
    FOR_GPU,
    ON_REQUEST,
    Capability,
    Constants,
    Dispatch,
    DType,
    Feature,
    LocalMemory,
    Loop,
    Number,
    Params,
    ParamsKey,
    Tensor,
    Variant,
    Work,
)
from dpprims.selector.dtype import ARRAY_TYPES
from dpprims.selector.expression import SUM, affine, exp, lift, reduce_sum, where
from dpprims.selector.program import Operands
from dpprims.selector.tensor import dense_strides
from dpprims.selector.variant import rank
from tests.recorded_devices import ARC
from tests.support import device


def tensor(slot, dtype="float32", shape=(4, 4)):
    return Tensor(slot, shape, dense_strides(shape), dtype)


FLAG, COUNT, HALF = (lift(tensor(0, dtype)) for dtype in ("bool", "int32", "float16"))


@pytest.mark.parametrize("dtype", ARRAY_TYPES)
def test_a_types_format_follows_from_its_kind_and_width(dtype):
    assert struct.pack(dtype.struct_format, 1) == np.ones((), dtype.value).tobytes()


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        (FLAG & (HALF > 0), "bool"),
        (FLAG + FLAG, "int32"),
        (COUNT & 7, "int32"),
        (where(HALF, COUNT, 1 << 40), "int64"),
        (affine((4, 4), {0: 1}) * 2, "int64"),
        (COUNT / 2, "weak_float"),
        (exp(COUNT), "weak_float"),
        (HALF * 0.5, "float32"),
        (HALF.to(DType.INT32), "int32"),
        (COUNT.to(DType.FLOAT16), "float32"),
    ],
    ids=lambda each: each if isinstance(each, str) else each.op,
)
def test_expressions_are_typed(expression, dtype):
    assert expression.dtype == dtype


def test_a_loop_keeps_its_compute_type_whichever_tensors_remain():
    integers = [(tensor(1, "int32", (4, 1)), reduce_sum(COUNT))]
    assert Loop((4, 4), tuple(integers), (1,)).accumulator_type == "int64"
    floating = Loop((4, 4), ((tensor(1, shape=(4, 1)), reduce_sum(COUNT)),), (1,))
    assert floating.with_stores(integers).collapsed.replaced({}).accumulator_type == "float32"


@dataclass(frozen=True, eq=False)
class Reversal(Work):
    x: Tensor
    result: Loop

    @property
    def main_sources(self):
        return [self.x]

    @property
    def epilogue(self):
        return self.result


def test_a_new_work_is_one_class():
    def infer(call, x):
        return Reversal(x, Loop(x.shape, ((call.result_like(x), SUM),)))

    tracer = Tracer("test")
    with tracer.active():
        x, residual = tracer.input(tensor(0)), tracer.input(tensor(0))
        tracer.graph.outputs = [tracer.record(Primitive("reversal", infer, []), (x,), (), None) * x + residual]
    lowered = lower(tracer.graph, [tensor(0)])
    fuse(lowered)
    (step,) = lowered.steps
    assert isinstance(step.work, Reversal)
    assert (step.reads, [each.slot for each in step.work.overwritable]) == ({0, 1}, [1])


@pytest.mark.parametrize(
    ("name", "operands", "options", "features"),
    [
        ("gemm", (tensor(0), tensor(1), None, None), (None, None), Feature.NONE),
        ("scale", (tensor(0), Number(1), Number(2), None, None), (1, None), Feature.BIAS_PER_FEATURE),
        ("scale", (tensor(0), Number(1), tensor(2), None, None), (1, None), Feature.BIAS_PER_OUTPUT),
        ("softmax_grad", (tensor(0), tensor(1)), (1,), Feature.GRADIENT),
        ("activation", (tensor(0), Number(1), None), (FORMULAS["elu"],), Feature.NONE),
        ("activation", (tensor(0), tensor(1, shape=(4,)), None), (FORMULAS["elu"],), Feature.ACTIVATION_PER_FEATURE),
        ("fully_connected_grad_weights", (*map(tensor, range(3)), None), (None,), Feature.GRADIENT | Feature.NO_BIAS),
    ],
)
def test_features_are_derived_from_the_call(name, operands, options, features):
    assert PRIMITIVES[name].check(operands, options).params.features == features


def test_the_key_and_not_the_name_keeps_a_variant_for_gpus():
    params, cpu = Params("copy", Loop((4, 4), ((tensor(1), HALF),))), replace(ARC, capabilities=Capability.CPU)
    variants = [Variant("wide", FOR_GPU, print, 1), Variant("gpu_or_not", ParamsKey(), print, 2)]
    assert [(each.variant.name, each.priority) for each in rank(variants, params, cpu)] == [
        ("gpu_or_not", 2),
        ("wide", ON_REQUEST),
    ]
    assert list(ParamsKey(requires=Capability.AVX512).mismatches(params, cpu)) == ["needs a device with avx512"]


def test_the_key_decides_which_reductions_a_variant_takes():
    loop = Loop((4, 4), ((tensor(1, "int32", (4, 1)), reduce_sum(COUNT)),), (1,))
    reasons = {each.variant.name: each.rejection for each in rank(reduction.VARIANTS, Params("sum", loop), ARC)}
    assert (reasons["gpu_group"], reasons["gpu_unrolled"]) == ("does not accumulate in int64", "takes only windows")
    assert set(dp.variants("pooling")) ^ set(dp.variants("reduce")) == {
        "cpu_interleaved",
        "cpu_unrolled",
        "gpu_unrolled",
        "cpu_split",
    }


@kernel
def through_memory(c, x, y, local):
    own = private_of(c.dtype, 4)
    for number in range(4):
        store(own, (number,), load(x, (number,)))
    for number in range(4):
        store(local, (3 - number,), load(own, (number,)))
    barrier()
    for number in range(4):
        store(y, (number,), load(local, (number,)))


@pytest.mark.parametrize(
    "host",
    [np.arange(4) + (1 << 60), np.array([0.1, 2, 3, 4], "float16"), np.arange(4) > 2],
    ids=lambda x: x.dtype.name,
)
def test_private_and_local_memory_take_any_type(host, monkeypatch):
    def plan(params, planner):
        (x,), (y,) = params.work.sources, params.work.targets
        planner.launch(through_memory, Dispatch(1), Constants(dtype=x.dtype), x, y, LocalMemory(4, x.dtype))

    monkeypatch.setattr(PRIMITIVES["reorder"], "variants", [*elementwise.VARIANTS, Variant("flip", EVERYTHING, plan)])
    with dp.force_kernel("reorder", "flip"):
        np.testing.assert_array_equal(dp.reorder(device(host)).asnumpy(), host[::-1])


def test_a_residual_on_either_side_of_the_sum_makes_one_program():
    y, bias, residual = (Tensor(slot, (4,), (1,), DType.FLOAT32) for slot in range(3))
    first, second = (
        Operands().program([(y, value)], given=[SUM])
        for value in (lift(residual) + (lift(bias) + SUM), SUM + lift(bias) + lift(residual))
    )
    assert first == second

"""The kernel language's workarounds for the faults of numba-dpex and of the OpenCL driver."""

import math

import dpnp
import numpy as np
import pytest
import torch

import dpprims as dp
from dpprims.kernels.language import View, device_function, inline, item_id, kernel, load, store
from dpprims.runtime.executable import Executable
from dpprims.runtime.streams import stream_of
from dpprims.selector import Constants, Dispatch, DType, Launch, Number, Plan, Tensor
from dpprims.selector.tensor import NO_SLOT
from tests.support import python


def launched(function, *more):
    """Run `function` on six work-items, with an array of eight -1s as its first argument, and return that array."""
    y = dpnp.full(8, -1, dtype="int64")
    launch = Launch("test", kernel(function), (Tensor(0, (8,), (1,), "int64"), *more), Dispatch(2, 3))
    Executable(Plan((launch,)), stream_of(y.sycl_queue)).run({0: y.get_array().usm_data})
    return y.asnumpy().tolist()


def test_exactly_the_items_asked_for_run():
    def number(y: View):
        store(y, (item_id(),), item_id())

    assert launched(number) == [0, 1, 2, 3, 4, 5, -1, -1]


def test_a_division_by_zero_does_not_end_the_item():
    def divide(y: View, zero: int):
        store(y, (item_id(),), load(y, (7,)) // zero * 0 + 5)

    assert launched(divide, 0)[:6] == [5] * 6


def test_branches_on_an_index_build():
    def branch(y: View, first: int, second: int):
        if item_id() % 4 == 0:
            store(y, (item_id(),), 7)
        elif item_id() % 4 == 1:
            for value in (first, second):
                store(y, (item_id(),), load(y, (item_id(),)) + value)
        elif item_id() % 4 == 2:
            store(y, (item_id(),), 9)

    assert launched(branch, 10, 20) == [7, 29, 9, -1, 7, 29, -1, -1]


@inline
def convert(c, x, narrow, loaded, cast):
    value = load(x, (0,), c.lanes)
    store(narrow, (0,), value, c.lanes)
    store(loaded, (0,), load(narrow, (0,), c.lanes), c.lanes)
    store(cast, (0,), value.to(narrow.kind.dtype), c.lanes)


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.INT8, DType.UINT8, DType.INT16])
def test_narrow_types_round_and_wrap_as_in_pytorch(dtype):
    def conversions(c: Constants, x: View, narrow: View, loaded: View, cast: View):
        convert(c, x, narrow, loaded, cast)

    # Two ties, a value just above one, the largest float32, -0, a denormal, and NaNs at both ends of their range.
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x80000000, 0x00018000, 0x7F800001, 0xFFFFFFFF]
    integers = np.array([-32769, -129, -1, 127, 128, 255, 256, 40000], "int32")
    x = np.array(bits, "uint32").view("float32") if dtype.is_float else integers
    arrays = [dpnp.asarray(x) for _ in range(4)]
    tensors = [Tensor(slot, (8,), (1,), dtype if slot == 1 else dtype.compute_type) for slot in range(4)]
    launch = Launch("test", kernel(conversions), (Constants(lanes=8), *tensors), Dispatch(1, 1))
    bindings = {slot: each.get_array().usm_data for slot, each in enumerate(arrays)}
    Executable(Plan((launch,)), stream_of(arrays[0].sycl_queue)).run(bindings)
    expected = torch.from_numpy(x).to(getattr(torch, dtype)).to(getattr(torch, dtype.compute_type)).numpy()
    for got in arrays[2:]:
        np.testing.assert_array_equal(got.asnumpy(), expected)


def test_an_argument_of_no_known_kind_is_refused():
    with pytest.raises(TypeError, match=r"cannot take 0\.5"):
        launched(lambda y, number: None, 0.5)


def test_the_math_module_and_powers_work_in_device_code():
    def mixed(y: View, x: float):
        store(y, (item_id(),), int(math.sqrt(x) + math.floor(abs(-x)) + x % 5 + x // 5) + int(x) ** item_id())

    assert launched(mixed, Number(NO_SLOT, DType.FLOAT64, 9.0))[:3] == [18, 26, 98]


def test_tuples_that_are_indexed_carried_round_a_loop_and_chosen_between():
    def shuffle(y: View, first: int, second: int):
        pairs, carried = ((first, second), (second, first)), (0, (1, 2))
        for _ in range(item_id()):
            carried = carried[1][1], (carried[0], carried[1][0])
        chosen = pairs[item_id() % 2] if item_id() < 4 else carried[1]
        store(y, (item_id(),), chosen[0] * 100 + carried[0])

    assert launched(shuffle, 7, 8) == [700, 802, 701, 800, 2, 201, -1, -1]


def test_a_device_function_is_specialised_for_none_and_for_the_length_of_a_tuple():
    @device_function
    def total(items, extra):
        return len(items) + (extra if extra is not None else 0) + (1000 if extra else 0)

    def sums(y: View, ten: int):
        store(y, (0,), total((ten,), None))
        store(y, (1,), total((ten, ten), ten))

    assert launched(sums, 10)[:2] == [1, 1012]


@pytest.mark.exhaustive
def test_a_cpu_with_seven_cores_and_sixteen_registers_of_eight_lanes():
    done = python(
        """
        import dataclasses, dpprims as dp
        from dpprims.runtime import devices, stream
        stream.describe = lambda device: dataclasses.replace(devices.describe(device), lanes=8, compute_units=7)
        from tests.primitives import test_batch_norm, test_convolution, test_fully_connected
        from tests.primitives.test_gemm_and_attention import check_attention
        from tests.support import device, random
        print(dp.explain("activation", device(random(1)), "relu").problem)
        test_batch_norm.check((5, 19, 7, 9), "bfyx", "float16")
        test_batch_norm.check((9, 19, 23, 29), "byxf")
        test_fully_connected.check((37, 3, 5, 9), (43, 135), "byxf", packed=True)
        test_fully_connected.check((70, 2500), (333, 2500))
        test_convolution.check((3, 53, 23, 18), (117, 53, 3, 3), packed=True, padding=1)
        test_convolution.check((4, 37, 34, 21), (37, 1, 3, 3), groups=37, padding=1)
        check_attention(201, 150, causal=True)
        """,
        CL_CONFIG_CPU_TARGET_ARCH="core-avx2",
    )
    assert "7 units of 8 lanes" in done.stdout


def test_more_than_two_to_the_31_elements():
    x = dpnp.zeros((1 << 31) + 70, dtype="bool")
    x[-3] = True
    dp.eltwise("eq", x, False, out=x)
    np.testing.assert_array_equal(x[-5:].asnumpy(), [True, True, False, True, True])
    assert bool(x[0]) and bool(x[1 << 30])

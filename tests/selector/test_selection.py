from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpprims.core.primitive import PRIMITIVES
from dpprims.kernels.activations import FORMULAS
from dpprims.selector import Capability, Feature, NoKernelError, ParamsKey, Tensor, Variant, group_each, item_each
from dpprims.selector.tensor import LAYOUTS, dense_strides
from dpprims.selector.tuning import Choice
from dpprims.selector.variant import rank, select_variant
from tests.recorded_devices import ARC, IRIS_XE
from tests.support import python


def tensor(slot, shape=(2, 3, 4, 5), layout=None, dtype="float32", **more):
    return Tensor(slot, shape, dense_strides(shape, LAYOUTS.get(layout)), dtype, **more)


def gradient(dy, x, a=None):
    return PRIMITIVES["activation_grad"].check((dy, x, a, None), (FORMULAS["leaky_relu" if a else "relu"],)).params


def layer(weights=None, bias=None):
    return (
        PRIMITIVES["fully_connected"]
        .check((tensor(0, (2, 3)), weights or tensor(1, (4, 3)), bias, None, None), (None, None))
        .params
    )


PLAIN = gradient(tensor(0), tensor(1))


def without(feature):
    return ParamsKey(features=~feature)


@pytest.mark.parametrize(
    ("key", "params", "reason"),
    [
        (
            ParamsKey(input_types=frozenset({"float32"})),
            gradient(tensor(0, dtype="float16"), tensor(1)),
            "float16 input",
        ),
        (ParamsKey(output_types=frozenset({"float16"})), PLAIN, "float32 output"),
        (ParamsKey(weights_types=frozenset({"float32"})), layer(tensor(1, (4, 3), dtype="float16")), "float16 weights"),
        (ParamsKey(input_layouts=frozenset({"bfyx"})), gradient(tensor(0), tensor(1, layout="byxf")), "input in bfyx"),
        (ParamsKey(output_layouts=frozenset({"byxf"})), PLAIN, "output in byxf"),
        (ParamsKey(weights_layouts=frozenset({"fb"})), layer(), "weights in fb"),
        (without(Feature.OFFSET), gradient(tensor(0), tensor(1, offset=True)), "offset"),
        (without(Feature.PITCHES), gradient(tensor(0), tensor(1, (2, 3, 4, 9)).narrow(3, 0, 5)), "pitches"),
        (without(Feature.BATCHING), PLAIN, "batching"),
        (without(Feature.GRADIENT), PLAIN, "gradient"),
        (without(Feature.ACTIVATION_PER_FEATURE), gradient(tensor(0), tensor(1), tensor(2, (3,))), "per_feature"),
        (without(Feature.NO_BIAS), layer(), "no_bias"),
        (without(Feature.BIAS_PER_FEATURE), layer(bias=tensor(2, (4,))), "bias_per_feature"),
        (without(Feature.BIAS_PER_OUTPUT), layer(bias=tensor(2, (2, 4))), "bias_per_output"),
        (ParamsKey(requires=Capability.CPU), PLAIN, "needs a device with cpu"),
    ],
)
def test_each_part_of_a_key_rejects_with_a_reason(key, params, reason):
    assert not list(ParamsKey().mismatches(params, ARC))
    (mismatch,) = key.mismatches(params, ARC)
    assert reason in mismatch


def test_axes_of_size_one_fit_several_layouts():
    assert tensor(0, (1, 3, 4, 5)).layouts == ("bfyx", "fyxb")
    assert tensor(0, (1, 1, 4, 5)).layouts == ("bfyx", "byxf", "yxfb", "fyxb")


def test_ranking_is_by_priority_then_by_place_in_the_list():
    def variant(name, priority, reason=None):
        return Variant(name, ParamsKey(), print, priority, lambda params, device: reason)

    offered = [variant("refuses", 1, "does not want to"), variant("slow", 9), variant("first", 5), variant("second", 5)]
    assert [verdict.variant.name for verdict in rank(offered, PLAIN, ARC)] == ["first", "second", "slow", "refuses"]


def test_float64_is_refused_where_the_device_lacks_it():
    params = gradient(tensor(0, dtype="float64"), tensor(1, dtype="float64"))
    with pytest.raises(NoKernelError, match="ref needs a device with float64"):
        select_variant(PRIMITIVES["activation_grad"].variants, params, IRIS_XE)


@given(st.integers(1, 1 << 40), st.sampled_from([32, 64, 1024]))
def test_dispatch_sizes_keep_to_the_devices_limits(count, limit):
    device = replace(ARC, max_work_group_size=limit)
    for dispatch in (item_each(device, count), group_each(device, count, count)):
        assert dispatch.group_size <= limit
        assert 0 < dispatch.groups * dispatch.group_size < 1 << 31


@pytest.mark.parametrize("stored", [b"", b"[]", b"\xff", b'{"format": 1, "variant": "gone", "tuning": {}}'])
def test_a_damaged_or_stale_tuning_record_is_ignored(stored):
    assert Choice.loads(stored, rank(PRIMITIVES["activation_grad"].variants, PLAIN, ARC)) is None


def test_a_tuning_record_of_format_1():
    stored = b'{"format": 1, "problem": "", "variant": "gpu_vector", "tuning": {"lanes": 8}}'
    choice = Choice.loads(stored, rank(PRIMITIVES["activation_grad"].variants, PLAIN, ARC))
    assert (choice.variant.name, choice.tuning) == ("gpu_vector", {"lanes": 8})


def test_planning_needs_no_compiler():
    python("""
        import sys, dpnp, dpprims as dp
        x = dpnp.ones((4, 4), dtype="float32")
        assert dp.explain("fully_connected", x, x).plan.launches and "dpprims.runtime.workers" not in sys.modules
    """)

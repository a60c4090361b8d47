"""Lowering, fusion and memory placement give what plain calls give, at a cost in proportion to the graph."""

import itertools
import sys

import dpnp
import numpy as np
import optree
import pytest

import dpprims as dp
from dpprims.graph import placement
from dpprims.graph.fusion import fuse
from dpprims.graph.lowering import lower
from dpprims.graph.planning import checks_first, plan_steps
from dpprims.graph.temporaries import Temporaries
from dpprims.graph.tracer import Tracer
from dpprims.selector import Tensor
from tests.recorded_devices import ARC
from tests.support import assert_close, device, random

IMAGE, FILTERS = random(2, 4, 5, 6), random(4, 4, 1, 1)


def assert_as_plain(function, *hosts, exact=True):
    """Compare the results, their layouts, and what became of the arguments."""
    runs = []
    for each in (function, dp.compile(function)):
        arrays = [device(host) for host in hosts]
        runs.append(optree.tree_leaves((each(*arrays), arrays)))
    for expected, got in zip(*runs, strict=True):
        assert (got.dtype, dp.layout_of(got)) == (expected.dtype, dp.layout_of(expected))
        if exact:
            np.testing.assert_array_equal(got.asnumpy(), expected.asnumpy())
        else:
            assert_close(got, expected.asnumpy())


def after_an_empty_write(x):
    dp.eltwise("mul", x[1:], 2.0, out=x[1:])
    return x * 3


def before_an_empty_write(x):
    y = x * 3
    dp.eltwise("mul", y[1:], 2.0, out=y[1:])
    return y


@pytest.mark.parametrize(
    "function",
    [
        after_an_empty_write,
        before_an_empty_write,
        lambda x: dp.concatenate([x[1:] * 2, x * 3]) * 3,
        lambda x: dp.reduce((x * 3)[1:], "sum", 0) + x,
    ],
)
def test_nothing_is_fused_into_empty_work(function):
    assert_as_plain(function, random(1, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dp.concatenate([x + 1, dp.reorder(x, "byxf")], 1),
        lambda x: dp.concatenate([dp.reorder(x, "byxf"), dp.concatenate([x + 1, dp.reorder(x, "yxfb")], 1)], 1),
    ],
)
def test_a_part_of_a_concatenation_may_ask_for_a_layout(function):
    assert_as_plain(function, IMAGE)


@pytest.mark.parametrize("first", [0, 7], ids=["whole", "slice"])
def test_a_write_through_a_reshape_survives_a_change_of_layout(first):
    def function(x, filters, gamma):
        y = dp.batch_norm_train(dp.convolution(x, filters), gamma, gamma)[0]
        flat = y.reshape(-1)[first:] if first else y.reshape(-1)
        dp.eltwise("add", flat, 1.0, out=flat)
        return y

    assert_as_plain(function, IMAGE, FILTERS, random(4), exact=False)


def test_an_update_in_place_is_read_after_it_is_made():
    def function(x, gamma, mean, var):
        y = dp.batch_norm_train(x, gamma, gamma, running_mean=mean, running_var=var)[0]
        return y + mean.reshape(-1, 1, 1)

    with dp.force_kernel("batch_norm_train", "cpu_split"):
        assert_as_plain(function, IMAGE, random(4), random(4, seed=1), np.ones(4, "float32"), exact=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x / x,  # overflows
        lambda x: ((x + 1.0) > x, (x * 3.0).astype("int32"), (x * 3.0).astype("float32")),
        lambda x: (x.astype("float32") * 40.1).astype("float16").astype("float32") + 1.0,
        lambda x: (x.astype("int32") * 0.5).astype("int64") * 16777217,
        lambda x: dp.reduce(x * x, "min"),
        lambda x: dp.eltwise("mul", x, x, activation="sqrt"),  # a plain call does not round before its activation
    ],
)
def test_intermediate_values_keep_their_types(function):
    assert_as_plain(function, np.array([300, 2048, 1025, 683.5], "float16"))


def test_repeated_integers_are_not_precomputed_as_floats():
    def function(x, row):
        return (((x > 0).astype("int32") + (row > 0).astype("int32") * 16777217) - 16777216).astype("float32")

    assert_as_plain(function, random(8192, 8), np.ones(8, "float32"))


def test_a_reduction_stays_floating_when_only_integers_are_left():
    def function(x):
        return dp.reduce(x.astype("float32") * 0.5, "sum", 1).astype("int32")

    assert_as_plain(function, np.arange(12, dtype="int32").reshape(3, 4))


@pytest.mark.parametrize(("first", "shift", "bad"), [(1, 4, 5), (7, -7, 7)])
def test_indices_that_are_overwritten_are_checked_at_each_use(first, shift, bad):
    @dp.compile
    def function(indices, table):
        before = dp.embed(indices, table)
        dp.eltwise("add", indices, shift, out=indices)
        return before + dp.embed(indices, table)

    indices = dpnp.full(2, first, dtype="int32")
    with pytest.raises(ValueError, match=f"from 0 to 2, got {bad}"):
        function(indices, device(random(3, 4)))
    assert indices.asnumpy().tolist() == [first, first]


def chain(x, count):
    for _ in range(count):
        x = dp.softmax(x * 2.0)
    return [x]


def outputs(x, count):
    return [dp.softmax(x) for _ in range(count)]


def fan(x, count):
    return [dp.concatenate(outputs(x, count))]


def repeats(x, count):
    return [dp.concatenate([x * 2.0] * count)]


def alive_at_once(x, count):
    kept = [dp.softmax(x[: 1 + number * 7 % 64]) for number in range(count)]
    for each in reversed(kept):
        x = dp.softmax(x + each[:1])
    return [x]


def nested(x, count):
    y = x * 2.0
    for _ in range(count):
        y = dp.concatenate([y, x * 3.0])
    return [y]


def traced(function, count):
    tracer = Tracer("compile")
    with tracer.active():
        tracer.graph.outputs = function(tracer.input(Tensor(0, (64, 64), (64, 1), "float32")), count)
    return tracer.graph


def planned(graph):
    lowered = lower(graph, [value.tensor for value in graph.outputs])
    fuse(lowered)
    gate = checks_first(lowered)
    Temporaries(lowered, plan_steps(lowered, ARC, {}), gate)
    return lowered


def lines_run(function, *args):
    counter = itertools.count()

    def count(frame, event, argument):
        next(counter)
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return next(counter)


@pytest.mark.parametrize("function", [chain, outputs, fan, repeats, alive_at_once, nested])
def test_planning_takes_time_in_proportion_to_the_graph(function):
    small, large = (lines_run(planned, traced(function, count)) for count in (40, 120))
    assert large < 3.15 * small


def test_concatenations_nest_to_any_depth():
    lowered = planned(traced(nested, 1100))
    assert {slot for step in lowered.steps for slot in step.writes} == {lowered.outputs[0].slot}


def buffers(count, longest):
    generator = np.random.default_rng(count)
    sizes, firsts, lengths = (generator.integers(1, high, count).tolist() for high in (1000, count, longest))
    return [placement.Buffer(*each) for each in zip(sizes, firsts, np.add(firsts, lengths).tolist(), strict=True)]


@pytest.mark.parametrize("longest", [3, 100_000])
def test_placing_a_buffer_takes_no_longer_among_many(longest):
    small, large = (lines_run(placement.place, buffers(count, longest)) / count for count in (500, 2000))
    assert large < 1.5 * small


@pytest.mark.parametrize("probes", [1, placement.MAX_PROBES])
@pytest.mark.parametrize("longest", [3, 30, 300])
def test_buffers_that_are_alive_together_never_overlap(longest, probes, monkeypatch):
    monkeypatch.setattr(placement, "MAX_PROBES", probes)
    size = placement.place(placed := buffers(200, longest))
    for a, b in itertools.combinations(placed, 2):
        assert (
            a.last < b.first or b.last < a.first or a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
        )
    peak = max(sum(each.nbytes for each in placed if each.first <= now.first <= each.last) for now in placed)
    assert size <= (1.2 if probes > 1 else 3) * peak

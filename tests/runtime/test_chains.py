"""On a CPU, a plan's launches run inside one."""

import dataclasses
from unittest import mock

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.runtime.stream import Stream
from tests.support import described_as, device, python, random


def turned(x, step):
    """Each launch reads what all the cores wrote in the one before."""
    for _ in range(20):
        x = dp.cumsum(x[::-1] + step, 1) - dp.cumsum(x[::-1] + step, 1)[:, :1]
    return x


@pytest.mark.parametrize("cores", [1, 2, 13])
def test_each_launch_sees_the_last_even_with_more_items_than_threads(cores):
    x = device(random(700, 300) / 1e30)
    with described_as(lambda cpu: dataclasses.replace(cpu, compute_units=cores)):
        compiled, expected = dp.compile(turned), turned(x, 0.0).asnumpy()
        with mock.patch.object(Stream, "submit_all", autospec=True, side_effect=Stream.submit_all) as submit:
            results = [compiled(x, 0.0).asnumpy() for _ in range(20)]
    assert sum(len(call.args[1]) for call in submit.call_args_list) == 20
    assert np.isfinite(expected).all()
    assert all(np.array_equal(each, expected) for each in results)


def test_calls_that_are_still_queued_keep_their_own_arguments():
    x = dpnp.zeros((6, 6), dtype="float32")
    results = [dp.pad(x, 1, value=float(number)) for number in range(200)]
    assert [each.asnumpy().sum() for each in results] == [28 * number for number in range(200)]


def test_a_profile_has_each_launch():
    with dp.profile() as profile:
        dp.pad(dpnp.zeros((6, 6), dtype="float32"), 1)
    assert [record.kernel for record in profile.records] == ["cpu_vector"] * 5
    assert all(0 < record.seconds < 10 for record in profile.records)


def test_threads_that_share_one_core_finish():
    code = """
        import os, dpnp, dpprims as dp
        x = dpnp.ones((600, 600), dtype="float32")
        dp.pad(x, 100).asnumpy()
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
        assert all(dp.pad(x, 100).asnumpy().sum() == 360000 for _ in range(100))
    """
    python(code)

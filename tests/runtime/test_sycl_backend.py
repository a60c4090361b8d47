"""The back end for GPUs, run on the CPU device."""

import gc

import dpctl
import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.core.transfers import downloaded, uploaded
from dpprims.runtime import streams
from dpprims.runtime.sycl_backend import SyclStream
from tests.support import assert_close, device, random


@pytest.fixture
def stream(monkeypatch):
    queue = dpctl.SyclQueue()
    monkeypatch.setitem(streams._streams, queue, SyclStream(queue))
    yield streams.stream_of(queue)
    dp.synchronize()


def test_launches_are_ordered_with_dpnps_work_and_keep_their_memory(stream):
    x = dpnp.zeros((1 << 10, 1 << 9), dtype="float32", sycl_queue=stream.queue)
    for _ in range(20):
        x += 1
        x = dp.pad(dp.eltwise("add", x, 1.0), 1)[1:-1, 1:-1]
    assert (x.asnumpy() == 40).all()


def test_a_compiled_function_may_be_dropped_while_it_runs(stream):
    def function(x, rows):
        return dp.softmax(dp.embed(rows, x[1:])) * 2

    host, rows = random(50, 300), np.array([3, 0, 48])
    x = uploaded(host, stream)
    result = dp.compile(function)(x, uploaded(rows, stream))
    gc.collect()
    assert_close(result, function(device(host), device(rows)).asnumpy())
    assert np.array_equal(downloaded(x[5:].T), host[5:].T)
    with pytest.raises(ValueError, match="got 49"), dp.profile() as profile:
        dp.compile(function)(x, uploaded(rows + 1, stream))
    assert profile.records

import copy
import resource
from concurrent.futures import ThreadPoolExecutor

import dpctl
import dpnp
import numpy as np
import pytest

import dpprims as dp
from tests.support import assert_close, device, python, random


def test_launches_are_ordered_with_dpnps_work():
    x = dpnp.zeros(1 << 21, dtype="float32")
    for _ in range(20):
        x += 1
        x = dp.eltwise("add", x, 1.0)
    assert (x.asnumpy() == 40).all()


def test_a_block_is_not_reused_while_dpnp_still_reads_it():
    x, copies = dpnp.zeros(1 << 20, dtype="float32"), []
    for number in range(20):
        copies.append(dpnp.sqrt(dp.eltwise("add", x, float(number**2))))
    assert [set(each.asnumpy()) for each in copies] == [{number} for number in range(20)]


def test_a_view_keeps_its_block():
    x = dpnp.zeros(1000, dtype="float32")
    views = [
        dp.eltwise("add", x, 1.0)[5:],
        dpnp.from_dlpack(dp.eltwise("add", x, 1.0)),
        copy.copy(dp.eltwise("add", x, 1.0)),
    ]
    views.append(dp.eltwise("add", x, 1.0).to_device(dpctl.SyclQueue(x.sycl_context, x.sycl_device)))
    others = [dp.eltwise("add", x, 2.0) for _ in range(8)]
    assert [set(each.asnumpy()) for each in (*views, others[0])] == [{1}] * 4 + [{2}]


def test_a_results_data_is_that_of_an_ordinary_array():
    x = dpnp.zeros(1000, dtype="float32")
    data = dp.eltwise("add", x, 1.0).data
    other = dp.eltwise("add", x, 2.0)
    assert data.ptr != other.data.ptr == other[1:].data.ptr - 4
    assert set(dp.reorder(dpnp.ndarray(1000, "float32", buffer=data)).asnumpy()) == {1}


def test_a_fresh_result_takes_no_page_faults():
    x = dpnp.ones(1 << 24, dtype="float32")
    for _ in range(2):
        dp.activation(x, "relu")
    dp.synchronize()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    addresses = {dp.activation(x, "relu").get_array()._pointer for _ in range(8)}
    dp.synchronize()
    assert len(addresses) == 1
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000
    dp.release_memory()


def test_many_threads():
    weights = device(random(33, 65))
    packed = dp.pack(weights)

    def work(number):
        x = random(7 + number % 3, 65, seed=number)
        for _ in range(30):
            y = dp.fully_connected(dp.eltwise("mul", device(x) + 0, float(number)), packed)
        assert_close(y, number * x.astype("d") @ weights.asnumpy().T)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


def test_threads_may_make_dpnps_first_call_together():
    for _ in range(3):
        python("""
            import faulthandler, threading, numpy, dpnp, dpprims
            faulthandler.dump_traceback_later(30, exit=True)
            barrier = threading.Barrier(4)
            def work():
                barrier.wait()
                x = dpnp.asarray(numpy.ones(100, "float32"))
                (x + x).sum().asnumpy()
            threads = [threading.Thread(target=work) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        """)


def test_work_runs_on_the_inputs_queue():
    queue = dpctl.SyclQueue(property="in_order")
    x = dpnp.ones(5, dtype="float32", sycl_queue=queue, usm_type="shared")
    y = dp.eltwise("add", x, x)
    assert y.sycl_queue == queue
    assert_close(y, [2] * 5)
    with pytest.raises(ValueError, match=r"inputs\[0\] and inputs\[1\] are on different queues"):
        dp.eltwise("add", x, dpnp.ones(5, dtype="float32"))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (np.s_[:], np.s_[:]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[::-1], np.s_[:]),
        (np.s_[1::2], np.s_[::2]),
    ],
)
def test_out_may_overlap_the_input(source, target):
    host = random(50000)
    x = device(host)
    dp.eltwise("add", x[source], 1.0, out=x[target])
    host[target] = host[source] + 1
    np.testing.assert_array_equal(x.asnumpy(), host)


def test_out_may_overlap_a_broadcast_input():
    host = random(40, 40)
    x = device(host)
    np.testing.assert_array_equal(dp.eltwise("sub", x, x[0], out=x).asnumpy(), host - host[0])


def test_a_bad_out():
    x = device(random(2, 3))
    frozen = x.copy()
    frozen.flags.writable = False
    repeating = dpnp.ndarray((2, 3), "float32", buffer=x.copy(), strides=(4, 4))
    for out, error, message in [
        (x.T, ValueError, r"out must have shape \(2, 3\)"),
        (x.astype("float16"), TypeError, "out must be float32"),
        (x.asnumpy(), TypeError, "out must be a dpnp array"),
        (frozen, ValueError, "read-only"),
        (repeating, ValueError, "its elements share memory"),
    ]:
        with pytest.raises(error, match=message):
            dp.activation(x, "relu", out=out)


def test_limits_are_refused_at_once():
    one = dpnp.ones(1, dtype="float32")
    with pytest.raises(ValueError, match="at most 8 axes"):
        dp.activation(one.reshape((1,) * 9), "relu")
    with pytest.raises(ValueError, match=r"at most 2\*\*40 elements"):
        dp.activation(dpnp.broadcast_to(one, (1 << 21, 1 << 21)), "relu")
    with pytest.raises(MemoryError, match="allocates"):
        dp.activation(dpnp.broadcast_to(one, (1 << 20, 1 << 20)), "relu")

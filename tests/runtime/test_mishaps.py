"""Whatever happens to a process ends in the right result or a clear error."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import dpnp
import numpy as np
import pytest

import dpprims as dp
from tests.support import assert_close, device, python, random

RELU = """
    import dpnp, dpprims as dp
    assert dp.activation(dpnp.asarray([-1, 2], dtype="float32"), "relu").asnumpy().tolist() == [0, 2]
"""


def test_four_processes_fill_one_empty_cache(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: python(RELU, DPPRIMS_CACHE_DIR=tmp_path), range(4)))
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    assert "compiled" not in python(RELU, DPPRIMS_CACHE_DIR=tmp_path, DPPRIMS_VERBOSE=1).stderr


def test_a_process_killed_while_it_writes_the_cache(tmp_path):
    die = "\n    import os; os.replace = lambda *_: os.kill(os.getpid(), 9)"
    assert python(die + RELU, check=False, DPPRIMS_CACHE_DIR=tmp_path).returncode == -signal.SIGKILL
    python(RELU, DPPRIMS_CACHE_DIR=tmp_path)


def test_a_process_killed_while_it_writes_a_checkpoint(tmp_path):
    path = tmp_path / "run.safetensors"
    code = f"""
        import dpnp, dpprims as dp
        for number in range(1000):
            dp.save({str(path)!r}, [dpnp.full(1 << 22, number, dtype="float32")] * 2)
            print(flush=True)
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)], stdout=subprocess.PIPE, close_fds=False
    ) as child:
        child.stdout.readline()
        while not any(each.is_dir() for each in tmp_path.iterdir()):  # the draft's folder
            assert child.poll() is None
        child.kill()
    assert len(np.unique(dp.load(path)[0].asnumpy())) == 1


def test_a_full_disk_costs_the_cache_only_time_and_keeps_the_last_checkpoint(tmp_path):
    path = tmp_path / "run.safetensors"
    dp.save(path, {"w": device(random(3))})
    code = f"""
    import resource, signal, pytest
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    {RELU}
    with pytest.raises(OSError, match="File too large"):
        dp.save({str(path)!r}, dpnp.ones(1000))
    """
    python(code, DPPRIMS_CACHE_DIR=tmp_path / "cache", PYTHONDONTWRITEBYTECODE=1)
    assert_close(dp.load(path)["w"], random(3))
    assert not list((tmp_path / "cache/kernels").iterdir())


def test_ctrl_c_during_a_compile_and_during_a_run(tmp_path):
    code = """
        import signal, dpnp, numpy as np, dpprims as dp
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def finished(work, seconds):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                work()
                signal.setitimer(signal.ITIMER_REAL, 0)
                return True
            except KeyboardInterrupt:
                return False

        x = dpnp.ones((300, 300), dtype="float32")
        params = [dpnp.zeros((300, 300), dtype="float32") for _ in range(8)]
        optimizer = dp.SGD(1.0)
        step = dp.train_step(lambda params: sum((x @ w).mean() for w in params) * 300, params, optimizer)
        tries = next(n for n in range(1, 1000) if finished(step, 0.04 * n))
        interrupted = sum(not finished(lambda: [step() for _ in range(50)], 0.0011 * n) for n in range(1, 12))
        assert tries > 3 and interrupted > 3
        for w in params:
            assert np.array_equal(w.asnumpy(), params[0].asnumpy())
        assert abs(float(params[0][0, 0]) + optimizer.state(params[0])["step"]) < 0.01
    """
    python(code, DPPRIMS_CACHE_DIR=tmp_path)


def test_a_request_larger_than_memory_leaves_all_as_it_was():
    function, x = dp.compile(lambda x: dp.softmax(x[:, None] + x).sum()), device(random(40))
    with pytest.raises(MemoryError, match="at most"):
        function(dpnp.broadcast_to(x[:1], (1 << 19,)))
    assert float(function(x)) == pytest.approx(40)


def test_arrays_may_be_dropped_while_their_kernels_run():
    host, results = random(600, 600), []
    for function in (dp.softmax, dp.compile(dp.softmax)) * 4:
        results.append(function(dp.softmax(dpnp.asarray(host))))
        dpnp.full(host.shape, np.nan, dtype="float32")  # takes the memory, if it is free
    del function
    gc.collect()
    dp.release_memory()
    assert all(np.array_equal(each.asnumpy(), dp.softmax(dp.softmax(device(host))).asnumpy()) for each in results)


def test_memory_stays_flat_over_many_calls():
    """A million, if DPPRIMS_TEST_CALLS says so."""
    code = f"""
        import dpnp, dpprims as dp
        x, sizes = dpnp.ones((4, 16), dtype="float32"), []
        function = dp.compile(lambda x: x * 2)
        for count in (2000, {os.environ.get("DPPRIMS_TEST_CALLS", 40_000)} // 2):
            for _ in range(count):
                function(dp.activation(x, "relu"))
            sizes.append(int(open("/proc/self/statm").read().split()[1]))
        assert sizes[1] - sizes[0] < 256, sizes
    """
    python(code)

"""The CPU back end calls kernels directly, on a team of OpenMP threads."""

import dataclasses
from unittest import mock

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.runtime.threads import usable_cores
from tests.support import described_as, device, python, random


def dependent_launches(x, step):
    """Each launch reads what all the cores wrote in the one before."""
    for _ in range(20):
        x = dp.cumsum(x[::-1] + step, 1) - dp.cumsum(x[::-1] + step, 1)[:, :1]
    return x


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_each_launch_sees_the_results_of_the_last(threads):
    x = device(random(700, 300) / 1e30)
    with described_as(lambda cpu: dataclasses.replace(cpu, compute_units=threads)):
        compiled, expected = dp.compile(dependent_launches), dependent_launches(x, 0.0).asnumpy()
        results = [compiled(x, 0.0).asnumpy() for _ in range(20)]
    assert np.isfinite(expected).all()
    assert all(np.array_equal(each, expected) for each in results)


SIXTEEN_THREADS = """
    import dataclasses, os, time, dpnp, dpprims as dp
    from dpprims.runtime.streams import stream_on
    x = dpnp.ones((1000, 1000), dtype="float32")
    dp.pad(x[:2, :2], 1).asnumpy()
    stream, before = stream_on(None), len(os.listdir("/proc/self/task"))
    stream.device = dataclasses.replace(stream.device, compute_units=16)
    assert all(dp.pad(x, 100).asnumpy().sum() == 1e6 for _ in range(50))
"""


@pytest.mark.parametrize(("first", "runtime"), [("pass", "libiomp5"), ("import torch", "libgomp")])
def test_sixteen_threads_of_the_only_openmp_runtime_run_and_then_sleep(first, runtime):
    code = f"""
    {first}{SIXTEEN_THREADS}
    assert len(os.listdir("/proc/self/task")) >= before + 15
    assert {{name for name in ("libiomp5", "libgomp") if name in open("/proc/self/maps").read()}} == {{{runtime!r}}}

    def states():
        return [open(f"/proc/self/task/{{each}}/stat").read().split()[2] for each in os.listdir("/proc/self/task")]

    assert any(time.sleep(0.1) or states().count("R") == 1 for _ in range(100))
    """
    python(code)


def test_a_team_smaller_than_the_launch_runs_all_its_work_items():
    python(SIXTEEN_THREADS, OMP_THREAD_LIMIT=3)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/batch/cpu.cfs_quota_us": "-1", "cpu/batch/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_number_of_threads_follows_the_cgroup_quota(files, cores, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "4:cpu,cpuacct:/batch\n3:cpuset:/\n0::/pod/job"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    with mock.patch("os.sched_getaffinity", return_value=set(range(64))):
        assert usable_cores(tmp_path) == cores


def test_the_number_of_threads_follows_the_affinity_mask():
    code = """
        import os, dpnp, dpprims as dp
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        (launch,) = dp.explain("activation", dpnp.empty(1 << 20, dtype="float32"), "relu").plan.launches
        assert launch.dispatch.groups == 1
    """
    python(code)


def test_each_call_has_its_own_arguments():
    x = dpnp.zeros((6, 6), dtype="float32")
    results = [dp.pad(x, 1, value=float(number)) for number in range(200)]
    assert [each.asnumpy().sum() for each in results] == [28 * number for number in range(200)]


def test_a_profile_has_each_launch():
    with dp.profile() as profile:
        padded = dp.pad(dpnp.ones((600, 600), dtype="float32"), 100)
    assert padded.asnumpy().sum() == 360000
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

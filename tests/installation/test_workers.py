"""The compiler's processes, as a user's program meets them."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from dpprims.runtime import threads, workers
from tests.processes import python

PRELUDE = """
        import os, signal, sys, threading, time, dpnp, pytest, dpprims as dp
        from pathlib import Path
        from dpprims.runtime import workers
        x = dpnp.asarray([-1, 2], dtype="float32")
        relu = lambda: dp.activation(x, "relu").asnumpy().tolist() == [0, 2]
        square = lambda: dp.activation(x, lambda v: v * v).asnumpy().tolist() == [1, 4]
        running = lambda: [each.process for each in list(workers._started) if each.process.returncode is None]
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_script_needs_no_guard_and_a_copy_of_its_cache_needs_no_compiler(tmp_path):
    code = f"""{PRELUDE}
        print("run")
        assert relu() and square()
        assert not {{"numba", "numba_dpex", "llvmlite"}} & sys.modules.keys()
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(code))
    environment = os.environ | {"DPPRIMS_CACHE_DIR": str(tmp_path / "first")}
    assert subprocess.check_output([sys.executable, script], env=environment, close_fds=False) == b"run\n"
    shutil.copytree(tmp_path / "first/kernels", tmp_path / "second/kernels")
    python(code, DPPRIMS_CACHE_DIR=tmp_path / "second", DPPRIMS_COMPILER_PYTHON="/nowhere/python")


def test_workers_that_are_killed_or_idle_are_replaced(tmp_path):
    code = f"""{PRELUDE}
        def crash():
            while not running():
                time.sleep(0.005)
            running()[0].send_signal(signal.SIGSEGV)

        threading.Thread(target=crash).start()
        with pytest.raises(dp.CompileError, match=r"cannot compile .*map_rows.*signal 11"):
            relu()
        assert relu()
        running()[0].kill()
        workers.IDLE_SECONDS = 0.2
        assert square()
        for process in running():
            assert process.wait(60) == 0
        assert dp.activation(x, "abs").asnumpy().tolist() == [1, 2]
    """
    python(code, DPPRIMS_CACHE_DIR=tmp_path)


def test_a_busy_worker_leaves_with_its_parent_although_that_has_forked(tmp_path):
    code = f"""{PRELUDE}
        from dpprims.kernels.language import inline, kernel
        from dpprims.kernels.language.arguments import KernelKey

        @inline
        def hang():
            Path({str(tmp_path / "busy")!r}).touch()
            time.sleep(600)

        compiling = threading.Thread(target=workers.call, args=("compile_key", KernelKey(hang, (), (), True)))
        compiling.start()
        while not Path({str(tmp_path / "busy")!r}).exists():
            assert compiling.is_alive()
            time.sleep(0.01)
        worker = running()[0].pid
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        print(worker, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, close_fds=False) as parent:
        worker, deadline = int(parent.stdout.readline()), time.monotonic() + 60
        assert parent.wait() == -signal.SIGKILL
        while is_alive(worker):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_an_interpreter_that_cannot_compile_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True, close_fds=False)
    code = f"""{PRELUDE}
        bare = {str(tmp_path / "bare/bin/python")!r}
        for named, cause in ("/nowhere/python", "is not a program"), (bare, "cannot load"):
            os.environ["DPPRIMS_COMPILER_PYTHON"] = named
            with pytest.raises(dp.CompileError, match=f"{{named}}.* {{cause}}.*pip install --no-deps .*numba-dpex"):
                relu()
    """
    python(code, DPPRIMS_CACHE_DIR=tmp_path / "cache")


@pytest.mark.parametrize(
    ("cores", "gibibytes", "setting", "expected"),
    [(2, 64, "", 2), (64, 64, "", 4), (8, 2.5, "", 2), (8, 0.1, "", 1), (2, 1, "7", 7)],
)
def test_the_number_of_workers_respects_cores_and_memory(cores, gibibytes, setting, expected, monkeypatch):
    monkeypatch.setenv(workers.LIMIT_VARIABLE, setting)
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    monkeypatch.setattr(workers, "usable_memory", lambda: int(gibibytes * 2**30))
    assert workers.limit.__wrapped__() == expected


def test_a_containers_memory_limit_is_seen(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB\n",
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.current": "10\n",
        "sys/fs/cgroup/memory.max": "5000\n",
        "sys/fs/cgroup/memory.current": "2000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.usable_memory(tmp_path) == 3000

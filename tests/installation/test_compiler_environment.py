"""The compiler's own environment is made once, whatever happens on the way."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dpprims as dp
from dpprims.runtime import compiler_environment
from tests.processes import python

MAKE = "from dpprims.runtime import compiler_environment; print(compiler_environment.make())"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data"


def test_without_a_network_the_error_says_what_to_do(home, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    with pytest.raises(dp.CompileError, match=r"(?s)needs the network.*dpprims setup.*DPPRIMS_COMPILER_PYTHON"):
        compiler_environment.make()
    assert not [each for each in (home / "dpprims").iterdir() if each.is_dir()]


def test_a_home_that_cannot_be_written_says_what_to_do(home):
    home.touch()
    with pytest.raises(dp.CompileError, match=r"XDG_DATA_HOME.*DPPRIMS_COMPILER_PYTHON"):
        compiler_environment.make()


@pytest.mark.exhaustive
def test_two_processes_after_one_that_was_killed_half_way(home, tmp_path):
    with subprocess.Popen([sys.executable, "-c", MAKE], start_new_session=True) as killed:
        while not list(home.glob("dpprims/*/venv/bin/python")):
            assert killed.poll() is None
            time.sleep(0.01)
        os.killpg(killed.pid, signal.SIGKILL)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(python, [MAKE] * 2)
    assert first.stdout == second.stdout
    assert (first.stderr + second.stderr).count("dpprims: installing the kernel compiler") == 1
    code = "import dpnp, dpprims; assert float(dpprims.activation(dpnp.full(1, -2.0), 'abs')[0]) == 2"
    python(code, DPPRIMS_COMPILER_PYTHON=first.stdout.strip(), DPPRIMS_CACHE_DIR=tmp_path / "cache")
    assert sum(each.lstat().st_size for each in home.rglob("*")) < 400e6


def test_the_setup_command():
    done = subprocess.run([sys.executable, "-m", "dpprims", "setup"], capture_output=True, text=True, close_fds=False)
    assert (done.returncode, "is ready: numba-dpex 0.23" in done.stdout) == (0, True), done.stderr

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import dpprims.runtime.stream

# Last, or the folder kernels/ would hide the package of that name, which transformers imports.
ROOT = str(Path(__file__).parents[1])
sys.path[:] = [*(each for each in sys.path if os.path.abspath(each) != ROOT), ROOT]

settings.register_profile(
    "dpprims", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dpprims")


def pytest_configure(config):
    """Tests never touch the user's cache. Workers and child processes inherit this one."""
    if "DPPRIMS_CACHE_DIR" not in os.environ:
        os.environ["DPPRIMS_CACHE_DIR"] = folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a tool, instead of skipping it")


@pytest.fixture
def require_tool(request):
    def require(name):
        if not shutil.which(name):
            (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(f"{name} is not installed")

    return require


@pytest.fixture(autouse=True, scope="session")
def validate_every_kernel():
    """Whatever kernel any test builds must be valid SPIR-V, with no double unless it was given one."""
    original = dpprims.runtime.stream.spirv_for

    def validated(signature):
        spirv = original(signature)
        if shutil.which("spirv-val"):
            subprocess.run(["spirv-val", "-"], input=spirv, check=True, close_fds=False)
            text = subprocess.run(
                ["spirv-dis", "-"], input=spirv, check=True, capture_output=True, close_fds=False
            ).stdout
            assert "float64" in str(signature) or b"OpTypeFloat 64" not in text, signature
        return spirv

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dpprims.runtime.stream, "spirv_for", validated)
        yield

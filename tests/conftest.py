import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dpprims.runtime import kernel_cache
from dpprims.runtime.threads import usable_cores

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
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if processes := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # they share the cores among their compilers
        os.environ.setdefault("DPPRIMS_COMPILE_WORKERS", str(max(usable_cores() // int(processes), 1)))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that PyTorch and the rest have imported


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a tool, instead of skipping it")


@pytest.fixture
def require_tool(request):
    def require(name):
        if not shutil.which(name):
            (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(f"{name} is not installed")

    return require


def _piped(command, given):
    """With a full path and no descriptors to close, Python starts a tool without forking this large process."""
    command = [shutil.which(command[0]), *command[1:]]
    return subprocess.run(command, input=given, check=True, stdout=subprocess.PIPE, close_fds=False).stdout


def _without_function_pointers(text):
    """Debian's validator predates them, so they become pointers to integers. It also misreads inline assembly."""
    text = re.sub(rb".*(OpAsm|OpAsmTarget|SideEffects)INTEL.*", b"", text)
    text = re.sub(rb"OpAsmCallINTEL (%\w+).*", rb"OpUndef \1", text)
    for function in re.findall(rb"(%\w+) = OpTypeFunction", text):
        text = text.replace(b"OpTypePointer Function " + function + b"\n", b"OpTypePointer Function %ulong\n")
    text = re.sub(rb"OpConstantFunctionPointerINTEL (%\w+) %\w+", rb"OpConstantNull \1", text)
    return _piped(["spirv-as", "--target-env", "spv1.2", "-o", "-", "-"], text)


@pytest.fixture(autouse=True, scope="session")
def validate_every_kernel():
    """Whatever kernel any test builds must be valid SPIR-V, with no double unless it was given one."""
    original = kernel_cache.spirv_of

    def validated(keys):
        for key, spirv in original(keys):
            if shutil.which("spirv-val"):
                text = _piped(["spirv-dis", "-"], spirv)
                _piped(["spirv-val", "-"], _without_function_pointers(text) if b"FunctionPointer" in text else spirv)
                assert "float64" in str(key) or b"OpTypeFloat 64" not in text, key
            yield key, spirv

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_cache, "spirv_of", validated)
        yield

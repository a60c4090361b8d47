"""SPIR-V for a kernel's key: from disk, or else compiled. numba is loaded only in the second case."""

import functools
import hashlib
import importlib.metadata
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dpprims import kernels, selector
from dpprims.kernels.language.arguments import KernelKey
from dpprims.runtime import disk
from dpprims.runtime.log import log

COMPILERS = ("numba-dpex", "numba", "llvmlite", "dpcpp-llvm-spirv")


@functools.cache
def _code_version() -> str:
    """Hash the kernels' sources and the compilers' versions. The SPIR-V itself varies with the order of compiles."""
    digest = hashlib.sha256(" ".join(map(importlib.metadata.version, COMPILERS)).encode())
    for package in (kernels, selector):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _load_and_compile(key: KernelKey) -> bytes:
    from dpprims.kernels.language.compiler import compile_key

    return compile_key(key)


def _compile(key: KernelKey) -> bytes:
    """Compile on a separate thread, which Ctrl-C does not reach. An interrupt could leave numba half imported."""
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        spirv = thread.submit(_load_and_compile, key).result()
    log.info("compiled %s in %.0f ms", key.kernel, 1e3 * (time.perf_counter() - start))
    return spirv


def spirv_for(key: KernelKey) -> bytes:
    if not key.is_built_in:
        return _compile(key)  # a user's kernel may depend on code that the key does not cover
    return disk.cached("kernels", f"{_code_version()} {key}", lambda: _compile(key))

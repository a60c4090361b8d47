"""SPIR-V for kernels' keys: from disk, or else from the compiler workers. A warm cache starts none."""

import contextlib
import time
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from dpprims.kernels.language.arguments import KernelKey
from dpprims.kernels.version import code_version
from dpprims.runtime import disk
from dpprims.runtime.log import log

FOLDER = "kernels"


def _disk_key(key: KernelKey) -> str | None:
    """A user's kernel is never stored, since it may depend on code that the key does not cover."""
    return f"{code_version()} {key}" if key.is_built_in else None


def _stored(key: KernelKey) -> bytes | None:
    return disk.load_code(FOLDER, name) if (name := _disk_key(key)) else None


def _compile(key: KernelKey) -> bytes:
    from dpprims.runtime import workers

    if spirv := _stored(key):  # another process has got here first
        return spirv
    start = time.perf_counter()
    code: bytes = workers.call("compile_key", key, doing=f"compile {key.kernel}")
    log.info("compiled %s in %.0f ms", key.kernel, 1e3 * (time.perf_counter() - start))
    return disk.store_code(FOLDER, name, code) if (name := _disk_key(key)) else code


def spirv_of(keys: Iterable[KernelKey]) -> Generator[tuple[KernelKey, bytes], None, None]:
    """Yield each key with its SPIR-V, in the order in which they become ready."""
    stored = {key: _stored(key) for key in keys}
    with contextlib.ExitStack() as stack:
        compiling = {}
        if missing := [key for key, spirv in stored.items() if spirv is None]:
            from dpprims.runtime import compiler_environment, workers

            compiler_environment.interpreter()  # if it has to be made, that happens where Ctrl-C can stop it
            threads = ThreadPoolExecutor(workers.limit(), "dpprims-compile")
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            compiling = {threads.submit(_compile, key): key for key in missing}
        yield from ((key, spirv) for key, spirv in stored.items() if spirv is not None)
        yield from ((compiling[each], each.result()) for each in as_completed(compiling))


def start_workers_if_empty() -> None:
    """Call this before slow work that kernels will follow, so that the compiler loads in the meantime."""
    if not disk.path_of(FOLDER, "").parent.exists():
        from dpprims.runtime import workers

        workers.start_early()

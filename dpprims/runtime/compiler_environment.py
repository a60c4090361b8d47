"""Finds the Python that runs the kernel compiler. Where that cannot be this one, uv makes an environment for it."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from dpprims.kernels.version import COMPILER_PACKAGES, COMPILER_PYTHON
from dpprims.runtime.errors import CompileError

VARIABLE = "DPPRIMS_COMPILER_PYTHON"
_PYTHON_VERSION = ".".join(map(str, COMPILER_PYTHON))
_OTHERWISE = (
    f"or set {VARIABLE} to a Python {_PYTHON_VERSION} that has had: pip install --no-deps {' '.join(COMPILER_PACKAGES)}"
)


def _folder() -> Path:
    pins = hashlib.sha256(" ".join((_PYTHON_VERSION, *COMPILER_PACKAGES)).encode()).hexdigest()[:12]
    return Path(platformdirs.user_data_dir("dpprims"), f"compiler-{pins}").absolute()


def _python_in(folder: Path) -> Path:
    return folder / "venv/bin/python"


def _is_complete(folder: Path) -> bool:
    """The marker is written last. The interpreter is a link, which breaks if its Python is uninstalled."""
    return os.path.exists(folder / "complete") and os.path.exists(_python_in(folder))


def _existing() -> str | None:
    if named := os.environ.get(VARIABLE):
        if not (found := shutil.which(os.path.expanduser(named))):
            raise CompileError(f"{VARIABLE} is {named!r}, which is not a program: unset it, {_OTHERWISE}")
        return os.path.abspath(found)
    if sys.version_info[:2] == COMPILER_PYTHON:
        return sys.executable
    return str(_python_in(_folder())) if _is_complete(_folder()) else None


def is_ready() -> bool:
    return _existing() is not None


def interpreter() -> str:
    return _existing() or make()


def variables(python: str) -> dict[str, str]:
    """The environment of a worker. The user's settings for numba, and for another Python, are not meant for it."""
    foreign = ("NUMBA_",) if python == sys.executable else ("NUMBA_", "PYTHON")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


def make() -> str:
    """Make the environment, unless another process does so first. What a killed process left is thrown away."""
    folder = _folder()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("dpprims: waiting for another process to install the kernel compiler", file=sys.stderr)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_complete(folder):
                print(f"dpprims: installing the kernel compiler (250 MB, once) into {folder}", file=sys.stderr)
                _install(folder, lock.fileno())
    except OSError as error:
        raise CompileError(
            f"the kernel compiler cannot be installed into {folder}: {error}. Set XDG_DATA_HOME to a folder that can "
            f"be written, {_OTHERWISE}"
        ) from None
    return str(_python_in(folder))


def _install(folder: Path, lock: int) -> None:
    from uv import find_uv_bin

    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    python, downloads = str(_python_in(folder)), folder / "downloads"
    # uv fetches a Python if the machine has none of this version.
    environment = {"UV_PYTHON_INSTALL_DIR": str(folder / "python")} | variables(python)
    commands = (
        ["venv", "--no-project", "--python", _PYTHON_VERSION, str(folder / "venv")],
        ["pip", "install", "--no-deps", "--only-binary", ":all:", "--python", python, *COMPILER_PACKAGES],
    )
    for command in commands:
        # On a terminal uv shows its own progress. It holds the lock too, in case it outlives this process.
        done = subprocess.run(
            [find_uv_bin(), *command, "--cache-dir", downloads],
            stdin=subprocess.DEVNULL,
            stderr=None if os.isatty(2) else subprocess.PIPE,
            text=True,
            cwd=folder,
            env=environment,
            pass_fds=[lock],
        )
        if done.returncode:
            shutil.rmtree(folder)
            raise CompileError(
                f"uv could not install the kernel compiler.\n{done.stderr or ''}It needs the network, or a mirror in "
                f"UV_DEFAULT_INDEX. Run `dpprims setup` when there is one, {_OTHERWISE}"
            )
    shutil.rmtree(downloads)
    (folder / "complete").touch()

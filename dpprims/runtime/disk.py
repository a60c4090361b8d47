"""Files. Whatever is wrong with the cache, missing, damaged or read-only, costs only time."""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

DIGEST_SIZE = 32


def path_of(folder: str, key: str) -> Path:
    root = os.environ.get("DPPRIMS_CACHE_DIR") or platformdirs.user_cache_dir("dpprims")
    return Path(root, folder, hashlib.sha256(key.encode()).hexdigest()[:40])


def read(path: Path) -> bytes:
    """Empty if the file cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, content)


def cached(folder: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Code, which is stored with a checksum, as the driver may crash on any that is damaged."""

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(key.encode() + content).digest()

    path = path_of(folder, key)
    stored = read(path)
    content = stored[:-DIGEST_SIZE]
    if seal(content) != stored[-DIGEST_SIZE:]:
        content = make()
        write(path, content + seal(content))
    return content


def replace(path: Path, content: bytes, durable: bool = False) -> None:
    """Readers see the whole file or none of it; if it is `durable`, even after a loss of power."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        with Path(folder, "draft").open("wb") as draft:
            draft.write(content)
            if durable:
                draft.flush()
                os.fsync(draft.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft.name)
        os.replace(draft.name, path)
    if durable:  # the new name is part of the folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""The disk cache, and atomic file replacement. A missing, damaged or read-only cache costs only time."""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

DIGEST_SIZE = 32


def path_of(folder: str, key: str) -> Path:
    root = os.environ.get("DPPRIMS_CACHE_DIR") or platformdirs.user_cache_dir("dpprims")
    return Path(root, folder, hashlib.sha256(key.encode()).hexdigest()[:40])


def read(path: Path) -> bytes:
    """Return the file's contents, or no bytes if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, content)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def load_code(folder: str, key: str) -> bytes | None:
    """Return the code that is stored for `key`. It has a checksum, as damaged code may crash the driver."""
    stored = read(path_of(folder, key))
    code = stored[:-DIGEST_SIZE]
    return code if _checksum(key, code) == stored[-DIGEST_SIZE:] else None


def store_code(folder: str, key: str, code: bytes) -> bytes:
    write(path_of(folder, key), code + _checksum(key, code))
    return code


def replace(path: Path, content: bytes, durable: bool = False) -> None:
    """Write a file atomically: readers never see part of it. If `durable`, that holds after a power loss too."""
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
    if durable:  # the rename is on disk only once the folder is synced too
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

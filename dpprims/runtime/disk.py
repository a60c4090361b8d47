"""The cache on disk. Whatever is wrong with it, missing, damaged or read-only, costs only time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs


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
    """Readers see the whole file or none of it."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(content)
            draft.replace(path)

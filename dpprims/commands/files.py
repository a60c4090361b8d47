"""Reads and writes files of arrays."""

import io
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors

from dpprims.runtime import disk

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]

_ADVICE = "save the inputs with numpy.save, numpy.savez or safetensors"
_OTHER_FORMATS = {
    b"\xff\xd8\xff": "a JPEG image",
    b"\x89PNG": "a PNG image",
    b"\x80": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer",
}
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")  # with members, and without
_SAFETENSORS_HEADER = slice(8, 10)  # its JSON follows an 8-byte length


class Archive(NamedTuple):
    """The contents of a .npz or .safetensors file."""

    names: list[str]
    arrays: Arrays  # only those that were asked for


def _read_npz(path: Path, is_wanted: Callable[[str], bool]) -> Archive:
    with np.load(path, allow_pickle=False) as file:
        return Archive(file.files, {name: file[name] for name in file.files if is_wanted(name)})


def _read_safetensors(path: Path, is_wanted: Callable[[str], bool]) -> Archive:
    with safetensors.safe_open(path, "numpy") as file:
        names = list(file.keys())
        return Archive(names, {name: file.get_tensor(name) for name in names if is_wanted(name)})


def _foreign_zip(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(name.endswith("data.pkl") for name in members):
        return "a PyTorch file"
    return None if all(name.endswith(".npy") for name in members) else "a zip archive of other files"


def read_arrays(path: Path, is_wanted: Callable[[str], bool]) -> np.ndarray[Any, Any] | Archive:
    """The array of a .npy file, or the wanted arrays of an archive. The file's first bytes tell its format."""
    with path.open("rb") as file:
        start = file.read(32)
    other = next((name for magic, name in _OTHER_FORMATS.items() if start.startswith(magic)), None)
    try:
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return np.asarray(np.load(path, allow_pickle=False))
        if start.startswith(_ZIP_MAGIC) and not (other := _foreign_zip(path)):
            return _read_npz(path, is_wanted)
        if start[_SAFETENSORS_HEADER] in (b'{"', b"{}") or (path.suffix == ".safetensors" and not other):
            return _read_safetensors(path, is_wanted)
    except Exception as error:  # for damaged files, these libraries raise a dozen unrelated types
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"{path} is damaged, or does not hold arrays of numbers: {reason}") from None
    found = f"{other}, " if other else "" if start else "empty, "
    raise ValueError(f"{path} is {found}not a .npy or .npz file: {_ADVICE}")


def check_output(path: Path, count: int) -> None:
    if path.suffix != ".npz" and (path.suffix != ".npy" or count > 1):
        raise ValueError(
            f"{path} must end in .npz{' or .npy' if count == 1 else f', as the model has {count} outputs'}"
        )
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent} to write to")


def write_outputs(path: Path, arrays: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    if path.suffix == ".npy":
        np.save(content, *arrays.values())
    else:
        with zipfile.ZipFile(content, "w") as archive:  # np.savez cannot save an array that is named "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    disk.replace(path.resolve(), content.getvalue())

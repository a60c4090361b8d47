"""A model's inputs from the command line, and its outputs to a file."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dpprims.runtime import disk

if TYPE_CHECKING:
    from dpprims.onnx import Port

Arrays = dict[str, np.ndarray[Any, Any]]


def _read(path: str) -> Any:
    try:
        loaded = np.load(Path(path).expanduser(), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a .npy or .npz file of numbers: {error}") from None


def _as_type_of(port: Port, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """NumPy saves float64 and int64 unless told otherwise. Floats are rounded; anything else must stay exact."""
    if port.dtype is None or array.dtype.kind not in ("fiub" if port.dtype.kind == "f" else "iub"):
        return array
    converted = array.astype(port.dtype)
    return converted if array.dtype.kind == "f" or np.array_equal(converted, array) else array


def read_inputs(ports: Sequence[Port], sources: Sequence[str]) -> Arrays:
    names, named, unnamed = [port.name for port in ports], list[tuple[str, Any]](), []
    for source in sources:
        name, _, path = ("", "", source) if Path(source).exists() or "=" not in source else source.partition("=")
        loaded = _read(path)
        for key, array in loaded.items() if isinstance(loaded, dict) else [("arr_0", loaded)]:
            if not name and key not in names and re.fullmatch(r"arr_\d+", key):
                unnamed.append(array)
            else:
                named.append((name or key, array))
    free = [name for name in names if name not in dict(named)]
    if len(unnamed) > len(free) or len(dict(named)) < len(named):
        raise ValueError(
            f"an input is given twice, or there are too many: the model takes {', '.join(map(str, ports))}"
        )
    arrays = dict(named) | dict(zip(free, unnamed, strict=False))
    return arrays | {port.name: _as_type_of(port, arrays[port.name]) for port in ports if port.name in arrays}


def made_up_inputs(ports: Sequence[Port], shapes: Sequence[str], given: Arrays) -> Arrays:
    """For the inputs that are not `given`: normal floats, and otherwise zeros, which are always valid indices."""
    stated = {}
    for text in shapes:
        name, _, sizes = text.rpartition("=")
        name = name or ports[0].name
        if not any(name in (port.name, *(port.shape or ())) for port in ports) or not re.fullmatch(
            r"\d+([,x]\d+)*", sizes
        ):
            raise ValueError(
                f"--shape {text} must give sizes to an input or a free size of {', '.join(map(str, ports))}"
            )
        stated[name] = tuple(map(int, re.split("[,x]", sizes)))
    known = {port.name: given[port.name].shape if port.name in given else stated.get(port.name) for port in ports}
    free = {n: size for port in ports for n, size in zip(port.shape or (), known[port.name] or (), strict=False)}
    free |= {name: sizes[0] for name, sizes in stated.items()}
    arrays, generator = dict(given), np.random.default_rng(0)
    for port in (each for each in ports if each.name not in given):
        if port.shape is None and port.name not in stated:
            raise ValueError(f"the model does not state the shape of {port.name!r}: give it with --shape")
        shape = stated.get(port.name) or [
            n if isinstance(n, int) else free.get(n, 1) if n else 1 for n in port.shape or ()
        ]
        is_float = port.dtype is not None and port.dtype.kind == "f"
        arrays[port.name] = np.asarray(generator.standard_normal(shape) if is_float else np.zeros(shape), port.dtype)
    return arrays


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
        with zipfile.ZipFile(content, "w") as archive:  # np.savez takes names as keywords, and so not "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    disk.replace(path.resolve(), content.getvalue())

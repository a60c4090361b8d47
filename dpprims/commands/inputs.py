"""A model's inputs, read from the files on the command line or generated."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dpprims.commands.files import Archive, Arrays, read_arrays

if TYPE_CHECKING:
    from dpprims.onnx import Network, Port

_NUMPY_DEFAULT_NAME = re.compile(r"arr_\d+")  # what numpy.savez calls its positional arguments


class _Loaded(NamedTuple):
    name: str  # of the input; empty if the array goes by position
    array: np.ndarray[Any, Any]
    archive: Path | None = None  # the file, if the position was not chosen on the command line


class Generated(NamedTuple):
    arrays: Arrays
    guessed: list[Port]  # the inputs that have a free size which nobody gave


def _converted(array: np.ndarray[Any, Any], port: Port) -> np.ndarray[Any, Any]:
    """NumPy saves float64 and int64 by default. Floats are rounded to the port's type; other values must fit it."""
    array = array.astype("float32") if array.dtype.name == "bfloat16" else array
    if port.dtype is None or array.dtype.kind not in ("fiub" if port.dtype.kind == "f" else "iub"):
        return array
    converted = array.astype(port.dtype)
    return converted if array.dtype.kind == "f" or np.array_equal(converted, array) else array


def _fits(array: np.ndarray[Any, Any], port: Port) -> bool:
    return port.accepts(array.shape) and _converted(array, port).dtype == port.dtype


def _load(source: str, ports: dict[str, Port]) -> list[_Loaded]:
    """The arrays of one FILE or NAME=FILE argument. Those of an archive that name no input are skipped."""
    name, _, file = ("", "", source) if Path(source).exists() or "=" not in source else source.partition("=")
    path = Path(file).expanduser()
    found = read_arrays(path, lambda key: key in ports or bool(name or _NUMPY_DEFAULT_NAME.fullmatch(key)))
    if not isinstance(found, Archive):
        return [_Loaded(name, found)]
    if name and (name in found.arrays or len(found.arrays) == 1):
        return [_Loaded(name, found.arrays.get(name, next(iter(found.arrays.values()))))]
    if name or not found.arrays:
        wanted = name or ", ".join(ports)
        raise ValueError(f"{path} holds {', '.join(found.names) or 'nothing'}, but no input of the model: {wanted}")
    return [_Loaded(key if key in ports else "", array, path) for key, array in found.arrays.items()]


def _refuse_ambiguity(unnamed: Sequence[_Loaded], ports: Sequence[Port]) -> None:
    """The order inside an archive is invisible to the user, so it may not decide between inputs that look alike."""
    by_port = dict(zip(ports, unnamed, strict=False))
    for port, loaded in by_port.items():
        for other in (each for each in ports if loaded.archive and each is not port):
            if _fits(loaded.array, other) and (other not in by_port or _fits(by_port[other].array, port)):
                raise ValueError(
                    f"{loaded.archive} is ambiguous: its arrays have no names, and fit both {port.name!r} and "
                    f"{other.name!r}. Name them, as in numpy.savez(file, {port.name}=..., {other.name}=...)"
                )


def read_inputs(network: Network, sources: Sequence[str]) -> Arrays:
    """Arrays without names go to the remaining inputs in order."""
    ports = {port.name: port for port in (*network.inputs, *network.optional_inputs)}
    loaded = [each for source in sources for each in _load(source, ports)]
    arrays, unnamed = (
        {each.name: each.array for each in loaded if each.name},
        [each for each in loaded if not each.name],
    )
    remaining = [port for port in network.inputs if port.name not in arrays]
    if len(unnamed) > len(remaining) or len(arrays) + len(unnamed) < len(loaded):
        listed = ", ".join(map(str, network.inputs))
        raise ValueError(f"an input is given twice, or there are too many: the model takes {listed}")
    _refuse_ambiguity(unnamed, remaining)
    arrays |= {port.name: each.array for port, each in zip(remaining, unnamed, strict=False)}
    return {name: _converted(array, ports[name]) if name in ports else array for name, array in arrays.items()}


def _parse_shapes(options: Sequence[str], ports: Sequence[Port]) -> dict[str, tuple[int, ...]]:
    """The --shape options, by the name of an input or of a free size. Without a name, the first input is meant."""
    names, stated = {name for port in ports for name in (port.name, *(port.shape or ()))}, {}
    for text in options:
        name, _, sizes = text.rpartition("=")
        name = name or next((port.name for port in ports), "")
        if name not in names or not re.fullmatch(r"\d+([,x]\d+)*", sizes):
            listed = ", ".join(map(str, ports))
            raise ValueError(f"--shape {text} must give sizes to an input or a free size of {listed}")
        stated[name] = tuple(map(int, re.split("[,x]", sizes)))
    return stated


def generate_inputs(ports: Sequence[Port], options: Sequence[str], given: Arrays) -> Generated:
    """Completes the `given` inputs. Floats are normally distributed; other types are 0, which is a valid index."""
    stated = _parse_shapes(options, ports)
    free_sizes: dict[str | int | None, int] = {name: sizes[0] for name, sizes in stated.items()}
    stated |= {name: array.shape for name, array in given.items()}
    for port in ports:
        pairs = zip(port.shape or (), stated.get(port.name, ()), strict=False)
        free_sizes = {name: size for name, size in pairs if name} | free_sizes
    generated, generator = Generated(dict(given), []), np.random.default_rng(0)
    for port in (each for each in ports if each.name not in given):
        if port.name not in stated:
            if port.shape is None:
                raise ValueError(f"the model does not state the shape of {port.name!r}: give it with --shape")
            stated[port.name] = tuple(size if isinstance(size, int) else free_sizes.get(size, 1) for size in port.shape)
            if any(not isinstance(size, int) and size not in free_sizes for size in port.shape):
                generated.guessed.append(port)
        shape, is_float = stated[port.name], port.dtype is not None and port.dtype.kind == "f"
        values = generator.standard_normal(shape) if is_float else np.zeros(shape)
        generated.arrays[port.name] = np.asarray(values, port.dtype)
    return generated

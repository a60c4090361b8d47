"""Reads a model's file, its tensors and the descriptions of its inputs and outputs, and validates all of them."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from dpprims.core.primitive import MAX_ELEMENTS
from dpprims.onnx.wire import parse_file
from dpprims.selector.dtype import ARRAY_TYPES

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
MAX_FILE_BYTES = 1 << 31  # protobuf's limit; larger models keep their weights in other files
DTYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name) for name in ARRAY_TYPES
} | {onnx.TensorProto.BFLOAT16: np.dtype("float32")}  # dpnp has no arrays of bfloat16


class Port(NamedTuple):
    """An input or an output. A free size is a name or None, and the shape is None if the model does not state it."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any] | None

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> "Port":
        tensor = info.type.tensor_type
        sizes = (
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in tensor.shape.dim
        )
        return cls(info.name, tuple(sizes) if tensor.HasField("shape") else None, DTYPES.get(tensor.elem_type))

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(
            stated == size for stated, size in pairs if isinstance(stated, int)
        )

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype}[{sizes}]"


def check_shapes(ports: Sequence[Port], shapes: Sequence[Sequence[int]]) -> None:
    """Each shape must fit its port, and the inputs must agree on each named size."""
    seen: dict[str, tuple[int, Port]] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if not port.accepts(shape) or any(size < 0 for size in shape):
            raise ValueError(f"the input {port} cannot have shape {shape}")
        named = [(name, size) for name, size in zip(port.shape or (), shape, strict=False) if isinstance(name, str)]
        # Exporters also use placeholders such as "?", or one name for unrelated axes. Those constrain nothing.
        if len({name for name, _ in named if name.isidentifier()}) < len(named):
            continue
        for name, size in named:
            expected, earlier = seen.setdefault(name, (size, port))
            if size != expected:
                raise ValueError(f"{name} is {expected} in the input {earlier.name!r}, but {size} in {port.name!r}")


def type_name(code: int) -> str:
    known = code in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(code).lower() if known else f"type {code}"


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path if it has one."""
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"the model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}")
    path = None if isinstance(source, bytes) else Path(source).expanduser()
    if path and path.stat().st_size >= MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is over 2 GiB, which no ONNX file is: larger models keep their weights in other files"
        )
    try:
        model = parse_file(path) if path else onnx.ModelProto.FromString(source)
    except DecodeError:
        raise ValueError(f"{path or 'the model'} is truncated, damaged or not an ONNX file") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{path or 'the model'} is truncated or not an ONNX file: it has no outputs or no opset")
    return model, path


def _external_bytes(tensor: onnx.TensorProto, nbytes: int, path: Path | None) -> np.ndarray[Any, Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if path is None:
        raise ValueError(f"its data is in the file {location!r}: load the model by its path")
    file = (path.parent / location).resolve()
    # In the Hugging Face cache, a model and its weights are both symbolic links into one folder of blobs.
    folders = [path.parent.resolve(), *[path.resolve().parent] * (".." not in Path(location).parts)]
    if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise ValueError(f"its data must be in the model's folder, got {location!r}")
    if not file.is_file():
        raise ValueError(f"its data is in {file}, which is missing")
    if offset < 0 or offset + nbytes > file.stat().st_size or int(entries.get("length", nbytes)) != nbytes:
        raise ValueError(f"{file} is truncated, or does not hold its {nbytes} bytes from byte {offset}")
    return np.fromfile(file, "uint8", nbytes, offset=offset)


def read_tensor(tensor: onnx.TensorProto, path: Path | None) -> np.ndarray[Any, Any]:
    stored, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise ValueError("no size may be negative, and there may be at most 2**40 elements")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array = _external_bytes(tensor, math.prod(shape) * stored.itemsize, path).view(stored).reshape(shape)
        else:
            array = onnx.numpy_helper.to_array(tensor)
        return array.astype(DTYPES[tensor.data_type], copy=False)
    except ValueError as error:
        raise ValueError(f"the tensor {tensor.name!r} of shape {shape} cannot be read: {error}") from None

"""Parses a model's file without its large weights, which protobuf would hold in memory twice.

The weights are found by walking protobuf's wire format. They become external data whose file is the model itself.
"""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

MIN_BYTES = 1 << 16  # of a tensor that is left in the file
VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5  # protobuf's wire types, but for the obsolete groups
MAX_VARINT_BITS = 70


class _Span(NamedTuple):
    start: int
    stop: int


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    """Return the number at `at`, and the position after it."""
    value = 0
    for shift in range(0, MAX_VARINT_BITS, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError("a number is too long")


def _merge_except(message: Any, name: str, data: mmap.mmap, span: _Span) -> Iterator[_Span]:
    """Parse `span` into `message`, leaving out the field `name`. Yield the contents of each occurrence of that."""
    wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | LENGTH_DELIMITED
    merged = at = span.start
    while at < span.stop:
        start = at
        tag, at = _varint(data, at)
        if (wire_type := tag & 7) in (VARINT, LENGTH_DELIMITED):
            value, at = _varint(data, at)
            length = value if wire_type == LENGTH_DELIMITED else 0
        else:
            length = {FIXED64: 8, FIXED32: 4}[wire_type]
        at += length
        if at > span.stop:
            raise DecodeError("a field is truncated")
        if tag == wanted:
            message.MergeFromString(data[merged:start])
            merged = at
            yield _Span(at - length, at)
    message.MergeFromString(data[merged : span.stop])


def _merge_tensor(tensor: onnx.TensorProto, data: mmap.mmap, span: _Span, file_name: str) -> None:
    for start, stop in list(_merge_except(tensor, "raw_data", data, span))[-1:]:
        is_plain = stop - start >= MIN_BYTES and tensor.data_location != tensor.EXTERNAL
        if is_plain and stop - start == math.prod(tensor.dims) * _item_size(tensor):
            tensor.data_location = tensor.EXTERNAL
            del tensor.external_data[:]
            for key, value in ("location", file_name), ("offset", str(start)):
                tensor.external_data.add(key=key, value=value)
        else:
            tensor.raw_data = data[start:stop]


def _item_size(tensor: onnx.TensorProto) -> int:
    return int(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def parse_file(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    with path.open("rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                for graph in _merge_except(model, "graph", data, _Span(0, len(data))):
                    for tensor in _merge_except(model.graph, "initializer", data, graph):
                        _merge_tensor(model.graph.initializer.add(), data, tensor, path.name)
        except (DecodeError, LookupError, OSError, ValueError):  # a pipe or an odd file: protobuf alone decides
            model.ParseFromString(file.read())
    return model

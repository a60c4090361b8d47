"""The keys under which a network finds the graph for its inputs."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dpprims.core.operands import Array, ArraySignature, signature_of
from dpprims.graph.families import Sizes, SplitSignature, split_geometry
from dpprims.onnx.reading import Port
from dpprims.runtime.stream import Host
from dpprims.selector import Shape


class Dense(NamedTuple):
    """A row-major array. Those on the host and on the device share a graph."""

    shape: Shape
    dtype: np.dtype[Any] | None


class Contents(NamedTuple):
    """An input whose contents decide shapes. Integers are sizes of the call, and other types are bytes."""

    shape: Shape
    dtype: np.dtype[Any]
    integers: Sizes
    others: bytes

    @classmethod
    def of(cls, host: Host) -> "Contents":
        if host.dtype.kind == "i":
            return cls(host.shape, host.dtype, tuple(host.ravel().tolist()), b"")
        return cls(host.shape, host.dtype, (), host.tobytes())


InputKey: TypeAlias = Dense | Contents | ArraySignature


def key_on_device(array: Array, queue: Any) -> InputKey:
    signature = ArraySignature._make(*signature_of((array,), {}))
    is_dense = array.get_array().flags.c_contiguous and not signature.has_offset and signature.queue == queue
    return Dense(signature.shape, signature.dtype) if is_dense else signature


def size_names(port: Port) -> list[str | None]:
    """Name each free size of an input, and then each stride that depends on one."""
    names = [None if isinstance(size, int) else size or "" for size in port.shape or ()]
    return [*names, *("stride" if set(names[axis + 1 :]) - {None} else None for axis in range(len(names)))]


def split(keys: Sequence[InputKey], names: Sequence[Sequence[str | None]], with_room: Hashable) -> SplitSignature:
    forms, sizes = [with_room], []
    for key in keys:
        if isinstance(key, ArraySignature):
            layout, numbers = split_geometry(key.shape, key.strides)
            forms.append((layout, key.dtype, key.queue, key.has_offset))
        elif isinstance(key, Dense):
            numbers = key.shape
            forms.append((len(numbers), key.dtype))
        else:
            numbers = key.integers
            forms.append(key._replace(integers=()))
        sizes.append(numbers)
    return SplitSignature(tuple(forms), sizes, names)

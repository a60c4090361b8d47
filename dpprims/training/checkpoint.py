"""Checkpoints. Each is a safetensors file that any reader opens, with what else is needed in its metadata.

A parameter's tensor is named by its path, joined by dots. The metadata's "dpprims" holds JSON:

    format     1, or 2 if there are storages
    tree       {"dict": [[key, tree], ...]}, {"list": [...]}, {"tuple": [...]}, {"value": ...},
               or {"tensor": name, "order": its axes from slowest to fastest}; one array in several places has one name
    storages   absent, or for each set of tensors that overlap in memory, such as w and w.T:
               {"nbytes", "views": {name: {"offset", "strides"}}}, where offsets and strides count bytes
    optimizer  absent, or {"kind", "progress", "states": {name: {"steps", "buffers": {buffer: tensor's name}}}}
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import dpnp
import numpy as np
import safetensors
import safetensors.numpy

from dpprims.core.operands import Array, description_of, identity_of, own_view
from dpprims.core.transfers import downloaded, uploaded
from dpprims.optimizers.optimizer import Optimizer, Progress, State
from dpprims.runtime import disk
from dpprims.runtime.streams import stream_on
from dpprims.training.storages import describe_storages, restore_storage

FORMAT, FORMAT_WITH_STORAGES = 1, 2


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray[Any, Any]] = {}
        self.parameters: dict[Any, tuple[str, Array]] = {}

    def add(self, name: str, array: Array) -> str:
        """Store a tensor, and return its name, which gets primes added until it is unique."""
        while name in self.tensors or name == "__metadata__":
            name += "'"
        self.tensors[name] = downloaded(array)
        return name

    def tree(self, item: Any, path: tuple[str, ...]) -> Any:
        name = ".".join(path)
        if isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
            return {"dict": [[key, self.tree(each, (*path, str(key)))] for key, each in item.items()]}
        if type(item) in (list, tuple):
            return {type(item).__name__: [self.tree(each, (*path, str(n))) for n, each in enumerate(item)]}
        if item is None or type(item) in (bool, int, float, str):
            return {"value": item}
        if not isinstance(item, dpnp.ndarray):
            raise TypeError(
                f"save: params may hold dpnp arrays, numbers and text, in lists and dicts with str or int keys, "
                f"but {name!r} is a {type(item).__module__}.{type(item).__name__}"
            )
        order, key = description_of("save", name, item).order, (identity_of(item), item.dtype)
        if key not in self.parameters:
            self.parameters[key] = self.add(name, item), item
        return {"tensor": self.parameters[key][0], "order": order}

    def optimizer(self, optimizer: Optimizer) -> Any:
        states = {}
        for name, parameter in self.parameters.values():
            if state := optimizer.states.get(identity_of(parameter)):
                buffers = {kind: self.add(f"optimizer/{name}/{kind}", each) for kind, each in state.buffers.items()}
                states[name] = {"steps": state.steps, "buffers": buffers}
        if optimizer.states and not states:
            raise ValueError(
                "save: the optimizer has state, but for none of these arrays: pass the ones that it updates"
            )
        return {"kind": type(optimizer).__name__, "progress": asdict(optimizer.progress), "states": states}


def _check_optimizer(caller: str, optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"{caller}: optimizer must be one such as dp.SGD, got {type(optimizer).__name__}")


def save(path: str | os.PathLike[str], params: Any, optimizer: Optimizer | None = None) -> None:
    """Write `params`, and the optimizer's state for them. The file is replaced whole or not at all."""
    _check_optimizer("save", optimizer)
    writer = _Writer()
    record = {"format": FORMAT, "tree": writer.tree(params, ())}
    if storages := describe_storages(dict(writer.parameters.values())):
        record |= {"format": FORMAT_WITH_STORAGES, "storages": storages}
    if optimizer is not None:
        record["optimizer"] = writer.optimizer(optimizer)
    content = safetensors.numpy.save(writer.tensors, {"dpprims": json.dumps(record)})
    disk.replace(Path(path).expanduser().resolve(), content, durable=True)


class _Reader:
    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._stream = file, stream_on(device)
        self.parameters: dict[str, Array] = {}

    def array(self, name: str, order: Any = None) -> Array:
        if self._file.get_slice(name).get_dtype() == "BF16":
            import ml_dtypes  # noqa: F401  # teaches NumPy the type, and takes long to import

        host = self._file.get_tensor(name)
        host, order = host.astype("float32") if host.dtype.name == "bfloat16" else host, order or range(host.ndim)
        return uploaded(host.transpose(order), self._stream).transpose(np.argsort(order).tolist())

    def share(self, storage: Any) -> None:
        hosts = {name: self._file.get_tensor(name) for name in storage["views"]}
        self.parameters |= restore_storage(storage, hosts, self._stream)

    def tree(self, record: Any) -> Any:
        match record:
            case {"dict": items}:
                return {key: self.tree(each) for key, each in items}
            case {"list": items}:
                return list(map(self.tree, items))
            case {"tuple": items}:
                return tuple(map(self.tree, items))
            case {"tensor": name, "order": order}:
                if name not in self.parameters:
                    self.parameters[name] = self.array(name, order)
                return self.parameters[name]
        return record["value"]

    def restore(self, optimizer: Optimizer, record: Any) -> None:
        states, progress = {}, Progress(**record["progress"])
        for name, stored in record["states"].items():
            parameter = self.parameters[name]
            order, identity = description_of("load", name, parameter).order, identity_of(parameter)
            buffers = {kind: self.array(each, order) for kind, each in stored["buffers"].items()}
            states[identity] = State(identity, own_view(parameter), buffers, int(stored["steps"]))
        optimizer.adopt_states(states)
        optimizer.progress = progress


def load(path: str | os.PathLike[str], optimizer: Optimizer | None = None, *, device: Any = None) -> Any:
    """The parameters as they were saved, in new arrays. `optimizer` takes up its state for them.

    Its hyperparameters stay as they are. A safetensors file from elsewhere gives a dict by name.
    """
    _check_optimizer("load", optimizer)
    path = Path(path).expanduser()
    path.open("rb").close()  # for the usual errors of a missing file or a folder
    try:
        with safetensors.safe_open(path, "np") as file:
            reader, flat_tree = _Reader(file, device), [[name, {"tensor": name, "order": None}] for name in file.keys()]  # noqa: SIM118
            stored = (file.metadata() or {}).get("dpprims")
            record: Any = json.loads(stored) if stored else {"format": FORMAT, "tree": {"dict": flat_tree}}
            if record["format"] not in (FORMAT, FORMAT_WITH_STORAGES):
                raise ValueError(f"its format is {record['format']}, which needs a newer dpprims")
            kind = record.get("optimizer", {}).get("kind")
            if optimizer is not None and kind != type(optimizer).__name__:
                raise ValueError(f"it holds the state of {kind or 'no optimizer'}, not of {type(optimizer).__name__}")
            for storage in record.get("storages", ()):
                reader.share(storage)
            params = reader.tree(record["tree"])
            if optimizer is not None:
                reader.restore(optimizer, record["optimizer"])
            return params
    except (safetensors.SafetensorError, KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"load: {path} is truncated, damaged or not a safetensors file: {error}") from None
    except ValueError as error:
        raise ValueError(f"load: cannot use {path}: {error}") from None

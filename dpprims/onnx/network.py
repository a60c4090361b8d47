"""A loaded model. Each graph that it compiles serves many shapes, and they all share its weights and memory."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import dpnp
import numpy as np

from dpprims.core import checks
from dpprims.core.modes import at_precision, checked_precision, current_mode
from dpprims.core.operands import Array, description_of
from dpprims.core.primitive import check_limits
from dpprims.core.transfers import row_major, uploaded
from dpprims.frontend.size_arrays import host_array
from dpprims.frontend.values import AnyArray, on_device, uploading_to
from dpprims.graph.appends import claimed, copied_with_room, has_room, is_fed_back
from dpprims.graph.cache import Found, GraphCache, Trace
from dpprims.graph.explanation import GraphExplanation
from dpprims.graph.families import Sizes, with_sizes
from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.precision import store_in_compute_types
from dpprims.graph.steps import Append
from dpprims.graph.tracer import Tracer
from dpprims.onnx import interpreter
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.parsing import Parser
from dpprims.onnx.ranges import shapes_to_prepare
from dpprims.onnx.reading import ModelSource, Port, check_shapes, read_model
from dpprims.onnx.signatures import Contents, Dense, InputKey, key_on_device, size_names, split
from dpprims.runtime import fork
from dpprims.runtime.stream import Host
from dpprims.runtime.streams import stream_on
from dpprims.selector import Shape, Tensor

MAX_INPUT_SETS = 8  # how many different choices of optional inputs keep their compiled graphs


class Network:
    """Made by `load_onnx`. `inputs`, `optional_inputs` and `outputs` are tuples of `Port`.

    An optional input is an initializer that the model also lists as an input. It can be given by name.
    """

    def __init__(
        self, source: ModelSource, device: Any = None, optimize: bool = True, precision: str | None = None
    ) -> None:
        self._precision = checked_precision("load_onnx", precision)
        self._stream, self._optimize = stream_on(device), optimize
        try:
            proto, path = read_model(source)
            self._model = Parser(proto, path, self._stream).parse()
        except (ValueError, TypeError) as error:
            kind = type(error) if type(error) in (TypeError, UnsupportedModelError) else ValueError
            raise kind(f"load_onnx: {error}") from None
        ports = list(map(Port.of, proto.graph.input))
        self.optional_inputs = tuple(port for port in ports if self._model.inputs[port.name].contents is not None)
        self.outputs = tuple(map(Port.of, proto.graph.output))
        self._set_inputs([port for port in ports if self._model.inputs[port.name].contents is None])

    def _set_inputs(self, ports: Sequence[Port]) -> None:
        self.inputs, self._input_names = tuple(ports), dict.fromkeys(port.name for port in ports)
        self._shape_inputs = [number for number, port in enumerate(ports) if port.name in self._model.shape_inputs]
        self._graphs = GraphCache(freeze=False, optimises=self._optimize)
        self._data_inputs = [number for number in range(len(ports)) if number not in self._shape_inputs]  # by slot
        self._size_names = [() if n in self._shape_inputs else size_names(port) for n, port in enumerate(ports)]
        self._cache_axes: dict[int, int] = {}  # by slot, for the inputs that an output is known to extend
        self._with_optional: dict[tuple[Port, ...], Network] = {}

    def __repr__(self) -> str:
        return f"Network({', '.join(map(str, self.inputs))}) -> {', '.join(map(str, self.outputs))}"

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """The one output, or a tuple of them. The inputs come in the model's order, or by name."""
        if len(arrays) == len(self.inputs) and not named:
            results = self._run(arrays)
        elif len(arrays) > len(self.inputs) or any(port.name in named for port in self.inputs[: len(arrays)]):
            raise TypeError(f"the network takes {self._listed()}, got {len(arrays)} arrays and the names {list(named)}")
        else:
            network, ordered = self._bind(dict(zip(self._input_names, arrays, strict=False)) | named)
            results = network._run(ordered)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as dpnp arrays. NumPy inputs are not needed once this returns."""
        network, ordered = self._bind(inputs)
        return {port.name: y for port, y in zip(self.outputs, network._run(ordered), strict=True)}

    def prepare(self, shapes: Mapping[str, Sequence[int | range]] | None = None) -> None:
        """Compile for dense inputs of these shapes now. An input whose shape the model fixes may be left out.

        A size may be a `range`. Equal ranges on axes that the model gives one name take their values together.
        """
        network, ordered = self._bind_shapes(shapes)
        seen = set()
        for each in shapes_to_prepare(network.inputs, ordered):
            entry, sizing = network._find_for_shapes(each)
            entry.graph.reserve(sizing)
            if entry not in seen:
                seen.add(entry)
                network._prepare_to_extend(each, entry.graph.appends)

    def explain(self, shapes: Mapping[str, Any] | None = None) -> GraphExplanation:
        """The kernel and the fusions of each step, for the shapes of `prepare` or for the inputs of `run`."""
        if shapes and all(hasattr(each, "dtype") for each in shapes.values()):
            network, arrays = self._bind(shapes)
            entry, sizing = network._find(arrays, network._fed_back(arrays))
        else:
            network, ordered = self._bind_shapes(shapes)
            entry, sizing = network._find_for_shapes(ordered)
        return GraphExplanation.of(entry.graph, sizing)

    def _listed(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no inputs"

    def _bind(self, given: Any) -> tuple["Network", list[Any]]:
        """The network that takes exactly the given inputs, and their values in its order."""
        if not isinstance(given, Mapping):
            raise TypeError(f"the inputs must be a dict by name, got {type(given).__name__}")
        if given.keys() == self._input_names.keys():
            return self, [given[name] for name in self._input_names]
        if unknown := [name for name in given if name not in self._model.inputs]:
            raise ValueError(f"the network has no input {unknown[0]!r}: it takes {self._listed()}")
        if missing := [name for name in self._input_names if name not in given]:
            raise ValueError(f"the input {missing[0]!r} is missing: the network takes {self._listed()}")
        return self._also_taking(tuple(port for port in self.optional_inputs if port.name in given))._bind(given)

    def _also_taking(self, optional: tuple[Port, ...]) -> "Network":
        """Initializers are folded into a graph as constants, so a network that takes them has graphs of its own."""
        network = self._with_optional.get(optional)
        if network is None:
            network = copy.copy(self)
            network._set_inputs([*self.inputs, *optional])
            self._with_optional = dict([*self._with_optional.items(), (optional, network)][-MAX_INPUT_SETS:])
        return network

    def _bind_shapes(self, shapes: Any) -> tuple["Network", list[Any]]:
        if isinstance(shapes, Mapping | None):
            shapes = {port.name: port.shape for port in self.inputs if port.is_static} | dict(shapes or {})
        network, ordered = self._bind(shapes)
        if network._shape_inputs:
            name = network.inputs[network._shape_inputs[0]].name
            raise ValueError(
                f"the contents of {name!r} decide the model's shapes, so it cannot be compiled ahead: run it"
            )
        return network, ordered

    def _find_for_shapes(self, shapes: Sequence[Any]) -> Found:
        keys = [
            Dense(checks.integers("prepare", port.name, x), port.dtype)
            for port, x in zip(self.inputs, shapes, strict=True)
        ]
        return self._find_by_keys(keys, lambda: [row_major(*key) for key in keys])

    def _prepare_to_extend(self, shapes: Sequence[Shape], appends: Sequence[Append]) -> None:
        """Compile for the same shapes with the caches fed back, which is another graph, and the copy that starts it."""
        if axes := {each.input: each.axis for each in appends if all(shapes[each.input])}:
            arrays = [np.empty(shape, port.dtype) for port, shape in zip(self.inputs, shapes, strict=True)]
            for slot, axis in axes.items():
                past = uploaded(arrays[slot], self._stream, temporary=True)
                arrays[slot] = copied_with_room(past, axis, past.shape[axis], self._stream)
            entry, sizing = self._find(arrays, axes.keys())
            entry.graph.reserve(sizing)

    def _describe(self, port: Port, array: Any) -> Tensor:
        if not isinstance(array, np.ndarray | dpnp.ndarray | TracedArray):
            raise TypeError(f"the input {port.name!r} must be a dpnp or NumPy array, got {type(array).__name__}")
        if array.dtype != port.dtype:
            raise TypeError(f"the input {port.name!r} must be {port.dtype}, got {array.dtype}")
        if isinstance(array, np.ndarray):
            return row_major(array.shape, array.dtype)
        if isinstance(array, dpnp.ndarray) and array.sycl_queue != self._stream.queue:
            raise ValueError(f"the input {port.name!r} is on another queue than the network: move it with .to_device")
        return description_of("run", port.name, array)

    def _check_shapes(self, tensors: Sequence[Tensor]) -> None:
        for port, tensor in zip(self.inputs, tensors, strict=True):
            check_limits(f"the input {port.name!r}", tensor)
        check_shapes(self.inputs, [tensor.shape for tensor in tensors])

    def _traced(self, tracer: Tracer, inputs: Sequence[AnyArray]) -> list[TracedArray]:
        """Adds the model to a trace, and returns its outputs in row-major order."""
        arrays = {self._model.inputs[name]: x for name, x in zip(self._input_names, inputs, strict=True)}
        first_node, label = len(tracer.graph.nodes), tracer.label
        with tracer.active(), uploading_to(self._graphs.constants, self._stream), at_precision(self._precision):
            outputs = list(map(on_device, interpreter.trace(self._model.body, arrays, tracer)))
            if self._stream.device.prefers_wide_storage:
                outputs = store_in_compute_types(tracer, first_node, outputs)
            outputs = [each.reshape(-1).reshape(each.shape) for each in outputs]
        tracer.label = label
        return outputs

    def _trace(self, inputs: Sequence[Tensor | Host], with_room: Collection[int], sizes: Sequence[Sizes]) -> Trace:
        """A shape input is given by its contents, and is no input of the graph."""
        tracer, values = Tracer("run", self._stream.queue), list[AnyArray]()
        for x, numbers in zip(inputs, sizes, strict=True):
            if isinstance(x, Tensor):
                values.append(tracer.input(with_sizes(x, numbers)))
            else:
                values.append(host_array(numbers, x.dtype).reshape(x.shape) if numbers else x)
        self._check_shapes([x.tensor if isinstance(x, TracedArray) else row_major(x.shape, x.dtype) for x in values])
        tracer.graph.outputs = self._traced(tracer, values)
        tracer.graph.with_room = with_room
        return Trace(tracer)

    def _input_key(self, port: Port, array: Any) -> InputKey:
        """Cheaper than a description."""
        if isinstance(array, np.ndarray):
            return Dense(array.shape, array.dtype)
        if not isinstance(array, dpnp.ndarray):
            self._describe(port, array)  # which raises, unless this is a traced array outside its trace
            raise TypeError(f"the input {port.name!r} is a traced array, which means nothing outside its trace")
        return key_on_device(array, self._stream.queue)

    def _find(self, arrays: Sequence[Any], with_room: Collection[int] = ()) -> Found:
        keys, contents = list(map(self._input_key, self.inputs, arrays)), {}
        for number in self._shape_inputs:
            contents[number] = host = np.array(dpnp.asnumpy(arrays[number]))
            keys[number] = Contents.of(host)

        def describe() -> list[Tensor | Host]:
            return [contents.get(n, x) for n, x in enumerate(map(self._describe, self.inputs, arrays))]

        return self._find_by_keys(keys, describe, with_room)

    def _find_by_keys(
        self, keys: Sequence[InputKey], describe: Callable[[], Sequence[Tensor | Host]], with_room: Collection[int] = ()
    ) -> Found:
        slots = tuple(with_room)
        parts = functools.partial(split, keys, self._size_names, slots)
        return self._graphs.get((slots, *keys), (), parts, lambda sizes: self._trace(describe(), slots, sizes))

    def _fed_back(self, arrays: Sequence[Any]) -> dict[int, int]:
        """Return the axis that grows, by slot, for the inputs that are earlier results and will be extended."""
        return {slot: axis for slot, axis in self._cache_axes.items() if is_fed_back(arrays[self._data_inputs[slot]])}

    def _find_with_caches(self, arrays: list[Any], fed_back: Mapping[int, int]) -> Found:
        """Replace the graph's inputs that earlier runs returned by arrays with room. `fed_back` gives their axes."""
        for slot, axis in fed_back.items():
            arrays[self._data_inputs[slot]] = claimed(arrays[self._data_inputs[slot]], axis, self._stream)
        found, is_moved = self._find(arrays, fed_back.keys()), False
        for slot, output, axis, is_in_place in found.entry.graph.appends:
            number, rows = self._data_inputs[slot], found.sizing.outputs[output].shape[axis]
            if is_in_place and not has_room(arrays[number], axis, rows):
                arrays[number], is_moved = copied_with_room(arrays[number], axis, rows, self._stream), True
        return self._find(arrays, fed_back.keys()) if is_moved else found

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        fork.check()
        arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in arrays]
        if tracer := current_mode.get().tracer:
            self._check_shapes(list(map(self._describe, self.inputs, arrays)))
            # Each result is a new array, as outside a trace, in case the caller writes to it.
            return [each.copy() for each in self._traced(tracer, list(map(tracer.value_of, arrays)))]
        if fed_back := self._fed_back(arrays):
            entry, sizing = self._find_with_caches(arrays, fed_back)
        else:
            entry, sizing = self._find(arrays)
            if entry.graph.appends:
                self._cache_axes = {each.input: each.axis for each in entry.graph.appends}
        return entry.graph.run([arrays[number] for number in self._data_inputs], sizing)

"""A loaded model. It has one program for each shape of its inputs, and all of them share its weights and memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import dpnp
import numpy as np

from dpprims.core import checks
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array, description_of, signature_of
from dpprims.core.primitive import check_limits
from dpprims.core.transfers import BorrowedBuffer, Staging, can_borrow, row_major
from dpprims.graph.cache import GraphCache
from dpprims.graph.compiled_graph import CompiledGraph
from dpprims.graph.explanation import GraphExplanation
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.onnx import interpreter
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators.context import ContentsNeeded, Context, on_device, tracing, widened
from dpprims.onnx.parsing import Parser
from dpprims.onnx.reading import Port, read_model
from dpprims.runtime.stream import refuse_if_forked, stream_on
from dpprims.selector import DType, Tensor
from dpprims.selector.tensor import Slots

MAX_STEERING = 64  # elements of an input that decides shapes


class Network:
    """Made by `load_onnx`. `inputs` and `outputs` are its `Port`s."""

    def __init__(self, source: Any, device: Any = None, optimize: bool = True) -> None:
        self._stream = stream_on(device)
        try:
            model, path = read_model(source)
            self._body = Parser(self._stream, path, model.functions).model(model)
        except (ValueError, TypeError) as error:
            raise (type(error) if type(error) in (TypeError, UnsupportedModelError) else ValueError)(
                f"load_onnx: {error}"
            ) from None
        self.inputs = tuple(Port.of(info) for info in model.graph.input if info.name in self._body.inputs)
        self.outputs = tuple(map(Port.of, model.graph.output))
        self._programs = GraphCache(freeze=False, optimises=optimize)
        self._steering: frozenset[int] = frozenset()  # inputs that decide shapes, so their contents choose the program
        self._staging = [Staging(self._stream) for _ in self.inputs]

    def __repr__(self) -> str:
        return f"Network({', '.join(map(str, self.inputs))}) -> {', '.join(map(str, self.outputs))}"

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        """The one output, or a tuple of them. The inputs come in the model's order, or by name."""
        if len(arrays) > len(self.inputs) or any(port.name in named for port in self.inputs[: len(arrays)]):
            raise TypeError(f"the network takes {self._listed()}, got {len(arrays)} arrays and the names {list(named)}")
        results = self._run(
            self._in_order({port.name: x for port, x in zip(self.inputs, arrays, strict=False)} | named)
        )
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as dpnp arrays. NumPy inputs are not needed once this returns."""
        return {port.name: y for port, y in zip(self.outputs, self._run(self._in_order(inputs)), strict=True)}

    def prepare(self, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Compile for dense inputs of these shapes now. An input whose shape the model fixes may be left out."""
        self._for_shapes(shapes).reserve()

    def explain(self, shapes: Mapping[str, Any] | None = None) -> GraphExplanation:
        """The kernel and the fusions of each step, for the shapes of `prepare` or for the inputs of `run`."""
        if shapes and all(hasattr(each, "dtype") for each in shapes.values()):
            arrays = self._in_order(shapes)
            return GraphExplanation.of(self._program(list(map(self._describe, self.inputs, arrays)), arrays)[0])
        return GraphExplanation.of(self._for_shapes(shapes))

    def _listed(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no inputs"

    def _in_order(self, given: Any) -> list[Any]:
        if not isinstance(given, Mapping):
            raise TypeError(f"the inputs must be a dict by name, got {type(given).__name__}")
        names = [port.name for port in self.inputs]
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"the network has no input {unknown[0]!r}: it takes {self._listed()}")
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"the input {missing[0]!r} is missing: the network takes {self._listed()}")
        return [given[name] for name in names]

    def _for_shapes(self, shapes: Any) -> CompiledGraph:
        known = {
            p.name: p.shape for p in self.inputs if p.shape is not None and all(isinstance(n, int) for n in p.shape)
        }
        given = self._in_order(known | dict(shapes or {}) if isinstance(shapes, Mapping | None) else shapes)
        sizes = [checks.integers("prepare", port.name, shape) for port, shape in zip(self.inputs, given, strict=True)]
        tensors = [Slots(0).new(shape, DType(str(port.dtype))) for port, shape in zip(self.inputs, sizes, strict=True)]
        return self._program(tensors, None)[0]

    def _describe(self, port: Port, array: Any) -> Tensor:
        if not isinstance(array, np.ndarray | dpnp.ndarray | TracedArray):
            raise TypeError(f"the input {port.name!r} must be a dpnp or NumPy array, got {type(array).__name__}")
        if array.dtype != port.dtype:
            raise TypeError(f"the input {port.name!r} must be {port.dtype}, got {array.dtype}")
        if isinstance(array, dpnp.ndarray) and array.sycl_queue != self._stream.queue:
            raise ValueError(f"the input {port.name!r} is on another queue than the network: move it with .to_device")
        return (
            row_major(array.shape, array.dtype)
            if isinstance(array, np.ndarray)
            else description_of("run", port.name, array)
        )

    def _check_shapes(self, tensors: Sequence[Tensor]) -> None:
        named: dict[str, tuple[int, Port]] = {}
        for port, tensor in zip(self.inputs, tensors, strict=True):
            check_limits(f"the input {port.name!r}", tensor)
            pairs = list(zip(port.shape or (), tensor.shape, strict=False))
            fits = port.shape is None or len(port.shape) == tensor.rank
            if not fits or min(tensor.shape, default=0) < 0 or any(isinstance(n, int) and n != m for n, m in pairs):
                raise ValueError(f"the input {port} cannot have shape {tensor.shape}")
            free = {name: size for name, size in pairs if isinstance(name, str) and name.isidentifier()}
            for name, size in free.items() if len(free) == sum(isinstance(n, str) for n, _ in pairs) else ():
                if (first := named.setdefault(name, (size, port)))[0] != size:
                    raise ValueError(
                        f"{name} is {first[0]} in the input {first[1].name!r}, but {size} in {port.name!r}"
                    )

    def _traced(self, tracer: Tracer, inputs: Sequence[Any]) -> list[TracedArray]:
        is_widened = self._stream.device.is_cpu and any(port.dtype == "float16" for port in self.inputs)
        context = Context(tracer, self._programs.constants, self._stream, "float32" if is_widened else "float16")
        with tracer.active(), tracing(context):
            results = interpreter.run(self._body, [widened(each, self._stream) for each in inputs], {}, {})
            typed = (
                on_device(y).astype("float16") if port.dtype == "float16" else on_device(y)
                for port, y in zip(self.outputs, results, strict=True)
            )
            return [each.flatten().reshape(each.shape) for each in typed]  # row-major, as ONNX has them

    def _program(self, tensors: Sequence[Tensor], arrays: Sequence[Any] | None) -> tuple[CompiledGraph, frozenset[int]]:
        """Also gives the inputs that the program has built in."""
        steering = self._steering
        if steering and arrays is None:
            name = self.inputs[min(steering)].name
            raise ValueError(
                f"the contents of {name!r} decide the model's shapes, so it cannot be compiled ahead: run it"
            )
        contents = {number: np.array(dpnp.asnumpy(arrays[number])) for number in steering} if arrays else {}
        inputs: list[Any] = []

        def trace() -> tuple[Tracer, None]:
            self._check_shapes(tensors)
            tracer = Tracer("run", self._stream.queue)
            inputs.extend(contents[n] if n in contents else tracer.input(each) for n, each in enumerate(tensors))
            tracer.graph.outputs = self._traced(tracer, inputs)
            return tracer, None

        try:
            key = *tensors, *((number, each.tobytes()) for number, each in sorted(contents.items()))
            return self._programs.get(key, (), trace).program, steering
        except ContentsNeeded as needed:
            numbers = {number for number, each in enumerate(inputs) if any(each is leaf for leaf in needed.leaves)}
            if large := [self.inputs[number].name for number in numbers if tensors[number].size > MAX_STEERING]:
                raise UnsupportedModelError(
                    f"at {needed.label!r} a shape depends on the contents of {large[0]!r}, "
                    f"which may then have at most {MAX_STEERING} elements"
                ) from None
            self._steering |= numbers
        return self._program(tensors, arrays)

    def _run(self, arrays: list[Any]) -> list[Any]:
        refuse_if_forked()
        arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in arrays]
        tensors = list(map(self._describe, self.inputs, arrays))
        if tracer := current_mode.get().tracer:
            self._check_shapes(tensors)
            return self._traced(tracer, list(map(tracer.value_of, arrays)))
        program, steering = self._program(tensors, arrays)
        fed = {number: each for number, each in enumerate(arrays) if number not in steering}
        values: dict[int, Any] = {}
        with self._stream.lock:
            for slot, (number, array) in enumerate(fed.items()):
                if program.reads_any_memory and can_borrow(array):
                    values[slot], fed[number] = BorrowedBuffer(array), None
                elif isinstance(array, np.ndarray):
                    fed[number] = self._staging[number](array)
            signature_of(operands := tuple(fed.values()), values)
            return program.run(operands, values)

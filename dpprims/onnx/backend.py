"""ONNX's standard backend interface, with NumPy arrays in and out. "CPU" stands for the default SYCL device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from dpprims.core.transfers import downloaded
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.network import Network

_BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def _widened(x: Any) -> Any:
    """A network takes and gives float32 in place of bfloat16."""
    return x.astype("float32") if getattr(x, "dtype", None) == _BFLOAT16 else x


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto) -> None:
        self.network = Network(model)
        self._output_types = [info.type.tensor_type.elem_type for info in model.graph.output]

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` are one array, a list of them or a dict. The outputs can be looked up by position and by name."""
        if isinstance(inputs, Mapping):
            results = self.network(**{name: _widened(x) for name, x in inputs.items()})
        else:
            results = self.network(*map(_widened, inputs if isinstance(inputs, list | tuple) else [inputs]))
        arrays = [downloaded(each) for each in (results if isinstance(results, tuple) else [results])]
        for number, declared in enumerate(self._output_types):
            if declared == onnx.TensorProto.BFLOAT16:
                arrays[number] = arrays[number].astype(_BFLOAT16)
        return base.namedtupledict("Outputs", [port.name for port in self.network.outputs])(*arrays)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device)
        except UnsupportedModelError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedModelError(f'the backend has only the device "CPU", got {device!r}')
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        named = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in named.items()
        ]
        wanted = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", given, wanted), opset_imports=[opset])
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device).run(named)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node

"""The way in to `dpprims.onnx`, which is imported only when it is needed, as `onnx` is slow to load."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpprims.onnx import Network


def load_onnx(path_or_model: Any, *, device: Any = None, optimize: bool = True) -> "Network":
    """An ONNX model from a path, a file's bytes or an `onnx.ModelProto`, on any `device` that dpnp takes.

    Without `optimize`, each of its nodes keeps its own launches.
    """
    from dpprims.onnx import Network

    return Network(path_or_model, device, optimize)

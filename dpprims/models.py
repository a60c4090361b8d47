"""`load_onnx`. It imports `dpprims.onnx` on first use, because the `onnx` package is slow to import."""

from typing import TYPE_CHECKING, Any

from dpprims.runtime.kernel_cache import start_workers_if_empty

if TYPE_CHECKING:
    from dpprims.onnx import Network
    from dpprims.onnx.reading import ModelSource


def load_onnx(
    path_or_model: "ModelSource", *, device: Any = None, optimize: bool = True, precision: str | None = None
) -> "Network":
    """An ONNX model from a path, a file's bytes or an `onnx.ModelProto`, on any `device` that dpnp takes.

    `optimize=False` turns off fusion and the other graph optimisations, for comparison. `precision` is as
    `dp.precision` around each run.
    """
    start_workers_if_empty()
    from dpprims.onnx import Network

    return Network(path_or_model, device, optimize, precision)

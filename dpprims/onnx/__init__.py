"""ONNX models. Each operator is written with the primitives, so a model is traced like any other function."""

from dpprims.onnx import backend
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.network import Network
from dpprims.onnx.reading import Port

__all__ = ["Network", "Port", "UnsupportedModelError", "backend"]

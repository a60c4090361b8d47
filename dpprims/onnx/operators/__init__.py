"""ONNX's operators. Each is a function that takes the node's inputs in order and its attributes by name."""

from dpprims.onnx.operators import (  # noqa: F401
    arithmetic,
    compressed,
    indexing,
    layers,
    quantised,
    reductions,
    resize,
    shapes,
    windows,
)
from dpprims.onnx.operators.registry import OPERATORS

# The parser replaces these with the simpler operators that ONNX defines them by.
BY_DEFINITION = frozenset({
    "Attention", "CastLike", "CenterCropPad", "GeGLU", "NegativeLogLikelihoodLoss", "RMSNormalization", "Shrink",
    "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish", "ThresholdedRelu",
})  # fmt: skip

__all__ = ["BY_DEFINITION", "OPERATORS"]

"""ONNX's operators. Each is a function that takes the node's inputs in order and its attributes by name."""

from dpprims.onnx.operators import (  # noqa: F401
    arithmetic,
    attention,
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

# The parser replaces these with the simpler operators that ONNX defines them by. One that is in OPERATORS too is
# replaced only in the forms that its function refuses.
BY_DEFINITION = frozenset({
    "Attention", "CastLike", "CenterCropPad", "GeGLU", "NegativeLogLikelihoodLoss", "Shrink",
    "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish", "ThresholdedRelu",
})  # fmt: skip

__all__ = ["BY_DEFINITION", "OPERATORS"]

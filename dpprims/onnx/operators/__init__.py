"""ONNX's operators. Each is a function that takes the node's inputs in order and its attributes by name."""

from dpprims.onnx.operators import arithmetic, indexing, layers, reductions, resize, shapes, windows  # noqa: F401
from dpprims.onnx.operators.registry import OPERATORS

# These run as the simpler operators that ONNX itself defines them by.
BY_DEFINITION = frozenset({
    "Attention", "Celu", "CenterCropPad", "GeGLU", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss",
    "RMSNormalization", "RotaryEmbedding", "Shrink", "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish", "ThresholdedRelu",
})  # fmt: skip

__all__ = ["BY_DEFINITION", "OPERATORS"]

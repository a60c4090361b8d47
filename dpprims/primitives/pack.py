"""Snapshots of weights for inference."""

from dpprims.core import checks
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array, Compressed, Packed, description_of
from dpprims.primitives.compress import DEFAULT_GROUP_SIZE, compressed
from dpprims.primitives.reorder import reorder
from dpprims.selector import DType
from dpprims.selector.compression import BITS


def pack(weights: Array | Packed, dtype: str | None = None, group_size: int = DEFAULT_GROUP_SIZE) -> Packed:
    """A snapshot of `weights` for inference. Each kernel converts it to its own layout once, and reuses that.

    With a `dtype` of "bfloat16", "int8" or "int4", it holds only that narrow form, which `fully_connected`, `gemm` and
    `embed` take as float32 weights. Integers have a scale for each `group_size` neighbours along the last axis.
    """
    if dtype is not None and (not isinstance(dtype, str) or dtype not in BITS):
        raise ValueError(f"pack: dtype must be one of {', '.join(map(repr, BITS))} or None, got {dtype!r}")
    if checks.integer("pack", "group_size", group_size) < 1:
        raise ValueError(f"pack: group_size must be at least 1, got {group_size}")
    if isinstance(weights, Packed) and dtype is None:
        return weights
    if isinstance(weights, Compressed):
        raise TypeError(f"pack: weights are {weights.dtype} already: pack the original array")
    tensor = checks.floats("pack: weights", description_of("pack", "weights", weights), min_rank=2)
    if current_mode.get().tracer:
        raise TypeError("pack: a snapshot cannot be taken during a trace: pack beforehand, or use compile(freeze=True)")
    if dtype is None:
        return Packed(reorder(weights))
    if isinstance(weights, Packed) or tensor.dtype != DType.FLOAT32 or not tensor.size:
        weights = reorder(weights, dtype=DType.FLOAT32)
    return compressed(weights, BITS[dtype], int(group_size)) if tensor.size else Packed(weights)

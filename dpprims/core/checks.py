"""Checks and alignments that several primitives share. The caller's name is put in front of their errors later."""

import itertools
import numbers
from typing import Any

from dpprims.core.primitive import Description
from dpprims.selector import DType, Number, Shape, Tensor
from dpprims.selector.expression import Expr, lift
from dpprims.selector.sizes import as_index, is_size


def array(name: str, operand: Description) -> Tensor:
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} must be a dpnp array, got {'None' if operand is None else 'a number'}")
    return operand


def floats(name: str, operand: Description, beside: Tensor | None = None, min_rank: int = 0) -> Tensor:
    """Check that `operand` is a floating array, and is float64 only if `beside` is too.

    float16 and float32 mix freely, but one stray float64 operand would silently select the slow reference kernels.
    """
    tensor = array(name, operand)
    if not tensor.dtype.is_float:
        raise TypeError(f"{name} must be float16, float32 or float64, got {tensor.dtype}")
    if beside and (tensor.dtype == DType.FLOAT64) != (beside.dtype == DType.FLOAT64):
        raise TypeError(f"{name} is {tensor.dtype} beside {beside.dtype} data: float64 must be used for all or none")
    if tensor.rank < min_rank:
        raise ValueError(f"{name} must have at least {min_rank} axes, got shape {tensor.shape}")
    return tensor


def selectable(name: str, operand: Description) -> Tensor:
    """Check the input of a layer that only picks elements: floats, or the integers of an image or a quantised model."""
    tensor = array(name, operand)
    return tensor if tensor.dtype.is_narrow_integer else floats(name, tensor)


def eight_bit(name: str, operand: Description, min_rank: int = 0) -> Tensor:
    tensor = array(name, operand)
    if tensor.dtype not in (DType.UINT8, DType.INT8):
        raise TypeError(f"{name} must be uint8 or int8, got {tensor.dtype}")
    if tensor.rank < min_rank:
        raise ValueError(f"{name} must have at least {min_rank} axes, got shape {tensor.shape}")
    return tensor


def shaped(name: str, operand: Description, shape: Shape, beside: Tensor) -> Tensor:
    tensor = floats(name, operand, beside)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tensor.shape}")
    return tensor


def axis_of(axis: Any, rank: int) -> int:
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    if not -rank <= int(axis) < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def along(name: str, operand: Description, x: Tensor, axis: int = 1, shared: bool = False) -> Tensor:
    """Check that `operand` has one value for each index of `axis`, and return a view of it with the rank of `x`.

    If `shared`, a single value for all indices is accepted too.
    """
    tensor = floats(name, operand, x)
    if shared and tensor.size == 1:
        return tensor.view((1,) * x.rank, (0,) * x.rank)
    if axis >= x.rank:
        raise ValueError(f"{name} has one value a feature, but x of shape {x.shape} has no feature axis")
    size = x.shape[axis]
    if tensor.shape == (size,):
        return tensor.along([axis], x.rank)
    if tensor.shape != tuple(size if each == axis else 1 for each in range(x.rank)):
        raise ValueError(f"{name} must have shape ({size},) to match x of shape {x.shape}, got {tensor.shape}")
    return tensor


def broadcasting(name: str, tensor: Tensor, shape: Shape) -> Tensor:
    """Check that `tensor` broadcasts to `shape`, and return a view of it with that rank."""
    if tensor.rank > len(shape) or any(n not in (1, m) for n, m in zip(tensor.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to shape {shape}, got {tensor.shape}")
    return tensor.along(range(len(shape) - tensor.rank, len(shape)), len(shape))


def as_float(operand: Tensor | Number) -> Expr:
    """Return the operand as a floating expression, whatever type it is stored in."""
    return lift(operand) if operand.dtype.is_float else lift(operand).to(DType.WEAK_FLOAT)


def number(caller: str, name: str, value: Any, low: float = 0.0, high: float = float("inf")) -> float:
    """Check a number's range. This runs at every call, since a prepared call does not depend on the value."""
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{caller}: {name} must be a number, got {type(value).__name__}")
    if not is_size(value):
        value = float(value)
    if not low <= value <= high or value == float("inf"):
        rule = f"from {low:g} to {high:g}" if high < float("inf") else f"finite and at least {low:g}"
        raise ValueError(f"{caller}: {name} must be {rule}, got {value}")
    return value * 1.0  # type: ignore[no-any-return]


def integers(caller: str, name: str, values: Any) -> Shape:
    """A hashable form of an option that is a sequence of integers."""
    try:
        return tuple(map(as_index, values))
    except TypeError:
        raise TypeError(f"{caller}: {name} must be a sequence of integers, got {values!r}") from None


def integer(caller: str, name: str, value: Any) -> int:
    try:
        return as_index(value)
    except TypeError:
        raise TypeError(f"{caller}: {name} must be an integer, got {value!r}") from None


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if first < 0 or any(size != first for size in others):
            raise ValueError(f"shapes {', '.join(map(str, shapes))} do not broadcast")
        result.append(first)
    return tuple(reversed(result))

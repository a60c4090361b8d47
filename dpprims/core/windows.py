"""The options of convolutions and pooling. One spatial axis is handled as two, the first of size 1."""

import operator
from typing import Any

from dpprims.selector import Tensor
from dpprims.selector.sizes import is_size

MAX_STEP = 1 << 20


def hashable(caller: str, **options: Any) -> tuple[Any, ...]:
    """Return the options' values in order, each as an integer, None, or nested tuples of integers.

    Only the widths of `pad` may stay symbolic, since kernels compile the geometry of a window in.
    """

    def convert(name: str, value: Any) -> Any:
        if value is None or type(value) is int or (name == "widths" and is_size(value)):
            return value
        if isinstance(value, list | tuple):
            return tuple(convert(name, item) for item in value)
        try:
            return operator.index(value)
        except TypeError:
            raise TypeError(f"{caller}: {name} must be made of integers, got {value!r}") from None

    return tuple(convert(name, value) for name, value in options.items())


def spatial_rank(name: str, shape: tuple[int, ...]) -> int:
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} must be (batch, feature, x) or (batch, feature, y, x), got shape {shape}")
    return len(shape) - 2


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, int]:
    """Return an option's (y, x) values. With one spatial axis, y gets `least`, which is the neutral value."""
    values = (value,) * rank if isinstance(value, int) else value
    if not isinstance(values, tuple) or len(values) != rank or not all(isinstance(each, int) for each in values):
        raise ValueError(f"{name} must be an integer, or one for each of {rank} spatial axes, got {value}")
    if not all(least <= each <= MAX_STEP for each in values):
        raise ValueError(f"{name} must be from {least} to 2**20, got {value}")
    return (least, values[0]) if rank == 1 else (values[0], values[1])


def paddings(value: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """(before, after) for y and x, from one integer or, for each spatial axis, an integer or such a pair."""
    values = (value,) * rank if isinstance(value, int) else value
    if rank == 1 and isinstance(values, tuple) and len(values) == 2:
        values = (values,)
    if not isinstance(values, tuple) or len(values) != rank:
        raise ValueError(
            f"padding must be an integer, or an integer or (before, after) for each of {rank} axes, got {value}"
        )
    return ((0, 0),) * (2 - rank) + tuple(per_axis("padding", each, 2, least=0) for each in values)


def as_image(tensor: Tensor) -> Tensor:
    """View a tensor as (batch, feature, y, x). One with a single spatial axis gets a y axis of size 1."""
    return tensor.along([0, 1, 3], 4) if tensor.rank == 3 else tensor


def image_order(x: Tensor) -> tuple[int, ...]:
    """Return the axis order for a result: that of `x`, or channels-last if `x` fits both that and channels-first."""
    return (0, 2, 3, 1) if "byxf" in x.layouts and x.shape[1] > 1 else x.order

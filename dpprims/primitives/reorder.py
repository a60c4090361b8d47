"""Layouts, and conversion between them."""

import numpy as np
from numpy.typing import DTypeLike

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array, description_of
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise
from dpprims.selector import DType, Loop
from dpprims.selector.dtype import ARRAY_TYPES
from dpprims.selector.expression import lift
from dpprims.selector.tensor import LAYOUTS


@primitive(elementwise.VARIANTS)
def _reorder(call: Call, x: Description, *, layout: str | None, dtype: str | None) -> Loop:
    x = checks.array("x", x)
    if layout is not None and layout not in list(LAYOUTS):
        raise ValueError(f"there is no layout {layout!r}: choose from {', '.join(LAYOUTS)}")
    if layout is not None and len(layout) != x.rank:
        raise ValueError(f"layout {layout} has {len(layout)} axes, got x of shape {x.shape}")
    if dtype is not None and dtype not in ARRAY_TYPES:
        raise TypeError(f"dtype must be one of {', '.join(ARRAY_TYPES)}, got {dtype}")
    y = call.result(x.shape, DType(dtype or (call.out or x).dtype), LAYOUTS[layout] if layout else x.order)
    if layout and y.size and layout not in y.layouts:
        raise ValueError(f"out must have layout {layout}, got {y}")
    return Loop(x.shape, ((y, lift(x)),))


def reorder(x: Array, layout: str | None = None, *, dtype: DTypeLike | None = None, out: Array | None = None) -> Array:
    """A dense copy of `x` with the same logical shape, in another layout or type."""
    return apply(_reorder, (x,), (layout, None if dtype is None else np.dtype(dtype).name), out)


_reorder.differentiate_by(lambda dy, forward: (dy,))


def layout_of(x: Array) -> str | None:
    """The first named layout that fits the order of `x`'s axes in memory, ignoring gaps, or None if none does."""
    return next(iter(description_of("layout_of", "x", x).layouts), None)

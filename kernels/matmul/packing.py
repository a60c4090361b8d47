"""The key under which a packed copy of constant weights is cached."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from dpprims.selector import DType, Planner, Shape, Tensor
from dpprims.selector.sizes import pin


@dataclass(frozen=True)
class PackedLayout:
    """Two requests on the same weights share one packed copy exactly when these fields are equal."""

    name: str  # such as "panels" or "winograd"
    shape: Shape
    dtype: DType
    # The view of the weights that is packed. A program may use several views of one array.
    source_start: int
    source_shape: Shape
    source_strides: Shape
    contents: Hashable = None  # whatever else decides the copy, such as the type of its words' members

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)}"


def packed_as(
    name: str,
    source: Tensor,
    shape: Shape,
    dtype: DType,
    fill: Callable[[Planner, Tensor], None],
    planner: Planner,
    contents: Hashable = None,
) -> Tensor:
    """Return `source` in the layout `name`. `fill` writes it: once for constant weights, otherwise at every run."""
    if source.packed:  # the key outlives this plan
        source, shape = source.map_sizes(pin), pin(shape)
    layout = PackedLayout(name, shape, dtype, source.start, source.shape, source.strides, contents)
    return planner.reordered(source, layout, shape, dtype, fill)

"""The CPU's products with compressed weights (see `selector/compression.py`).

A *chunk* is a run of up to 32 neighbours within one group of a row, which the kernels unroll.
"""

import operator

from dpprims.kernels.matmul.compressed import across_rows, along_rows
from dpprims.kernels.matmul.matrices import Axes, Sizes
from dpprims.selector import Planner, Product, Tensor
from dpprims.selector.compression import CompressedProduct
from dpprims.selector.sizes import attempt


def _counts_along(index: Tensor, axes: Axes, axis: int) -> bool:
    """Whether an index tensor counts along that axis of B as a (depth, width) matrix, and along no other."""
    view = index.merged(axes.of_b)
    return view is not None and view == view.view(view.shape, (int(each == axis) for each in range(2)))


def launch(product: CompressedProduct, planner: Planner) -> Product | None:
    """Plan the product, or else decompress its weights and return the ordinary product that is left to plan."""
    axes, height = Axes.of(product), Sizes.of(product).height
    row, column = product.matrix_row, product.matrix_column

    def has_matrix_as(depth: Tensor, width: Tensor) -> bool:
        return not axes.batch and _counts_along(depth, axes, 0) and _counts_along(width, axes, 1)

    if height == 0:
        return None
    if has_matrix_as(depth=column, width=row):
        along_rows.launch(product, axes, planner)
    elif has_matrix_as(depth=row, width=column) and attempt(operator.le, height, across_rows.MAX_HEIGHT):
        across_rows.launch(product, axes, planner)
    else:
        return across_rows.decompressed(product, planner)
    return None

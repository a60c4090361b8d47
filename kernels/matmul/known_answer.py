"""A kernel that applies a micro-kernel once to each row of its operands, for checking its instruction."""

from dpprims.kernels.language import View, inline, kernel, load, store
from dpprims.selector import Constants


@inline
def _apply(c: Constants, a: View, b: View, sums: View, row: int) -> None:
    words, vector, earlier = load(a, (row,)), load(b, (row,), c.lanes), load(sums, (row,), c.lanes)
    store(sums, (row,), c.micro_kernel.multiply_add(words, vector, earlier), c.lanes)


@kernel
def multiply_words(c: Constants, a: View, b: View, sums: View) -> None:
    """Add the product of the words `a[row]` and `b[row, lane]` to `sums[row, lane]`."""
    for row in range(a.shape[0]):
        _apply(c, a, b, sums, row)

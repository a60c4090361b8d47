"""Running sums along an axis."""

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import scan
from dpprims.primitives.reduce import sum_type


@primitive(scan.VARIANTS)
def _cumsum(call: Call, x: Description, *, axis: int, reverse: bool) -> scan.Scan:
    x = checks.array("x", x)
    return scan.Scan(x, call.result_like(x, sum_type(x.dtype)), checks.axis_of(axis, x.rank), reverse)


def cumsum(x: Array, axis: int = -1, *, reverse: bool = False, out: Array | None = None) -> Array:
    """y[i] = x[0] + ... + x[i] along `axis`, or with `reverse` the sum from i to the end."""
    return apply(_cumsum, (x,), (axis, bool(reverse)), out)


@_cumsum.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array]:
    return (cumsum(dy, forward.arguments.axis, reverse=not forward.arguments.reverse),)

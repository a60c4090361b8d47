"""Running sums along an axis."""

from dpprims.kernels import elementwise
from dpprims.primitives import checks
from dpprims.primitives.apply import apply
from dpprims.primitives.operands import Array
from dpprims.primitives.record import Call, Description, primitive
from dpprims.selector import Loop, Tensor
from dpprims.selector.expression import affine, lift, take, where
from dpprims.selector.tensor import FLOATS


@primitive(elementwise.VARIANTS)
def _cumsum(call: Call, x: Description, *, axis: int, reverse: bool) -> Loop:
    """Each pass adds what lies twice as far back as the last did, which also sums in a balanced tree."""
    x = checks.array("x", x)
    axis = checks.axis_of(axis, x.rank)
    size, y = x.shape[axis], call.result_like(x, "int64" if x.dtype == "bool" else None)

    def facing(tensor: Tensor) -> Tensor:
        return tensor.narrow(axis, size - 1, size, -1) if reverse and size else tensor

    passes, loops, source = max((size - 1).bit_length(), 1), [], facing(x)
    for number in range(passes):
        dtype = checks.statistics_type(x) if x.dtype in FLOATS else y.dtype
        target = facing(y) if number == passes - 1 else call.slots.new(x.shape, dtype, x.order)
        earlier = affine(x.shape, {axis: 1}, -(1 << number))
        loops.append(Loop(x.shape, ((target, lift(source) + where(earlier >= 0, take(source, {axis: earlier}), 0)),)))
        source = target
    for loop in loops[1:]:
        call.then(loop, elementwise.VARIANTS)
    return loops[0]


def cumsum(x: Array, axis: int = -1, *, reverse: bool = False, out: Array | None = None) -> Array:
    """y[i] = x[0] + ... + x[i] along `axis`, or with `reverse` the sum from i to the end."""
    return apply(_cumsum, (x,), (axis, bool(reverse)), out)


_cumsum.differentiate_by(lambda dy, forward: (cumsum(dy, forward.options[0], reverse=not forward.options[1]),))

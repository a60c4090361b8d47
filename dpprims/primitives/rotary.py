"""Rotary position embedding, which turns each pair of features by an angle that depends on the position."""

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, Primitive, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.selector import Loop, Tensor
from dpprims.selector.expression import Expr, affine, fma, lift, reduce_sum, where


class _Pairs:
    """The checked operands of a call, viewed with their last axis split into the pairs and a pair's two members."""

    def __init__(self, x: Description, cos: Description, sin: Description, interleaved: bool) -> None:
        self.x = x = checks.floats("x", x, min_rank=1)
        if x.shape[-1] % 2:
            raise ValueError(f"x must have an even number of features in its last axis, got shape {x.shape}")
        self._count, self._interleaved = x.shape[-1] // 2, interleaved
        self._member_axis, self.shape = x.rank if interleaved else x.rank - 1, self.view(x).shape
        self.cos = checks.floats("cos", cos, x, min_rank=1)
        self.sin = checks.shaped("sin", sin, self.cos.shape, x)

    def view(self, tensor: Tensor) -> Tensor:
        members = 1 if tensor.shape[-1] == self._count != 0 else 2
        return tensor.split(tensor.rank - 1, (self._count, members) if self._interleaved else (members, self._count))

    def view_table(self, table: Tensor) -> Tensor:
        *leading, features = self.x.shape
        if table.shape[-1] not in (self._count, features):
            raise ValueError(f"cos and sin must be {self._count} or {features} wide, got shape {table.shape}")
        if self.x.rank == 4 and table.shape[:-1] == (leading[0], leading[2]):
            table = table.along((0, 2, 3), 4)
        return self.view(checks.broadcasting("cos and sin", table, (*leading, table.shape[-1])))

    def partners(self, view: Tensor) -> Expr:
        """Load the other member of each element's pair."""
        return lift(view.broadcast_to(self.shape).narrow(self._member_axis, 1, 2, -1))

    def negating_first(self, value: Expr) -> Expr:
        return where(affine(self.shape, {self._member_axis: 1}) == 0, -value, value)  # type: ignore[no-any-return]


@primitive(elementwise.VARIANTS)
def _rotary(call: Call, x: Description, cos: Description, sin: Description, *, interleaved: bool) -> Loop:
    pairs = _Pairs(x, cos, sin, interleaved)
    x, cos, sin = pairs.view(pairs.x), pairs.view_table(pairs.cos), pairs.view_table(pairs.sin)
    y = fma(x, cos, pairs.negating_first(pairs.partners(x)) * sin)
    return Loop(pairs.shape, ((pairs.view(call.result_like(pairs.x)), y),))


def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool = False, out: Array | None = None) -> Array:
    """Turns each pair (a, b) of the last axis of `x` into (a * cos - b * sin, b * cos + a * sin).

    A pair is the same place in the two halves of that axis, or two neighbours if `interleaved`. `cos` and `sin` have a
    value for each pair or for each feature, and broadcast along the other axes. Beside an `x` of (batch, heads,
    seq_len, head_dim), those of (batch, seq_len, width) are shared by the heads.
    """
    return apply(_rotary, (x, cos, sin), (bool(interleaved),), out)


@primitive(elementwise.VARIANTS)
def _rotary_grad(
    call: Call, dy: Description, x: Description, cos: Description, sin: Description, *, interleaved: bool
) -> Loop:
    pairs = _Pairs(x, cos, sin, interleaved)
    dy = checks.shaped("dy", dy, pairs.x.shape, pairs.x)
    upstream, cos, sin = pairs.view(dy), pairs.view_table(pairs.cos), pairs.view_table(pairs.sin)
    dx = fma(upstream, cos, pairs.negating_first(-pairs.partners(upstream)) * pairs.partners(sin))
    return Loop(pairs.shape, ((pairs.view(call.result_like(dy, pairs.x.dtype)), dx),))


def rotary_grad(
    dy: Array, x: Array, cos: Array, sin: Array, *, interleaved: bool = False, out: Array | None = None
) -> Array:
    """The gradient of `rotary` with respect to `x`."""
    return apply(_rotary_grad, (dy, x, cos, sin), (bool(interleaved),), out)


def _tables_grad(call: Call, dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Loop:
    """The gradients of `cos` and `sin`, for angles that are learned."""
    pairs = _Pairs(x, cos, sin, interleaved)
    dcos, dsin = (pairs.view_table(call.result_like(each)) for each in (cos, sin))
    upstream, x = lift(pairs.view(dy)), pairs.view(x)
    stores = (dcos, reduce_sum(upstream * x)), (dsin, reduce_sum(upstream * pairs.negating_first(pairs.partners(x))))
    return Loop(pairs.shape, stores, tuple(axis for axis, size in enumerate(dcos.shape) if size == 1))


_TABLES_GRAD = Primitive("rotary_tables_grad", _tables_grad, reduction.VARIANTS)


@_rotary.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array, ...]:
    operands = dy, *forward.operands
    return apply(_rotary_grad, operands, forward.options), *apply(_TABLES_GRAD, operands, forward.options)

"""Writing new rows into a cache of keys or values."""

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array, Symbolic
from dpprims.core.primitive import Call, Description, Primitive, primitive
from dpprims.kernels import elementwise
from dpprims.kernels.scatter.rows import VARIANTS, CacheUpdate
from dpprims.primitives.concatenate import copies
from dpprims.primitives.reorder import reorder
from dpprims.selector import Loop, Number, Tensor
from dpprims.selector.expression import affine, lift, take, where, within


def checked_position(caller: str, name: str, position: int | Array, limit: int) -> int | Array:
    """Check that an integer is from 0 to `limit`. This runs at every call; `positions` checks an array."""
    if isinstance(position, Array | Symbolic):
        return position
    if not 0 <= (position := checks.integer(caller, name, position)) <= limit:
        raise ValueError(f"{caller}: {name} must be from 0 to {limit}, got {position}")
    return position


def positions(call: Call, name: str, operand: Description, batch: int, limit: int) -> Tensor | Number:
    """Check a number, or an array of positions from 0 to `limit`, which is returned with one for each batch item."""
    if isinstance(operand, Number):
        return operand
    tensor = call.indices(name, operand, limit + 1)
    return checks.broadcasting(name, tensor, (batch,)).broadcast_to((batch,))


def _checked(call: Call, cache: Description, x: Description, position: Description, axis: int) -> CacheUpdate:
    cache = checks.array("cache", cache)
    x, axis = (
        checks.floats("x", x, cache) if cache.dtype.is_float else checks.array("x", x),
        checks.axis_of(axis, cache.rank),
    )
    if not cache.dtype.is_float and x.dtype != cache.dtype:
        raise TypeError(f"x must be {cache.dtype}, got {x.dtype}")
    if (
        x.rank != cache.rank
        or x.shape != cache.narrow(axis, 0, x.shape[axis]).shape
        or x.shape[axis] > cache.shape[axis]
    ):
        raise ValueError(f"x must have the cache's shape {cache.shape} or be shorter along axis {axis}, got {x.shape}")
    position = positions(call, "position", position, x.shape[0] if axis else 1, cache.shape[axis] - x.shape[axis])
    if isinstance(position, Tensor):
        position = position.broadcast_to(x.shape[:1])
    return CacheUpdate(cache, x, position, axis)


def _start(work: CacheUpdate) -> Tensor | Number:
    """The position, in a form that broadcasts with the cache."""
    return work.position.along([0], work.x.rank) if isinstance(work.position, Tensor) else work.position


@primitive(VARIANTS)
def _update_cache(call: Call, cache: Description, x: Description, position: Description, *, axis: int) -> CacheUpdate:
    return _checked(call, cache, x, position, axis)


def update_cache(cache: Array, x: Array, position: int | Array, axis: int = 2) -> Array:
    """Writes `x` into `cache` in place, from `position` on along `axis`, and returns `cache`.

    `position` is an integer, or an integer array with one for each index of axis 0. Only the new rows are touched.
    """
    shapes = [getattr(each, "shape", ()) for each in (cache, x)]
    axis = checks.integer("update_cache", "axis", axis)
    if all(-len(shape) <= axis < len(shape) for shape in shapes) and (room := shapes[0][axis] - shapes[1][axis]) >= 0:
        position = checked_position("update_cache", "position", position, room)
    if isinstance(x, Symbolic) and getattr(x, "root", x) is getattr(cache, "root", None):
        x = reorder(x)  # a trace cannot tell whether they overlap
    apply(_update_cache, (cache, x, position), (axis,))
    return cache


def _updated_copy(call: Call, cache: Description, x: Description, position: Description, *, axis: int) -> Loop:
    cache = checks.array("cache", cache)
    y = call.result_like(cache)
    call.then(_checked(call, y, x, position, axis), VARIANTS)
    return Loop(y.shape, ((y, lift(cache)),))


_UPDATED_COPY = Primitive("updated_cache", _updated_copy, elementwise.VARIANTS)


def updated_cache(cache: Array, x: Array, position: Array, axis: int) -> Array:
    """`update_cache` of a copy of `cache`. Nothing is written in place, so a graph's passes can see through it."""
    return apply(_UPDATED_COPY, (cache, x, position), (axis,))


def _extended_copy(
    call: Call, cache: Description, x: Description, position: Description, *, axis: int, length: int
) -> Loop:
    cache = checks.floats("cache", cache)
    y, old = call.result(cache.narrow(axis, 0, length).shape, cache.dtype), cache.shape[axis]
    work = _checked(call, y, x, position, axis)
    kept = where(affine(cache.shape, {axis: 1}) < _start(work), cache, 0.0)
    first = copies(call, [(y.narrow(axis, 0, old), kept), (y.narrow(axis, old, length - old), 0.0)])
    call.then(work, VARIANTS)
    return first


_EXTENDED_COPY = Primitive("extended_cache", _extended_copy, elementwise.VARIANTS)


def extended_cache(cache: Array, x: Array, position: Array, axis: int, length: int) -> Array:
    """A new cache of `length` rows, no fewer than `cache` has: its rows before `position`, then `x`, then zeros."""
    return apply(_EXTENDED_COPY, (cache, x, position), (axis, length))


def _gradients(call: Call, dy: Tensor, x: Tensor, position: Description, *, axis: int) -> Loop:
    work = _checked(call, dy, x, position, axis)
    dcache, dx, axis = call.result_like(dy), call.result_like(x), work.axis
    start = _start(work)
    call.then(Loop(x.shape, ((dx, take(dy, {axis: affine(x.shape, {axis: 1}) + start})),)), elementwise.VARIANTS)
    return Loop(dy.shape, ((dcache, where(within(affine(dy.shape, {axis: 1}) - start, x.shape[axis]), 0.0, dy)),))


_GRADIENTS = Primitive("update_cache_grad", _gradients, elementwise.VARIANTS)


def cache_gradients(dy: Array, x: Array, position: int | Array, axis: int) -> tuple[Array, Array]:
    """Split the gradient of an updated cache into those of its earlier contents and of `x`."""
    return apply(_GRADIENTS, (dy, x, position), (axis,))  # type: ignore[no-any-return]


for _each in (_update_cache, _UPDATED_COPY):
    _each.differentiate_by(lambda dy, forward: cache_gradients(dy, *forward.operands[1:], *forward.options))

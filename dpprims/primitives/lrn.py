"""Local response normalisation across features."""

from dpprims.core import checks
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import reduction
from dpprims.selector import Loop, Number, Tensor
from dpprims.selector.expression import Expr, affine, exp, fma, lift, log, reduce_sum, take, where, within


class _Window:
    """The index space of LRN: the axes of `x`, then a reduced axis over the neighbouring features."""

    def __init__(self, x: Tensor, size: int, *numbers: Number) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}")
        reach = max(x.shape[1] - 1, 0)
        self.before, self.after = min(size // 2, reach), min((size - 1) // 2, reach)
        self.x, self.shape = x, (*x.shape, self.before + self.after + 1)
        self.gain, self.beta, k = map(lift, numbers)  # the gain is alpha / size
        self.base = fma(self.gain, self.sum(x, self.before, power=2), k)
        self.factor = exp(-self.beta * log(self.base))

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.along(range(self.x.rank), self.x.rank + 1)

    def sum(self, tensor: Tensor, before: int, power: int = 1) -> Expr:
        """The sum of `tensor`, or of its square, over a window that starts `before` features back."""
        feature = affine(self.shape, {1: 1, self.x.rank: 1}, -before)
        value = take(self.view(tensor), {1: feature})
        return reduce_sum(where(within(feature, self.x.shape[1]), value * value if power == 2 else value, 0.0))  # type: ignore[no-any-return]

    def loop(self, *stores: tuple[Tensor, Expr]) -> Loop:
        return Loop(self.shape, tuple((self.view(target), value) for target, value in stores), (self.x.rank,))


def _operands_and_options(
    caller: str, size: int, alpha: float, beta: float, k: float
) -> tuple[tuple[float, ...], tuple[int]]:
    size = checks.integer(caller, "size", size)
    gain = checks.number(caller, "alpha", alpha) / max(size, 1)
    return (gain, checks.number(caller, "beta", beta), checks.number(caller, "k", k)), (size,)


@primitive(reduction.VARIANTS, windowed=True)
def _lrn(call: Call, x: Description, gain: Number, beta: Number, k: Number, *, size: int) -> Loop:
    x = checks.floats("x", x, min_rank=2)
    window = _Window(x, size, gain, beta, k)
    return window.loop((call.result_like(x), window.factor * window.view(x)))


def lrn(
    x: Array, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, out: Array | None = None
) -> Array:
    """x * (k + alpha / size * the sum of x**2 over `size` neighbouring features) ** -beta"""
    numbers, options = _operands_and_options("lrn", size, alpha, beta, k)
    return apply(_lrn, (x, *numbers), options, out)


@primitive(reduction.VARIANTS, windowed=True)
def _lrn_grad(call: Call, dy: Description, x: Description, gain: Number, beta: Number, k: Number, *, size: int) -> Loop:
    x = checks.floats("x", x, min_rank=2)
    dy = checks.shaped("dy", dy, x.shape, x)
    window = _Window(x, size, gain, beta, k)
    # dx has a term from the element's own output, and one from each window that includes the element.
    direct, shared = (call.slots.new(x.shape, x.dtype.compute_type, x.order) for _ in range(2))
    dx = fma(-2.0 * window.gain * window.beta * window.view(x), window.sum(shared, window.after), window.view(direct))
    call.then(window.loop((call.result_like(dy, x.dtype), dx)), reduction.VARIANTS)
    scaled = window.factor * window.view(dy)
    return window.loop((direct, scaled), (shared, scaled * window.view(x) / window.base))


def lrn_grad(
    dy: Array, x: Array, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, out: Array | None = None
) -> Array:
    """The gradient of `lrn`."""
    numbers, options = _operands_and_options("lrn_grad", size, alpha, beta, k)
    return apply(_lrn_grad, (dy, x, *numbers), options, out)


_lrn.differentiate_by(gradient_from(_lrn_grad))

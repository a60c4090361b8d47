"""Typed symbolic arithmetic. A formula is an ordinary Python function, which is run once on `Expr`s to record it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from dpprims.selector.dtype import DType, promote
from dpprims.selector.sizes import is_size
from dpprims.selector.tensor import NO_SLOT, Number, Tensor

S = TypeVar("S", bound="Symbol")


def _binary(op: str, swapped: bool = False) -> Callable[[S, Any], S]:
    return lambda self, other: self.apply(op, other, self) if swapped else self.apply(op, self, other)


class Symbol:
    """A base class that turns each of Python's operators into `apply` of a named operation."""

    __slots__ = ()

    @classmethod
    def apply(cls, op: str, *args: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __rpow__ = _binary("pow", True)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self.apply("eq", self, other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self.apply("ne", self, other)

    def __pow__(self, power: Any) -> Self:
        if isinstance(power, int | float) and power in (2, 3):
            return self * self if power == 2 else self * self * self
        return self.apply("pow", self, power)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __invert__(self) -> Self:
        return self.apply("not", self)

    def to(self, dtype: DType) -> Self:
        """Cast to `dtype`. A cast to a type that exists only in memory, such as float16 or int8, rounds or wraps."""
        return self.apply(f"to_{dtype}", self)

    __hash__ = object.__hash__


def operation(op: str) -> Callable[..., Any]:
    """Return a function that applies the named operation to whichever kind of symbol it is given."""

    def function(*args: Any) -> Any:
        kind = next((type(arg) for arg in args if isinstance(arg, Symbol)), Expr)
        return kind.apply(op, *args)

    return function


where = operation("where")
fma = operation("fma")  # compilers never fuse a * b + c on their own
maximum, minimum = operation("max"), operation("min")  # both propagate NaN
sqrt, exp, expm1, log, log1p = map(operation, ("sqrt", "exp", "expm1", "log", "log1p"))

# This is exp(x) for x <= 0 only. It is a third cheaper than `exp`, and flushes denormal results to 0.
exp_of_negative = operation("exp_of_negative")
quotient = operation("quotient")  # integer division of non-negative operands

# These reduce over the reduced axes of the loop that holds the expression.
reduce_sum, reduce_prod, reduce_max, reduce_min = map(
    operation, ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
)
reduce_int32_sum = operation("reduce_int32_sum")  # of integers, in int32, whatever the loop's compute type
reduce_fmax = operation("reduce_fmax")  # may drop a NaN, and so takes one instruction instead of four
# The mean of a sixteenth of the elements. It lies within four standard deviations of the true mean whatever the
# data, so sums of squares about it do not cancel, and the variance takes one full pass instead of two.
sample_mean = operation("sample_mean")
SAMPLE_FRACTION = 16
REDUCTIONS = {  # each reduction, and the binary operation that combines its terms
    "reduce_sum": "add",
    "reduce_int32_sum": "add",
    "reduce_prod": "mul",
    "sample_mean": "add",
    "reduce_max": "max",
    "reduce_fmax": "fmax",
    "reduce_min": "min",
}

_PREDICATES = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "not"})
# Operations whose result has the promoted type of their arguments, and the lowest type that it can be.
# All others, such as `div` and `exp`, give a float.
_LOWEST_TYPE = {
    **dict.fromkeys(("and", "or", "xor", "where", "max", "min", "fmax", "quotient"), DType.BOOL),
    **dict.fromkeys(("add", "sub", "mul", "neg", "abs", "pow", "shl", "ashr", "lshr"), DType.INT32),
    **dict.fromkeys(("fmod", "remainder", "trunc_div", "reduce_int32_sum"), DType.INT32),
}

# The tracer of a function with branches sets this, to decide which way each `if` goes.
branch_oracle: ContextVar[Callable[[Expr], bool]] = ContextVar("branch_oracle")


class Expr(Symbol):
    """A node of a formula. Equal nodes are one object, so they compare by identity and serve as keys.

    `dtype` is the type of the node's value. `WEAK_FLOAT` stands for the compute type of the loop that holds it.
    """

    __slots__ = ("__weakref__", "args", "dtype", "leaf", "op")
    _interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()  # noqa: RUF012

    op: str
    args: tuple[Expr, ...]
    leaf: Any  # the Tensor or Number of an "operand" or "take", the text of a "constant" or "variable"
    dtype: DType

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), leaf: Tensor | Number | str | None = None) -> Expr:
        if op == "to_weak_float" and (saturated := _saturated_source(args[0])) is not None:
            return saturated
        key = op, leaf, *map(id, args)
        if (node := cls._interned.get(key)) is not None:
            return node
        node = super().__new__(cls)
        node.op, node.args, node.leaf, node.dtype = op, args, leaf, _result_type(op, args, leaf)
        return cls._interned.setdefault(key, node)

    @classmethod
    def apply(cls, op: str, *args: Any) -> Self:
        return cls(op, tuple(map(lift, args)))

    def __bool__(self) -> bool:
        return branch_oracle.get()(self)


def saturate(value: Expr, dtype: DType) -> Expr:
    """Clamp a float that is a whole number to the range of a narrow integer type. NaN becomes the lowest."""
    return Expr.apply(f"saturate_{dtype}", value)


def _saturated_source(node: Expr) -> Expr | None:
    """The float that `node` converts to an integer, if that is exact. Fusion makes this of a requantisation."""
    is_exact = node.op.startswith("to_") and node.args[0].op == node.op.replace("to_", "saturate_")
    return node.args[0] if is_exact else None


def literal_type(text: str) -> DType:
    """Return the type of a constant, which is given as Python would print it."""
    if text in ("True", "False"):
        return DType.BOOL
    if text.lstrip("-").isdigit():
        return DType.INT32 if abs(int(text)) < 1 << 31 else DType.INT64
    return DType.WEAK_FLOAT


def _result_type(op: str, args: tuple[Expr, ...], leaf: Tensor | Number | str | None) -> DType:
    if isinstance(leaf, Tensor | Number):
        return leaf.dtype.compute_type
    if op == "constant":
        return literal_type(str(leaf))
    if op.startswith("to_"):
        return DType(op.removeprefix("to_")).compute_type
    if op in _PREDICATES:
        return DType.BOOL
    values = args[1:] if op == "where" else args
    return promote([_LOWEST_TYPE.get(op, DType.WEAK_FLOAT), *(value.dtype for value in values)])


def lift(value: Expr | Tensor | Number | float) -> Expr:
    """Return an operand or a literal as an expression. Literals are compiled into the kernel."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Tensor | Number):
        return Expr("operand", leaf=value)
    if is_size(value):
        return runtime_scalar(value)
    # Literals are kept as text, since 1 == 1.0 == True and 0.0 == -0.0.
    return Expr("constant", leaf=repr(value if type(value) in (bool, int) else float(value)))


def runtime_scalar(value: float) -> Expr:
    """Return a number that is passed as a kernel argument, so that another value needs no other kernel."""
    return lift(Number(NO_SLOT, DType.INT64 if isinstance(value, int) else DType.WEAK_FLOAT, value))


def variable(name: str) -> Expr:
    """Return a placeholder, for `substitute` to replace."""
    return Expr("variable", leaf=name)


def affine(shape: tuple[int, ...], steps: Mapping[int, int], start: int = 0) -> Expr:
    """Return `start` plus the sum of each element's index along the axes of `steps` times that axis's step."""
    sizes = tuple(size if axis in steps else 1 for axis, size in enumerate(shape))
    strides = tuple(steps.get(axis, 0) for axis in range(len(shape)))
    return lift(Tensor(NO_SLOT, sizes, strides, DType.POSITION, start=start))


def take(tensor: Tensor, indices: Mapping[int, Expr]) -> Expr:
    """Gather from `tensor` at computed indices along some axes. They are clamped, so no read is out of bounds."""
    if tensor.size == 0:
        return lift(0.0)
    offset, origin = lift(0), tensor
    for axis, index in indices.items():
        clamped = minimum(maximum(index, 0), runtime_scalar(tensor.shape[axis] - 1))
        offset += clamped * runtime_scalar(tensor.strides[axis])
        origin = origin.narrow(axis, 0, 1)
    return Expr("take", (offset,), origin)


def steps_of_take(node: Expr) -> list[tuple[int, int]]:
    """Return the stride and the size of each axis that a `take` indexes, or nothing for any other node."""
    steps, offset = [], node.args[0] if node.op == "take" else node
    while node.op == "take" and offset.op == "add":
        offset, term = offset.args
        # `take` builds each term as min(max(index, 0), size - 1) * stride.
        steps.append((term.args[1].leaf.value, term.args[0].args[1].leaf.value + 1))
    return steps


def within(index: Expr, size: int) -> Expr:
    return (index >= 0) & (index < runtime_scalar(size))


def walk(roots: Iterable[Expr], leaves: Container[Expr] = frozenset()) -> list[Expr]:
    """List every node under `roots` once, arguments first, without looking inside `leaves` (a set or a dict)."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        waiting = [] if node in leaves else [arg for arg in node.args if arg not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def substitute(root: Expr, replacements: Mapping[Expr, Expr], view: Callable[[Tensor], Tensor] | None = None) -> Expr:
    """Return `root` with `replacements` made, and with `view` applied to every other tensor."""
    new = dict(replacements)
    for node in walk([root], replacements):
        if node not in new:
            leaf = view(node.leaf) if view and isinstance(node.leaf, Tensor) else node.leaf
            new[node] = Expr(node.op, tuple(new[arg] for arg in node.args), leaf)
    return new[root]


def tensors_in(roots: Iterable[Expr]) -> list[Tensor]:
    return [node.leaf for node in walk(roots) if isinstance(node.leaf, Tensor)]


def frontier(roots: Iterable[Expr], inside: Container[Expr]) -> list[Expr]:
    """Return the outermost nodes under `roots` that are in the set `inside`, leaving out literals."""
    return [node for node in walk(roots, inside) if node in inside and node.op != "constant"]


SUM = variable("sum")  # in an epilogue, the result of the main computation
INTEGER_SUM = SUM.to(DType.INT32)  # the same in an integer work, where it is exact

"""The operators and methods of dpnp's arrays that a traced array has. Each records primitives or views."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np

from dpprims.core import checks
from dpprims.core.modes import current_mode
from dpprims.core.operands import Symbolic
from dpprims.graph import views
from dpprims.primitives.activation import activation
from dpprims.primitives.eltwise import eltwise, where
from dpprims.primitives.gemm import gemm
from dpprims.primitives.reduce import reduce
from dpprims.primitives.reorder import reorder
from dpprims.selector import DType, Shape
from dpprims.selector.sizes import always_equal


def _binary(mode: str, swapped: bool = False) -> Callable[[ArrayMethods, Any], Any]:
    return lambda self, other: eltwise(mode, other, self) if swapped else eltwise(mode, self, other)


def _tracer(caller: str) -> Any:
    if (tracer := current_mode.get().tracer) is None:
        raise TypeError(f"{caller}: a traced value means nothing outside its trace: return it instead")
    return tracer


def _in_place(operation: Callable[[Any, Any], Any], symbol: str) -> Callable[[ArrayMethods, Any], ArrayMethods]:
    def method(self: ArrayMethods, other: Any) -> ArrayMethods:
        result = operation(self, other)
        if result.shape != self.shape:
            raise ValueError(f"{symbol}: a result of shape {result.shape} does not fit an array of shape {self.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{symbol}: a result of type {result.dtype} cannot be stored as {self.dtype}")
        _tracer(symbol).assign(self, result if result.dtype == self.dtype else reorder(result, dtype=self.dtype))
        return self

    return method


def _reduction(mode: str) -> Callable[..., Any]:
    def method(self: ArrayMethods, axis: Any = None, *, keepdims: bool = False) -> Any:
        widens = mode in ("sum", "prod") and self.tensor.dtype.is_integer  # as in dpnp, so that it does not overflow
        return reduce(self.astype(DType.INT64, copy=False) if widens else self, mode, axis, keepdims=keepdims)

    return method


def _as_sequence(items: tuple[Any, ...]) -> Any:
    """Accept both `reshape(2, 3)` and `reshape((2, 3))`."""
    return items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items


class ArrayMethods(Symbolic):
    __array_ufunc__ = None

    @property
    @abstractmethod
    def root(self) -> ArrayMethods:
        """The array whose memory this one is a view of."""

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.rank

    @property
    def size(self) -> int:
        return self.tensor.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.tensor.dtype)

    def view(self, view: views.ViewOp, option: Any) -> Self:
        return _tracer(view.name).view(view, self, option)  # type: ignore[no-any-return]

    def reshape(self, *shape: Any) -> Self:
        shape = views.new_shape(self.shape, _as_sequence(shape))
        return self if always_equal(shape, self.shape) else self.view(views.RESHAPE, shape)

    def transpose(self, *axes: Any) -> Self:
        order = views.permutation(self.ndim, range(self.ndim)[::-1] if axes in ((), (None,)) else _as_sequence(axes))
        return self if order == tuple(range(self.ndim)) else self.view(views.TRANSPOSE, order)

    def broadcast_to(self, shape: Shape) -> Self:
        checks.broadcasting("broadcast_to: the array", self.tensor, shape)
        return self if always_equal(shape, self.shape) else self.view(views.BROADCAST, shape)

    def __getitem__(self, key: Any) -> Self:
        cuts, shape = views.basic_index(self.shape, key)
        is_whole = always_equal(cuts, views.Cut.all_of(self.shape))
        return (self if is_whole else self.view(views.SLICE, cuts)).reshape(shape)

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.ndim))
        order[first], order[second] = (checks.axis_of(axis, self.ndim) for axis in (second, first))
        return self.transpose(order)

    def squeeze(self, axis: Any = None) -> Self:
        listed = [a for a, size in enumerate(self.shape) if size == 1] if axis is None else np.atleast_1d(axis).tolist()
        gone = {checks.axis_of(each, self.ndim) for each in listed}
        return self.reshape([size for each, size in enumerate(self.shape) if each not in gone])

    def flatten(self) -> Self:
        return self.reshape(-1).copy()

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        if self.dtype == dtype:
            return self.copy() if copy else self
        return reorder(self, dtype=dtype)  # type: ignore[no-any-return]

    def copy(self) -> Self:
        return reorder(self)  # type: ignore[no-any-return]

    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swapped=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", swapped=True)
    __iadd__, __isub__ = _in_place(operator.add, "+="), _in_place(operator.sub, "-=")
    __imul__, __itruediv__ = _in_place(operator.mul, "*="), _in_place(operator.truediv, "/=")
    __imod__, __ipow__ = _in_place(operator.mod, "%="), _in_place(operator.pow, "**=")
    __iand__, __ior__ = _in_place(operator.and_, "&="), _in_place(operator.or_, "|=")
    __imatmul__ = _in_place(operator.matmul, "@=")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __hash__ = object.__hash__

    def _logical(self, mode: str, other: Any) -> Any:
        if self.dtype != bool or np.dtype(getattr(other, "dtype", type(other))) != bool:
            raise TypeError("&, | and ~ of a traced value take only bool")
        return eltwise(mode, self, other)

    def __and__(self, other: Any) -> Any:
        return self._logical("and", other)

    def __or__(self, other: Any) -> Any:
        return self._logical("or", other)

    def __invert__(self) -> Any:
        return self._logical("eq", False)

    __rand__, __ror__ = __and__, __or__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        if self.dtype.kind == "u":
            return self.copy()
        return activation(self, "abs") if self.dtype.kind == "f" else eltwise("max", self, -self)

    def __matmul__(self, other: Any) -> Any:
        return gemm(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return gemm(other, self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a traced value with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def _unknown(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} has no contents while its function is traced, so Python cannot branch on it or convert it: "
            "use dp.where, or return it and decide outside"
        )

    __bool__ = __float__ = __int__ = __array__ = item = asnumpy = _unknown

    def __setitem__(self, key: Any, value: Any) -> None:
        tracer = _tracer("item assignment")
        key, value = tracer.value_of(key), tracer.value_of(value)
        if isinstance(key, ArrayMethods) and key.dtype == bool:
            if key.shape != self.shape[: key.ndim] or getattr(value, "size", 1) != 1:
                raise TypeError("assignment by a mask takes one value, and a mask of the leading axes: use dp.where")
            value = value.reshape(()) if isinstance(value, ArrayMethods) else self.dtype.type(value).item()
            key, value = ..., where(key.reshape(*key.shape, *(1,) * (self.ndim - key.ndim)), value, self)
        target = self[key]
        if not isinstance(value, ArrayMethods):
            tracer.assign(target, value)
        elif value.root is not self.root or value.tensor != target.tensor:  # otherwise `+=` has already written it
            while value.ndim > target.ndim and value.shape[0] == 1:
                value = value[0]
            tracer.assign(target, reorder(value.broadcast_to(target.shape), dtype=self.dtype))

    def fill(self, value: Any) -> None:
        self[...] = value

    def __repr__(self) -> str:
        return f"Traced({self.tensor})"

"""A primitive is one record. Everything in it works on descriptions, so a call can be planned without a device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from dpprims.selector import Device, DType, Loop, Number, Params, Plan, Planner, Shape, Tensor, Variant
from dpprims.selector.params import call_features
from dpprims.selector.tensor import Slots
from dpprims.selector.tuning import Choice
from dpprims.selector.work import Work

Description = Tensor | Number | None
MAX_RANK = 8
MAX_ELEMENTS = 1 << 40


class Range(NamedTuple):
    """A bounds check: all `indices` must be from `low` to `high` inclusive. It runs before anything is written."""

    name: str
    indices: Tensor
    low: int
    high: int


class Forward(NamedTuple):
    """A call that was traced, as its gradient rule sees it."""

    primitive: Primitive
    operands: tuple[Any, ...]
    options: tuple[Any, ...]
    results: tuple[Any, ...]
    wanted: tuple[bool, ...]  # for each operand, whether its gradient is asked for

    @property
    def arguments(self) -> SimpleNamespace:
        """The operands and options by name."""
        return self.primitive.bind(self.operands, self.options)

    @property
    def needs_grad(self) -> SimpleNamespace:
        """`wanted`, by the operands' names."""
        return self.primitive.bind(self.wanted)

    @property
    def result(self) -> Any:
        """The first result, which is the one that has a gradient."""
        return self.results[0]


Gradient = Callable[[Any, Forward], Sequence[Any]]


class Call:
    """What a primitive's `infer` declares besides its main work: results, follow-up work and bounds checks."""

    params: Params[Any]

    def __init__(self, slots: Slots, out: Tensor | None) -> None:
        self.out, self.slots = out, slots
        self.results: list[Tensor | None] = []
        self.followers: list[tuple[Work, Sequence[Variant]]] = []
        self.ranges: list[Range] = []

    def result(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Tensor:
        """Declare the next result. It is `out` if that was given, or else new memory with its axes in `order`."""
        if self.out and self.out.shape != shape:
            raise ValueError(f"out must have shape {shape}, got {self.out.shape}")
        if self.out and self.out.dtype != dtype:
            raise TypeError(f"out must be {dtype}, got {self.out.dtype}")
        tensor = self.out or self.slots.new(shape, dtype, order)
        check_limits("the result", tensor)
        self.results.append(tensor)
        return tensor

    def result_like(self, tensor: Tensor, dtype: DType | None = None) -> Tensor:
        return self.result(tensor.shape, dtype or tensor.dtype, tensor.order)

    def then(self, work: Work, variants: Sequence[Variant]) -> None:
        """Add a step after the main work."""
        self.followers.append((work, variants))

    def indices(self, name: str, operand: Description, limit: int, low: int = 0) -> Tensor:
        """Check that `operand` is an integer array, and request a bounds check against `range(low, limit)`."""
        if not isinstance(operand, Tensor) or operand.dtype not in (DType.INT32, DType.INT64):
            raise TypeError(f"{name} must be int32 or int64, in a dpnp array, got {operand}")
        self.ranges.append(Range(name, operand, low, limit - 1))
        return operand

    @property
    def works(self) -> list[Work]:
        return [self.params.work, *(work for work, _ in self.followers)]

    def plan(self, choice: Choice, device: Device) -> Plan:
        planner = Planner(device, self.slots.count)
        planner.run(choice.variant, self.params, **choice.tuning)
        for work, variants in self.followers:
            planner.include(work, variants, self.params.windowed)
        return planner.finish()


@dataclass(eq=False)
class Primitive:
    """`infer(call, *operands, **options)` checks the operands, declares the results and returns the work.

    The operands that the work stores to are the ones that the primitive writes. `gradient(dy, forward)` returns
    a gradient, or None, for each of the leading operands. It never meets a fused activation, whose two parameters are
    the operands from `activation_at` on: a trace records that as a call of its own.
    """

    name: str
    infer: Callable[..., Work]
    variants: list[Variant]
    activation_at: int | None = None
    gradient: Gradient | None = None
    windowed: bool = False  # as in `Params`

    def __post_init__(self) -> None:
        _, *parameters = inspect.signature(self.infer).parameters.values()
        self._names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        self._variadic_name = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "")
        self._options = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
        self.variants = [each for each in self.variants if each.key.takes_kind(self.windowed)]
        # This locates the activation's parameters even where a trace does not record the activation separately.
        self._parameters_at = self.activation_at
        if self.activation_at is None and {"activation", "function"}.intersection(self._options):
            self._parameters_at = self._names.index("a")

    def differentiate_by(self, rule: Gradient) -> None:
        self.gradient = rule

    def bind(self, operands: Sequence[Any], options: Sequence[Any] = ()) -> SimpleNamespace:
        """Gives operands and options the names of `infer`'s parameters. Variadic operands become one tuple."""
        named = dict(zip(self._names, operands, strict=False)) | dict(zip(self._options, options, strict=False))
        if self._variadic_name:
            named[self._variadic_name] = tuple(operands[len(self._names) :])
        return SimpleNamespace(**named)

    def operand_name(self, slot: int, count: int) -> str:
        """Return the name of the operand in `slot`, in a call with `count` operands. The slot after them is `out`."""
        if slot == count:
            return "out"
        return self._names[slot] if slot < len(self._names) else f"{self._variadic_name}[{slot - len(self._names)}]"

    def check(
        self,
        operands: Sequence[Description],
        options: Sequence[Any],
        out: Tensor | None = None,
        taken: int = 0,
        precision: DType = DType.FLOAT32,
    ) -> Call:
        """Run `infer` on the descriptions, and return the finished `Call`.

        Results get slots from `taken` on. By default the operands come first, then `out`, then the results.
        """
        arguments = {self.operand_name(slot, len(operands)): each for slot, each in enumerate(operands)}
        named = {name: each for name, each in arguments.items() if each}
        settings = dict(zip(self._options, options, strict=True))
        call = Call(Slots(taken or len(operands) + 1), out)
        try:
            for name, each in named.items():
                check_limits(name, each)
            work = self.infer(call, *operands, **settings)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        parameters = () if (at := self._parameters_at) is None else operands[at : at + 2]
        features = call_features(arguments, call.results, settings, parameters)
        if not any(map(_may_narrow, (work, *(follower for follower, _ in call.followers)))):
            precision = DType.FLOAT32  # so it is one problem, with one tuning record, at every precision
        call.params = Params(self.name, work, named, tuple(call.results), settings, features, self.windowed, precision)
        return call


def _may_narrow(work: Work) -> bool:
    """Elementwise work, reductions and float64 ignore the precision."""
    return type(work) is not Loop and work.accumulator_type == DType.FLOAT32


def check_limits(name: str, operand: Tensor | Number) -> None:
    if isinstance(operand, Tensor) and operand.rank > MAX_RANK:
        raise ValueError(f"{name} may have at most {MAX_RANK} axes, got {operand.rank}")
    if isinstance(operand, Tensor) and operand.size > MAX_ELEMENTS:
        raise ValueError(f"{name} may have at most 2**40 elements, got shape {operand.shape}")


@contextmanager
def hashable_options(caller: str) -> Iterator[None]:
    """Reword the TypeError that an unhashable option causes when a call is looked up in a cache."""
    try:
        yield
    except TypeError as error:
        if "unhashable" in str(error):
            raise TypeError(f"{caller}: an option must be a number or a name, got an {error}") from None
        raise


PRIMITIVES: dict[str, Primitive] = {}


def primitive(
    variants: Sequence[Variant], activation_at: int | None = None, windowed: bool = False
) -> Callable[[Callable[..., Work]], Primitive]:
    """Make the record of the primitive whose `infer` is the decorated function `_<name>`."""

    def record(infer: Callable[..., Work]) -> Primitive:
        name = infer.__name__.removeprefix("_")
        PRIMITIVES[name] = Primitive(name, infer, list(variants), activation_at, windowed=windowed)
        return PRIMITIVES[name]

    return record


def primitive_named(name: str | Callable[..., Any]) -> Primitive:
    """Find a primitive by its name or by its public function."""
    key = getattr(name, "__name__", name)
    if key not in PRIMITIVES:
        raise ValueError(f"there is no primitive {name!r}: choose from {', '.join(sorted(PRIMITIVES))}")
    return PRIMITIVES[str(key)]

"""Generates random programs as Python source, which runs on dpprims or on the PyTorch reference."""

import math
import random
from dataclasses import dataclass, field

import dpnp
import numpy as np

import dpprims as dp
from dpprims.graph.tracer import Tracer
from tests.support import FORMS, device

FLOATS, INTEGERS = ("float16", "float32", "float64"), ("int32", "int64")
NARROW_INTEGERS = ("uint8", "int8", "int16")
ALL_TYPES = (*FLOATS, *INTEGERS, *NARROW_INTEGERS, "bool")
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 8, 17)  # 17 is one more than a vector's lanes
MAX_ELEMENTS = 4000


class Unsuitable(Exception):
    """An operation does not fit the values at hand, so the generator draws another."""


def broadcast(x, shape):
    return dpnp.broadcast_to(x, shape) if isinstance(x, dpnp.ndarray) else x.broadcast_to(shape)


def reverse(x, axis):
    return x[(slice(None),) * axis + (slice(None, None, -1),)]


NAMESPACE = {"dp": dp, "broadcast": broadcast, "reverse": reverse, "inf": math.inf, "nan": math.nan}


@dataclass(frozen=True)
class Value:
    """A variable of the program. It prints as its name."""

    name: str
    shape: tuple
    dtype: str
    owner: str  # the variable whose memory it may share
    writable: bool = True

    @property
    def ndim(self):
        return len(self.shape)

    def __repr__(self):
        return self.name


@dataclass(frozen=True)
class Leaf:
    host: np.ndarray
    form: str | None  # a layout, or a kind of view
    captured: bool  # the function reaches it by itself, instead of as an argument


@dataclass
class Program:
    seed: int
    leaves: dict[str, Leaf] = field(default_factory=dict)
    statements: list[str] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    dtypes: set[str] = field(default_factory=set)  # of all its values
    written: set[str] = field(default_factory=set)  # the owners of memory that is written in place
    maybe_copied: set[str] = field(default_factory=set)  # owners of views that PyTorch may make as copies

    @property
    def source(self):
        body = [*self.statements, f"return {self.outputs}"]
        return "\n    ".join([f"def program({', '.join(self.leaves)}):", *body])

    def function(self, namespace=NAMESPACE):
        scope = dict(namespace)
        exec(self.source, scope)
        return scope["program"]

    def arrays(self):
        return {name: device(leaf.host, leaf.form) for name, leaf in self.leaves.items()}

    def __str__(self):
        lines = [f"# DPPRIMS_FUZZ_SEED={self.seed} DPPRIMS_FUZZ_CASES=1", f"# arrays = generate({self.seed}).arrays()"]
        for name, (host, form, captured) in ((name, vars(leaf).values()) for name, leaf in self.leaves.items()):
            lines.append(f"# {name}: {host.dtype}{list(host.shape)} {form or 'dense'}{', captured' * captured}")
        return "\n".join([*lines, self.source])


class Builder:
    """Adds statements to a program. It traces each one to learn the shape and type of the result."""

    def __init__(self, seed):
        self.program, self.values, self.unused = Program(seed), [], set()
        self._random, self._numpy = random.Random(seed), np.random.default_rng(seed)
        self._tracer, self._scope = Tracer("fuzz"), dict(NAMESPACE)
        self.float_types = self.choice([("float32",)] * 5 + [("float16",), ("float16", "float32"), ("float64",)])
        self.has_empty_axes, self.has_nonfinite, self.has_writes = self.chance(0.1), self.chance(0.2), self.chance(0.45)

    def chance(self, probability):
        return self._random.random() < probability

    def choice(self, items):
        if not items:
            raise Unsuitable
        return self._random.choice(items)

    def integer(self, low, high):
        """From `low` to `high` inclusive."""
        return self.choice(range(low, high + 1))

    def shuffled(self, items):
        return self._random.sample(list(items), len(items))

    def size(self):
        return 0 if self.has_empty_axes and self.chance(0.2) else self.choice(SIZES)

    def axis(self, x):
        return self.choice(range(-x.ndim, x.ndim))

    def number(self):
        extreme = self.has_nonfinite and self.chance(0.3)
        return self.choice([0.0, math.inf, -math.inf, math.nan] if extreme else [1, 2, -3, 1.0, 0.5, 0.3, -1.5])

    def leaf(self, host, captured=None):
        """A new input that holds `host`."""
        name, host = f"x{len(self.program.leaves)}", np.asarray(host)
        if host.size > MAX_ELEMENTS:
            raise Unsuitable
        form = self.choice(FORMS) if self.chance(0.4) else None
        leaf = self.program.leaves[name] = Leaf(host, form, self.chance(0.4) if captured is None else captured)
        self._scope[name] = self._tracer.argument(device(host, form))
        self.program.dtypes.add(host.dtype.name)
        # Views of a captured array are made outside the trace, and an array that is written may not overlap another.
        return Value(name, host.shape, host.dtype.name, name, writable=not leaf.captured)

    def fresh(self, shape, dtype=None, captured=None, positive=False):
        """A new input of random values."""
        dtype = dtype or self.choice(self.float_types)
        host = np.asarray(self._numpy.standard_normal(shape))
        if dtype in NARROW_INTEGERS:
            host = self._numpy.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        elif dtype not in FLOATS:
            host = host > 0 if dtype == "bool" else np.round(host * 3)
        elif positive:
            host = np.asarray(np.abs(host) + 0.5)
        if dtype in FLOATS and self.has_nonfinite and host.size and self.chance(0.3):
            host.flat[self._numpy.integers(host.size)] = self.choice([math.nan, math.inf, -math.inf, 0])
        self.values.append(self.leaf(np.asarray(host).astype(dtype), captured))
        return self.values[-1]

    def indices(self, shape, low, high):
        """A new input of integers in range(low, high). No other operation uses it, so that none overwrites it."""
        if low >= high:
            raise Unsuitable
        return self.leaf(self._numpy.integers(low, high, shape).astype(self.choice(INTEGERS)))

    def pick(self, ranks=range(5), types=None):
        """An existing value, usually a recent one; or a new input if none fits."""
        types = types or self.float_types
        fitting = [each for each in self.values if each.ndim in ranks and each.dtype in types]
        if fitting and self.chance(0.95):
            return fitting[-1] if fitting[-1] in self.unused and self.chance(0.6) else self.choice(fitting)
        dtype = self.choice([each for each in types if each not in FLOATS or each in self.float_types])
        return self.fresh([self.size() for _ in range(self.choice(ranks))], dtype)

    def shaped(self, shape, dtype=None):
        """An existing value of this shape, or a new input."""
        types = [dtype] if dtype else self.float_types
        fitting = [each for each in self.values if each.shape == tuple(shape) and each.dtype in types]
        return self.choice(fitting) if fitting and self.chance(0.6) else self.fresh(shape, dtype)

    def broadcasting_to(self, shape, dtype=None):
        if self.chance(0.5):
            shape = [1 if self.chance(0.4) else size for size in shape[self.integer(0, len(shape)) :]]
        return self.shaped(shape, dtype)

    def weights(self, *shape, positive=False):
        return self.fresh(shape, captured=self.chance(0.8), positive=positive)

    def maybe(self, make, *args, **kwargs):
        return make(*args, **kwargs) if self.chance(0.6) else None

    def run(self, statement):
        with self._tracer.active():
            exec(statement, self._scope)
        self.program.statements.append(statement)
        words = set("".join(each if each.isalnum() else " " for each in statement).split())
        self.unused = {each for each in self.unused if each.name not in words}

    def assign(self, expression, view_of=None, writable=True):
        """Adds `name = expression`, and returns the new variable."""
        name = f"v{len(self.program.statements)}"
        self.run(f"{name} = {expression}")
        traced, owner = self._scope[name], view_of.owner if view_of else name
        value = Value(name, traced.shape, traced.dtype.name, owner, writable and (not view_of or view_of.writable))
        self.program.dtypes.add(value.dtype)
        if traced.size <= MAX_ELEMENTS:
            self.values.append(value)
        self.unused.add(value)
        return value

    def call(self, function, *args, **kwargs):
        """Adds a call that returns one array. Sometimes it writes that to an existing value, through out=."""
        text = call_text(function, *args, **kwargs)
        if self.has_writes and self.chance(0.25):
            with self._tracer.active():
                result = eval(text, self._scope)
            target = self.shaped(result.shape, result.dtype.name)
            if target.writable:
                return self.write(call_text(function, *args, **kwargs, out=target), target)
        return self.assign(text)

    def write(self, statement, target):
        self.run(statement)
        self.program.written.add(target.owner)
        self.unused.add(target)
        return target

    def detached(self, x):
        """PyTorch's gradients overlook a write to the result, so there is none."""
        return self.assign(f"dp.stop_gradient({x})", view_of=x, writable=False)


def call_text(function, *args, **kwargs):
    return f"dp.{function}({', '.join([*map(repr, args), *(f'{key}={value!r}' for key, value in kwargs.items())])})"

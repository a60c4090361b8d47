"""The operations that random programs are made of. Each adds a few statements to a `Builder`."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from dpprims.kernels.activations import FORMULAS
from dpprims.primitives.eltwise import ARITHMETIC, MODES
from tests.fuzz.programs import ALL_TYPES, FLOATS, INTEGERS, NARROW_INTEGERS, Builder, Unsuitable, Value, call_text

OPERATIONS = {}  # by the name of the public function that each is for, or else by its own name
WEIGHTS = {}  # how often each is drawn
COMMON_ACTIVATIONS = ("relu", "tanh", "sigmoid", "gelu", "silu", "leaky_relu", "identity", "abs")

# The operations that decide aliasing, layouts and fusion.
STRUCTURAL = (
    *("eltwise", "where", "reorder", "activation", "reduce", "softmax", "gemm", "gather", "scatter", "concatenate"),
    *("pad", "dense_block", "slicing", "transpose", "reshape", "reverse", "broadcast", "repeat_a_statement"),
    *("write_to_a_slice", "assignment"),
)


def operation(weight=1):
    def register(function):
        OPERATIONS[function.__name__], WEIGHTS[function.__name__] = function, weight
        return function

    return register


def generate(seed):
    """A program of 5 to 15 operations."""
    b = Builder(seed)
    # A program that draws on a few operations combines them in more ways than one that draws on all.
    allowed = b.choice([WEIGHTS, STRUCTURAL, ["eltwise", *b.shuffled(WEIGHTS)[:8]]])
    names = [name for name in allowed for _ in range(WEIGHTS[name])]
    remaining = b.integer(5, 15)
    while remaining:
        with contextlib.suppress(Unsuitable):
            OPERATIONS[b.choice(names)](b)
            remaining -= 1
    kept = [each for each in b.values if b.chance(0.9 if each in b.unused else 0.05)]
    b.program.outputs = kept or b.values[-1:]
    return b.program


class Arguments(NamedTuple):
    """Of a primitive whose gradient function takes `dy` and then the same."""

    positional: tuple
    keywords: dict


def arguments(*positional, **keywords):
    return Arguments(positional, keywords)


def detached(b, items):
    """Gradient functions have no gradients of their own."""
    return [detached(b, x) if type(x) is list else b.detached(x) if isinstance(x, Value) else x for x in items]


def add_gradient(b, function, *args, results=None, **kwargs):
    """Calls a gradient function, and keeps one of `results` if it returns several."""
    text = call_text(function, *detached(b, args), **dict(zip(kwargs, detached(b, kwargs.values()), strict=True)))
    b.assign(text if results is None else f"{text}[{b.choice(results)}]")


def given(*parameters):
    return [number for number, each in enumerate(parameters) if each is not None]


def with_gradient(weight=1, results=lambda *args: None, fuses_activation=False):
    """Registers `name` and `name_grad`, from a function that draws their arguments."""

    def register(draw):
        def forward(b):
            args, kwargs = draw(b)
            b.call(draw.__name__, *args, **kwargs, **(fused_activation(b) if fuses_activation else {}))

        def gradient(b):
            args, kwargs = draw(b)
            y = b.assign(call_text(draw.__name__, *args, **kwargs))
            add_gradient(b, f"{draw.__name__}_grad", b.shaped(y.shape), *args, results=results(*args), **kwargs)

        OPERATIONS.update({draw.__name__: forward, f"{draw.__name__}_grad": gradient})
        WEIGHTS.update({draw.__name__: 2 * weight, f"{draw.__name__}_grad": 1})
        return draw

    return register


def fused_activation(b):
    return {"activation": b.choice(COMMON_ACTIVATIONS)} if b.chance(0.3) else {}


def nonempty(x, first_axis=0):
    if 0 in x.shape[first_axis:]:
        raise Unsuitable
    return x


def resized(shape, axis, size):
    return tuple(size if each == axis % len(shape) else old for each, old in enumerate(shape))


@with_gradient(5)
def activation(b):
    x, function = b.pick(), b.choice(COMMON_ACTIVATIONS if b.chance(0.5) else list(FORMULAS))
    if function in ("sqrt", "log", "log2", "asin", "acos") and not b.has_nonfinite:
        x = b.call("activation", x, "sigmoid")
    if function in ("leaky_relu", "elu") and x.ndim > 1 and b.chance(0.5):
        return arguments(x, function, b.weights(x.shape[1]))
    return arguments(x, function, *((-0.3, 0.7) if function in ("clamp", "linear") else ()))


@operation()
def activation_grad_params(b):
    x = b.pick(range(2, 5))
    slopes = b.weights(x.shape[1])
    add_gradient(b, "activation_grad_params", b.shaped(x.shape), x, "leaky_relu", slopes, results=[0])


@operation(24)
def eltwise(b):
    mode = b.choice(["add", "sub", "mul"] if b.chance(0.5) else MODES)
    x = b.pick(types=ALL_TYPES if b.chance(0.4) else None)
    if mode == "pow":
        inputs = [x, b.choice([1, 2, 3] if "int" in x.dtype else [1, 2, 3, -1, 2.0, 0])]
    else:
        dtype = b.choice([None, None, x.dtype, x.dtype, "int32", "bool"])
        others = [
            b.number() if b.chance(0.3) else b.broadcasting_to(x.shape, dtype) for _ in range(b.choice([1, 1, 2]))
        ]
        inputs = b.shuffled([x, *others])
    types = {getattr(each, "dtype", "int64" if isinstance(each, int) else "float32") for each in inputs}
    divides_integers = mode in ("mod", "remainder", "trunc_div") and types.isdisjoint(FLOATS)
    if divides_integers:
        inputs = [x, b.choice([2, -3])]  # PyTorch raises for a divisor of 0
    if mode in ("sub", "pow") and types == {"bool"}:
        raise Unsuitable
    floating = mode in ARITHMETIC and x.dtype in FLOATS
    b.call("eltwise", mode, *inputs, **(fused_activation(b) if floating else {}))


@operation(5)
def where(b):
    x = b.pick(types=ALL_TYPES)
    condition = b.call("eltwise", "gt", x, 0.25) if b.chance(0.5) else b.broadcasting_to(x.shape, "bool")
    b.call("where", condition, *b.shuffled([x, b.number() if b.chance(0.5) else b.broadcasting_to(x.shape, x.dtype)]))


@operation(5)
def reorder(b):
    x = b.pick(types=ALL_TYPES)
    layouts = {2: ["bf", "fb"], 4: ["bfyx", "byxf", "yxfb", "fyxb"]}.get(x.ndim, [])
    dtype = b.choice([None, *b.float_types, *INTEGERS, *NARROW_INTEGERS, "bool"])
    if "int" in str(dtype) and x.dtype in FLOATS:  # converting NaN or a huge value is undefined
        x = b.assign(f"dp.where(dp.eltwise('lt', dp.activation({x}, 'abs'), 100), {x}, 0)")
    b.assign(call_text("reorder", x, b.choice([None, *layouts]), dtype=dtype))


def scale_arguments(b):
    x = b.pick(range(1, 5))
    axis = b.axis(x)
    return x, b.weights(x.shape[axis]), b.maybe(b.weights, x.shape[axis]), axis


@operation(2)
def scale(b):
    x, factor, bias, axis = scale_arguments(b)
    b.call("scale", x, b.number() if b.chance(0.2) else factor, bias, axis=axis, **fused_activation(b))


@operation()
def scale_grad_input(b):
    dy, factor, _, axis = scale_arguments(b)
    add_gradient(b, "scale_grad_input", dy, factor, axis=axis)


@operation()
def scale_grad_weights(b):
    x, factor, bias, axis = scale_arguments(b)
    add_gradient(b, "scale_grad_weights", b.shaped(x.shape), x, factor, bias, axis=axis, results=given(factor, bias))


def affine_parameters(b, *shape):
    return b.maybe(b.weights, *shape), b.maybe(b.weights, *shape)


@operation(2)
def batch_norm(b, x=None):
    x = x or b.pick(range(2, 5))
    statistics = b.weights(x.shape[1]), b.weights(x.shape[1], positive=True)
    return b.call("batch_norm", x, *statistics, *affine_parameters(b, x.shape[1]), **fused_activation(b))


def batch_of_several(b):
    x = nonempty(b.pick(range(2, 5)))
    if math.prod(x.shape) == x.shape[1]:
        raise Unsuitable
    return x


@operation(2)
def batch_norm_train(b):
    x, running = batch_of_several(b), {}
    if b.chance(0.5):
        running = {name: b.leaf(np.ones(x.shape[1], x.dtype)) for name in ("running_mean", "running_var")}
        b.program.written.update(each.name for each in running.values())
    parameters = affine_parameters(b, x.shape[1])
    b.assign(f"{call_text('batch_norm_train', x, *parameters, **running, **fused_activation(b))}[0]")


@operation()
def batch_norm_grad(b):
    x = batch_of_several(b)
    dy, x, gamma = detached(b, [b.shaped(x.shape), x, b.weights(x.shape[1])])
    b.assign(f"dp.batch_norm_grad({dy}, {x}, *dp.batch_norm_train({x})[1:], {gamma})[{b.integer(0, 2)}]")


@with_gradient(results=given)
def layer_norm(b):
    x = b.pick(range(1, 5))
    axis = b.axis(x)
    return arguments(x, *affine_parameters(b, *x.shape[axis:]), axis=axis)


@with_gradient(results=given)
def rms_norm(b):
    x = b.pick(range(1, 5))
    axis = b.axis(x)
    return arguments(x, b.maybe(b.weights, *x.shape[axis:]), axis=axis)


@with_gradient(results=lambda x, groups, gamma, beta: given(x, gamma, beta))
def group_norm(b):
    x = b.pick(range(2, 5))
    groups = b.choice([each for each in range(1, x.shape[1] + 1) if x.shape[1] % each == 0])
    return arguments(x, groups, *affine_parameters(b, x.shape[1]))


@with_gradient()
def lrn(b):
    return arguments(nonempty(b.pick([3, 4])), b.integer(1, 5), alpha=0.5)


def along_an_axis(b):
    x = b.pick(range(1, 5))
    return arguments(x, b.axis(x))


@with_gradient()
def softmax(b):
    return along_an_axis(b)


@with_gradient()
def log_softmax(b):
    return along_an_axis(b)


@with_gradient()
def normalize(b):
    return along_an_axis(b)


def logits_and_labels(b):
    logits = nonempty(b.pick(range(2, 5)))
    return logits, b.indices((logits.shape[0], *logits.shape[2:]), 0, logits.shape[1])


@operation()
def softmax_loss(b):
    b.call("softmax_loss", *logits_and_labels(b))


@operation()
def softmax_loss_grad(b):
    add_gradient(b, "softmax_loss_grad", *logits_and_labels(b))


def fully_connected_arguments(b):
    x, outputs = b.pick(range(2, 5)), b.size()
    return x, b.weights(outputs, *x.shape[1:]), b.maybe(b.weights, outputs)


@operation(3)
def fully_connected(b):
    return b.call("fully_connected", *fully_connected_arguments(b), **fused_activation(b))


@operation()
def fully_connected_grad_input(b):
    x, weights, _ = fully_connected_arguments(b)
    add_gradient(b, "fully_connected_grad_input", b.shaped((x.shape[0], weights.shape[0])), weights, x.shape)


@operation()
def fully_connected_grad_weights(b):
    x, weights, bias = fully_connected_arguments(b)
    dy = b.shaped((x.shape[0], weights.shape[0]))
    add_gradient(b, "fully_connected_grad_weights", dy, x, weights, bias, results=given(weights, bias))


@with_gradient(2, results=given, fuses_activation=True)
def gemm(b):
    a = b.pick(range(1, 5))
    batch = [1 if b.chance(0.3) else size for size in a.shape[:-2]][b.integer(0, 2) :]
    return arguments(a, b.shaped((a.shape[-1],) if b.chance(0.1) else (*batch, a.shape[-1], b.size())))


def convolution_arguments(b, transposed=False):
    x = nonempty(b.pick([3, 4]), first_axis=1)
    groups = b.choice([1, 1, *(each for each in range(1, x.shape[1] + 1) if x.shape[1] % each == 0)])
    taps, outputs = b.choice([1, 2, 3, 3]), groups * b.integer(1, 3)
    options = {"stride": b.choice([1, 1, 2]), "padding": b.integer(0, taps // 2), "groups": groups}
    if min(x.shape[2:]) + 2 * options["padding"] < taps or (transposed and taps == 2 and options["padding"]):
        raise Unsuitable
    features = (x.shape[1], outputs // groups) if transposed else (outputs, x.shape[1] // groups)
    return arguments(x, b.weights(*features, *[taps] * (x.ndim - 2)), b.maybe(b.weights, outputs), **options)


@operation(4)
def convolution(b):
    args, kwargs = convolution_arguments(b)
    if b.chance(0.2):
        kwargs["residual"] = b.shaped(b.assign(call_text("convolution", *args, **kwargs)).shape)
    return b.call("convolution", *args, **kwargs, **fused_activation(b))


@operation()
def convolution_grad_input(b):
    (x, weights, _), kwargs = convolution_arguments(b)
    dy = b.assign(call_text("convolution", x, weights, **kwargs))
    add_gradient(b, "convolution_grad_input", dy, weights, x.shape, **kwargs)


@operation()
def convolution_grad_weights(b):
    (x, weights, bias), kwargs = convolution_arguments(b)
    dy = b.assign(call_text("convolution", x, weights, **kwargs))
    add_gradient(b, "convolution_grad_weights", dy, x, weights, bias, **kwargs, results=given(weights, bias))


@with_gradient(results=given, fuses_activation=True)
def deconvolution(b):
    return convolution_arguments(b, transposed=True)


@with_gradient()
def pooling(b):
    x = nonempty(b.pick([3, 4]))
    size, mode = b.integer(1, min(3, *x.shape[2:])), b.choice(["max", "average"])
    options = {"stride": b.integer(1, 2), "padding": b.integer(0, size // 2), "ceil_mode": b.chance(0.3)}
    return arguments(x, mode) if b.chance(0.2) else arguments(x, mode, size, **options)


@with_gradient()
def upsample(b):
    return arguments(nonempty(b.pick([4])), b.choice([1, 2, 3]), b.choice(["nearest", "bilinear"]))


def queries_keys_and_values(b, ranks):
    q, keys = b.pick(ranks), b.size()
    return q, b.shaped(resized(q.shape, -2, keys)), b.shaped((*q.shape[:-2], keys, b.size()))


@with_gradient(results=given)
def attention(b):
    q, k, v = queries_keys_and_values(b, [4])
    mask = b.maybe(b.broadcasting_to, (*q.shape[:3], k.shape[2]), b.choice(["bool", None]))
    if b.chance(0.4):
        heads = b.choice([each for each in range(1, q.shape[1] + 1) if q.shape[1] % each == 0])
        k, v = (b.shaped(resized(each.shape, 1, heads)) for each in (k, v))
    key_length = position(b, q.shape[0], k.shape[2]) if b.chance(0.4) else None
    return arguments(q, k, v, mask=mask, causal=b.choice([False, False, True, "end"]), key_length=key_length)


def position(b, batch, limit):
    return b.integer(0, limit) if b.chance(0.5) else b.indices([batch], 0, limit + 1)


@with_gradient()
def rotary(b):
    x = b.pick(range(1, 5))
    if x.shape[-1] % 2:
        raise Unsuitable
    leading = [1 if b.chance(0.4) else size for size in x.shape[:-1]][b.choice([0, 0, 2, 3]) :]
    shape = (*leading, x.shape[-1] // b.integer(1, 2))
    return arguments(x, b.shaped(shape), b.shaped(shape), interleaved=b.chance(0.4))


@operation(3)
def update_cache(b):
    cache = b.pick(range(2, 5), ALL_TYPES)
    if not b.has_writes or not cache.writable:
        raise Unsuitable
    axis = b.integer(1, cache.ndim - 1)
    x = b.shaped(resized(cache.shape, axis, b.integer(0, cache.shape[axis])), cache.dtype)
    if x.owner == cache.owner:
        raise Unsuitable
    start = position(b, cache.shape[0], cache.shape[axis] - x.shape[axis])
    b.write(call_text("update_cache", cache, x, start, axis), cache)


@with_gradient(3)
def reduce(b, types=None):
    x, mode = b.pick(types=types), b.choice(["sum", "sum", "max", "min"] + ([] if types else ["mean", "mean", "prod"]))
    axis = None if b.chance(0.2) else tuple(each for each in range(x.ndim) if b.chance(0.4))
    return arguments(nonempty(x) if mode in ("max", "min") else x, mode, axis, keepdims=b.chance(0.5))


@operation(2)
def reduce_integers(b):
    args, kwargs = reduce(b, (*INTEGERS, *NARROW_INTEGERS, "bool"))
    b.call("reduce", *args, **kwargs)


@operation()
def large_integers(b):
    """Too large for float32 to hold exactly."""
    b.call("eltwise", "add", b.pick(types=["int64"]), b.choice([2**24 + 1, 2**30 + 1]))


@operation(2)
def narrow_integers(b):
    """Arithmetic that wraps, on any mix of 8- and 16-bit types."""
    x = b.pick(types=NARROW_INTEGERS)
    other = b.broadcasting_to(x.shape, b.choice(NARROW_INTEGERS)) if b.chance(0.7) else b.choice([-3, 2, 100])
    b.call("eltwise", b.choice(["add", "sub", "mul", "max", "min", "lt"]), *b.shuffled([x, other]))


@operation(2)
def argmax(b):
    x = nonempty(b.pick(range(1, 5), (*FLOATS, *INTEGERS, *NARROW_INTEGERS)))
    b.call("argmax", x, b.axis(x), keepdims=b.chance(0.5), smallest=b.chance(0.5))


@operation(2)
def cumsum(b):
    x = b.pick(range(1, 5), ALL_TYPES)
    b.call("cumsum", x, b.axis(x), reverse=b.chance(0.5))


@with_gradient()
def dropout(b):
    return arguments(b.pick(), b.choice([0.0, 0.3, 0.5]), seed=b.integer(0, 3))


def indexing_arguments(b, types=None):
    x = b.pick(range(1, 5), types)
    axis = b.axis(x)
    return x, b.indices(resized(x.shape, axis, b.size()), -x.shape[axis], x.shape[axis]), axis


@with_gradient()
def gather(b):
    return arguments(*indexing_arguments(b))


@operation(2)
def scatter(b):
    x, indices, axis = indexing_arguments(b, ALL_TYPES)
    updates, mode = b.shaped(indices.shape, x.dtype), b.choice(["set", "add", "max", "min"])
    if mode in ("max", "min"):
        x, updates = detached(b, [x, updates])
    b.call("gather", b.call("scatter", x, indices, updates, axis, mode=mode), indices, axis)


@with_gradient()
def embed(b):
    table = b.pick([2])
    return arguments(b.indices([b.size() for _ in range(b.integer(0, 2))], 0, table.shape[0]), table)


@with_gradient(3, results=lambda arrays, axis: range(len(arrays)))
def concatenate(b):
    x = b.pick(range(1, 5))
    axis = b.axis(x)
    shapes = [x.shape if b.chance(0.6) else resized(x.shape, axis, b.size()) for _ in range(b.integer(0, 2))]
    return arguments(b.shuffled([x, *(b.shaped(shape, x.dtype) for shape in shapes)]), axis)


@with_gradient()
def pad(b):
    x, mode = b.pick(range(1, 5)), b.choice(["constant", "reflect", "edge"])
    limits = [min(2, 2 if mode == "constant" else max(size - (mode == "reflect"), 0)) for size in x.shape]
    return arguments(x, tuple((b.integer(0, each), b.integer(0, each)) for each in limits), mode, b.number())


@operation(2)
def stop_gradient(b):
    b.detached(b.pick())


def random_index(b, x):
    items = []
    for size in x.shape[: b.integer(1, x.ndim)]:
        start = b.integer(0, max(size - 1, 0))
        stop = b.integer(start + (size and not b.has_empty_axes), size)
        items.append(b.choice([":", f"{start}:{stop}", f"{start}:{stop}", f"{start}::2", str(start) if size else ":"]))
    return ", ".join(items)


@operation(8)
def slicing(b):
    x = b.pick(range(1, 5), ALL_TYPES)
    return b.assign(f"{x}[{random_index(b, x)}]", view_of=x)


@operation(4)
def write_to_a_slice(b):
    if not b.has_writes or not (target := slicing(b)).writable or target.dtype == "bool":
        raise Unsuitable
    source = b.broadcasting_to(target.shape, target.dtype)
    b.write(call_text("eltwise", b.choice(["add", "sub", "max"]), target, source, out=target), target)


@operation(5)
def assignment(b):
    """Augmented and item assignment. Plain calls run them in dpnp."""
    x = b.pick(range(1, 5))
    if not b.has_writes or not x.writable:
        raise Unsuitable
    index = random_index(b, x) if b.chance(0.6) else None
    shape = x.shape if index is None else eval(f"np.empty({x.shape})[{index}].shape", {"np": np})
    operator = b.choice(["+=", "-=", "*="] if index is None else ["+=", "=", "="])
    source = b.number() if operator == "*=" or b.chance(0.2) else b.broadcasting_to(shape, x.dtype)
    if getattr(source, "owner", None) == x.owner:
        source = b.assign(call_text("eltwise", "mul", source, 0.5))  # PyTorch refuses operands that overlap
    b.write(f"{x if index is None else f'{x}[{index}]'} {operator} {source}", x)


@operation(2)
def move_integers(b):
    x = b.pick(range(1, 5), (*INTEGERS, *NARROW_INTEGERS, "bool"))
    if b.chance(0.5):
        b.call("concatenate", [x, b.shaped(x.shape, x.dtype)], b.axis(x))
    else:
        b.call("pad", x, ((1, 0),) * x.ndim, "constant", 1)


@operation(5)
def transpose(b):
    x = b.pick(range(2, 5), ALL_TYPES)
    b.assign(f"{x}.transpose({b.shuffled(range(x.ndim))})", view_of=x)


def reshapable(b, x):
    """dpnp may have to copy a captured array, which a trace refuses. A gradient captures all that are not floats."""
    if (leaf := b.program.leaves.get(x.owner)) and (leaf.captured or x.dtype not in FLOATS):
        raise Unsuitable


@operation(5)
def reshape(b):
    x, shape = b.pick(types=ALL_TYPES), []
    reshapable(b, x)
    rest = math.prod(x.shape)
    for _ in range(b.integer(0, 3)):
        shape.append(b.choice([each for each in range(1, 18) if rest % each == 0]))
        rest //= shape[-1]
    b.assign(f"{x}.reshape({(*shape, rest)})", view_of=x)
    b.program.maybe_copied.add(x.owner)


@operation(2)
def reverse(b):
    x = b.pick(range(1, 5), ALL_TYPES)
    b.assign(f"reverse({x}, {b.axis(x) % x.ndim})", view_of=x)
    b.program.maybe_copied.add(x.owner)


@operation(2)
def broadcast(b):
    x = b.pick(range(4), ALL_TYPES)
    shape = (*[b.size()] * b.integer(0, 1), *(b.size() if size == 1 else size for size in x.shape))
    b.assign(f"broadcast({x}, {shape})", view_of=x, writable=False)


@operation(3)
def repeat_a_statement(b):
    """For common subexpression elimination."""
    calls = [each.split(" = ", 1)[1] for each in b.program.statements if " = dp." in each]
    b.assign(b.choice([each for each in calls if "stop_gradient" not in each]))


# What follows are the patterns that the passes look for.


@operation(4)
def layer_then_feature_arithmetic(b):
    if b.chance(0.5):
        y = b.assign(call_text("fully_connected", *fully_connected_arguments(b)))
    else:
        function = b.choice(["convolution", "deconvolution"])
        args, kwargs = convolution_arguments(b, transposed=function == "deconvolution")
        y = b.assign(call_text(function, *args, **kwargs))
    for mode in [b.choice(["batch_norm", "scale", "add", "sub", "mul", "div"]) for _ in range(b.integer(1, 2))]:
        if mode == "batch_norm":
            y = batch_norm(b, y)
        elif mode == "scale":
            y = b.call("scale", y, b.weights(y.shape[1]), b.maybe(b.weights, y.shape[1]))
        else:
            dtype = b.choice([None, None, None, "int32"])
            per_feature = b.fresh((y.shape[1], *[1] * (y.ndim - 2)), dtype, captured=True)
            y = b.call("eltwise", mode, y, b.number() if b.chance(0.3) else per_feature)


@operation(2)
def projections(b):
    x = b.pick(range(1, 4))
    is_layer = x.ndim == 2 and b.chance(0.5)
    for columns in [b.size() for _ in range(b.integer(2, 3))]:
        if is_layer:
            y = b.call("fully_connected", x, b.weights(columns, x.shape[-1]), b.maybe(b.weights, columns))
        else:
            y = b.call("gemm", x, b.weights(x.shape[-1], columns))
            y = b.call("eltwise", "add", y, b.weights(columns)) if b.chance(0.6) else y
        b.call("softmax", y)


@operation(4)
def attention_in_pieces(b):
    q, k, v = queries_keys_and_values(b, [3, 4])
    if b.chance(0.3):
        q = b.call("eltwise", "mul", q, b.number())
    logits = b.call("gemm", q, b.assign(f"{k}.mT", view_of=k))
    if b.chance(0.6):
        logits = b.call("eltwise", b.choice(["mul", "div"]), logits, b.number())
    fill = b.choice([float(np.finfo(logits.dtype).min), -1e4, -math.inf, 0.5])
    masking, mask = b.choice(["none", "add", "where"]), b.broadcasting_to(logits.shape, "bool")
    if masking == "where":
        logits = b.call("where", mask, *b.shuffled([logits, fill]))
    elif masking == "add":
        hidden = b.leaf(np.where(b.shuffled([True, False] * 9)[: k.shape[-2]], 0, -math.inf).astype(logits.dtype))
        logits = b.call("eltwise", "add", logits, hidden if b.chance(0.5) else b.broadcasting_to(logits.shape))
    weights = b.call("softmax", logits)
    if b.chance(0.4):
        weights = b.call("where", b.call("eltwise", "ne", weights, weights), 0.0, weights)
    b.call("gemm", weights, v)


@operation(2)
def layer_norm_in_pieces(b):
    x = b.pick(range(1, 5))
    axes = tuple(range(-b.integer(1, x.ndim), 0))
    centred = b.call("eltwise", "sub", x, b.call("reduce", x, "mean", axes, keepdims=True))
    variance = b.call("reduce", b.call("eltwise", "pow", centred, 2), "mean", axes, keepdims=True)
    b.call("eltwise", "div", centred, b.call("activation", b.call("eltwise", "add", variance, 1e-3), "sqrt"))


@operation(2)
def rms_norm_in_pieces(b):
    x = b.pick(range(1, 5))
    axes = tuple(range(-b.integer(1, x.ndim), 0))
    square = b.call(
        "eltwise", "add", b.call("reduce", b.call("eltwise", "pow", x, 2), "mean", axes, keepdims=True), 1e-3
    )
    b.call("eltwise", "mul", x, b.call("eltwise", "div", 1, b.call("activation", square, "sqrt")))


@operation(2)
def rotary_in_pieces(b):
    x = b.pick(range(1, 5))
    half, cos = b.choice([x.shape[-1] // 2] * 3 + [1]), b.broadcasting_to(x.shape)
    first, second = (b.assign(f"{x}[..., {cut}]", view_of=x) for cut in (f":{half}", f"{half}:"))
    turned = b.call("concatenate", [b.call("eltwise", "mul", second, -1), first], -1)
    b.call("eltwise", "add", b.call("eltwise", "mul", x, cos), b.call("eltwise", "mul", turned, b.shaped(cos.shape)))


@operation(2)
def attention_to_repeated_heads(b):
    _, k, v = queries_keys_and_values(b, [4])
    count, axis = b.integer(2, 3), b.choice([1, 2, 2])

    def repeated(x):
        x = b.assign(call_text("reorder", x))
        shape = resized(x.shape, 1, count * x.shape[1])
        spread = f"broadcast({x}[{':, ' * axis}None], {(*x.shape[:axis], count, *x.shape[axis:])})"
        b.program.maybe_copied.add(x.owner)
        return b.assign(f"{spread}.reshape({shape})", view_of=x, writable=False)

    k, v = repeated(k), repeated(v)
    b.call("attention", b.shaped(resized(k.shape, 2, b.size())), k, v)


@operation(2)
def gelu_in_pieces(b):
    x = b.pick()
    if b.chance(0.5):
        curve = b.call("activation", b.call("eltwise", "div", x, math.sqrt(2)), "erf")
    else:
        cubic = b.call("eltwise", "add", x, b.call("eltwise", "mul", b.call("eltwise", "pow", x, 3), 0.044715))
        curve = b.call("activation", b.call("eltwise", "mul", cubic, math.sqrt(2 / math.pi)), "tanh")
    first, second, third = b.shuffled([x, b.call("eltwise", "add", curve, 1), 0.5])
    b.call("eltwise", "mul", b.call("eltwise", "mul", first, second), third)


@operation()
def log_softmax_in_pieces(b):
    x = nonempty(b.pick(range(1, 5)))
    axis = b.axis(x)
    if b.chance(0.6):
        x = b.call("eltwise", "sub", x, b.call("reduce", x, "max", axis, keepdims=True))
    total = b.call("reduce", b.call("activation", x, "exp"), "sum", axis, keepdims=True)
    b.call("eltwise", "sub", x, b.call("activation", total, "log"))


@operation(2)
def dense_block(b):
    parts = [b.pick(range(1, 5))]
    axis = b.axis(parts[0])
    for _ in range(b.integer(2, 3)):
        parts.append(b.assign(call_text("activation", b.choice(parts), b.choice(COMMON_ACTIVATIONS))))
        b.call("concatenate", list(parts), axis)

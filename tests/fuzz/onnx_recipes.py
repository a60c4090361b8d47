"""Recipes for the ONNX fuzzer. Each adds one operator with random attributes, and the nodes that feed it.

A recipe may produce an invalid node, which ONNX Runtime then rejects. It must avoid only what crashes ONNX Runtime or
what that computes against the specification; a comment says so at each such place.
"""

import typing

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dpprims.frontend.resize import Rounding, Transform
from dpprims.onnx.operators.arithmetic import ACTIVATIONS, ELTWISE_MODES
from dpprims.onnx.operators.reductions import REDUCTIONS
from dpprims.onnx.reading import DTYPES

RECIPES = []


class Unsuitable(Exception):
    """The graph has no tensor that the recipe can take."""


class Piece:
    """The nodes of one recipe. The outputs of the last one become tensors of the graph."""

    def __init__(self, generator, prefix):
        self._generator, self._prefix, self.opset = generator, prefix, generator.opset
        self.choice, self.randint, self.sample = (
            generator.random.choice,
            generator.random.randint,
            generator.random.sample,
        )
        self.nodes, self.constants, self.operands = [], [], {}
        self.is_exact = False  # whether the operator rounds nothing, given inputs with few bits
        self.needs_elements = False  # whether ONNX Runtime mishandles empty operands
        self.is_single_precision = False  # whether ONNX Runtime computes float64 operands in float32

    def flag(self):
        return self.randint(0, 1)

    def tensor(self, kinds="fiub", ranks=range(7), fits=lambda tensor: True):
        """Recent tensors are preferred, which makes graphs deep."""
        found = [x for x in self._generator.tensors if x.dtype.kind in kinds and x.rank in ranks and fits(x)]
        if not found:
            raise Unsuitable
        chosen = self.choice(found + found[-2:] * 3)
        self.operands[chosen.name] = chosen
        return chosen

    def partner(self, x):
        """Another tensor of the same type, or a constant that broadcasts with `x`."""
        if self.flag():
            return self.tensor(fits=lambda other: other.dtype == x.dtype)
        return self.weights([self.choice([size or 1, 1]) for size in x.shape[self.randint(0, x.rank) :]], x.dtype)

    def axis(self, x):
        return self.randint(-x.rank * (self.opset >= 11), x.rank - 1)

    def axes(self, rank):
        return [
            axis - rank * self.flag() * (self.opset >= 11) for axis in self.sample(range(rank), self.randint(1, rank))
        ]

    def constant(self, values, dtype="int64"):
        tensor = numpy_helper.from_array(np.asarray(values).astype(dtype), f"{self._prefix}c{len(self.constants)}")
        if self.randint(0, 4) == 0:
            return self.node("Constant", value=tensor)
        self.constants.append(tensor)
        return tensor.name

    def weights(self, shape, dtype):
        return self.constant(self._generator.values(shape, dtype), dtype)

    def indices(self, shape, limits):
        """From -limit to below limit. `limits` broadcasts against `shape`."""
        return self._generator.numbers.integers(-np.array(limits) * (self.opset >= 11), limits, shape)

    def node(self, op_type, *inputs, outputs=1, **attributes):
        """An input that is None is omitted, as is such an attribute."""
        names = [getattr(each, "name", each or "") for each in inputs]
        while names and not names[-1]:
            names.pop()
        results = [f"{self._prefix}{len(self.nodes)}{letter}" for letter in "abcd"[:outputs]]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0]

    def with_lists(self, op_type, x, since, lists, **attributes):
        """For operators whose lists of integers moved from attributes to inputs in opset `since`."""
        if self.opset < since:
            return self.node(op_type, x, **lists, **attributes)
        return self.node(op_type, x, *(each and self.constant(each) for each in lists.values()), **attributes)

    def since(self, opset, value):
        return value if self.opset >= opset else None


def recipe(weight=1, exact=False, needs_elements=False):
    def register(function):
        def apply(piece):
            piece.is_exact, piece.needs_elements = exact, needs_elements
            function(piece)

        RECIPES.extend([apply] * weight)
        return function

    return register


def least_size(x, axis):
    size = min(array.shape[axis] for array in x.arrays if array.size or array is x.arrays[0])
    if not size:
        raise Unsuitable
    return size


def has_features(x):
    """A fixed number of them, and no empty axis but the batch, since ONNX Runtime crashes on empty images."""
    return x.shape[1] and all(all(array.shape[1:]) for array in x.arrays)


@recipe(4)
def activation(g):
    name, x = g.choice([*ACTIVATIONS, "Erf", "Reciprocal"]), g.tensor("f")
    inner = {"Sqrt": "Abs", "Log": "Abs", "Acosh": "Cosh", "Asin": "Tanh", "Acos": "Tanh", "Atanh": "Softsign"}
    g.node(name, g.node(inner[name], x) if name in inner else x)


@recipe(3)
def activation_with_attributes(g):
    g.is_single_precision = True
    alpha, beta = g.choice([0.25, 0.5, 2.0]), g.choice([0.125, 1.0])
    choices = {
        "LeakyRelu": {"alpha": alpha}, "Elu": {"alpha": alpha}, "Celu": {"alpha": alpha},
        "Swish": {"alpha": alpha}, "Selu": {"gamma": alpha, "alpha": beta},
        "HardSigmoid": {"alpha": alpha, "beta": beta}, "ThresholdedRelu": {"alpha": alpha},
        "Shrink": {"lambd": alpha, "bias": beta}, "Gelu": {"approximate": g.choice(["none", "tanh"])},
    }  # fmt: skip
    name = g.choice(list(choices))
    g.node(name, g.tensor("f"), **choices[name])


@recipe(3, exact=True)
def exact_unary(g):
    g.node(g.choice(["Relu", "Neg", "Abs", "Sign", "Not", "IsNaN", "IsInf", "Identity", "Dropout", "Size"]), g.tensor())


@recipe(8, exact=True)
def binary(g):
    name, x = g.choice([*ELTWISE_MODES, "Add", "Mul", "PRelu"]), g.tensor()
    others = [g.partner(x) for _ in range(g.randint(0, 3) if name in ("Sum", "Max", "Min") else 1)]
    g.node(name, *g.sample([x, *others], len(others) + 1))


@recipe(3)
def division(g):
    x = g.tensor("fi")
    divisor = g.node("Add", g.node("Abs", g.partner(x)), g.constant(1, x.dtype))
    name = g.choice(["Div", "Div", "Mod", "Mean"])
    fmod = (int(x.dtype.kind == "f") or g.flag()) if name == "Mod" else None
    g.node(name, x, g.node("Neg", divisor) if g.flag() else divisor, fmod=fmod)


@recipe(2)
def power(g):
    x = g.tensor("fi")
    exponents = [0, 1, 2, 3] + [0.5, -1, 2.5] * (x.dtype.kind == "f")
    shape = [x.shape[-1] or 1] if x.rank and g.flag() else []
    values = np.reshape([g.choice(exponents) for _ in range(np.prod(shape, dtype=int))], shape)
    g.node("Pow", g.node("Abs", x) if g.flag() else x, g.constant(values, g.choice([x.dtype, "float32", "int64"])))


@recipe(2, exact=True)
def where(g):
    x = g.tensor("fi")
    g.node("Where", g.node("Less", x, g.partner(x)), g.partner(x), g.partner(x))


@recipe(exact=True)
def clip(g):
    x, bounds = g.tensor("fi"), [g.choice([None, -1.0, 1.0]), g.choice([None, 0.0, 2.0])]
    if g.opset < 11:
        g.node("Clip", x, min=bounds[0], max=bounds[1])
    else:
        g.node("Clip", x, *(None if each is None else g.constant(each, x.dtype) for each in bounds))


@recipe(3, exact=True)
def cast(g):
    if g.flag():
        to = g.choice(list(DTYPES))
        converted = g.node("Cast", g.tensor(), to=to)
        if to == TensorProto.BFLOAT16:  # which ONNX Runtime cannot return
            g.node("Cast", converted, to=TensorProto.FLOAT)
    else:
        g.node("CastLike", g.tensor(), g.tensor())


@recipe(5)
def reduction(g):
    name, x = g.choice(list(REDUCTIONS)), g.tensor(ranks=range(1, 7))
    g.needs_elements = name == "ReduceMean"  # the mean of nothing is not defined: 0 in ONNX Runtime, and NaN here
    axes, since = g.axes(x.rank) if g.randint(0, 3) else None, 13 if name == "ReduceSum" else 18
    if "Log" in name and x.dtype.kind != "f":
        raise Unsuitable
    g.with_lists(name, x, since, {"axes": axes}, keepdims=g.flag())


@recipe(2)
def arg_extreme(g):
    x = g.tensor("fiu", range(1, 7))
    g.needs_elements = True  # as for the reductions
    g.node(
        g.choice(["ArgMax", "ArgMin"]), x, axis=g.axis(x), keepdims=g.flag(), select_last_index=g.since(12, g.flag())
    )


@recipe(3)
def along_an_axis(g):
    name, x = g.choice(["Softmax", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization"]), g.tensor("f", range(1, 7))
    g.node(name, x, axis=g.axis(x), p=g.randint(1, 2) if name == "LpNormalization" else None)


@recipe(exact=True)
def cumulative_sum(g):
    x = g.tensor("fi", range(1, 7))
    g.node("CumSum", x, g.constant(g.axis(x)), exclusive=g.flag(), reverse=g.flag())


@recipe(2, exact=True)
def reshape(g):
    x = g.tensor(ranks=range(1, 7))
    if g.flag():
        g.node("Reshape", x, g.constant(g.choice([[-1], [0, -1], [0, 1, -1], [-1, 2], [0, 0, -1], [2, -1, 1]])))
    else:
        order = g.constant(g.sample(range(x.rank), x.rank))
        sizes = g.node("Concat", g.node("Gather", g.node("Shape", x), order), g.constant([1]), axis=0)
        g.node("Reshape", x, sizes, allowzero=g.since(14, 1))


@recipe(4, exact=True)
def view(g):
    x = g.tensor(ranks=range(1, 7))
    match g.randint(0, 4):
        case 0:
            g.node("Flatten", x, axis=g.choice([g.axis(x), x.rank]))
        case 1:
            g.with_lists("Unsqueeze", x, 13, {"axes": g.axes(x.rank + 1)[:1]})
        case 2:
            g.with_lists("Squeeze", x, 13, {"axes": [axis for axis, size in enumerate(x.shape) if size == 1] or None})
        case _:
            g.node("Transpose", x, perm=g.choice([None, g.sample(range(x.rank), x.rank)]))


@recipe(3, exact=True)
def slicing(g):
    x = g.tensor(ranks=range(1, 7))
    axes = g.axes(x.rank)
    starts, ends = ([g.choice([0, 1, 2, -1, -2, 100, -100]) for _ in axes] for _ in range(2))
    steps = {"steps": [g.choice([1, 1, 2, -1, -2]) for _ in axes]} if g.opset >= 10 else {}
    g.with_lists("Slice", x, 10, {"starts": starts, "ends": ends, "axes": axes, **steps})


@recipe(exact=True)
def split(g):
    x, count = g.tensor(ranks=range(1, 7)), g.randint(1, 3)
    axis = g.axis(x)
    if x.shape[axis] and g.flag():
        first = g.randint(0, x.shape[axis])
        g.with_lists("Split", x, 13, {"split": [first, x.shape[axis] - first]}, axis=axis, outputs=2)
    else:
        g.node("Split", x, axis=axis, outputs=count, num_outputs=g.since(18, count))


@recipe(3, exact=True)
def concatenate(g):
    x = g.tensor(ranks=range(1, 7))
    axis = g.axis(x)

    def fits(other):
        pairs = zip(x.arrays, other.arrays, strict=True)
        return other.dtype == x.dtype and all(
            np.array_equal(np.delete(a.shape, axis), np.delete(b.shape, axis)) for a, b in pairs
        )

    g.node("Concat", x, *(g.tensor(ranks=[x.rank], fits=fits) for _ in range(g.randint(0, 3))), axis=axis)


@recipe(2, exact=True)
def repeat(g):
    x = g.tensor()
    if g.flag():
        g.node("Tile", x, g.constant([g.randint(1, 2) for _ in range(x.rank)]))
    else:
        g.needs_elements = True  # ONNX Runtime does not expand a size of 1 to 0
        g.node("Expand", x, g.node("Shape", g.tensor()) if g.flag() else g.constant([2] + [1] * x.rank))


@recipe(2, exact=True)
def from_a_shape(g):
    x = g.tensor(ranks=range(1, 7))
    shape, dtype = g.node("Shape", x, start=g.since(15, g.randint(-1, 1))), g.choice(list(DTYPES))
    if g.flag():
        g.node("ConstantOfShape", shape, value=numpy_helper.from_array(np.array([3]).astype(DTYPES[dtype])))
    else:
        limit = g.node("Cast", g.node("Gather", shape, g.constant(0)), to=dtype)
        g.node(
            "Range",
            g.constant(g.choice([0, -2, 9]), DTYPES[dtype]),
            limit,
            g.constant(g.choice([1, 2, -3]), DTYPES[dtype]),
        )


@recipe(3, exact=True, needs_elements=True)
def pad(g):
    x, mode = (
        g.tensor(ranks=range(1, 7)),
        g.choice(["constant", "constant", "reflect", "edge", "wrap"][: 4 + (g.opset >= 19)]),
    )
    # ONNX Runtime reads out of bounds if it reflects further than the axis reaches, and crops only reliably by itself.
    limits = [min(least_size(x, axis) - 1, 2) if mode != "constant" else 2 for axis in range(x.rank)]
    pads = [
        g.choice([0, g.randint(-(mode == "constant" and least_size(x, n % x.rank) > 2), limit)])
        for n, limit in enumerate(limits * 2)
    ]
    if g.opset < 11:
        g.node("Pad", x, pads=pads, mode=mode, value=1.5)
    else:
        g.node("Pad", x, g.constant(pads), g.choice([None, g.weights([], x.dtype)]), mode=mode)


@recipe(exact=True)
def rearrange_blocks(g):
    x = g.tensor(ranks=[4])
    if g.flag():
        g.node("SpaceToDepth", x, blocksize=2)
    else:
        g.node(
            "DepthToSpace",
            g.node("Concat", x, x, x, x, axis=1),
            blocksize=2,
            mode=g.since(11, g.choice(["DCR", "CRD"])),
        )


@recipe(3, exact=True)
def gather(g):
    x = g.tensor(ranks=range(1, 7))
    axis, sizes = g.axis(x), [least_size(x, each) for each in range(x.rank)]
    match g.randint(0, 2):
        case 0:
            indices = g.indices(g.choice([[], [1], [3], [2, 9]]), sizes[axis])
            g.node("Gather", x, g.constant(indices, g.choice(["int32", "int64"])), axis=axis)
        case 1:
            g.node(
                "GatherElements",
                x,
                g.constant(g.indices([g.randint(1, size) for size in sizes], sizes[axis])),
                axis=axis,
            )
        case 2:
            batch = int(g.opset >= 12 and x.rank > 1 and bool(x.shape[0]) and g.flag())
            count = g.randint(1, x.rank - batch)
            indices = g.indices([*sizes[:batch], *g.choice([[], [3], [2, 2]]), count], sizes[batch : batch + count])
            g.node("GatherND", x, g.constant(indices), batch_dims=g.since(12, batch))


@recipe(2, exact=True, needs_elements=True)
def scatter(g):
    x = g.tensor("fi", range(1, 7))
    axis, sizes = g.axis(x), [least_size(x, each) for each in range(x.rank)]
    mode = g.since(18, g.choice(["none", "add", "mul", "max", "min"]))
    repeats = 1 if mode in (None, "none") else 3  # which of two writes to one place wins is not defined
    if g.flag():
        shape = [repeats if each == axis % x.rank else g.randint(1, size) for each, size in enumerate(sizes)]
        indices, name = g.constant(g.indices(shape, sizes[axis])), "ScatterElements" if g.opset >= 11 else "Scatter"
        g.node(name, x, indices, g.weights(shape, x.dtype), axis=axis, reduction=mode)
    else:
        count = g.randint(1, x.rank)
        indices = g.constant(g.indices([repeats, count], sizes[:count]))
        g.node("ScatterND", x, indices, g.node("Neg", g.node("GatherND", x, indices)), reduction=mode)


@recipe(2, exact=True)
def masks(g):
    match g.randint(0, 2):
        case 0:
            g.node("Trilu", g.tensor(ranks=range(2, 7)), g.choice([None, g.constant(g.randint(-2, 2))]), upper=g.flag())
        case 1:
            g.node("EyeLike", g.tensor(ranks=[2]), k=g.randint(-2, 2), dtype=g.choice([None, *DTYPES]))
        case 2:
            x, values = g.tensor("i"), g.weights([2], g.choice(["float32", "int64"]))
            g.needs_elements = True  # ONNX Runtime divides by the size
            g.node(
                "OneHot", x if g.opset >= 11 else g.node("Abs", x), g.constant(5), values, axis=g.randint(-1, x.rank)
            )


@recipe(4)
def product(g):
    x, columns = g.tensor("f", range(1, 7)), g.choice([1, 3, 20])
    if x.rank == 2 and x.shape[1] and g.flag():
        transposed = g.flag()
        weights = g.weights([x.shape[1], columns][:: -1 if transposed else 1], x.dtype)
        bias = g.choice([None, g.weights(g.choice([[], [columns], [1, columns]]), x.dtype)])
        g.node("Gemm", x, weights, bias, transB=transposed, alpha=g.choice([1.0, 0.5]), beta=g.choice([0.0, 1.0, 2.0]))
    elif x.shape[-1] and g.flag():
        g.node("MatMul", x, g.weights([x.shape[-1], columns][: g.randint(1, 2)], x.dtype))
    else:
        g.node("MatMul", x, g.node("Transpose", x, perm=[*range(x.rank - 2), *range(x.rank)[:-3:-1]]))


@recipe(2, needs_elements=True)
def einsum(g):
    x = g.tensor("f", range(1, 7))
    operands = [x, *(g.tensor("f", range(1, x.rank + 1), lambda y: y.dtype == x.dtype) for _ in range(g.randint(0, 2)))]
    terms = ["abcdef"[x.rank - each.rank : x.rank] for each in operands]
    terms[-1] = terms[-1].replace(g.choice(terms[-1]), g.choice("aZ"))
    labels = sorted(set("".join(terms)))
    result = g.choice(["", "->" + "".join(g.sample(labels, g.randint(0, len(labels))))])
    g.node("Einsum", *operands, equation=",".join(terms) + result)


def window(g, rank, dilates):
    size, strides = ([g.randint(1, 3) for _ in range(rank)] for _ in range(2))
    if g.randint(0, 2) == 0:
        # ONNX Runtime lets the padding go negative if the stride exceeds the window.
        auto_pad = g.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])
        return {"kernel_shape": size, "strides": list(map(min, strides, size)), "auto_pad": auto_pad}
    dilations = [g.randint(1, 2) for _ in size] if dilates else None
    return {
        "kernel_shape": size,
        "strides": strides,
        "dilations": dilations,
        "pads": [g.randint(0, n - 1) for n in size * 2],
    }


@recipe(5)
def convolution(g):
    x = g.tensor("f", [3, 4], has_features)
    features, attributes = x.shape[1], window(g, x.rank - 2, dilates=True)
    group = g.choice([each for each in (1, 1, 2, features) if features % each == 0])
    outputs = g.choice([1, 2, 5])
    bias = g.choice([None, g.weights([group * outputs], x.dtype)])
    if g.randint(0, 2):
        weights = g.weights([group * outputs, features // group, *attributes["kernel_shape"]], x.dtype)
        g.node("Conv", x, weights, bias, group=group, **attributes)
    else:
        weights = g.weights([features, outputs, *attributes["kernel_shape"]], x.dtype)
        extra = [g.randint(0, stride - 1) for stride in attributes["strides"]] if "pads" in attributes else None
        g.node("ConvTranspose", x, weights, bias, group=group, output_padding=extra, **attributes)


@recipe(4)
def pooling(g):
    x, name = g.tensor("fiu", [3, 4]), g.choice(["MaxPool", "AveragePool"])
    attributes = window(g, x.rank - 2, dilates=False)
    # ONNX Runtime applies ceil_mode under auto_pad, and rounds a negative output size towards zero.
    ceil_mode = g.since(10, g.flag()) if "pads" in attributes else None
    if any(
        least_size(x, axis) < size - bool(ceil_mode) * (stride - 1)
        for axis, (size, stride) in enumerate(zip(attributes["kernel_shape"], attributes["strides"], strict=True), 2)
    ):
        raise Unsuitable
    g.node(name, x, ceil_mode=ceil_mode, count_include_pad=g.flag() if name == "AveragePool" else None, **attributes)


def quantisation(g, dtype, count=None):
    """A scale and a zero point: one of each, or `count`. Scales are powers of 2, so that all arithmetic is exact."""
    scales = [g.choice([0.125, 0.25, 0.5]) for _ in range(count or 1)]
    middle = 128 if np.dtype(dtype).kind == "u" else 0
    zero_point = g.choice([middle, middle, middle - 128, middle + 5])
    zero_points = [zero_point + g.flag() * (zero_point == middle + 5) for _ in scales]
    return g.constant(scales if count else scales[0], "float32"), g.constant(
        zero_points if count else zero_point, dtype
    )


def eight_bit_weights(g, shape, axis):
    """Weights, their scale and their zero point. ONNX Runtime's sums can saturate unless signed weights are small."""
    dtype = g.choice(["int8", "int8", "uint8"])
    weights = g.constant(g.indices(shape, 12) + 128 * (dtype == "uint8"), dtype)
    return weights, *quantisation(g, dtype, g.choice([None, shape[axis]]))


def eight_bit(g, ranks=range(7), fits=lambda x: True):
    """A tensor, its name in 8 bits, and its scale and zero point."""
    x = g.tensor("fiu", ranks, lambda x: x.dtype in ("float32", "uint8", "int8") and fits(x))
    if x.dtype != "float32":
        return x, x.name, *quantisation(g, x.dtype)
    parameters = quantisation(g, g.choice(["uint8", "int8"]))
    return x, g.node("QuantizeLinear", x, *parameters), *parameters


def requantised(g, y):
    parameters = quantisation(g, g.choice(["uint8", "int8"]))
    quantised = g.node("QuantizeLinear", g.node("Relu", y) if g.flag() else y, *parameters)
    if g.flag():
        g.node("DequantizeLinear", quantised, *parameters)


@recipe(3, exact=True, needs_elements=True)
def quantised_elements(g):
    x, *operand = eight_bit(g)
    y = g.node("DequantizeLinear", *operand)
    match g.randint(0, 4):
        case 0:
            y = g.node("Transpose", y)
        case 1:
            y = g.node("Add", y, g.node("DequantizeLinear", operand[0], g.constant(2, "float32"), operand[2]))
        case 2:
            y = g.node("Concat", y, g.node("Neg", y), axis=g.axis(x) if x.rank else 0)
        case 3:
            y = g.node("MaxPool", y, kernel_shape=[2] * max(x.rank - 2, 1), auto_pad="SAME_UPPER")
    requantised(g, y)


@recipe(3, exact=True, needs_elements=True)
def quantised_layer(g):
    """A convolution or a product in each of its forms."""
    if is_convolution := g.flag():
        x, *data = eight_bit(g, [3, 4], has_features)
        group = g.choice([each for each in (1, 1, 2, x.shape[1]) if x.shape[1] % each == 0])
        attributes = window(g, x.rank - 2, dilates=True) | {"group": group}
        shape = [group * g.choice([1, 2, 5]), x.shape[1] // group, *attributes["kernel_shape"]]
    else:
        x, *data = eight_bit(g, range(1, 5), lambda x: x.shape[-1])
        attributes, shape = {}, [x.shape[-1], g.choice([1, 5, 18])]
    name, axis = ("Conv", 0) if is_convolution else ("MatMul", 1)
    weights = eight_bit_weights(g, shape, axis)
    match g.randint(0, 2):
        case 0:
            g.node(f"{name}Integer", data[0], weights[0], data[2], weights[2], **attributes)
        case 1:
            bias = g.choice([None, g.weights(shape[:1], "int32")]) if is_convolution else None
            g.node(f"QLinear{name}", *data, *weights, g.constant(4, "float32"), data[2], bias, **attributes)
        case 2:
            factors = g.node("DequantizeLinear", *data), g.node("DequantizeLinear", *weights, axis=g.since(13, axis))
            requantised(g, g.node(name, *factors, **attributes))


@recipe(needs_elements=True)
def dynamic_quantisation(g):
    g.node("DynamicQuantizeLinear", g.tensor("f"), outputs=3)


@recipe(needs_elements=True)
def global_pooling(g):
    g.node(g.choice(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]), g.tensor("f", range(3, 6)))


@recipe(4)
def normalisation(g):
    g.is_single_precision = True
    x = g.tensor("f", range(2, 6), has_features)
    gamma, beta = (g.weights([x.shape[1]], x.dtype) for _ in range(2))
    match g.randint(0, 4):
        case 0 | 1:
            variance = g.constant(np.linspace(0.5, 2, x.shape[1]), x.dtype)
            g.node("BatchNormalization", x, gamma, beta, beta, variance, epsilon=0.125)
        case 2:
            g.node("InstanceNormalization", x, gamma, beta, epsilon=0.125)
        case 3:
            g.node("GroupNormalization", x, gamma, beta, num_groups=g.choice([1, 2, x.shape[1]]), epsilon=0.125)
        case 4:
            g.node("LRN", x, size=g.choice([1, 3, 5]), alpha=0.5, beta=0.75, bias=2.0)


@recipe(2)
def layer_normalisation(g):
    g.is_single_precision = True
    x = g.tensor("f", range(1, 7))
    axis = g.axis(x)
    gamma, beta = (g.weights([size or 1 for size in x.shape[axis:]], x.dtype) for _ in range(2))
    if g.flag():
        g.node("RMSNormalization", x, gamma, axis=axis, epsilon=0.125)
    else:
        g.node(
            "LayerNormalization",
            x,
            gamma,
            g.choice([None, beta]),
            axis=axis,
            epsilon=0.125,
            outputs=g.choice([1, 1, 3]),
        )


@recipe(needs_elements=True)
def loss(g):
    scores = g.tensor("f", range(2, 5), has_features)
    labels = g.node("ArgMin", scores, axis=1, keepdims=0)
    weights = g.choice([None, g.constant(np.linspace(0.5, 2, scores.shape[1]), scores.dtype)])
    name = g.choice(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
    g.node(name, scores, labels, weights, reduction=g.choice(["none", "sum", "mean"]), ignore_index=g.choice([None, 1]))


@recipe(needs_elements=True)
def centre(g):
    x = g.tensor(ranks=range(1, 7))
    axes = g.axes(x.rank)
    if g.flag():
        g.node("CenterCropPad", x, g.constant([g.randint(1, 7) for _ in axes]), axes=axes)
    else:
        g.node("MeanVarianceNormalization", x, axes=axes)


@recipe(2, needs_elements=True)
def attention(g):
    q = g.tensor("f", [4])
    if g.flag():
        g.node("Attention", q, q, g.node("Neg", q), is_causal=g.flag(), scale=g.choice([None, 0.5]))
    elif q.shape[3] and q.shape[3] % 2 == 0:
        count = g.choice([2, q.shape[3]])
        cos, sin = (g.weights([40, count // 2], q.dtype) for _ in range(2))
        batch_and_length = g.node("Gather", g.node("Shape", q), g.constant([0, 2]))
        ones = g.node("Expand", g.constant(1), batch_and_length)
        positions = g.node("CumSum", ones, g.constant(1))
        g.node(
            "RotaryEmbedding",
            q,
            cos,
            sin,
            positions,
            interleaved=g.flag(),
            rotary_embedding_dim=count,
            num_heads=q.shape[1],
        )
    else:
        raise Unsuitable


@recipe(2, needs_elements=True)
def decoder_layers(g):
    g.is_single_precision, runtime = True, {"domain": "com.microsoft"}
    x = g.tensor("f", [3], lambda x: x.shape[2])
    width, other = x.shape[2], g.node("Neg", x)
    gamma, heads = g.weights([width], x.dtype), g.choice([1, 2])
    match g.randint(0, 4):
        case 0:
            g.node("SimplifiedLayerNormalization", x, gamma, epsilon=0.125)
        case 1:
            name = g.choice(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
            g.node(name, x, g.node("Relu", other), gamma, g.choice([None, gamma]), epsilon=0.125, **runtime)
        case 2:
            g.node("MultiHeadAttention", x, x, other, num_heads=heads, unidirectional=g.flag(), **runtime)
        case 3:
            # ONNX Runtime needs heads whose width is a multiple of 8.
            packed = g.node("MatMul", x, g.constant(np.eye(width, 8 * (2 * heads + 2)) + 0.125, x.dtype))
            shape = g.node("Shape", x)
            total = g.node("Cast", g.node("Gather", shape, g.constant(1)), to=TensorProto.INT32)
            last = g.node(
                "Expand", g.node("Sub", total, g.constant(1, "int32")), g.node("Gather", shape, g.constant([0]))
            )
            options = {"num_heads": 2 * heads, "kv_num_heads": 1, "local_window_size": g.choice([-1, 2])}
            g.node("GroupQueryAttention", packed, *[None] * 4, last, total, outputs=3, **options, **runtime)
        case 4:
            starts = g.node(
                "Expand", g.constant(g.randint(0, 1)), g.node("Gather", g.node("Shape", x), g.constant([0]))
            )
            cache = g.node("Concat", x, x, axis=1)
            g.node("TensorScatter", cache, other, starts, axis=1, mode=g.choice(["linear", "circular"]))


@recipe(4)
def resize(g):
    x, mode = g.tensor("f", [2, 4]), g.choice(["nearest", "nearest", "linear", "cubic"][: 3 + (g.opset >= 11)])
    scales = [1] * (x.rank - 2) + [
        g.choice([1, 2, 2, 3, 1.5, 1.2] + [0.5, 1 / 3, 0.6] * (g.opset >= 10)) for _ in range(2)
    ]
    if g.opset < 9:
        g.node("Upsample", x, mode=mode, scales=list(map(float, scales)))
        return
    if g.opset < 11:
        g.node("Resize" if g.opset == 10 else "Upsample", x, g.constant(scales, "float32"), mode=mode)
        return
    transform, empty = g.choice(typing.get_args(Transform)), g.constant([], "float32")
    attributes = {"coordinate_transformation_mode": transform, "nearest_mode": g.choice(typing.get_args(Rounding))}
    is_crop = transform == "tf_crop_and_resize"
    roi = g.constant([0] * (x.rank - 2) + [0.1, 0.2] + [1] * (x.rank - 2) + [0.9, 1.2], "float32") if is_crop else empty
    if is_crop or g.flag():
        # ONNX Runtime ignores the crop of an axis that keeps its size.
        sizes = [g.choice([11, 13] if is_crop else range(1, 12)) for _ in range(2)]
        if is_crop and any(array.shape[axis - 2] == sizes[axis] for array in x.arrays for axis in (0, 1)):
            raise Unsuitable
        leading = g.node("Gather", g.node("Shape", x), g.constant(range(x.rank - 2)))
        g.node("Resize", x, roi, empty, g.node("Concat", leading, g.constant(sizes), axis=0), mode=mode, **attributes)
    else:
        g.node("Resize", x, roi, g.constant(scales, "float32"), mode=mode, **attributes)

"""Random ONNX graphs with free sizes, and what ONNX Runtime computes for them at several shapes.

A graph grows by one recipe at a time. ONNX Runtime runs each new piece at once, which both rejects invalid ones and
gives the expected values. It also runs the piece on two copies of its inputs that carry rounding noise of opposite
signs. Their spread is the tolerance, and a piece that amplifies noise (a floor near an integer, say) is rejected.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from tests.fuzz.onnx_recipes import RECIPES, Piece, Unsuitable

OPSETS = (7, 9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24)
TYPES = ("float32",) * 7 + ("uint8", "int8", "int16", "float16", "float64", "int32", "int64", "int64", "bool")
ROUNDING_NOISE = {"float16": 2e-3, "float32": 2e-6, "float64": 1e-12}  # of one operator, relative
MAX_NOISE = 0.02  # accumulated, relative to the largest element
NOISE_MARGIN = 4
MAX_ELEMENTS = 20_000
MAX_MAGNITUDE = {"float16": 1e3, "int32": 2**30, "int64": 2**50}  # so that nothing overflows
REJECTIONS = tuple(
    getattr(runtime_errors, name)
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
)
onnxruntime.set_default_logger_severity(4)


class Sample(NamedTuple):
    """A tensor at one shape."""

    expected: np.ndarray
    noisy: tuple[np.ndarray, np.ndarray]

    @property
    def spread(self):
        return max(np.abs(each.astype("float64") - self.expected).max(initial=0) for each in self.noisy)

    @property
    def tolerance(self):
        return NOISE_MARGIN * self.spread if self.expected.dtype.kind == "f" else 0


@dataclass
class Tensor:
    name: str
    samples: dict[int, Sample]  # by the number of the run

    @property
    def arrays(self):
        return [sample.expected for sample in self.samples.values()]

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shape(self):
        """With None for each size that differs between the runs."""
        return [
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in self.arrays), strict=True)
        ]

    @property
    def rank(self):
        return self.arrays[0].ndim

    def info(self, shape=None):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


class Run(NamedTuple):
    inputs: dict[str, np.ndarray]
    outputs: dict[str, Sample]


class Case(NamedTuple):
    model: onnx.ModelProto
    runs: list[Run]

    def __str__(self):
        return onnx.printer.to_text(self.model)


def _magnitude(array):
    return np.abs(array.astype("float64")).max(initial=0)


class _Generator:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice(OPSETS)
        self.nodes, self.constants, self.functions, self.read = [], [], [], set()
        shape = [self.random.choice([name, name, name, 1, 2, 4, 6]) for name in "nchw"]
        shape[1] = self.random.choice([1, 2, 3, 4, 8, 18])
        shape = shape[: self.random.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4])]
        free = [size for size in shape if isinstance(size, str)] or ["n"]
        usual, other = ({name: self.random.randint(2, 9) for name in free} for _ in range(2))
        unit, empty = usual | {free[0]: 1, self.random.choice(free): 1}, other | {self.random.choice(free): 0}
        self.runs = dict(enumerate([usual, other, unit, empty]))
        self.keeps_all_runs = self.random.random() < 0.5  # otherwise a run that ONNX Runtime refuses is dropped
        dtype = self.random.choice(TYPES)
        other = [self.random.choice([size, size, 1]) for size in shape[self.random.randint(0, 1) :]]
        self.declared = {"x": shape, "z": other}
        self.inputs = [self._input("x", dtype), self._input("z", self.random.choice([dtype, dtype, *TYPES[-4:]]))]
        self.tensors = list(self.inputs)

    def _input(self, name, dtype):
        is_large, samples = dtype == "int64" and self.random.random() < 0.3, {}
        for run, sizes in self.runs.items():
            array = self.values([sizes.get(size, size) for size in self.declared[name]], dtype)
            array = np.asarray(array * (2**24 + 1)) if is_large else array  # which float32 cannot hold
            samples[run] = Sample(array, (array, array))
        return Tensor(name, samples)

    def values(self, shape, dtype):
        """Floats are multiples of 1/8, so sums and products of a few are exact and ties are common."""
        whole = self.numbers.integers(-12, 13, shape)
        return np.asarray(whole > 0 if dtype == "bool" else whole / 8 if np.dtype(dtype).kind == "f" else whole, dtype)

    def model(self, nodes, inputs, outputs, constants, functions=()):
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(name, 1) for name in ("own", "com.microsoft")),
        ]
        graph = helper.make_graph(nodes, "fuzzed", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)

    def _with_noise(self, expected, noisy, scale, piece):
        if expected.dtype.kind != "f" or (
            piece.is_exact and not (expected.astype("float64") * 64 % 1).any() and scale < 30
        ):
            return Sample(expected, tuple(noisy))
        relative = max(ROUNDING_NOISE[expected.dtype.name], ROUNDING_NOISE["float32"] * piece.is_single_precision)
        size = relative * (np.abs(expected) + max(scale, _magnitude(expected)))
        signs = self.numbers.choice([-1, 1], expected.shape)
        # New noise goes the way of the old, so that the two never cancel.
        directions = [
            np.where(x == expected, side * signs, np.sign(x - expected)) for x, side in zip(noisy, (1, -1), strict=True)
        ]
        return Sample(
            expected, tuple(np.asarray(x + way * size, x.dtype) for x, way in zip(noisy, directions, strict=True))
        )

    def _samples(self, session, piece, run):
        """The piece's outputs in one run, or None if ONNX Runtime refuses it or its result is ill-conditioned."""
        samples = {name: tensor.samples[run] for name, tensor in piece.operands.items()}
        if piece.needs_elements and not all(sample.expected.size for sample in samples.values()):
            return None
        try:
            expected = session.run(None, {name: sample.expected for name, sample in samples.items()})
            noisy = [session.run(None, {name: each.noisy[side] for name, each in samples.items()}) for side in (0, 1)]
        except REJECTIONS:
            return None
        scale = max(
            [_magnitude(each.expected) for each in samples.values() if each.expected.dtype.kind == "f"], default=0
        )
        results = []
        for y, *others in zip(expected, *noisy, strict=True):
            if y.size > MAX_ELEMENTS or y.ndim > 6 or any(each.shape != y.shape for each in others):
                return None
            if not _magnitude(y) <= MAX_MAGNITUDE.get(y.dtype.name, 1e9):
                return None
            results.append(self._with_noise(y, others, scale, piece))
            if not results[-1].spread <= (MAX_NOISE * _magnitude(y) if y.dtype.kind == "f" else 0):
                return None
        return results

    def try_to_grow(self):
        piece, options = Piece(self, f"t{len(self.tensors)}_"), onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        try:
            self.random.choice(RECIPES)(piece)
            names = list(piece.nodes[-1].output)
            inputs, outputs = (
                [each.info() for each in piece.operands.values()],
                map(helper.make_empty_tensor_value_info, names),
            )
            model = self.model(piece.nodes, inputs, list(outputs), piece.constants)
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        except (Unsuitable, *REJECTIONS):
            return False
        results = {run: found for run in self.runs if (found := self._samples(session, piece, run))}
        is_ragged = len({tuple(sample.expected.ndim for sample in found) for found in results.values()}) > 1
        if len(results) < 2 or is_ragged or (len(results) < len(self.runs) and self.keeps_all_runs):
            return False
        self.runs = {run: self.runs[run] for run in results}
        for tensor in self.tensors:
            tensor.samples = {run: tensor.samples[run] for run in results}
        self.tensors += [
            Tensor(name, {run: found[n] for run, found in results.items()}) for n, name in enumerate(names)
        ]
        self.read |= piece.operands.keys()
        self.constants += piece.constants
        self.nodes += piece.nodes[:-1] + self.random.choice([self._plain] * 8 + [self._in_function, self._in_branch])(
            piece.nodes[-1]
        )
        return True

    def _plain(self, node):
        return [node]

    def _in_function(self, node):
        """The node as the body of a function, which takes all of its attributes by reference."""
        formal = [name and f"in{number}" for number, name in enumerate(node.input)]
        inner = helper.make_node(node.op_type, formal, node.output, domain=node.domain)
        inner.attribute.extend(
            onnx.AttributeProto(name=a.name, type=a.type, ref_attr_name=a.name) for a in node.attribute
        )
        name, opsets = (
            f"F{len(self.functions)}",
            [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)],
        )
        attributes = [each.name for each in node.attribute]
        self.functions.append(
            helper.make_function("own", name, list(filter(None, formal)), node.output, [inner], opsets, attributes)
        )
        call = helper.make_node(name, list(filter(None, node.input)), node.output, domain="own")
        call.attribute.extend(node.attribute)
        return [call]

    def _in_branch(self, node):
        """The node in both branches of an If on whether x is empty."""
        branch = helper.make_graph([node], "branch", [], list(map(helper.make_empty_tensor_value_info, node.output)))
        size, condition = f"{node.output[0]}_size", f"{node.output[0]}_condition"
        return [
            helper.make_node("Size", ["x"], [size]),
            helper.make_node("Cast", [size], [condition], to=onnx.TensorProto.BOOL),
            helper.make_node("If", [condition], node.output, then_branch=branch, else_branch=branch),
        ]

    def case(self):
        wanted = [each for each in self.tensors[2:] if each.name not in self.read or self.random.random() < 0.15]
        states_shapes = self.random.random() < 0.8
        inputs = [each.info(self.declared[each.name] if states_shapes else None) for each in self.inputs]
        model = self.model(self.nodes, inputs, [each.info() for each in wanted], self.constants, self.functions)
        return Case(
            model,
            [
                Run({x.name: x.samples[run].expected for x in self.inputs}, {y.name: y.samples[run] for y in wanted})
                for run in self.runs
            ],
        )


def random_case(seed):
    generator = _Generator(seed)
    with np.errstate(all="ignore"):
        for _ in range(generator.random.randint(3, 10)):
            while not generator.try_to_grow():
                pass
    return generator.case()

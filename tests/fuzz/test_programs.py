"""Random programs: plain against compiled against frozen against PyTorch in float64, values and gradients.

DPPRIMS_FUZZ_CASES sets the number of programs that each test runs, and DPPRIMS_FUZZ_SEED the first seed.
A failure prints the program.
"""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import dpprims as dp
from dpprims.core.primitive import PRIMITIVES
from dpprims.graph.cache import GraphCache
from dpprims.graph.planning import checks_first, plan_steps
from dpprims.graph.temporaries import Temporaries
from dpprims.graph.tracer import Tracer
from dpprims.runtime.streams import stream_on
from dpprims.training import backward
from tests.fuzz import reference
from tests.fuzz.operations import OPERATIONS, generate
from tests.fuzz.programs import FLOATS
from tests.support import QUANTISED_PRIMITIVES, device

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
# The reference's relative errors. A kernel rounds many times, but float16 only when it stores a result.
NOISE = {dtype: units * float(np.finfo(dtype).eps) for dtype, units in zip(FLOATS, (2, 16, 16), strict=True)}
MARGIN = 8  # on the largest movement that those errors caused, since a few samples underestimate it
SMALL = 0.01  # beside the inputs, which are about 1; PyTorch itself is not accurate relative to smaller results
# Whether these give NaN or infinity depends on the algorithm: on whether padding or a masked key is multiplied, say.
UNSPECIFIED = ("convolution", "attention", "norm", "upsample", "_grad")


def seeds(default):
    if "DPPRIMS_FUZZ_CASES" not in os.environ and "DPPRIMS_FUZZ_SEED" not in os.environ:
        return default
    first = int(os.environ.get("DPPRIMS_FUZZ_SEED", 0))
    return range(first, first + int(os.environ.get("DPPRIMS_FUZZ_CASES", len(default))))


@contextlib.contextmanager
def reporting(program, stage=""):
    try:
        yield
    except Exception as error:
        error.add_note(f"{stage}\n{program}")
        raise


def parameters_of(program):
    return [
        name for name, leaf in program.leaves.items() if leaf.host.dtype.kind == "f" and name not in program.written
    ]


def loss_terms(program):
    """The position of each floating output, and the weights with which the loss sums its elements."""
    dtype, generator = "float64" if "float64" in program.dtypes else "float32", np.random.default_rng(program.seed)
    floats = [(number, each) for number, each in enumerate(program.outputs) if each.dtype in FLOATS]
    return {number: np.asarray(generator.standard_normal(each.shape), dtype) for number, each in floats}


def loss_function(program):
    """loss(parameters, the other inputs), both by name."""
    function, terms = program.function(), {number: device(host) for number, host in loss_terms(program).items()}

    def loss(parameters, others):
        outputs = function(**parameters, **others)
        return sum(dp.eltwise("mul", outputs[number], weights).sum() for number, weights in terms.items())

    return loss


def split_arrays(program, names):
    """New arrays for the inputs: those in `names`, and the others."""
    arrays = program.arrays()
    return {name: arrays.pop(name) for name in names}, arrays


def arguments_of(program):
    return [name for name, leaf in program.leaves.items() if not leaf.captured]


class Expected(NamedTuple):
    value: np.ndarray
    tolerance: np.ndarray  # infinite where rounding decides whether the element is finite


class Oracle:
    """PyTorch's outputs, written inputs and gradients for a program, each by name and with its tolerance."""

    def __init__(self, program):
        self._program = program
        self.precision = next((each for each in FLOATS if each in program.dtypes), "float32")
        self.same_aliasing = program.written.isdisjoint(program.maybe_copied)
        self.all_finite = True
        size = NOISE[self.precision]
        errors = [reference.noise(sign * size, seed) for seed in range(3) for sign in (1, -1)]
        exact, *inexact = map(self._run, [lambda x: x, reference.rounding(self.precision), *errors])
        self.expected = {name: self._bounded(value, [run[name] for run in inexact]) for name, value in exact.items()}

    def _run(self, error):
        program, library = self._program, reference.Library(error)
        leaves = {name: reference.tensor(leaf.host) for name, leaf in program.leaves.items()}
        parameters = {name: leaves[name].requires_grad_() for name in parameters_of(program)}
        outputs = program.function(library.namespace)(**leaves)
        results = named_results(program, outputs, leaves)
        terms = [(outputs[number] * reference.tensor(host)).sum() for number, host in loss_terms(program).items()]
        if any(each.requires_grad for each in terms):
            sum(terms).backward()
        results |= {f"d{name}": torch.zeros_like(x) if x.grad is None else x.grad for name, x in parameters.items()}
        self.all_finite &= library.all_finite and all(each.isfinite().all() for each in results.values())
        return {name: each.detach().numpy() for name, each in results.items()}

    def _bounded(self, exact, inexact):
        if exact.dtype.kind != "f":
            return Expected(exact, np.where(np.all([each == exact for each in inexact], axis=0), 0, np.inf))
        finite = np.where(np.isfinite(exact), np.abs(exact), 0)
        floor = NOISE[self.precision] * (finite + finite.mean() + SMALL) + float(np.finfo(self.precision).tiny)
        return Expected(exact, floor + MARGIN * np.max([distance(each, exact) for each in inexact], axis=0))

    def check(self, results, baseline=None):
        """Against `baseline` if it is given, and otherwise against PyTorch."""
        for name, array in results.items():
            got, (wanted, tolerance) = array.asnumpy(), self.expected[name]
            if baseline:
                assert array.dtype == baseline[name].dtype, name
                wanted, exact = baseline[name].asnumpy(), wanted
                if got.dtype.kind == "f":  # where PyTorch has no comparable value, half of the digits must agree
                    unrelated = distance(wanted, exact) > tolerance
                    half = NOISE[self.precision] ** 0.5 * (1 + np.nan_to_num(np.abs(wanted), posinf=0))
                    tolerance = 2 * tolerance + np.where(unrelated, half, 0)
            assert got.shape == wanted.shape, name
            wrong = distance(got, wanted) > tolerance
            assert not wrong.any(), (
                f"{name} at {np.argwhere(wrong)[0]} and {wrong.sum() - 1} more: "
                f"got {got[wrong][0]}, expected {wanted[wrong][0]} ± {np.asarray(tolerance)[wrong][0]}"
            )


def distance(first, second):
    """0 between two NaN or equal infinities, and infinite between those and anything else."""
    same = (first == second) | ((first != first) & (second != second))
    difference = np.abs(first.astype("float64") - second) if first.dtype.kind == "f" else 1
    return np.where(same, 0, np.nan_to_num(difference, nan=np.inf, posinf=np.inf))


def named_results(program, outputs, inputs):
    written = {name: inputs[name] for name in program.leaves if name in program.written}
    return {each.name: output for each, output in zip(program.outputs, outputs, strict=True)} | written


def values(program, wrap):
    function, (arguments, captured) = program.function(), split_arrays(program, arguments_of(program))
    wrapped = wrap(lambda arguments: function(**arguments, **captured))
    outputs = wrapped(arguments)
    if program.written.isdisjoint(captured):  # a second call must not change the first one's results, nor differ
        again = wrapped(split_arrays(program, arguments)[0])
        for first, second in zip(outputs, again, strict=True):
            np.testing.assert_array_equal(second.asnumpy(), first.asnumpy())
    return named_results(program, outputs, arguments | captured)


def gradients(program, wrap):
    _, found = wrap(dp.value_and_grad(loss_function(program)))(*split_arrays(program, parameters_of(program)))
    return {f"d{name}": each for name, each in found.items()}


def check_values(program, oracle):
    with reporting(program, "plain calls"):
        plain = values(program, lambda function: function)
        if oracle.same_aliasing and (oracle.all_finite or not any(each in program.source for each in UNSPECIFIED)):
            oracle.check(plain)
    for freeze in (False, True):
        with reporting(program, f"compile(freeze={freeze})"):
            oracle.check(values(program, lambda function: dp.compile(function, freeze=freeze)), plain)  # noqa: B023


def check_gradients(program, oracle):
    with reporting(program, "value_and_grad without rewrites"), mock.patch.object(backward, "PATTERNS", ()):
        unrewritten = gradients(program, lambda function: function)
        if oracle.same_aliasing and oracle.all_finite:  # PyTorch's rules place NaN and infinity differently
            oracle.check(unrewritten)
    for stage, wrap in (("value_and_grad", lambda function: function), ("compile(value_and_grad)", dp.compile)):
        with reporting(program, stage):
            oracle.check(gradients(program, wrap), unrewritten)
    # A training step draws another mask for each dropout after the first.
    if any(each.asnumpy().any() for each in unrewritten.values()) and program.source.count("dp.dropout(") < 2:
        with reporting(program, "train_step"):
            check_training_step(program, oracle, unrewritten)


def check_training_step(program, oracle, expected_gradients):
    parameters, others = split_arrays(program, parameters_of(program))
    dp.train_step(loss_function(program), parameters, dp.SGD(1.0))(others)
    for name, parameter in parameters.items():
        before, gradient = program.leaves[name].host, expected_gradients[f"d{name}"].asnumpy()
        wanted, (exact, tolerance) = (before - gradient).astype(before.dtype), oracle.expected[f"d{name}"]
        comparable = distance(gradient, exact) <= tolerance
        rounding = NOISE[before.dtype.name] * np.nan_to_num(np.abs(before) + np.abs(wanted))
        assert not (comparable & (distance(parameter.asnumpy(), wanted) > 2 * tolerance + rounding)).any(), name


def is_differentiable(program):
    return parameters_of(program) and loss_terms(program)


def check_program(seed):
    program = generate(seed)
    with reporting(program, "PyTorch"):
        oracle = Oracle(program)
    check_values(program, oracle)
    if is_differentiable(program):
        check_gradients(program, oracle)


def plan(function, arguments, freeze):
    """All that `compile` does before it builds kernels. Checks that no step reads a temporary before its write."""
    tracer = Tracer("fuzz")
    with tracer.active():
        outputs = function({name: tracer.argument(array) for name, array in arguments.items()})
        tracer.graph.outputs = list(map(tracer.value_of, outputs))
    wanted = [(each.shape, each.tensor.dtype) for each in tracer.graph.outputs]
    # Deciding on a fold reads the constants, which takes kernels.
    with mock.patch("dpprims.graph.passes.weights._keeps_results", return_value=True):
        if freeze:
            for value in tracer.captured.values():
                value.constant = not value.volatile
        lowered = GraphCache(freeze=False, optimises=True).lowered(tracer)
    assert [(each.shape, each.dtype) for each in lowered.outputs] == wanted
    gate = checks_first(lowered)
    Temporaries(lowered, plan_steps(lowered, stream_on(None).device, {}), gate)
    defined = set(lowered.leaves) | {each.slot for each in lowered.slots.tensors if not each.size}
    for step in lowered.steps:
        assert {each.slot for each in step.work.sources if each.size and each.slot >= 0} <= defined
        defined |= step.writes
    assert {each.slot for each in lowered.outputs} <= defined


def plan_program(seed):
    program = generate(seed)
    function, (arguments, captured) = program.function(), split_arrays(program, arguments_of(program))
    with reporting(program, "planning"):
        plan(lambda arguments: function(**arguments, **captured), arguments, freeze=seed % 2)
    if is_differentiable(program):
        parameters, others = split_arrays(program, parameters_of(program))
        differentiated = dp.value_and_grad(loss_function(program))
        with reporting(program, "planning the gradient"):
            plan(lambda parameters: differentiated(parameters, others)[1].values(), parameters, freeze=False)


def test_the_operations_cover_every_primitive():
    public = {name for name in dp.__all__ if getattr(dp, name).__module__.startswith("dpprims.primitives")}
    assert set(PRIMITIVES) - public == {"optimizer_step", *QUANTISED_PRIMITIVES}  # train_step and ONNX run these
    assert public - {"layout_of", "pack"} <= set(OPERATIONS) & set(reference.FUNCTIONS)


@pytest.mark.parametrize("seed", seeds(range(40)))
def test_programs_can_be_planned(seed):
    plan_program(seed)


# Each program compiles tens of kernels, so these seeds are those of short ones: in float32, float16 and float64.
@pytest.mark.parametrize("seed", seeds([22, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (38, 172, 64))]))
def test_programs_match_plain_calls_and_pytorch(seed):
    check_program(seed)

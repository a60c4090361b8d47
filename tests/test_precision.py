"""Which calls a precision reaches. The kernels that use it are tested with their families."""

import threading
from collections import defaultdict

import numpy as np
import pytest
from onnx import TensorProto, helper

import dpprims as dp
from dpprims.selector import Planner
from tests.support import device, random

F32, BF16 = "float32", "bfloat16"


@pytest.fixture
def planned(monkeypatch):
    """The precisions at which products are planned from now on, by primitive."""
    seen, run = defaultdict(list), Planner.run

    def recording(planner, variant, params, **tuning):
        if params.work.is_worth_tuning:
            seen[params.primitive].append(params.precision)
        run(planner, variant, params, **tuning)

    monkeypatch.setattr(Planner, "run", recording)
    return seen


def problem(dtype=F32):
    x = device(random(4, 4, dtype=dtype))
    return dp.explain("gemm", x, x).problem


def test_it_names_another_problem_only_where_it_can_matter():
    plain, wide, x = problem(), problem("float64"), device(random(4))
    with dp.precision(BF16):
        assert problem() == plain.removesuffix(")") + ", precision=bfloat16)"
        assert problem("float64") == wide
        assert "precision" not in dp.explain("activation", x, "relu").problem
        with dp.precision(F32):
            assert problem() == plain
    assert problem() == plain and "precision" not in plain


def test_it_belongs_to_one_thread():
    found = []
    with dp.precision(BF16):
        thread = threading.Thread(target=lambda: found.append(problem()))
        thread.start()
        thread.join()
    assert found == [problem()]


def test_a_compiled_function_follows_its_caller_unless_it_has_its_own(planned):
    x = device(random(4, 4))
    following, fixed = dp.compile(lambda x: x @ x), dp.compile(lambda x: x @ x, precision=F32)
    following.explain(x)
    with dp.precision(BF16):
        following.explain(x)
        fixed.explain(x)
    dp.compile(lambda x: x @ x, precision=BF16).explain(x)
    assert planned["gemm"] == [F32, BF16, F32, BF16]


def test_a_block_in_a_trace_covers_its_calls_and_their_gradients(planned):
    def loss(params, x):
        with dp.precision(BF16):
            x = x @ params[0]
        return dp.fully_connected(x, params[1]).sum()

    params = [device(random(4, 4, seed=seed)) for seed in range(2)]
    dp.train_step(loss, params, dp.SGD(0.1)).explain(device(random(4, 4)))
    assert {name: set(found) for name, found in planned.items()} == {
        "gemm": {BF16},
        "step": {BF16},  # the second half of gemm's gradient
        "fully_connected": {F32},
        "fully_connected_grad_input": {F32},
        "fully_connected_grad_weights": {F32},
    }


def test_a_training_step_takes_it(planned):
    step = dp.train_step(lambda w, x: dp.fully_connected(x, w).sum(), device(random(4, 4)), dp.SGD(1), precision=BF16)
    step.explain(device(random(4, 4)))
    assert planned["fully_connected"] == planned["fully_connected_grad_weights"] == [BF16]


@pytest.mark.parametrize(("inner", "outer"), [(F32, BF16), (BF16, F32)])
def test_rewrites_keep_each_products_precision(planned, inner, outer):
    weights, bias = device(random(4, 4)), device(random(4))

    def function(x):
        with dp.precision(inner):
            folded, first = dp.fully_connected(x, weights), x @ weights
        return folded + bias, first + bias, x @ weights + bias

    dp.compile(function, freeze=True, precision=outer).explain(device(random(4, 4)))
    assert planned["fully_connected"] == [inner] and planned["gemm"] == [inner, outer]


def test_a_model_takes_it(planned):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (4, 4)) for name in "xy")
    model = helper.make_model(helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "square", [x], [y]))
    dp.load_onnx(model, precision=BF16).explain()
    dp.load_onnx(model).explain()
    assert planned["gemm"] == [BF16, F32]


@pytest.mark.parametrize("name", ["float16", "bf16", 16, np.float32, ["bfloat16"]])
def test_another_name_is_refused(name):
    for use in (dp.precision, lambda name: dp.compile(abs, precision=name)):
        with pytest.raises(ValueError, match="precision must be 'float32' or 'bfloat16', got"):
            use(name)

"""Threads, Ctrl-C and fork end in the right result or a clear error. Each case has its own process."""

import os

import pytest

from tests.support import python

SECONDS = float(os.environ.get("DPPRIMS_STRESS_SECONDS", 2))


def test_threads_mix_dpprims_and_dpnp():
    python(f"""
        import faulthandler, sys, time, dpnp, numpy as np, dpprims as dp
        from concurrent.futures import ThreadPoolExecutor
        x, wide = dpnp.ones((64, 512), dtype="float32"), dpnp.ones((64, 512), dtype="float64")
        compiled = dp.compile(lambda x: dp.softmax(x) * 256)
        calls = [
            lambda: (compiled(x) * 2).asnumpy(),
            lambda: dp.activation(x * 1, "relu").copy().asnumpy(),
            lambda: dp.activation(wide, "relu").asnumpy(),  # through the driver
            lambda: float(dp.reorder(dpnp.asarray(np.ones(3, "float32")))[1]),
        ]

        def work(first):
            while time.monotonic() < deadline:
                assert all(np.all(call() == 1) for call in calls[first:] + calls[:first])

        [call() for call in calls]
        sys.setswitchinterval(1e-5)
        faulthandler.dump_traceback_later({SECONDS} + 60, exit=True)
        deadline = time.monotonic() + {SECONDS}
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    """)


def test_ctrl_c_at_any_moment():
    python(f"""
        import random, signal, sys, time, dpnp, numpy as np, dpprims as dp
        host = np.ones((96, 96), "float32")
        x, labels = dpnp.asarray(host), dpnp.zeros(96, dtype="int64")
        compiled, plain = ([dpnp.zeros(3, dtype=dtype) for dtype in ("float32", "float64") * 2] for _ in range(2))
        optimizer, ones = dp.SGD(1.0), [dpnp.ones_like(w) for w in plain]

        def loss(params):
            return sum(w.sum() for w in params) + dp.softmax_loss(x, labels)

        step, multiply = dp.train_step(loss, compiled, optimizer), dp.compile(dp.gemm)
        calls = [
            lambda: dp.gemm(dpnp.asarray(host), dpnp.asarray(host)),
            lambda: multiply(dpnp.asarray(host), x),
            lambda: dp.compile(lambda x: x + 1)(x),
            lambda: dp.value_and_grad(lambda x: x.sum())(x),
            lambda: optimizer.step(plain, ones),
            step,
        ]
        [call() for call in calls]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        deadline, caught = time.monotonic() + {SECONDS}, []
        random.seed(0)
        while time.monotonic() < deadline:
            call, limit = random.choice(calls), time.monotonic() + 0.05
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -2.5))
                while time.monotonic() < limit:
                    call()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as interrupt:
                caught = [interrupt, *caught[:9]]  # a notebook keeps the frames too
        assert len(caught) == 10
        assert np.all(dp.gemm(x, x).asnumpy() == 96) and float((x * 2)[0, 0]) == 2
        for params in (compiled, plain):
            assert all(np.all(w.asnumpy() == -optimizer.state(params[0])["step"]) for w in params)
        assert optimizer.progress.steps == optimizer.state(compiled[0])["step"]
    """)


FORKED = """
    import os, signal, dpnp
    {parent}
    if os.fork() == 0:
        signal.alarm(100)
        import dpprims as dp
        try:
            print(dp.activation(dpnp.empty((900, 900), dtype="float32"), "relu").shape, flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""
COMPUTE = 'x = dpnp.ones((900, 900), dtype="float32"); '


@pytest.mark.parametrize(
    ("parent", "answer"),
    [
        (f"import dpprims as dp; {COMPUTE} dp.activation(x, 'relu')", "'spawn'"),
        (f"import dpprims; {COMPUTE} (x * x).asnumpy()", "'spawn'"),
        (f"{COMPUTE} (x * x).asnumpy()", "'spawn'"),
        ("import dpprims", "(900, 900)"),
        ("import torch; torch.set_num_threads(2); torch.ones(1 << 20).exp()", "(900, 900)"),
    ],
)
def test_a_forked_child_runs_or_is_told_to_use_spawn(parent, answer):
    assert answer in python(FORKED.format(parent=parent)).stdout

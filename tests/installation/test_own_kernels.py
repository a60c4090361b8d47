"""A user's kernel reaches the compiler from wherever it was written, as bytecode or as source."""

import subprocess
import sys
import textwrap

import pytest

from tests.processes import python

HELPERS = """
import dpnp  # a worker has none, so it cannot import this module
from dpprims.kernels.language import device_function

BASE = 1000

@device_function
def plus_base(number):
    return number + BASE
"""
PROGRAM = """
import dataclasses, enum, functools, math, typing
import dpnp, pytest, helpers, dpprims as dp
from dpprims.kernels.language import Value, inline, item_id, kernel, store
from dpprims.kernels.language.values import I64
from dpprims.runtime.executable import Executable
from dpprims.runtime.streams import stream_of
from dpprims.selector import Constants, Dispatch, Launch, Plan, Tensor

class Sign(enum.Enum):
    PLUS, MINUS = 1, -1

@dataclasses.dataclass(frozen=True)
class Rule:
    sign: Sign
    root: int = 4

    @property
    def factor(self):
        return self.sign.value * math.isqrt(self.root)

class Pair(typing.NamedTuple):
    first: int
    second: int = 0

BIG = True

@functools.cache
def seven():
    return 7

_, twice = (lambda x: x * 3), (lambda: inline(lambda x: x * 2 if BIG else x))()
weigh = inline(lambda c, x: x * c.rule.factor + Value(I64(seven())))

def make(offset):
    @kernel
    def fill(c: Constants, y, pair: Pair):
        store(y, (item_id(),), helpers.plus_base(weigh(c, item_id()) + twice(pair.second) + offset))
    return fill

def run(function):
    y = dpnp.zeros(2, dtype="int64")
    arguments = Constants(rule=Rule(Sign.MINUS)), Tensor(0, (2,), (1,), "int64"), Pair(1, 10)
    launch = Launch("test", function, arguments, Dispatch(2))
    Executable(Plan((launch,)), stream_of(y.sycl_queue)).run({0: y.get_array().usm_data})
    return y.asnumpy().tolist()

assert run(make(100)) == [1127, 1125]
helpers.BASE = 2000
assert run(make(300)) == [2327, 2325]
with pytest.raises(dp.CompileError, match="(?s)cannot compile.*third"):
    run(kernel(lambda c, y, pair: pair.third))
held = dpnp.ones(1).sycl_queue.submit_barrier()
with pytest.raises(dp.CompileError, match="can be sent to the compiler"):
    run(kernel(lambda c, y, pair: held))
"""
AS_SOURCE = "from dpprims.kernels.language import pickling; pickling.COMPILER_PYTHON = None\n"
# This is how IPython and Jupyter keep a cell's text.
NOTEBOOK = f"""
import linecache
linecache.cache["<cell 1>"] = 0, None, {PROGRAM!r}.splitlines(True), "<cell 1>"
exec(compile({PROGRAM!r}, "<cell 1>", "exec"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "helpers.py").write_text(HELPERS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "code", [PROGRAM, AS_SOURCE + PROGRAM, AS_SOURCE + NOTEBOOK], ids=["as it is", "command", "notebook"]
)
def test_a_kernel_with_closures_classes_and_modules(code, folder):
    python(code)


@pytest.mark.exhaustive
def test_a_kernel_from_a_script(folder):
    (folder / "script.py").write_text(textwrap.dedent(AS_SOURCE + PROGRAM))
    subprocess.run([sys.executable, "script.py"], check=True, close_fds=False)


def test_a_kernel_whose_source_is_lost_is_refused(folder):
    said = python(f"{AS_SOURCE}exec(compile({PROGRAM!r}, '<lost>', 'exec'))", check=False).stderr
    assert "define the function in a file or a notebook" in said

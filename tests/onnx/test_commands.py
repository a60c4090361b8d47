import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

from dpprims import cli
from tests.onnx.models import parsed
from tests.support import random

W, X, B = random(32, 32), random(6, 32), random(32)
NAME = 'a "name"\\N <b>\n\x1b[2J'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    text = "g (float[batch, 32] x, float[32] b) => (float[batch, 32] file)"
    text += "{ h = MatMul(x, w) s = Add(h, b) file = Relu(s) }"
    model = parsed(text, w=W)
    model.graph.node[0].name = NAME
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "my model.onnx")
    np.save("x.npy", np.asfortranarray(X.astype("float64")))
    np.save("b.npy", B)
    np.savez_compressed("both.npz", b=B, x=X)
    np.savez("unnamed.npz", X, B)
    np.savez("spare.npz", b=B, x=X, labels=np.array([{"not": "numbers"}]))
    np.savez("other.npz", images=X)
    safetensors.numpy.save_file({"x": X, "b": B, "labels": B}, "both.safetensors")
    torch.save(torch.tensor(X), "x.pt")
    Path("x.jpg").write_bytes(b"\xff\xd8\xff\xe0" + bytes(100))
    for name in ("x.npy", "both.npz", "both.safetensors"):
        content = Path(name).read_bytes()
        Path(f"short {name}").write_bytes(content[:-50])
        Path(f"garbled {name}").write_bytes(content[:20] + b"(" * 150 + content[170:])

    def run(name, *arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["dpprims", name, "my model.onnx", *arguments])
        assert cli.main() == status
        return capsys.readouterr()[status]

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        ["x.npy", "b.npy"],
        ["b=b.npy", "x.npy"],
        ["both.npz"],
        ["-i", "both.npz"],
        ["unnamed.npz"],
        ["spare.npz"],
        ["both.safetensors"],
    ],
)
def test_run(command, inputs):
    assert "file: float32[6, 32]" in command("run", "-o", "y.npy", *inputs)
    command("run", *inputs, "-o", "y.npz")
    for got in (np.load("y.npy"), np.load("y.npz")["file"]):
        np.testing.assert_allclose(got, np.maximum(X @ W + B, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "x.npy"], "'b' is missing"),
        (["run", "b.npy", "x.npy"], "cannot have shape"),
        (["run", "my model.onnx"], "not a .npy or .npz file"),
        (["run", "x.pt"], "is a PyTorch file"),
        (["run", "x.jpg"], "is a JPEG image"),
        *[
            (["run", f"{fault} {name}"], "is damaged")
            for fault in ("short", "garbled")
            for name in ("x.npy", "both.npz", "both.safetensors")
        ],
        (["bench", "other.npz"], "holds images, but no input"),
        (["run", "none.npy"], "No such file"),
        (["run", "both.npz", "-o", "y.txt"], "must end in .npz or .npy"),
        (["run", "both.npz", "--device", "quantum"], "no device 'quantum'"),
        (["bench", "--shape", "size=3"], "--shape size=3"),
    ],
)
def test_mistakes_get_one_line(command, arguments, words):
    (line,) = command(*arguments, status=1).splitlines()
    assert words in line


def test_unnamed_arrays_may_not_decide_between_similar_inputs(command):
    onnx.save(parsed("g (float[n] x, float[n] b) => (float[n] y) { y = Sub(x, b) }"), "my model.onnx")
    np.savez("unnamed.npz", B, 2 * B)
    assert "ambiguous" in command("run", "unnamed.npz", status=1)


def test_a_free_image_size_asks_for_a_shape(command):
    text = "g (float[n, 3, h, w] x) => (float[] y) { y = MaxPool<kernel_shape=[2, 2]>(x) }"
    onnx.save(parsed(text), "my model.onnx")
    (line,) = command("bench", status=1).splitlines()
    assert "--shape x=n,3,h,w" in line


def test_bench(command, tmp_path):
    said = command("bench", "--shape", "batch=6", "--seconds", "0", "--trace", "trace.json")
    assert all(word in said for word in ("x: float32[6, 32]", "latency", "samples/s", "cpu_tile"))
    (event,) = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (event["name"], event["ph"], event["dur"] > 0) == (NAME, "X", True)


def test_explain_keeps_names_as_text(command, tmp_path):
    said = command("explain", "--shape", "x=6,32", "--dot", "graph.dot")
    assert "gemm + add + relu  cpu_tile" in said
    assert "\x1b" not in said
    assert r'label="a \"name\"\\N <b>\\n\\x1b[2J\ngemm + add + relu' in (tmp_path / "graph.dot").read_text()


def test_tune(command, tmp_path, monkeypatch):
    monkeypatch.setenv("DPPRIMS_CACHE_DIR", str(tmp_path / "cache"))
    assert "after" in command("tune", "--shape", "batch=5")
    (record,) = (tmp_path / "cache/tuning").iterdir()
    assert "gemm(a: float32[5, 32]" in record.read_text()


def test_an_image_of_bytes_is_an_ordinary_input(command):
    text = """g (uint8[1, height, 5, 3] x) => (float[1, 3, height, 5] y) {
        planes = Transpose<perm=[0, 3, 1, 2]>(x)  real = Cast<to=1>(planes)  y = Div(real, levels)
    }"""
    onnx.save(parsed(text, levels=np.array(255, "float32")), "my model.onnx")
    image = np.arange(60, dtype="uint8").reshape(1, 4, 5, 3) * 4
    np.save("image.npy", image)
    command("run", "image.npy", "-o", "y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["y"], image.transpose(0, 3, 1, 2) / np.float32(255), strict=True)
    np.save("too bright.npy", image.astype("int64") + 100)
    assert "must be uint8" in command("run", "too bright.npy", "-o", "y.npz", status=1)

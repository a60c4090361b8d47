"""The examples, started as users start them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import dpprims as dp

pytestmark = pytest.mark.exhaustive
EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, *arguments, launcher=()):
    done = subprocess.run(
        [*launcher, sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def accuracy(said):
    return float(re.search(r"test accuracy ([\d.]+)%", said)[1])


def test_the_photograph_and_the_new_head():
    assert "palace" in output_of("classify_photo.py")
    assert accuracy(output_of("fine_tune.py")) > 90


def test_sentences():
    alike, *unlike = (float(line.split()[0]) for line in output_of("embed_sentences.py").splitlines())
    assert alike > 0.5 > 0.2 > max(unlike)


def test_greedy_text_is_pytorchs():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is a prime number?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answer = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert len(answer) > 20
    expected = tokenizer.decode(answer, skip_special_tokens=True)
    assert output_of("generate_text.py", question, "--tokens", "40") == expected + "\n"


@pytest.mark.parametrize("dtype", ["bfloat16", "int4"])
def test_text_from_compressed_weights(dtype):
    assert "Paris" in output_of(
        "generate_text.py", "What is the capital of France?", "--tokens", "12", "--weights", dtype
    )


def test_the_cnn_trains_as_well_at_bfloat16(tmp_path):
    with dp.precision("bfloat16"):
        assert runpy.run_path(EXAMPLES / "train_cnn.py")["main"](tmp_path / "curves.png") > 0.97


def test_the_cnn_alone_and_on_two_ranks(tmp_path):
    assert accuracy(output_of("train_cnn.py", tmp_path / "curves.png")) > 97
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert accuracy(output_of("train_mpi.py", launcher=[Path(sys.executable).with_name("mpiexec"), "-n", "2"])) > 97

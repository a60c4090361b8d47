"""SmolLM2-135M with compressed weights, as `examples/generate_text.py` runs it, beside llama.cpp at the same width."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import dpnp
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dpprims as dp
from benchmarks.harness import Case, Report, Suite
from examples.generate_text import MODEL, Llama

Logits = Callable[[Sequence[int]], np.ndarray[Any, Any]]  # for each token of a text

WIDTHS = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}  # ours and llama.cpp's
PROMPT, ANSWER = 128, 32  # tokens
WINDOW, WINDOWS = 512, 6  # the perplexity of fewer tokens is too noisy to compare two sets of 4-bit weights
TOPICS = ("objects", "execmodel", "exceptions", "truth", "types")  # prose from Python's own reference manual
TOLERANCE = {"bfloat16": 0.05, "int8": 0.2, "int4": 1.0}  # of the logits; each side rounds the weights in its own way


@functools.cache
def _text() -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return tokenizer.encode(" ".join(word for name in TOPICS for word in topics[name].split())).ids


def _peer(width: str) -> Any:
    from benchmarks.llama_cpp_peer import LlamaCpp  # only these suites need the llama-cpp extra

    return LlamaCpp(MODEL, width, WINDOW, torch.get_num_threads())


def _timed(dtype: str) -> Iterator[Case]:
    model, peer, prompt = Llama(MODEL, WINDOW, dtype), _peer(WIDTHS[dtype]), _text()[:PROMPT]
    next_token, on_device = dp.compile(model.next_token, freeze=True), dpnp.asarray(prompt)
    last_logits = dp.compile(lambda tokens: model.logits(model.states(tokens, 0)[-1:]), freeze=True)
    yield Case(
        f"{dtype}, reading {PROMPT} tokens",
        lambda: last_logits(on_device).asnumpy(),
        {"llama.cpp": lambda: peer.logits(prompt, 0)},
        tolerance=TOLERANCE[dtype],
    )

    def ours() -> Any:
        """Each side takes its likeliest token to the host, and goes on from it. The cache holds the prompt."""
        token, answer = on_device[-1:].copy(), []
        for start in range(PROMPT - 1, PROMPT - 1 + ANSWER):
            token = next_token(token, start)
            answer.append(token.asnumpy().item())
        return np.array(answer)

    def theirs() -> Any:
        answer = prompt[-1:]
        for start in range(PROMPT - 1, PROMPT - 1 + ANSWER):
            answer.append(int(peer.logits(answer[-1:], start).argmax()))
        return np.array(answer[1:])

    def reread() -> Any:
        """The two sides' answers may part ways, so ours is checked against reading it back as one prompt."""
        text = dpnp.asarray([*prompt, *ours()[:-1]])
        return dp.argmax(model.logits(model.states(text, 0)[-ANSWER:]), -1)

    last_logits(on_device), peer.logits(prompt, 0)
    yield Case(f"{dtype}, decoding {ANSWER} tokens", ours, {"llama.cpp": theirs}, reference=reread)


def _cases() -> Iterator[Case]:
    for dtype in WIDTHS:
        yield from _timed(dtype)


def _perplexity(logits: Logits) -> float:
    windows = np.reshape(_text()[: WINDOWS * WINDOW], (WINDOWS, WINDOW))
    losses = [
        torch.nn.functional.cross_entropy(torch.from_numpy(logits(each.tolist())[:-1]), torch.from_numpy(each[1:]))
        for each in windows
    ]
    return float(torch.stack(losses).mean().exp())


def _our_logits(dtype: str) -> Logits:
    model = Llama(MODEL, WINDOW, dtype)
    logits = dp.compile(lambda tokens: model.logits(model.states(tokens, 0)), freeze=True)
    return lambda tokens: logits(dpnp.asarray(tokens)).asnumpy()


def _perplexities() -> Iterator[str]:
    for dtype, width in WIDTHS.items():
        ours = _perplexity(_our_logits(dtype))
        theirs = _perplexity(functools.partial(_peer(width).logits, start=0, count=WINDOW))
        yield f"{dtype:10}{ours:8.3f}   llama.cpp's {width} {theirs:8.3f}   {ours / theirs - 1:+.1%}"


SUITES = [
    Suite("SmolLM2 with compressed weights", _cases),
    Report(f"perplexity of {WINDOWS * WINDOW} tokens", _perplexities),
]

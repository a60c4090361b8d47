"""Streams SmolLM2's answer to a question, from its safetensors on the Hugging Face hub. Give it one, or none."""

import argparse
import json
from pathlib import Path

import dpnp
import ml_dtypes  # noqa: F401  (it teaches NumPy the bfloat16 of the file)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import dpprims as dp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = """<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
<|im_start|>user
{}<|im_end|>
<|im_start|>assistant
"""


def uploaded(name, array, dtype):
    weights = dpnp.asarray(array.astype("float32"))
    if array.ndim == 1 or dtype == "float32":
        return weights
    # The table is also the output layer, whose errors go straight into the logits, so it keeps at least 8 bits.
    return dp.pack(weights, dtype="int8" if dtype == "int4" and "embed_tokens" in name else dtype)


class Llama:
    """A decoder of the Llama family, with a cache for `capacity` tokens, and its matrices stored as `dtype`."""

    def __init__(self, model, capacity, dtype="float32"):
        self.config = config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
        stored = load_file(hf_hub_download(model, "model.safetensors"))
        for name in [each for each in stored if "q_proj" in each]:  # one product is quicker than three
            parts = [stored.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
            stored[name.replace("q_proj", "qkv_proj")] = np.concatenate(parts)
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): uploaded(name, array, dtype)
            for name, array in stored.items()
        }
        self.head_dim = config["hidden_size"] // config["num_attention_heads"]
        shape = 1, config["num_key_value_heads"], capacity, self.head_dim
        self.caches = [[dpnp.empty(shape, dtype="float32") for _ in "kv"] for _ in range(config["num_hidden_layers"])]
        angles = np.outer(
            np.arange(capacity), config["rope_theta"] ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        )
        self.cos, self.sin = (dpnp.asarray(each(angles), dtype="float32") for each in (np.cos, np.sin))

    def norm(self, x, name):
        return dp.rms_norm(x, self.weights[name], eps=self.config["rms_norm_eps"])

    def linear(self, x, name, activation=None):
        return dp.fully_connected(x, self.weights[name], activation=activation)

    def attend(self, x, name, keys, values, start):
        """Adds the tokens of `x` to the cache from `start` on. Each attends to itself and to all before it."""
        stop = start + x.shape[0]
        cos, sin = self.cos[start:stop], self.sin[start:stop]
        heads = self.linear(x, f"{name}.qkv_proj").reshape(1, x.shape[0], -1, self.head_dim).swapaxes(1, 2)
        shared = self.config["num_key_value_heads"]
        q, k, v = heads[:, : -2 * shared], heads[:, -2 * shared : -shared], heads[:, -shared:]
        dp.update_cache(keys, dp.rotary(k, cos, sin), start)
        dp.update_cache(values, v, start)
        y = dp.attention(dp.rotary(q, cos, sin), keys, values, causal="end", key_length=stop)
        return self.linear(y.swapaxes(1, 2).reshape(x.shape), f"{name}.o_proj")

    def feed_forward(self, x, name):
        gated = self.linear(x, f"{name}.gate_proj", "silu") * self.linear(x, f"{name}.up_proj")
        return self.linear(gated, f"{name}.down_proj")

    def states(self, tokens, start):
        """The last layer's output for `tokens`, which follow the `start` tokens that the cache holds."""
        x = dp.embed(tokens, self.weights["embed_tokens"])
        for number, cache in enumerate(self.caches):
            layer = f"layers.{number}"
            x = x + self.attend(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", *cache, start)
            x = x + self.feed_forward(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return x

    def logits(self, states):
        return self.linear(self.norm(states, "norm"), "embed_tokens")

    def next_token(self, tokens, start):
        return dp.argmax(self.logits(self.states(tokens, start)[-1:]), -1)


def generate(prompt, limit, dtype="float32"):
    """Yields up to `limit` tokens that follow those of `prompt`."""
    model = Llama(MODEL, len(prompt) + limit, dtype)
    next_token = dp.compile(model.next_token, freeze=True)
    tokens, start = dpnp.asarray(prompt), 0
    for _ in range(limit):
        tokens, start = next_token(tokens, start), start + len(tokens)
        if (token := tokens.asnumpy().item()) == model.config["eos_token_id"]:
            return
        yield token


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    parser.add_argument(
        "--weights", "--dtype", default="float32", choices=("float32", "bfloat16", "int8", "int4"), help="their type"
    )
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    text = DecodeStream(skip_special_tokens=True)
    for token in generate(tokenizer.encode(CHAT.format(options.question)).ids, options.tokens, options.weights):
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()

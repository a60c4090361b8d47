"""llama.cpp on a Llama model from the Hugging Face hub, with the weights converted by its own quantiser."""

import ctypes
import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

_folder = tempfile.TemporaryDirectory()


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, user_data: Any) -> None:
    pass


def _interleaved(projection: np.ndarray[Any, Any], heads: int) -> np.ndarray[Any, Any]:
    """llama.cpp rotates neighbouring features, where the hub's model rotates a head's two halves."""
    return projection.reshape(heads, 2, -1, projection.shape[1]).swapaxes(1, 2).reshape(projection.shape)


@functools.cache
def _in_bfloat16(model: str) -> str:
    """Write the model as a GGUF file. It has no vocabulary, since both sides are given token numbers."""
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    path, heads = str(Path(_folder.name, "BF16.gguf")), config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in load_file(hf_hub_download(model, "model.safetensors")).items():
        renamed = names.get_name(name, try_suffixes=(".weight",))
        if "q_proj" in name or "k_proj" in name:
            array = _interleaved(array, heads if "q_proj" in name else config["num_key_value_heads"])
        if array.ndim == 1:
            writer.add_tensor(renamed, array.astype("float32"))
        else:
            bits = array.astype(ml_dtypes.bfloat16).view("uint16")
            writer.add_tensor(renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@functools.cache
def _file(model: str, width: str) -> str:
    source, path = _in_bfloat16(model), str(Path(_folder.name, f"{width}.gguf"))
    if path != source:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{width}")
        if llama_cpp.llama_model_quantize(source.encode(), path.encode(), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not write {width}")
    return path


class LlamaCpp:
    """`width` is "BF16", "Q8_0" or "Q4_0". Everything but the threads and the capacity is at its default."""

    def __init__(self, model: str, width: str, capacity: int, threads: int) -> None:
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        path = _file(model, width).encode()
        self._model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = capacity, threads, threads
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._batch = llama_cpp.llama_batch_init(capacity, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def logits(self, tokens: Sequence[int], start: int, count: int = 1) -> np.ndarray[Any, Any]:
        """Those after each of the last `count` tokens, valid until the next call. The cache is cut back to `start`."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        batch = self._batch
        batch.n_tokens = len(tokens)
        for number, token in enumerate(tokens):
            batch.token[number], batch.pos[number], batch.logits[number] = (
                token,
                start + number,
                number >= len(tokens) - count,
            )
            batch.n_seq_id[number], batch.seq_id[number][0] = 1, 0
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (count, self._vocabulary))

    def __del__(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

"""Compares sentences by meaning, with MiniLM's ONNX file from the Hugging Face hub. Give it some, or none."""

import itertools
import sys

import dpnp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dpprims as dp

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on the couch.", "Interest rates rose again."]


def main(sentences):
    net = dp.load_onnx(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()

    @dp.compile
    def similarities(ids, mask, types):
        tokens = net(input_ids=ids, attention_mask=mask, token_type_ids=types)
        embeddings = dp.normalize((tokens * mask[..., None]).sum(1))
        return embeddings @ embeddings.T

    encoded = [(each.ids, each.attention_mask, each.type_ids) for each in tokenizer.encode_batch(sentences)]
    table = similarities(*map(dpnp.asarray, np.int64(encoded).swapaxes(0, 1))).asnumpy()
    for first, second in itertools.combinations(range(len(sentences)), 2):
        print(f"{table[first, second]:5.2f}  {sentences[first]} | {sentences[second]}")
    return table


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)

"""ONNX Runtime, on as many threads as the other peers have."""

from pathlib import Path

import onnxruntime
import torch


def session_of(model: str | Path | bytes, optimised: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if not optimised:  # it then takes the file literally. Without VNNI, its fused integer sums saturate
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options)

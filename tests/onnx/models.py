"""Small models from text, and the comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import dpprims as dp


def parsed(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def assert_matches_onnx_runtime(model, *feeds, tolerance=1e-4):
    """In relative norm."""
    net = dp.load_onnx(model)
    session = onnxruntime.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    for inputs in feeds:
        for got, expected in zip(net.run(inputs).values(), session.run(None, inputs), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            assert got.flags.c_contiguous
            exact = expected.astype("float64")
            assert np.linalg.norm(got.asnumpy() - exact) <= tolerance * np.linalg.norm(exact)
    return net

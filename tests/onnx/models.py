"""Small models from text, and the comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import dpprims as dp


def parsed(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def model_of(body, *inputs, opset=18, **weights):
    """A graph from the inputs a, b, ... to the output y. It states the inputs' types, and no shapes."""
    model = parsed(f"g () => (y) {{ {body} }}", opset, **weights)
    for name, x in zip("abc", inputs, strict=False):
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None)
        )
    return model


def assert_matches_onnx_runtime(model, *feeds, tolerance=1e-4):
    """`tolerance` bounds the norm of the error, relative to the norm of the output."""
    net = dp.load_onnx(model)
    session = onnxruntime.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    for inputs in feeds:
        for got, expected in zip(net.run(inputs).values(), session.run(None, inputs), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            assert got.flags.c_contiguous
            exact = expected.astype("float64")
            assert np.linalg.norm(got.asnumpy() - exact) <= tolerance * np.linalg.norm(exact)
    return net

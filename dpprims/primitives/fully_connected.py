"""The fully connected layer and its two gradients. All three are products over (batch, output, *input axes)."""

import math
from collections.abc import Sequence

from dpprims.core import checks
from dpprims.core.activations import ActivationLike, Fused, optional
from dpprims.core.apply import apply
from dpprims.core.operands import Array, Packed
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import matmul, reduction
from dpprims.kernels.activations import Formula
from dpprims.kernels.matmul import image_c4
from dpprims.optimizers.optimizer import Optimizer, apply_or_update
from dpprims.optimizers.updates import Gradients, Rule
from dpprims.primitives.compress import decompressing, described, operand_and_option
from dpprims.primitives.reduce import summed_to
from dpprims.selector import Loop, Product, Shape, Tensor
from dpprims.selector.compression import Compression
from dpprims.selector.expression import SUM, reduce_sum
from dpprims.selector.loop import dot, restride

BATCH, OUTPUT = 0, 1


class _IndexSpace:
    """The axes (batch, output, *input axes) of one layer, and views of its tensors along them."""

    def __init__(self, x_shape: Shape, weights: Tensor) -> None:
        inputs = math.prod(x_shape[1:])
        if math.prod(weights.shape[1:]) != inputs:
            raise ValueError(f"weights must have {inputs} inputs to match x of shape {x_shape}, got {weights.shape}")
        input_shapes = {tuple(size for size in shape[1:] if size != 1) for shape in (x_shape, weights.shape)}
        if len(input_shapes) > 1 and (inputs,) not in input_shapes:
            raise ValueError(f"weights must be flat or match the axes of x of shape {x_shape}, got {weights.shape}")
        self._input_shape = max(input_shapes, key=len) or (1,)
        self.shape = (x_shape[0], weights.shape[0], *self._input_shape)
        self.inputs = tuple(range(2, len(self.shape)))

    def _view(self, tensor: Tensor, first: int) -> Tensor:
        """`tensor` with its first axis at `first`, and its other axes as the input axes."""
        axes = [[axis] for axis in range(1, tensor.rank) if tensor.shape[axis] != 1] or [[]]
        view = tensor.merged([[0], *axes])
        assert view is not None
        view = view.split(1, self._input_shape) if view.rank == 2 else view
        return view.along([first, *self.inputs], len(self.shape))

    def view_x(self, tensor: Tensor) -> Tensor:
        return self._view(tensor, BATCH)

    def view_weights(self, tensor: Tensor) -> Tensor:
        return self._view(tensor, OUTPUT)

    def view_y(self, tensor: Tensor) -> Tensor:
        """The view of y, or of an operand that broadcasts to y."""
        return tensor.along([BATCH, OUTPUT][2 - tensor.rank :], len(self.shape))


def _checked_bias(bias: Description, y_shape: Shape, x: Tensor) -> Tensor | None:
    if bias is None:
        return None
    bias = checks.floats("bias", bias, x)
    if bias.shape not in (y_shape[1:], (1, y_shape[1]), y_shape):
        raise ValueError(f"bias must have shape {y_shape[1:]} or {y_shape}, got {bias.shape}")
    return bias


@primitive([*matmul.VARIANTS, image_c4.VARIANT], activation_at=3)
def _fully_connected(
    call: Call,
    x: Description,
    weights: Description,
    bias: Description,
    a: Description,
    b: Description,
    *,
    compression: Compression | None,
    activation: Formula | None,
) -> Product:
    x = checks.floats("x", x, min_rank=2)
    matrix = checks.floats("weights", described(weights, compression), x, min_rank=2)
    space = _IndexSpace(x.shape, matrix)
    y = call.result(space.shape[:2], x.dtype)
    bias = _checked_bias(bias, y.shape, x)
    stores = restride([(y, Fused(y, activation, a, b)(SUM if bias is None else SUM + bias))], space.view_y)
    product = Product.of(
        space.shape,
        stores,
        space.inputs,
        space.view_x(x),
        space.view_weights(matrix),
        rows=(BATCH,),
        columns=(OUTPUT,),
    )
    return decompressing(product, weights, compression)


def fully_connected(
    x: Array,
    weights: Array | Packed,
    bias: Array | None = None,
    *,
    activation: ActivationLike | None = None,
    out: Array | None = None,
) -> Array:
    """activation(x @ weights.T + bias), with both flattened from axis 1. `bias` is (outputs,) or (batch, outputs)."""
    formula, a, b = optional("fully_connected", activation)
    weights, compression = operand_and_option(weights)
    return apply(_fully_connected, (x, weights, bias, a, b), (compression, formula), out)


@primitive(matmul.VARIANTS)
def _fully_connected_grad_input(
    call: Call, dy: Description, weights: Description, *, compression: Compression | None, x_shape: Shape | None
) -> Product:
    dy = checks.floats("dy", dy, min_rank=2)
    matrix = checks.floats("weights", described(weights, compression), dy, min_rank=2)
    if x_shape is None:
        x_shape = (call.out or matrix).shape
        x_shape = (dy.shape[0], *x_shape[1:])
    if len(x_shape) < 2 or any(size < 0 for size in x_shape):
        raise ValueError(f"x_shape must have at least two sizes and no negative one, got {x_shape}")
    space = _IndexSpace(x_shape, matrix)
    dy, matrix = space.view_y(checks.shaped("dy", dy, space.shape[:2], dy)), space.view_weights(matrix)
    stores = ((space.view_x(call.result(x_shape, dy.dtype)), dot(dy, matrix)),)
    product = Product(space.shape, stores, (OUTPUT,), a=dy, b=matrix, rows=(BATCH,), columns=space.inputs)
    return decompressing(product, weights, compression)


def fully_connected_grad_input(
    dy: Array, weights: Array | Packed, x_shape: Sequence[int] | None = None, *, out: Array | None = None
) -> Array:
    """dx = dy @ weights, with shape `x_shape`, or else (batch, *weights.shape[1:])."""
    shape = None if x_shape is None else checks.integers("fully_connected_grad_input", "x_shape", x_shape)
    weights, compression = operand_and_option(weights)
    return apply(_fully_connected_grad_input, (dy, weights), (compression, shape), out)


@primitive(matmul.VARIANTS)
def _fully_connected_grad_weights(
    call: Call,
    dy: Description,
    x: Description,
    weights: Description,
    bias: Description,
    *state: Description,
    rule: Rule | None,
) -> Product:
    x = checks.floats("x", x, min_rank=2)
    weights = checks.floats("weights", weights, x, min_rank=2)
    space, gradients = _IndexSpace(x.shape, weights), Gradients(call, rule, state)
    dy = checks.shaped("dy", dy, space.shape[:2], x)
    left, right = space.view_y(dy), space.view_x(x)
    stores = gradients.stores(weights, dot(left, right), space.view_weights)
    if bias := _checked_bias(bias, dy.shape, x):
        bias_stores = gradients.stores(bias, reduce_sum(dy), lambda tensor: tensor)
        call.then(
            Loop(dy.shape, bias_stores, () if bias.rank == dy.rank and bias.shape == dy.shape else (BATCH,)),
            reduction.VARIANTS,
        )
    else:
        gradients.skip()
    return Product(space.shape, stores, (BATCH,), a=left, b=right, rows=(OUTPUT,), columns=space.inputs)


def fully_connected_grad_weights(
    dy: Array, x: Array, weights: Array, bias: Array | None = None, *, optimizer: Optimizer | None = None
) -> tuple[Array, Array | None] | None:
    """(dweights, dbias): dy.T @ x, and dy summed. Given `optimizer`, updates both in the same pass instead."""
    return apply_or_update(_fully_connected_grad_weights, (dy, x, weights, bias), (), optimizer, weights, bias)  # type: ignore[no-any-return]


@_fully_connected.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array | None, ...]:
    x, weights, bias, *_ = forward.operands
    # dx reads the weights, so it comes first: an optimizer's update can then fuse into the weights' gradient.
    compression = forward.arguments.compression
    dx = apply(_fully_connected_grad_input, (dy, weights), (compression, x.shape))
    if compression:
        return dx, None, None if bias is None else summed_to(dy, bias)
    dweights, dbias = apply(_fully_connected_grad_weights, (dy, x, weights, bias), (None,))
    return dx, dweights, dbias

"""The mean cross-entropy of logits against integer labels, and its gradient."""

import math

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import reduction
from dpprims.primitives.softmax import exponentials, log_sum_exp
from dpprims.selector import Loop, Tensor
from dpprims.selector.expression import Expr, affine, reduce_fmax, reduce_sum, runtime_scalar, where

CLASSES = 1  # the class axis of the logits


def _checked(call: Call, logits: Description, labels: Description) -> tuple[Tensor, Tensor, Expr]:
    """The logits, the labels viewed with the same rank, and their one-hot mask. No address depends on a label."""
    logits = checks.floats("logits", logits, min_rank=2)
    labels = call.indices("labels", labels, logits.shape[CLASSES])
    samples = [axis for axis in range(logits.rank) if axis != CLASSES]
    if labels.shape != (shape := tuple(logits.shape[axis] for axis in samples)):
        raise ValueError(f"labels must have shape {shape} to match logits of shape {logits.shape}, got {labels.shape}")
    labels = labels.along(samples, logits.rank)
    return logits, labels, affine(logits.shape, {CLASSES: 1}) == labels


@primitive(reduction.VARIANTS)
def _softmax_loss(call: Call, logits: Description, labels: Description) -> Loop:
    logits, labels, is_label = _checked(call, logits, labels)
    row_max, losses = reduce_fmax(logits), call.slots.new(labels.shape, logits.dtype.compute_type)
    loss = log_sum_exp(logits) + (row_max - reduce_sum(where(is_label, logits, 0.0)))
    mean = reduce_sum(losses) * runtime_scalar(1 / labels.size if labels.size else math.nan)
    call.then(
        Loop(losses.shape, ((call.result((), logits.dtype), mean),), tuple(range(losses.rank))), reduction.VARIANTS
    )
    return Loop(logits.shape, ((losses, loss),), reduced=(CLASSES,))


def softmax_loss(logits: Array, labels: Array, *, out: Array | None = None) -> Array:
    """mean(-log(softmax(logits)[label])), with the classes along axis 1. Blocks until the labels are checked."""
    return apply(_softmax_loss, (logits, labels), (), out)


@primitive(reduction.VARIANTS)
def _softmax_loss_grad(call: Call, logits: Description, labels: Description, dy: Tensor | None) -> Loop:
    logits, labels, is_label = _checked(call, logits, labels)
    weight, exps = runtime_scalar(1 / max(labels.size, 1)), exponentials(logits)
    # The loss scale is applied before the result is rounded, or small float16 gradients would still vanish.
    weight = weight if dy is None else weight * dy
    gradient = exps * (weight / reduce_sum(exps)) - where(is_label, weight, 0.0)
    return Loop(logits.shape, ((call.result_like(logits), gradient),), reduced=(CLASSES,))


def softmax_loss_grad(logits: Array, labels: Array, *, out: Array | None = None) -> Array:
    """(softmax(logits) - one_hot(labels)) / number of labels. Blocks until the labels are checked."""
    return apply(_softmax_loss_grad, (logits, labels, None), (), out)


@_softmax_loss.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array]:
    return (apply(_softmax_loss_grad, (*forward.operands, dy)),)

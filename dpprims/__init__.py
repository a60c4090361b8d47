"""Deep-learning primitives on dpnp arrays, for Intel GPUs and CPUs."""

from importlib.metadata import version as _version

from dpprims.control import autotune, explain, force_kernel, precision, profile, register_variant, variants
from dpprims.core.activations import Activation
from dpprims.core.operands import Packed
from dpprims.graph.compiled import compile
from dpprims.models import load_onnx
from dpprims.optimizers.adam import Adam, AdamW
from dpprims.optimizers.sgd import SGD
from dpprims.primitives.activation import activation, activation_grad, activation_grad_params
from dpprims.primitives.attention import attention, attention_grad
from dpprims.primitives.batch_norm import batch_norm, batch_norm_grad, batch_norm_train
from dpprims.primitives.concatenate import concatenate, concatenate_grad, pad, pad_grad
from dpprims.primitives.convolution import (
    convolution,
    convolution_grad_input,
    convolution_grad_weights,
    deconvolution,
    deconvolution_grad,
)
from dpprims.primitives.cumsum import cumsum
from dpprims.primitives.dropout import dropout, dropout_grad
from dpprims.primitives.eltwise import eltwise, where
from dpprims.primitives.embed import embed, embed_grad
from dpprims.primitives.fully_connected import fully_connected, fully_connected_grad_input, fully_connected_grad_weights
from dpprims.primitives.gather import gather, gather_grad, scatter
from dpprims.primitives.gemm import gemm, gemm_grad
from dpprims.primitives.layer_norm import (
    group_norm,
    group_norm_grad,
    layer_norm,
    layer_norm_grad,
    rms_norm,
    rms_norm_grad,
)
from dpprims.primitives.lrn import lrn, lrn_grad
from dpprims.primitives.pack import pack
from dpprims.primitives.pooling import pooling, pooling_grad
from dpprims.primitives.reduce import argmax, reduce, reduce_grad
from dpprims.primitives.reorder import layout_of, reorder
from dpprims.primitives.rotary import rotary, rotary_grad
from dpprims.primitives.scale import scale, scale_grad_input, scale_grad_weights
from dpprims.primitives.softmax import log_softmax, log_softmax_grad, normalize, normalize_grad, softmax, softmax_grad
from dpprims.primitives.softmax_loss import softmax_loss, softmax_loss_grad
from dpprims.primitives.update_cache import update_cache
from dpprims.primitives.upsample import upsample, upsample_grad
from dpprims.runtime import devices as _devices
from dpprims.runtime.errors import CompileError
from dpprims.runtime.streams import release_memory, synchronize
from dpprims.selector import NoKernelError
from dpprims.training.checkpoint import load, save
from dpprims.training.gradients import stop_gradient, value_and_grad
from dpprims.training.step import train_step

__version__ = _version("dpprims")
__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "CompileError",
    "NoKernelError",
    "Packed",
    "activation",
    "activation_grad",
    "activation_grad_params",
    "argmax",
    "attention",
    "attention_grad",
    "autotune",
    "batch_norm",
    "batch_norm_grad",
    "batch_norm_train",
    "compile",
    "concatenate",
    "concatenate_grad",
    "convolution",
    "convolution_grad_input",
    "convolution_grad_weights",
    "cumsum",
    "deconvolution",
    "deconvolution_grad",
    "dropout",
    "dropout_grad",
    "eltwise",
    "embed",
    "embed_grad",
    "explain",
    "force_kernel",
    "fully_connected",
    "fully_connected_grad_input",
    "fully_connected_grad_weights",
    "gather",
    "gather_grad",
    "gemm",
    "gemm_grad",
    "group_norm",
    "group_norm_grad",
    "layer_norm",
    "layer_norm_grad",
    "layout_of",
    "load",
    "load_onnx",
    "log_softmax",
    "log_softmax_grad",
    "lrn",
    "lrn_grad",
    "normalize",
    "normalize_grad",
    "pack",
    "pad",
    "pad_grad",
    "pooling",
    "pooling_grad",
    "precision",
    "profile",
    "reduce",
    "reduce_grad",
    "register_variant",
    "release_memory",
    "reorder",
    "rms_norm",
    "rms_norm_grad",
    "rotary",
    "rotary_grad",
    "save",
    "scale",
    "scale_grad_input",
    "scale_grad_weights",
    "scatter",
    "softmax",
    "softmax_grad",
    "softmax_loss",
    "softmax_loss_grad",
    "stop_gradient",
    "synchronize",
    "train_step",
    "update_cache",
    "upsample",
    "upsample_grad",
    "value_and_grad",
    "variants",
    "where",
]

_devices.start()

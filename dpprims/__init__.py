"""Deep-learning primitives on dpnp arrays, for Intel GPUs and CPUs."""

from importlib.metadata import version as _version

from dpprims.control import autotune, explain, force_kernel, profile, register_variant, variants
from dpprims.primitives.activation import activation, activation_grad, activation_grad_params
from dpprims.primitives.batch_norm import batch_norm, batch_norm_grad, batch_norm_train
from dpprims.primitives.eltwise import eltwise
from dpprims.primitives.fully_connected import fully_connected, fully_connected_grad_input, fully_connected_grad_weights
from dpprims.primitives.fusion import Activation
from dpprims.primitives.operands import Packed
from dpprims.primitives.reorder import layout_of, pack, reorder
from dpprims.primitives.scale import scale, scale_grad_input, scale_grad_weights
from dpprims.primitives.sgd import SGD
from dpprims.primitives.softmax_loss import softmax_loss, softmax_loss_grad
from dpprims.runtime import devices as _devices
from dpprims.runtime.stream import release_memory, synchronize
from dpprims.selector import NoKernelError

__version__ = _version("dpprims")
__all__ = [
    "SGD", "Activation", "NoKernelError", "Packed",
    "activation", "activation_grad", "activation_grad_params", "autotune", "batch_norm", "batch_norm_grad",
    "batch_norm_train", "eltwise", "explain", "force_kernel", "fully_connected", "fully_connected_grad_input",
    "fully_connected_grad_weights", "layout_of", "pack", "profile", "register_variant", "release_memory", "reorder",
    "scale", "scale_grad_input", "scale_grad_weights", "softmax_loss", "softmax_loss_grad", "synchronize", "variants",
]  # fmt: skip

_devices.start()

"""The public functions of dpprims in PyTorch, in float64, with an estimate of what rounding can do to a program.

Random programs are often ill-conditioned: they subtract equal values, divide by small ones and compare close ones.
So the reference also runs with noise of the size of a rounding error on every input, result and gradient. How far
that moves an element is its tolerance.
"""

import functools
import math
import operator
from contextvars import ContextVar
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.fuzz.programs import NARROW_INTEGERS
from tests.support import device

FUNCTIONS = {}
WIDEST = {"f": "float64", "i": "int64", "b": "bool"}
_error = ContextVar("error")  # the function that the running program applies to floating values


class Perturbed(torch.autograd.Function):
    """Applies `error` to a value and to its gradient."""

    @staticmethod
    def forward(context, x, error):
        context.error = error
        return error(x).clone()

    @staticmethod
    def backward(context, gradient):
        return context.error(gradient), None


def inexact(x):
    """Formulas whose terms cancel call this on each term, so that the terms' errors are independent."""
    return Perturbed.apply(x, _error.get()).as_subclass(Tensor).clone()


def reference(function):
    FUNCTIONS[function.__name__] = function
    return function


class Tensor(torch.Tensor):
    """With NumPy's transpose and item assignment."""

    def transpose(self, axes, *other):
        return super().transpose(axes, *other) if other else self.permute(axes)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        """Sets the class of a result in place, since autograd refuses some writes to the default's views."""
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            result.__class__ = cls
        return result

    def __setitem__(self, key, value):
        # `x[key] += y` ends by assigning a view to itself, which autograd can refuse.
        if not (isinstance(value, torch.Tensor) and self[key].is_set_to(value)):
            super().__setitem__(key, value)


def tensor(host):
    host = np.array(host)
    widest = host.dtype if host.dtype.name in NARROW_INTEGERS else WIDEST[host.dtype.kind]
    return torch.from_numpy(host.astype(widest)).as_subclass(Tensor).clone()  # autograd refuses some writes to a view


def along(parameter, x, axis=1):
    is_flat = isinstance(parameter, torch.Tensor) and parameter.ndim == 1
    return parameter.reshape(len(parameter), *[1] * (x.ndim - 1 - axis % x.ndim)) if is_flat else parameter


def promoted(inputs, floating=False):
    tensors = [each if isinstance(each, torch.Tensor) else tensor(each) for each in inputs]
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    return [each.to(torch.float64 if floating else dtype) for each in tensors]


def wrapped(y, inputs):
    """An integer result in the type of the arrays among `inputs`, since a number does not widen that."""
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in inputs if isinstance(x, torch.Tensor)), torch.bool)
    return y.to(dtype) if y.dtype == torch.int64 and dtype != torch.bool else y


@reference
def activation(x, function, a=None, b=None):
    a = along(a, x) if a is not None else {"leaky_relu": 0.01, "elu": 1.0}.get(function)
    special = {
        "identity": lambda: x * 1,
        "leaky_relu": lambda: torch.where(x > 0, x, a * x),
        "elu": lambda: torch.where(x > 0, x, a * torch.expm1(x.clamp(max=0))),
        "clamp": lambda: x.clamp(a, b),
        "linear": lambda: a * x + b,
        "softplus": lambda: F.softplus(x, threshold=700),
        "hardsigmoid": lambda: F.relu6(x + 3) / 6,  # PyTorch's own gradient has a float32 constant
        "gelu": lambda: x * 0.5 * torch.erfc(-x * 0.5**0.5),
        "gelu_tanh": lambda: F.gelu(x, approximate="tanh"),
    }
    return special[function]() if function in special else (getattr(torch, function, None) or getattr(F, function))(x)


@reference
def eltwise(mode, *inputs):
    special = {
        "max": torch.maximum,
        "min": torch.minimum,
        "mod": torch.fmod,
        "trunc_div": functools.partial(torch.div, rounding_mode="trunc"),
        "and": torch.logical_and,
        "or": torch.logical_or,
    }
    function = special.get(mode) or getattr(torch, mode)
    return wrapped(functools.reduce(function, promoted(inputs, floating=mode == "div")), inputs)


@reference
def where(condition, x, y):
    return wrapped(torch.where(condition, *promoted((x, y))), (x, y))


@reference
def reorder(x, layout=None, dtype=None):
    return x.to(tensor(np.zeros((), dtype)).dtype if dtype else x.dtype, copy=True)


@reference
def scale(x, factor, bias=None, axis=1):
    return x * along(factor, x, axis) + (0 if bias is None else along(bias, x, axis))


def standardised(x, axes, eps=1e-5):
    centred = inexact(x) - inexact(x).mean(axes, keepdim=True)
    return inexact(centred) / torch.sqrt(inexact(centred * centred).mean(axes, keepdim=True) + eps)


def shifted_by_maximum(x, axis):
    return x - x.detach().amax(axis, keepdim=True) if x.numel() else x


@reference
def softmax(x, axis=-1):
    exps = shifted_by_maximum(x, axis).exp()
    return inexact(exps) / inexact(exps).sum(axis, keepdim=True)


@reference
def log_softmax(x, axis):
    shifted = shifted_by_maximum(x, axis)
    return inexact(shifted) - inexact(shifted.exp()).sum(axis, keepdim=True).log()


@reference
def softmax_loss(logits, labels):
    return -log_softmax(logits, 1).gather(1, labels[:, None]).mean()


@reference
def normalize(x, axis):
    return inexact(x) / torch.linalg.vector_norm(inexact(x), dim=axis, keepdim=True).clamp(min=1e-12)


def affine(x, gamma, beta):
    return scale(x, 1 if gamma is None else gamma, beta)


@reference
def batch_norm(x, mean, var, gamma=None, beta=None):
    return affine((x - along(mean, x)) / torch.sqrt(along(var, x) + 1e-5), gamma, beta)


@reference
def batch_norm_train(x, gamma=None, beta=None, running_mean=None, running_var=None):
    axes = (0, *range(2, x.ndim))
    for running, statistic in ((running_mean, x.mean(axes)), (running_var, x.var(axes))):
        if running is not None:
            running.mul_(0.9).add_(0.1 * statistic.detach())
    return affine(standardised(x, axes), gamma, beta), x.mean(axes), torch.rsqrt(x.var(axes, correction=0) + 1e-5)


@reference
def layer_norm(x, gamma=None, beta=None, axis=-1):
    y = standardised(x, tuple(range(axis % x.ndim, x.ndim)))
    return y * (1 if gamma is None else gamma) + (0 if beta is None else beta)


@reference
def rms_norm(x, gamma=None, axis=-1):
    y = inexact(x) * inexact(torch.rsqrt((x * x).mean(tuple(range(axis % x.ndim, x.ndim)), keepdim=True) + 1e-6))
    return y * (1 if gamma is None else gamma)


@reference
def rotary(x, cos, sin, interleaved=False):
    pairs = torch.arange(x.shape[-1])
    pairs = torch.stack([pairs[::2], pairs[1::2]]) if interleaved else pairs.reshape(2, len(pairs) // 2)
    places = pairs.flatten().argsort()
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (torch.cat([each, each], -1)[..., places] for each in (cos, sin))
    return inexact(x * cos) + inexact(torch.cat([-x[..., pairs[1]], x[..., pairs[0]]], -1)[..., places] * sin)


@reference
def update_cache(cache, x, position, axis):
    for item, start in enumerate(torch.as_tensor(position).expand(len(x)).tolist()):
        cache[(item, *[slice(None)] * (axis - 1), slice(start, start + x.shape[axis]))] = x[item]


@reference
def group_norm(x, groups, gamma=None, beta=None):
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    return affine(standardised(grouped, 2).reshape(x.shape), gamma, beta)


@reference
def fully_connected(x, weights, bias=None):
    return F.linear(x.flatten(1), weights.flatten(1), bias)


@reference
def convolution(x, weights, bias=None, residual=None, **options):
    return getattr(F, f"conv{x.ndim - 2}d")(x, weights, bias, **options) + (0 if residual is None else residual)


@reference
def deconvolution(x, weights, bias=None, **options):
    return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weights, bias, **options)


@reference
def pooling(x, mode, size=None, **options):
    return getattr(F, f"{'max' if mode == 'max' else 'avg'}_pool{x.ndim - 2}d")(x, size or x.shape[2:], **options)


@reference
def attention(q, k, v, mask=None, causal=False, key_length=None):
    k, v = (each.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for each in (k, v))
    length = torch.as_tensor(k.shape[2] if key_length is None else key_length).reshape(-1, 1, 1, 1)
    queries, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    k, v = (torch.where(keys[:, None] < length, each, 0) for each in (k, v))
    logits = q @ k.mT * max(q.shape[3], 1) ** -0.5
    if mask is not None:
        logits = torch.where(mask, logits, -math.inf) if mask.dtype == torch.bool else logits + mask
    last = {False: length, True: queries, "end": queries + length - q.shape[2]}[causal]
    logits = torch.where((keys < length) & (keys <= last), logits, -math.inf)
    masked = (logits == -math.inf).all(-1, keepdim=True)
    return torch.where(masked, 0, softmax(torch.where(masked, 0, logits))) @ v


@reference
def reduce(x, mode, axis=None, keepdims=False):
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    # A leading axis of size 1 is always reduced, since to PyTorch no axes means all.
    y, axes = x[None], [0, *(each % x.ndim + 1 for each in axes)]
    if mode == "prod":
        y = functools.reduce(lambda y, axis: y.prod(axis, keepdim=True), axes, y)
    else:
        y = getattr(torch, {"max": "amax", "min": "amin"}.get(mode, mode))(y, axes, keepdim=True)
    return y[0] if keepdims else y.squeeze(axes)


@reference
def cumsum(x, axis, reverse):
    return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


@reference
def dropout(x, p, seed):
    kept = dp.dropout(device(np.ones(x.shape, "float32")), p, seed=seed).asnumpy() != 0
    return x * (tensor(kept).double() / (1 - p))


@reference
def scatter(x, indices, updates, axis, mode):
    indices = indices % x.shape[axis]
    if mode == "set":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, {"add": "sum", "max": "amax", "min": "amin"}[mode])


@reference
def pad(x, widths, mode, value):
    if mode == "constant":
        return F.pad(x, [each for pair in widths[::-1] for each in pair], value=value).clone()
    for axis, pair in enumerate(widths):
        x = x.index_select(axis, tensor(np.pad(np.arange(x.shape[axis]), pair, mode)))
    return x


FUNCTIONS |= {
    "argmax": lambda x, axis, keepdims, smallest: (torch.argmin if smallest else torch.argmax)(x, axis, keepdims),
    "concatenate": torch.cat,
    "embed": F.embedding,
    "gather": lambda x, indices, axis: x.gather(axis, indices % x.shape[axis]),
    "gemm": operator.matmul,
    "lrn": F.local_response_norm,
    "upsample": lambda x, factor, mode: F.interpolate(x, scale_factor=factor, mode=mode),
}


def gradients(name, dy, *args, **kwargs):
    """Of the function `name` by autograd, for each positional argument that is a floating array or None."""
    variables = []

    def variable(x):
        if isinstance(x, list):
            return list(map(variable, x))
        if x is None or (isinstance(x, torch.Tensor) and x.is_floating_point()):
            variables.append(x := x if x is None else x.detach().clone().requires_grad_())
        return x

    FUNCTIONS[name](*map(variable, args), **kwargs).backward(dy)
    return [x if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in variables]


def _first_gradient(name, *args, **kwargs):
    return gradients(name, *args, **kwargs)[0]


def _input_gradient(name, dy, weights, shape, **options):
    return gradients(name, dy, tensor(np.zeros(shape)), weights, **options)[0]


def _weight_gradients(name, *args, **kwargs):
    return gradients(name, *args, **kwargs)[1:]


@reference
def batch_norm_grad(dy, x, mean, inv_std, gamma):
    x, gamma, beta = (each.detach().clone().requires_grad_() for each in (x, gamma, gamma))
    return torch.autograd.grad(batch_norm_train(x, gamma, beta)[0], (x, gamma, beta), dy)


for _name in ("attention", "concatenate", "deconvolution", "gemm", "group_norm", "layer_norm", "rms_norm"):
    FUNCTIONS[f"{_name}_grad"] = functools.partial(gradients, _name)
for _name in ("convolution", "fully_connected"):
    FUNCTIONS[f"{_name}_grad_input"] = functools.partial(_input_gradient, _name)
    FUNCTIONS[f"{_name}_grad_weights"] = functools.partial(_weight_gradients, _name)
FUNCTIONS |= {
    "activation_grad_params": functools.partial(_weight_gradients, "activation"),
    "scale_grad_input": scale,
    "scale_grad_weights": functools.partial(_weight_gradients, "scale"),
    "softmax_loss_grad": functools.partial(_first_gradient, "softmax_loss", tensor(1.0)),
}
for _name in list(FUNCTIONS):
    FUNCTIONS.setdefault(f"{_name}_grad", functools.partial(_first_gradient, _name))


def noise(size, seed):
    """A relative error of up to `size`. Zeros stay exact. A negative size gives the opposite error."""
    generator = torch.Generator().manual_seed(seed)
    return lambda x: x * (1 + size * (2 * torch.rand(x.shape, generator=generator, dtype=x.dtype) - 1))


def rounding(dtype):
    return lambda x: x.to(getattr(torch, dtype)).double()


class Library:
    """Stands in for dpprims in a program. `error` is applied to every floating result."""

    def __init__(self, error):
        _error.set(error)
        self.all_finite = True
        functions = {name: functools.partial(self._call, function) for name, function in FUNCTIONS.items()}
        functions["update_cache"] = update_cache  # it writes to its operand, and does not round
        self.namespace = {
            "dp": SimpleNamespace(**functions, stop_gradient=torch.detach),
            "broadcast": torch.broadcast_to,
            "reverse": lambda x, axis: x.flip(axis),
            "inf": math.inf,
            "nan": math.nan,
        }

    def perturbed(self, x):
        if isinstance(x, list | tuple):
            return list(map(self.perturbed, x))
        if not isinstance(x, torch.Tensor):
            return x
        if not x.is_floating_point():
            return x.clone()  # autograd may save it, and the program may overwrite it
        self.all_finite &= bool(x.isfinite().all())
        return inexact(x)

    def _call(self, function, *args, out=None, **kwargs):
        fused = kwargs.pop("activation", None)
        kwargs |= {name: self.perturbed(kwargs[name]) for name in ("mask", "residual") if name in kwargs}
        y = self.perturbed(function(*self.perturbed(args), **kwargs))
        if fused and isinstance(y, list):
            return [self.perturbed(activation(y[0], fused)), *y[1:]]
        y = self.perturbed(activation(y, fused)) if fused else y
        return y if out is None else out.copy_(y)

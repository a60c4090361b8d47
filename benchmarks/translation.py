"""A PyTorch module of the benchmarks as a dpprims function of the same parameters."""

from typing import Any

import dpnp
from torch import nn

import dpprims as dp
from benchmarks.architectures import Residual


def parameters_of(model: nn.Module) -> dict[str, Any]:
    return {name: dpnp.asarray(x.numpy(), order="C") for name, x in model.state_dict().items() if x.is_floating_point()}


def forward(module: nn.Module, params: dict[str, Any], x: Any, prefix: str = "") -> Any:
    def own(*names: str) -> list[Any]:
        return [params.get(prefix + name) for name in names]

    def child(name: str, x: Any) -> Any:
        return forward(module.get_submodule(name), params, x, f"{prefix}{name}.")

    match module:
        case nn.Sequential():
            for name, _ in module.named_children():
                x = child(name, x)
            return x
        case Residual():
            return child("body", x) + child("shortcut", x)
        case nn.Conv2d():
            options = {"stride": module.stride, "padding": module.padding, "groups": module.groups}
            return dp.convolution(x, *own("weight", "bias"), **options)
        case nn.BatchNorm1d() | nn.BatchNorm2d():
            gamma, beta, mean, var = own("weight", "bias", "running_mean", "running_var")
            if not module.training:
                return dp.batch_norm(x, mean, var, gamma, beta)
            return dp.batch_norm_train(x, gamma, beta, running_mean=mean, running_var=var).y
        case nn.Linear():
            return dp.fully_connected(x.reshape(-1, x.shape[-1]), *own("weight", "bias")).reshape(*x.shape[:-1], -1)
        case nn.LayerNorm():
            return dp.layer_norm(x, *own("weight", "bias"))
        case nn.TransformerEncoderLayer():
            (batch, length, width), heads = x.shape, module.self_attn.num_heads
            qkv = dp.fully_connected(x.reshape(-1, width), *own("self_attn.in_proj_weight", "self_attn.in_proj_bias"))
            mixed = dp.attention(*qkv.reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4))
            x = child("norm1", x + child("self_attn.out_proj", mixed.swapaxes(1, 2).reshape(x.shape)))
            return child("norm2", x + child("linear2", dp.activation(child("linear1", x), "gelu")))
        case nn.Embedding():
            return dp.embed(x, *own("weight"))
        case nn.MaxPool2d():
            return dp.pooling(x, "max", module.kernel_size, stride=module.stride, padding=module.padding)
        case nn.AdaptiveAvgPool2d():
            return dp.pooling(x, "average")
        case nn.Flatten():
            return x.reshape(x.shape[0], -1)
        case nn.ReLU():
            return dp.activation(x, "relu")
        case nn.ReLU6():
            return dp.activation(x, "clamp", 0, 6)
        case nn.Identity():
            return x
    raise TypeError(f"there is no translation of {type(module).__name__}")

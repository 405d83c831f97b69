"""Rewriting a checkpoint's tensors in the file formats of AWQ, GPTQ, FP8 and MXFP4, by rounding to the nearest."""

from collections.abc import Callable
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
_GROUP = 128
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(64)]
_CONFIGS: dict[str, dict[str, Any]] = {
    "awq": {"bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"},
    "gptq": {"bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False},
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [_GROUP, _GROUP], "modules_to_not_convert": _ROUTERS},
    "mxfp4": {"modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]},
}


def config_for(method: str) -> dict[str, Any]:
    """The `quantization_config` of a converted model."""
    return {"quant_method": method, **_CONFIGS[method]}


def _nibbles(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Values from 0 to 15 by input and output, with 8 for zero, and a scale for each group of inputs."""
    groups = weight.float().t().unflatten(0, (-1, _GROUP))
    scales = groups.abs().amax(1, keepdim=True) / 7
    return ((groups / scales).round() + 8).flatten(0, 1).int(), scales[:, 0].half()


def _packed(nibbles: torch.Tensor, order: Any = slice(None)) -> torch.Tensor:
    """Each eight of the last axis in one word."""
    return (nibbles.unflatten(-1, (-1, 8))[..., order] << torch.arange(0, 32, 4)).sum(-1).int()


def _awq(weight: torch.Tensor) -> Tensors:
    nibbles, scales = _nibbles(weight)
    zeros = _packed(torch.full(scales.shape, 8))
    return {".qweight": _packed(nibbles, _AWQ_ORDER), ".qzeros": zeros, ".scales": scales}


def _gptq(weight: torch.Tensor) -> Tensors:
    nibbles, scales = _nibbles(weight)
    zeros = _packed(torch.full(scales.shape, 7))  # The format stores them less one.
    groups = torch.arange(len(nibbles), dtype=torch.int32) // _GROUP
    return {".qweight": _packed(nibbles.t()).t(), ".qzeros": zeros, ".scales": scales, ".g_idx": groups}


def _fp8(weight: torch.Tensor) -> Tensors:
    blocks = weight.float().unflatten(1, (-1, _GROUP)).unflatten(0, (-1, _GROUP))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
    return {".weight": values, ".weight_scale_inv": scales[:, 0, :, 0]}


def _mxfp4(experts: torch.Tensor) -> Tensors:
    groups = experts.float().transpose(1, 2).unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    values = torch.tensor(_FP4_VALUES)
    magnitudes = torch.bucketize((groups.abs() / 2**exponents).contiguous(), (values[1:] + values[:-1]) / 2)
    codes = (magnitudes + 8 * (groups < 0)).to(torch.uint8)
    return {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": (exponents[..., 0] + 127).to(torch.uint8)}


_METHODS: dict[str, Callable[[torch.Tensor], Tensors]] = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "mxfp4": _mxfp4}


def convert(tensors: Tensors, method: str) -> Tensors:
    """The tensors must be on torch's default device."""
    converted: Tensors = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj" if method == "mxfp4" else "_proj.weight"):
            pieces = _METHODS[method](tensor).items()
            converted |= {name.removesuffix(".weight") + suffix: piece.contiguous() for suffix, piece in pieces}
        else:
            converted[name] = tensor
    return converted

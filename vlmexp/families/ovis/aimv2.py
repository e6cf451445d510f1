"""The AIMv2 tower under Apple's module names, which Ovis2 checkpoints and their adapters use."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class Block(GradientCheckpointingLayer):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.intermediate_size, config.use_bias
        self.heads = config.num_attention_heads
        self.norm_1 = LlamaRMSNorm(width, config.rms_norm_eps)
        self.norm_2 = LlamaRMSNorm(width, config.rms_norm_eps)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width, config.qkv_bias), "proj": nn.Linear(width, width, bias)}
        )
        self.mlp = nn.ModuleDict(
            {
                "fc1": nn.Linear(width, inner, bias),
                "fc2": nn.Linear(inner, width, bias),
                "fc3": nn.Linear(width, inner, bias),
            }
        )

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.attn["qkv"](self.norm_1(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.attn["proj"](scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        normed = self.norm_2(hidden)
        return hidden + self.mlp["fc2"](silu(self.mlp["fc1"](normed)) * self.mlp["fc3"](normed))


class Patches(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, side = config.hidden_size, config.patch_size
        self.patchifier = nn.ModuleDict(
            {
                "proj": nn.Conv2d(config.num_channels, width, side, side),
                "norm": LlamaRMSNorm(width, config.rms_norm_eps),
            }
        )
        self.pos_embed = nn.Parameter(torch.zeros(1, (config.image_size // side) ** 2, width))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.patchifier["norm"](self.patchifier["proj"](pixels).flatten(2).transpose(1, 2)) + self.pos_embed


class Aimv2(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.preprocessor = Patches(config)
        blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        final_norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.trunk = nn.ModuleDict({"blocks": nn.ModuleList(blocks), "post_trunk_norm": final_norm})

"""XComposer2: Llama's arithmetic under InternLM2's names, with a pretrained low-rank branch at image positions."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, CLIPVisionConfig, CLIPVisionModel, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaRMSNorm, LlamaRotaryEmbedding, apply_rotary_pos_emb

from vlmexp.attention.tree import attention_forward
from vlmexp.families.ported import native_config

# The original fixes these in its code and not in its config.
CLIP_LARGE_336 = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}
RANK_AND_SCALE = {"wqkv": (8, 2.0), "wo": (256, 1.0), "w1": (256, 1.0), "w2": (256, 1.0), "w3": (256, 1.0)}

_TEXT_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "rope_theta", "pad_token_id"),
)


class XComposerConfig(PreTrainedConfig):
    model_type = "vlmexp_xcomposer"
    sub_configs = {"text_config": AutoConfig, "vision_config": CLIPVisionConfig}

    text_config: Any = None
    vision_config: Any = None
    partial_lora_dropout: float = 0.0

    @classmethod
    def from_original(cls, original: dict[str, Any]) -> "XComposerConfig":
        text = {name: original[name] for name in _TEXT_FIELDS if name in original}
        # Dynamic scaling acts only on rows beyond max_position_embeddings, which are refused.
        if (scaling := original.get("rope_scaling")) and scaling["type"] != "dynamic":
            text["rope_scaling"] = scaling
        return cls(
            text_config=native_config(text, model_type="llama", attention_bias=original.get("bias", False)),
            vision_config=CLIPVisionConfig(**original.get("vision_config", CLIP_LARGE_336)),
        )


class Projections(nn.Module):
    """Linear layers, each with its partial LoRA beside it.

    The original nests that inside the layer. Kept apart, the layer is a plain one that adapters and quantization can
    replace.
    """

    def __init__(self, dropout: float, bias: bool, **shapes: tuple[int, int]) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        for name, (inputs, outputs) in shapes.items():
            rank, _ = RANK_AND_SCALE[name]
            self.add_module(name, nn.Linear(inputs, outputs, bias))
            self.add_module(f"{name}_Plora_A", nn.Linear(inputs, rank, bias=False))
            self.add_module(f"{name}_Plora_B", nn.Linear(rank, outputs, bias=False))

    def project(self, name: str, hidden: Tensor, image_slots: Tensor) -> Tensor:
        """The partial branch runs even on no positions, so that every rank makes the same calls."""
        output = getattr(self, name)(hidden)
        narrow = getattr(self, f"{name}_Plora_A")(self.dropout(hidden[:, image_slots]))
        extra = getattr(self, f"{name}_Plora_B")(narrow)
        return output.index_add(1, image_slots, extra.to(output.dtype), alpha=RANK_AND_SCALE[name][1])


class Attention(Projections):
    is_causal = True

    def __init__(self, text: Any, dropout: float) -> None:
        width, key_heads = text.hidden_size, text.num_key_value_heads
        fused = (text.num_attention_heads + 2 * key_heads) * text.head_dim
        super().__init__(dropout, text.attention_bias, wqkv=(width, fused), wo=(width, width))
        self.num_key_value_groups = text.num_attention_heads // key_heads
        self.layout = (key_heads, self.num_key_value_groups + 2, text.head_dim)

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], image_slots: Tensor, **arguments: Any) -> Tensor:
        # For each key head: its query heads, then the key, then the value.
        fused = self.project("wqkv", hidden, image_slots).unflatten(-1, self.layout)
        query, key, value = (part.transpose(1, 2) for part in (fused[..., :-2, :].flatten(2, 3), *fused.unbind(3)[-2:]))
        query, key = apply_rotary_pos_emb(query, key, *rotation)
        output, _ = attention_forward(self, query, key, value, arguments.pop("attention_mask", None), **arguments)
        return self.project("wo", output.flatten(2), image_slots)


class FeedForward(Projections):
    def __init__(self, text: Any, dropout: float) -> None:
        widening = text.hidden_size, text.intermediate_size
        super().__init__(dropout, False, w1=widening, w3=widening, w2=widening[::-1])
        self.activation = ACT2FN[text.hidden_act]

    def forward(self, hidden: Tensor, image_slots: Tensor) -> Tensor:
        gated = self.activation(self.project("w1", hidden, image_slots)) * self.project("w3", hidden, image_slots)
        return self.project("w2", gated, image_slots)


class Layer(GradientCheckpointingLayer):
    def __init__(self, text: Any, dropout: float) -> None:
        super().__init__()
        self.attention_norm = LlamaRMSNorm(text.hidden_size, text.rms_norm_eps)
        self.attention = Attention(text, dropout)
        self.ffn_norm = LlamaRMSNorm(text.hidden_size, text.rms_norm_eps)
        self.feed_forward = FeedForward(text, dropout)

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], image_slots: Tensor, **arguments: Any) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), rotation, image_slots, **arguments)
        return hidden + self.feed_forward(self.ffn_norm(hidden), image_slots)


class Decoder(nn.Module):
    def __init__(self, config: XComposerConfig) -> None:
        super().__init__()
        self.config = text = config.text_config
        self.tok_embeddings = nn.Embedding(text.vocab_size, text.hidden_size, text.pad_token_id)
        self.layers = nn.ModuleList(Layer(text, config.partial_lora_dropout) for _ in range(text.num_hidden_layers))
        self.norm = LlamaRMSNorm(text.hidden_size, text.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(text)

    def forward(self, inputs_embeds: Tensor, position_ids: Tensor, **arguments: Any) -> tuple[Tensor]:
        hidden, rotation = inputs_embeds, self.rotary_emb(inputs_embeds, position_ids)
        for layer in self.layers:
            hidden = layer(hidden, rotation=rotation, **arguments)
        return (self.norm(hidden),)


class Separators(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.row_end = nn.Parameter(torch.zeros(1, 1, 1, width))
        self.view_end = nn.Parameter(torch.zeros(1, 1, width))

    def forward(self) -> Tensor:
        return torch.cat([self.row_end[0], self.view_end], 1)


class XComposerModel(PreTrainedModel):
    config: XComposerConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: XComposerConfig) -> None:
        super().__init__(config)
        text, merged = config.text_config, 4 * config.vision_config.hidden_size
        self.model = Decoder(config)
        self.output = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.vit = nn.ModuleDict({"vision_tower": CLIPVisionModel(config.vision_config)})
        self.separators = Separators(merged)
        self.vision_proj = nn.Sequential(
            nn.Linear(merged, text.hidden_size), nn.GELU(), nn.Linear(text.hidden_size, text.hidden_size)
        )
        self.post_init()

    def get_decoder(self) -> nn.Module:
        return self.model

    def get_input_embeddings(self) -> nn.Module:
        return self.model.tok_embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.output


register_checkpoint_conversion_mapping(
    XComposerModel.__name__,
    [
        WeightRenaming("plora_sub_GN", "separators.row_end"),
        WeightRenaming("plora_glb_GN", "separators.view_end"),
        *(WeightRenaming(rf"\.{name}\.Plora_", f".{name}_Plora_") for name in RANK_AND_SCALE),
    ],
    overwrite=True,
)

"""What the blueprints share."""

from pathlib import Path
from typing import Any

import torch


def shape(width: int, mlp_width: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **others,
    }


TINY_TEXT = shape(32, 48, 2, 4, num_key_value_heads=2, head_dim=8, max_position_embeddings=4096)
TINY_VISION = shape(16, 24, 2, 2, image_size=32, patch_size=8)


def save(folder: Path, *pieces: Any) -> None:
    for piece in pieces:
        piece.save_pretrained(folder)


def token_ids(tokenizer: Any) -> dict[str, int]:
    """The fields of a text config that follow from its tokenizer."""
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    return {"vocab_size": len(tokenizer), **special}


@torch.no_grad()
def roughen(model: torch.nn.Module) -> torch.nn.Module:
    """At the usual scale a tiny model barely notices its input, and would hide a wrong mask or image."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model

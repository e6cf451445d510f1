"""Transformer sizes in transformers' config names."""

from typing import Any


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

"""Ovis2.5 in both layouts, Ovis2 and Ovis1.6."""

from pathlib import Path
from typing import Any

import transformers as hf

from random_models.common import TINY_TEXT, TINY_VISION, save, shape, token_ids
from random_models.popular import CHATML_TEMPLATE, chatml_tokenizer
from random_models.tokenizer import make_tokenizer
from vlmexp.families.ovis.ovis2_5 import translate_config
from vlmexp.families.ovis.templates import THINKING
from vlmexp.files import write_json

PIXELS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7], "resample": 3}
TINY_SIZE = {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
_SIGLIP2 = shape(1152, 4304, 27, 16, image_size=512, patch_size=16, window_size=112)


def tiny_ovis2_5(folder: Path) -> None:
    """With a windowed layer and a tied head."""
    vit = TINY_VISION | {"window_size": 32, "fullatt_block_indexes": "1"}
    _ovis2_5(folder, TINY_TEXT | {"tie_word_embeddings": True}, vit, visual_vocab_size=40)
    write_json(folder / "vlmexp.json", {"processor": {"min_pixels": 32 * 32, "max_pixels": 64 * 64}})


def ovis2_5_2b(folder: Path) -> None:
    _ovis2_5(folder, shape(2048, 6144, 28, 16, tie_word_embeddings=True, **_QWEN3), _SIGLIP2)


def ovis2_5_9b(folder: Path) -> None:
    _ovis2_5(folder, shape(4096, 12288, 36, 32, tie_word_embeddings=False, **_QWEN3), _SIGLIP2)


def tiny_ovis2_5_native(folder: Path) -> None:
    """Its window is one token, with which transformers' own class is right."""
    ends = ("token", "start_token", "end_token")
    names = {f"{kind}_{end}": f"<{kind}_{end}>" for kind in ("image", "video") for end in ends}
    tokenizer = chatml_tokenizer(**names)
    config = translate_config(_original_config(tokenizer, TINY_TEXT, TINY_VISION | {"window_size": 16}, 40))
    config.update({f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()})
    images = hf.Ovis2_5ImageProcessorPil(size=TINY_SIZE, patch_size=8)
    template = THINKING.replace("<image>", names["image_token"])
    save(folder, config, hf.Ovis2_5Processor(images, tokenizer, hf.Ovis2_5VideoProcessor(), template))


def _ovis2_5(folder: Path, llm: dict[str, Any], vit: dict[str, Any], visual_vocab_size: int = 65536) -> None:
    tokenizer = chatml_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    save(folder, tokenizer)
    write_json(folder / "config.json", _original_config(tokenizer, llm, vit, visual_vocab_size))
    write_json(folder / "preprocessor_config.json", PIXELS)


def _original_config(tokenizer: Any, llm: dict[str, Any], vit: dict[str, Any], words: int) -> dict[str, Any]:
    return {
        "architectures": ["Ovis2_5"],
        "model_type": "ovis2_5",
        "visual_vocab_size": words,
        "llm_config": {"model_type": "qwen3", "rope_theta": 1e6, **token_ids(tokenizer), **llm},
        "vit_config": {"hidden_stride": 2, **vit},
    }


def tiny_ovis2(folder: Path) -> None:
    llm = {"model_type": "qwen2", "tie_word_embeddings": True}
    _ovis(folder, chatml_tokenizer(), "Qwen", llm, {"model_type": "aimv2", "qkv_bias": False}, hidden_stride=2)


def tiny_ovis1_6(folder: Path) -> None:
    """Gemma 2, which caps its scores and scales its input, and a grid that the stride does not divide."""
    tokenizer = make_tokenizer(["<eos>", "<start_of_turn>", "<end_of_turn>"], bos="<bos>", eos_token="<eos>")
    llm = {"model_type": "gemma2", "sliding_window": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0}
    llm |= {"query_pre_attn_scalar": 6}
    _ovis(folder, tokenizer, "Gemma", llm, {"model_type": "siglip_vision_model"}, hidden_stride=3)
    template = CHATML_TEMPLATE.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>")
    write_json(folder / "vlmexp.json", {"chat_template": template})  # Gemma's own takes no system message


def tiny_ovis_clip(folder: Path) -> None:
    special = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    tokenizer = make_tokenizer(special, bos="<|begin_of_text|>", eos_token="<|eot_id|>")
    backbone = {"model_type": "clip_vision_model"}
    _ovis(folder, tokenizer, "Llama3", {"model_type": "llama"}, backbone, drop_cls_token=True, depths=[1])


def _ovis(
    folder: Path, tokenizer: Any, chat: str, llm: dict[str, Any], backbone: dict[str, Any], **visual: Any
) -> None:
    config = {
        "architectures": ["Ovis"],
        "model_type": "ovis",
        "conversation_formatter_class": f"{chat}ConversationFormatter",
        "llm_config": TINY_TEXT | token_ids(tokenizer) | llm,
        "visual_tokenizer_config": {"vocab_size": 40, "backbone_config": TINY_VISION | backbone, **visual},
    }
    save(folder, tokenizer)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", PIXELS)

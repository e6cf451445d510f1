"""Tiny Qwen, LLaVA, Gemma and InternVL models."""

from pathlib import Path
from typing import Any

import transformers as hf

from random_models.common import TINY_TEXT, TINY_VISION, save, shape, token_ids
from random_models.tokenizer import make_tokenizer
from vlmexp.families.ported import turns

CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML_TEMPLATE = turns(
    r"{{ '<|im_start|>' + role + '\n' + text + '<|im_end|>\n' }}", r"{{ '<|im_start|>assistant\n' }}"
)
# As published: a turn's images go before its text, and no token ends an answer.
LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper + ': ' if message.role != 'system' }}"
    r"{% for item in message.content if item.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for item in message.content if item.type == 'text' %}{{ item.text + ' ' }}{% endfor %}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)


def chatml_tokenizer(**named: str) -> Any:
    return make_tokenizer(
        [*CHATML, *named.values()], eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=named
    )


def tiny_qwen2_5_vl(folder: Path) -> None:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"window_size": 16, "fullatt_block_indexes": [1]}
    processor = hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor()
    _qwen(folder, hf.Qwen2_5_VLConfig, *processor, {"rope_parameters": rope}, vision)


def qwen2_5_vl_7b(folder: Path) -> None:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = shape(3584, 18944, 28, 28, num_key_value_heads=4, head_dim=128, vocab_size=152064, rope_parameters=rope)
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    processor = hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor()
    text["max_position_embeddings"] = 128000
    _qwen(folder, hf.Qwen2_5_VLConfig, *processor, text, vision | {"patch_size": 14}, (56, 1024), tied=False)


def tiny_qwen3_vl(folder: Path) -> None:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    processor = hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor()
    _qwen(folder, hf.Qwen3VLConfig, *processor, {"rope_parameters": rope}, vision)


def tiny_qwen3_5(folder: Path) -> None:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text: dict[str, Any] = {"rope_parameters": rope, "layer_types": ["linear_attention", "full_attention"]}
    text |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    _qwen(
        folder, hf.Qwen3_5Config, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor(), text, {"num_position_embeddings": 16}
    )


def _qwen(
    folder: Path,
    config: Any,
    processor: Any,
    videos: Any,
    text: dict[str, Any],
    vision: dict[str, Any],
    sides: tuple[int, int] = (16, 36),
    tied: bool = True,
) -> None:
    names = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer = chatml_tokenizer(**names)
    images = hf.Qwen2VLImageProcessor(
        patch_size=vision.get("patch_size", 4), size={"shortest_edge": sides[0] ** 2, "longest_edge": sides[1] ** 2}
    )
    template = CHATML_TEMPLATE.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    sizes = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    save(
        folder,
        processor(images, tokenizer, videos, chat_template=template),
        config(
            text_config=TINY_TEXT | token_ids(tokenizer) | text,
            vision_config=sizes | {"patch_size": 4} | vision,
            tie_word_embeddings=tied,
            **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
        ),
    )


def tiny_llava(folder: Path) -> None:
    _llava(folder, hf.LlavaConfig, hf.LlavaProcessor, hf.CLIPImageProcessor, LLAVA_TEMPLATE)


def tiny_llava_next(folder: Path) -> None:
    template = turns("{{ role | upper + ': ' + text + ('</s>' if role == 'assistant' else ' ') }}", "ASSISTANT:")
    classes = hf.LlavaNextConfig, hf.LlavaNextProcessor, hf.LlavaNextImageProcessor
    _llava(folder, *classes, template, image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]])


def _llava(folder: Path, config: Any, processor: Any, images: Any, template: str, **grid: Any) -> None:
    tokenizer = make_tokenizer(["</s>", "<image>"], bos="<s>", metaspace=True, eos_token="</s>", pad_token="<unk>")
    image_processor = images(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, **grid)
    save(
        folder,
        processor(image_processor, tokenizer, 8, "default", chat_template=template, num_additional_image_tokens=1),
        config(
            text_config=TINY_TEXT | token_ids(tokenizer) | {"model_type": "llama"},
            vision_config=TINY_VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 3},
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            **grid,
        ),
    )


def tiny_gemma3(folder: Path) -> None:
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = ["<eos>", "<start_of_turn>", "<end_of_turn>", *names.values()]
    tokenizer = make_tokenizer(special, bos="<bos>", eos_token="<eos>", pad_token="<unk>", extra_special_tokens=names)
    template = turns(
        r"{{ '<start_of_turn>' + role.replace('assistant', 'model') + '\n' + text + '<end_of_turn>\n' }}",
        r"{{ '<start_of_turn>model\n' }}",
        "{{ bos_token }}",
    ).replace("<image>", "<start_of_image>")
    windows = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 6}
    save(
        folder,
        hf.Gemma3Processor(hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}), tokenizer, template, 4),
        hf.Gemma3Config(
            text_config=TINY_TEXT | token_ids(tokenizer) | windows,
            vision_config=TINY_VISION | {"vision_use_head": False},
            mm_tokens_per_image=4,
            **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
        ),
    )


def tiny_internvl(folder: Path) -> None:
    tokenizer = chatml_tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    template = CHATML_TEMPLATE.replace("<image>", r"<IMG_CONTEXT>\n")
    save(
        folder,
        hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, template),
        hf.InternVLConfig(
            text_config=TINY_TEXT | token_ids(tokenizer) | {"model_type": "qwen2"},
            vision_config=TINY_VISION,
            image_token_id=tokenizer.context_image_token_id,
            image_seq_length=4,
        ),
    )

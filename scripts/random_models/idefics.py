"""SmolVLM, Idefics3 and Idefics2."""

from pathlib import Path
from typing import Any

import transformers as hf

from random_models.common import TINY_TEXT, TINY_VISION, save, shape, token_ids
from random_models.tokenizer import make_tokenizer
from vlmexp.files import edit_json

TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for item in message.content %}{{ '<image>' if item.type == 'image' else item.text }}{% endfor %}"
    "{{ '<end_of_utterance>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
IMAGE_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]


def tiny_idefics3(folder: Path) -> None:
    save(folder, *_idefics3(TINY_TEXT, TINY_VISION, tiles_across=2, scale_factor=2))


def tiny_smolvlm(folder: Path) -> None:
    save(folder, *_idefics3(TINY_TEXT, TINY_VISION, tiles_across=2, scale_factor=2, prefix="SmolVLM"))


def smolvlm_256m(folder: Path) -> None:
    text = shape(576, 1536, 30, 9, num_key_value_heads=3, vocab_size=49280, max_position_embeddings=8192)
    save(
        folder,
        *_idefics3(text, shape(768, 3072, 12, 12, image_size=512, patch_size=16), tiles_across=4, scale_factor=4),
    )


def idefics3_1b(folder: Path) -> None:
    """No published model: SmolVLM-256M's tower on a decoder of a billion parameters."""
    text = shape(2048, 5632, 20, 32, num_key_value_heads=4, vocab_size=32000, max_position_embeddings=8192)
    vision = shape(768, 3072, 12, 12, image_size=512, patch_size=16)
    save(folder, *_idefics3(text, vision, tiles_across=1, scale_factor=4))


def tiny_idefics2(folder: Path) -> None:
    perceiver = {"resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": 8}
    text = TINY_TEXT | {"sliding_window": 24}  # shorter than most test rows
    save(folder, *_idefics2(text, TINY_VISION, perceiver | {"num_key_value_heads": 1}, shortest_edge=16))


def tiny_idefics2_base(folder: Path) -> None:
    """No chat template, and tables that end just before the token that ends a turn."""
    tiny_idefics2(folder)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "config.json", lambda c: c["text_config"].update(vocab_size=c["text_config"]["vocab_size"] - 1))


def idefics2_8b(folder: Path) -> None:
    text = {"vocab_size": 32003, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
    save(folder, *_idefics2(text, shape(1152, 4304, 27, 16, image_size=980, patch_size=14), {}, shortest_edge=378))


def _idefics3(
    text: dict[str, Any], vision: dict[str, Any], tiles_across: int, scale_factor: int, prefix: str = "Idefics3"
) -> tuple[Any, Any]:
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|im_start|>", "<global-img>", "<video>", *grid, *IMAGE_TOKENS]
    # Padding with the stop token shows up any target mask that is derived from the pad id.
    stop = "<end_of_utterance>"
    tokenizer = make_tokenizer(special, bos_token="<|im_start|>", eos_token=stop, pad_token=stop)
    side = vision["image_size"]
    parts = {
        "image_processor": getattr(hf, f"{prefix}ImageProcessor")(
            size={"longest_edge": side * tiles_across}, max_image_size={"longest_edge": side}
        ),
        **({"video_processor": hf.SmolVLMVideoProcessor()} if prefix == "SmolVLM" else {}),
    }
    processor = getattr(hf, f"{prefix}Processor")(
        **parts,
        tokenizer=tokenizer,
        image_seq_len=(side // vision["patch_size"] // scale_factor) ** 2,
        chat_template="<|im_start|>" + TEMPLATE,
    )
    config = getattr(hf, f"{prefix}Config")(
        text_config={"model_type": "llama", **token_ids(tokenizer), **text},
        vision_config=vision,
        scale_factor=scale_factor,
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )
    return config, processor


def _idefics2(
    text: dict[str, Any], vision: dict[str, Any], perceiver: dict[str, Any], shortest_edge: int
) -> tuple[Any, Any]:
    tokenizer = make_tokenizer(["</s>", *IMAGE_TOKENS], bos="<s>", metaspace=True, eos_token="</s>", pad_token="<unk>")
    images = hf.Idefics2ImageProcessor(size={"longest_edge": vision["image_size"], "shortest_edge": shortest_edge})
    processor = hf.Idefics2Processor(images, tokenizer, perceiver.get("resampler_n_latents", 64), TEMPLATE)
    text = {"model_type": "mistral", **token_ids(tokenizer), **text}
    config = hf.Idefics2Config(
        text_config=text,
        vision_config=vision,
        perceiver_config={"hidden_size": text.get("hidden_size", 4096), **perceiver},
        image_token_id=processor.image_token_id,
    )
    return config, processor

"""InternLM-XComposer2-4KHD."""

from pathlib import Path
from typing import Any

from random_models.common import TINY_TEXT, TINY_VISION, save, shape, token_ids
from random_models.tokenizer import make_tokenizer
from vlmexp.families.xcomposer.family import TURN_END, TURN_START
from vlmexp.files import write_json


def tiny(folder: Path) -> None:
    _write(folder, TINY_TEXT | {"vision_config": TINY_VISION})
    write_json(folder / "vlmexp.json", {"processor": {"hd_num": 4}})


def full_size(folder: Path) -> None:
    _write(folder, shape(4096, 14336, 32, 32, num_key_value_heads=8, vocab_size=92544, max_position_embeddings=32768))


def _write(folder: Path, sizes: dict[str, Any]) -> None:
    tokenizer = make_tokenizer(["</s>", TURN_END, TURN_START], bos="<s>", eos_token="</s>", pad_token="</s>")
    config = {
        "architectures": ["InternLM2ForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_internlm_xcomposer2.InternLMXComposer2ForCausalLM"},
        "model_type": "internlm2",
        "max_length": 16384,
        "rope_theta": 1e6,
    }
    save(folder, tokenizer)
    write_json(folder / "config.json", config | token_ids(tokenizer) | sizes)

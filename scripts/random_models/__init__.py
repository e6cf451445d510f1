"""Checkpoints with random weights, built offline: tiny ones for the tests and full-size ones for the benchmark."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from random_models import idefics, ovis, popular, xcomposer
from random_models.common import roughen
from vlmexp.config.schema import ModelConfig
from vlmexp.families import open_family
from vlmexp.pretrained import Checkpoint

Blueprint = Callable[[Path], None]  # writes all of a checkpoint but its weights

TINY: dict[str, Blueprint] = {
    "idefics3": idefics.tiny_idefics3,
    "smolvlm": idefics.tiny_smolvlm,
    "idefics2": idefics.tiny_idefics2,
    "qwen2_5_vl": popular.tiny_qwen2_5_vl,
    "qwen3_vl": popular.tiny_qwen3_vl,
    "llava": popular.tiny_llava,
    "gemma3": popular.tiny_gemma3,
    "internvl": popular.tiny_internvl,
    "ovis2_5_native": ovis.tiny_ovis2_5_native,
    "ovis2_5": ovis.tiny_ovis2_5,
    "ovis2": ovis.tiny_ovis2,
    "ovis1_6": ovis.tiny_ovis1_6,
    "xcomposer": xcomposer.tiny,
    # No family knows these two, and packing would be wrong for the first.
    "qwen3_5": popular.tiny_qwen3_5,
    "llava_next": popular.tiny_llava_next,
}
# Variants that need tests of their own.
TINY_VARIANTS: dict[str, Blueprint] = {"idefics2_base": idefics.tiny_idefics2_base, "ovis_clip": ovis.tiny_ovis_clip}
FULL_SIZE: dict[str, Blueprint] = {
    "smolvlm-256m": idefics.smolvlm_256m,
    "idefics3-1b": idefics.idefics3_1b,
    "idefics2-8b": idefics.idefics2_8b,
    "ovis2.5-2b": ovis.ovis2_5_2b,
    "ovis2.5-9b": ovis.ovis2_5_9b,
    "qwen2.5-vl-7b": popular.qwen2_5_vl_7b,
    "xcomposer2-4khd": xcomposer.full_size,
}


def new_model(name: str, folder: Path, dtype: torch.dtype, device: str) -> Any:
    """Write the side files to `folder`, and make a model to match."""
    folder.mkdir(exist_ok=True)
    (TINY | TINY_VARIANTS | FULL_SIZE)[name](folder)
    family = open_family(Checkpoint.open(str(folder)), ModelConfig())
    torch.manual_seed(0)
    with torch.device(device):
        return family.new_model(dtype)


def build(name: str, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Path:
    model = new_model(name, folder, dtype, device)
    if name not in FULL_SIZE:
        roughen(model)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model.save_pretrained(scratch, max_shard_size="5GB" if name in FULL_SIZE else "120KB")
        for path in Path(scratch).glob("model*.safetensors*"):
            path.rename(folder / path.name)
    return folder

"""Checkpoints with random weights, built offline: tiny ones for the tests and full-size ones for the benchmark."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from random_models import idefics

Blueprint = Callable[[], tuple[Any, Any]]  # a config and a processor

TINY: dict[str, Blueprint] = {
    "idefics3": idefics.tiny_idefics3,
    "smolvlm": idefics.tiny_smolvlm,
    "idefics2": idefics.tiny_idefics2,
}
FULL_SIZE: dict[str, Blueprint] = {
    "smolvlm-256m": idefics.smolvlm_256m,
    "idefics2-8b": idefics.idefics2_8b,
}


def build(name: str, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Path:
    config, processor = (TINY | FULL_SIZE)[name]()
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    if name in TINY:
        _roughen(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def _roughen(model: torch.nn.Module) -> None:
    """At the usual scale a tiny model barely notices its input, and would hide a wrong mask or image."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1)

"""A run's final weights: an adapter if it has any LoRA, and otherwise a checkpoint in its base's layout."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from vlmexp.files import atomic
from vlmexp.model import VisionLanguageModel
from vlmexp.runs import Run
from vlmexp.vocabulary import ROWS
from vlmexp.weights.adapters import save_adapter
from vlmexp.weights.layout import write_checkpoint


def save_weights(model: VisionLanguageModel, weights: Mapping[str, Tensor], run: Run) -> None:
    """`weights` are those that trained, whole. They are stored in float32, so that nothing is lost."""
    family, net = model.family, model.net
    has_lora = hasattr(net, "peft_config")
    target = run.adapter if has_lora else run.model
    if target.exists():  # the job was stopped in its last evaluation
        return

    def update(name: str, weight: Tensor) -> tuple[str, Callable[[], Tensor]]:
        if not name.endswith(ROWS):
            return name, lambda: weight
        table = name.removesuffix(ROWS) + "weight"
        return table, lambda: torch.cat([net.get_parameter(table)[: -len(weight)].float(), weight])

    with atomic(target) as folder:
        folder.mkdir()
        if has_lora:
            save_adapter(family, net, weights, folder)
        else:
            write_checkpoint(family, net, dict(map(update, weights, weights.values())), folder, keep_dtype=False)

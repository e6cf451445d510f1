"""A run's final weights: an adapter if it has any LoRA, and otherwise a checkpoint in its base's layout."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from vlmexp.config.schema import QuantizationConfig
from vlmexp.files import atomic
from vlmexp.runs import Run
from vlmexp.tuning.assembly import Tuned
from vlmexp.tuning.vocabulary import ROWS
from vlmexp.weights.adapters import save_adapter
from vlmexp.weights.layout import write_checkpoint
from vlmexp.weights.stored import StoredModel


def save_weights(tuned: Tuned, weights: Mapping[str, Tensor], quantization: QuantizationConfig, run: Run) -> None:
    """`weights` are those that trained, whole. They are stored in float32, so that nothing is lost."""
    target = run.adapter if tuned.lora else run.model
    if target.exists():  # the job was stopped in its last evaluation
        return
    base = StoredModel(tuned.model.family)  # the model in training may be sharded, and lacks its frozen stages

    def update(name: str, weight: Tensor) -> tuple[str, Callable[[], Tensor]]:
        if not name.endswith(ROWS):
            return name, lambda: weight
        table = name.removesuffix(ROWS) + "weight"
        return table, lambda: torch.cat([base.loaded[table][: -len(weight)].float(), weight])

    with atomic(target) as folder:
        folder.mkdir()
        if tuned.lora:
            save_adapter(base, tuned.lora, weights, tuned.taken_from_base, quantization, folder)
        else:
            write_checkpoint(base, dict(map(update, weights, weights.values())), folder, keep_dtype=False)

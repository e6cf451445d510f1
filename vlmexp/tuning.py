"""What trains: a family's parts, each frozen, adapted with LoRA or tuned in full."""

from collections import Counter
from collections.abc import Iterable

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import PreTrainedModel

from vlmexp.config.schema import TuningConfig
from vlmexp.errors import VlmexpError, suggest
from vlmexp.families.base import Family, within
from vlmexp.lora import fuse_adapters
from vlmexp.model import VisionLanguageModel
from vlmexp.vocabulary import add_rows, train_rows


def module_paths(family: Family, parts: Iterable[str]) -> list[str]:
    for part in parts:
        if part not in family.parts:
            raise VlmexpError(f"Unknown part '{part}' in the tuning settings. {suggest(part, family.parts)}")
    return [path for part in parts for path in family.parts[part]]


def tune(family: Family, config: TuningConfig, dtype: torch.dtype, seed: int) -> VisionLanguageModel:
    """Load the family's model with frozen weights in `dtype`, and those that train in float32."""
    whole = module_paths(family, config.full)
    # Weights that train in full must not be rounded on their way to float32.
    net = family.load_model(torch.float32 if whole else dtype)
    add_rows(net, family.added_ids)
    net.requires_grad_(False)
    if config.lora:
        torch.manual_seed(seed)
        _add_adapters(net, lora_targets(family, net, config.lora), config)
    for name, weight in net.named_parameters(remove_duplicate=False):
        if within(name, whole) and not within(name, family.unused):
            weight.requires_grad_(True)
    if family.added_ids and not net.get_input_embeddings().weight.requires_grad:
        train_rows(net, family.added_ids)
    for weight in net.parameters():
        weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
    model = VisionLanguageModel(family, net, dtype)
    counts = count_parameters(model)
    for parts in (config.lora, config.full):
        for part in parts:
            trainable, total = counts[part]
            if not total and "vision" not in parts:
                raise VlmexpError(f"This model has no {part} part of its own: it lies within the vision part.")
            if total and not trainable:
                raise VlmexpError(f"The {part} part of this model has no linear layer for LoRA. Use tuning.full.")
    return model


def lora_targets(family: Family, net: PreTrainedModel, parts: Iterable[str]) -> list[str]:
    paths = module_paths(family, parts)
    return [path for path, module in net.named_modules() if within(path, paths) and family.adaptable(net, path, module)]


def _add_adapters(net: PreTrainedModel, targets: list[str], config: TuningConfig) -> None:
    if targets:
        lora = LoraConfig(
            r=config.r,
            lora_alpha=config.alpha,
            lora_dropout=config.dropout,
            target_modules=targets,
            task_type="CAUSAL_LM" if net.can_generate() else None,
        )
        inject_adapter_in_model(lora, net)
        fuse_adapters(net)


def checkpoint_activations(model: VisionLanguageModel) -> None:
    model.net.activation_checkpointing_enable({"use_reentrant": False})
    # That call makes every embedding's output require gradients, the tower's too. Only the reentrant kind needs it.
    model.net.disable_input_require_grads()


def trainable_weights(model: VisionLanguageModel) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.net.named_parameters() if weight.requires_grad}


def count_parameters(model: VisionLanguageModel) -> dict[str, tuple[int, int]]:
    """The trainable and the total number for each part."""
    trainable: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for name, weight in model.net.named_parameters():
        part = next((part for part, paths in model.family.parts.items() if within(name, paths)), "connector")
        total[part] += weight.numel()
        trainable[part] += weight.numel() * weight.requires_grad
    return {part: (trainable[part], total[part]) for part in model.family.parts}

"""What trains: a family's parts, each frozen, adapted with LoRA or tuned in full."""

from collections import Counter
from collections.abc import Iterable

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import PreTrainedModel

from vlmexp.config.schema import TuningConfig
from vlmexp.errors import VlmexpError, suggest
from vlmexp.families.base import Family
from vlmexp.lora import fuse_adapters
from vlmexp.model import VisionLanguageModel


def module_paths(family: Family, parts: Iterable[str]) -> list[str]:
    for part in parts:
        if part not in family.parts:
            raise VlmexpError(f"Unknown part '{part}' in the tuning settings. {suggest(part, family.parts)}")
    return [path for part in parts for path in family.parts[part]]


def tune(family: Family, config: TuningConfig, dtype: torch.dtype, seed: int) -> VisionLanguageModel:
    """Load the family's model with frozen weights in `dtype`, and those that train in float32."""
    adapted, whole = module_paths(family, config.lora), module_paths(family, config.full)
    # Weights that train in full must not be rounded on their way to float32.
    net = family.load_model(torch.float32 if whole else dtype)
    net.requires_grad_(False)
    if adapted:
        torch.manual_seed(seed)
        _add_adapters(net, lora_targets(family, net, adapted), config)
    for path in whole:
        net.get_submodule(path).requires_grad_(True)
    for weight in net.parameters():
        weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
    return VisionLanguageModel(family, net, dtype)


def lora_targets(family: Family, net: PreTrainedModel, paths: Iterable[str]) -> list[str]:
    """Every linear layer under these paths, but for the output head."""
    return [
        name
        for path in paths
        for name, module in net.get_submodule(path).named_modules(prefix=path)
        if isinstance(module, nn.Linear) and module is not family.head(net)
    ]


def _add_adapters(net: PreTrainedModel, targets: list[str], config: TuningConfig) -> None:
    lora = LoraConfig(
        r=config.r,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=targets,
        task_type="CAUSAL_LM",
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
        part = next(part for part, paths in model.family.parts.items() if f"{name}.".startswith(_prefixes(paths)))
        total[part] += weight.numel()
        trainable[part] += weight.numel() * weight.requires_grad
    return {part: (trainable[part], total[part]) for part in model.family.parts}


def _prefixes(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{path}." for path in paths)

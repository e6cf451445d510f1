"""The optimizer and its learning rate."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch

from vlmexp.config.schema import OptimConfig
from vlmexp.families.base import within

BITSANDBYTES = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit", "paged_adamw_32bit": "PagedAdamW32bit"}


def whole_shape(weight: torch.Tensor) -> torch.Size:
    """Also under ZeRO-3, which empties the tensor itself."""
    return getattr(weight, "ds_shape", weight.shape)


def make_optimizer(
    weights: Mapping[str, torch.nn.Parameter], rates: Mapping[str, float], config: OptimConfig
) -> torch.optim.Optimizer:
    """`rates` are by module path. Each group has a `peak` rate, which `rate_factor` scales at each step."""
    members = defaultdict(list)
    for name, weight in weights.items():
        peak = next((rate for path, rate in rates.items() if within(name, [path])), config.lr)
        peak *= config.lora_plus if ".lora_B." in name else 1
        is_matrix = len(whole_shape(weight)) >= 2
        members[peak, config.weight_decay if is_matrix else 0.0].append(weight)
    groups = [{"params": group, "peak": peak, "weight_decay": decay} for (peak, decay), group in members.items()]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)

    import bitsandbytes

    return getattr(bitsandbytes.optim, BITSANDBYTES[config.name])(groups, config.lr, config.betas, config.eps)


def set_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * factor


def rate_factor(config: OptimConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate at a step counted from 1. It is never zero, so that no step is wasted."""
    warmup = math.ceil(config.warmup * total_steps)
    if step <= warmup:
        return step / warmup
    done = (step - warmup - 1) / (total_steps - warmup)
    return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[config.schedule]

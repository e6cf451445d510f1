"""AdamW and its learning rate."""

import math
from collections.abc import Iterable

import torch

from vlmexp.config.schema import OptimConfig


def make_optimizer(weights: Iterable[torch.nn.Parameter], config: OptimConfig, fused: bool) -> torch.optim.AdamW:
    weights = list(weights)
    groups = [
        {"params": [weight for weight in weights if weight.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([g for g in groups if g["params"]], config.lr, config.betas, config.eps, fused=fused)


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate at a step counted from 1. It is never zero, so that no step is wasted."""
    warmup = math.ceil(config.warmup * total_steps)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - warmup - 1) / (total_steps - warmup)
    factors = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return config.lr * factors[config.schedule]

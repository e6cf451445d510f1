"""One linear layer made ready for training: quantized, given an adapter, or both."""

import math
from typing import Any

import torch
import xxhash
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from vlmexp.config.schema import QuantizationConfig, TuningConfig
from vlmexp.tuning.lora import fuse_adapters
from vlmexp.tuning.quantization import dequantized, peft_flags, quantize

Factors = tuple[Tensor, Tensor]  # A [rank, inputs] and B [outputs, rank]


def lora_config(tuning: TuningConfig, targets: list[str]) -> LoraConfig:
    return LoraConfig(
        r=tuning.r,
        lora_alpha=tuning.alpha,
        lora_dropout=tuning.dropout,
        use_dora=tuning.dora,
        use_rslora=tuning.rslora,
        target_modules=targets,
    )


def lora_scale(config: LoraConfig) -> float:
    return config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)


@torch.no_grad()
def adapt(
    path: str,
    layer: nn.Linear,
    weight: Tensor,
    tuning: TuningConfig,
    quantization: QuantizationConfig | None,
    seed: int,
) -> tuple[nn.Module, Factors]:
    """The layer with its adapter, and the adapter's first values. `weight` is the layer's own, unrounded.

    They follow from the seed and the path, so they are the same on every rank and under every strategy.
    """
    weight, dtype = weight.float(), layer.weight.dtype
    config = lora_config(tuning, ["layer"])
    scale = lora_scale(config)
    down, up = _random_factors(weight, tuning, xxhash.xxh32_intdigest(path.encode(), seed))
    if tuning.init == "pissa":  # the adapter takes over the weight's principal part
        down, up = _principal_factors(weight, down, up, scale)
        weight = weight - scale * up @ down
        layer.weight.data = weight.to(dtype)
    base: Any = quantize(weight, layer.bias, quantization, dtype) if quantization else layer
    frozen = dequantized(base) if quantization else base.weight.float()
    if tuning.init == "loftq":  # the adapter starts as the principal part of what quantization lost
        down, up = _principal_factors(weight - frozen, down, up, scale)

    holder = nn.ModuleDict({"layer": base})
    vars(holder).update(peft_flags(quantization or QuantizationConfig()))
    inject_adapter_in_model(config, holder)
    fuse_adapters(holder)
    adapted: Any = holder["layer"]
    adapted.lora_A["default"].weight.data, adapted.lora_B["default"].weight.data = down.clone(), up.clone()
    if tuning.dora:  # in float32, whatever the base is in
        adapted.lora_magnitude_vector["default"].weight.data = (frozen + scale * up @ down).norm(dim=1)
    return adapted, (down, up)


def _random_factors(weight: Tensor, tuning: TuningConfig, seed: int) -> Factors:
    """PEFT's two random starts. B is zero, so the model begins unchanged."""
    outputs, inputs = weight.shape
    generator, down = torch.Generator().manual_seed(seed), torch.empty(tuning.r, inputs)
    if tuning.init == "gaussian":
        down.normal_(std=1 / tuning.r, generator=generator)
    else:
        down.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    return down.to(weight.device), weight.new_zeros(outputs, tuning.r)


def _principal_factors(matrix: Tensor, down: Tensor, up: Tensor, scale: float) -> Factors:
    """Factors whose scaled product is the matrix's best approximation. Ranks beyond its size keep their start."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    rank = min(len(down), len(values))
    roots = (values[:rank] / scale).sqrt()
    return torch.cat([roots[:, None] * right[:rank], down[rank:]]), torch.cat([left[:, :rank] * roots, up[:, rank:]], 1)

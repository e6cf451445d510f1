"""One attention call, by whichever exact method is fastest for its device, dtype and size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

TOWER_ON_CPU = "vlmexp_tower"

# PyTorch's fused CPU kernel gains nothing from bfloat16, and plain products are 2 to 4 times as fast. They hold all
# the scores of a head, so they are used only up to these many pairs of query and key.
MOST_PAIRS = {"with gradients": 1024**2, "without": 4096**2}
FEWEST_QUERIES = 16  # for a step of generation the fused kernel is the faster
SCORES_AT_A_TIME = 2**21


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    cap: float | None = None,
) -> Tensor:
    """[R, H, T, D], with grouped keys and values. Causal unless there is an additive mask."""
    if cap is None and not _products_are_faster(query, key):  # no fused kernel caps the scores, as Gemma 2 does
        return scaled_dot_product_attention(
            query, key, value, mask, dropout_p, mask is None, scale=scale, enable_gqa=True
        )
    mask = query.new_full((query.shape[2], key.shape[2]), -torch.inf).triu(1) if mask is None else mask
    return _by_products(query, key, value, mask, scale, dropout_p, cap)


def _products_are_faster(query: Tensor, key: Tensor) -> bool:
    most = MOST_PAIRS["with gradients" if query.requires_grad or key.requires_grad else "without"]
    fits = query.shape[2] >= FEWEST_QUERIES and query.shape[2] * key.shape[2] <= most
    return fits and query.device.type == "cpu" and query.dtype == torch.bfloat16


def _by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout_p: float,
    cap: float | None = None,
) -> Tensor:
    length, width = query.shape[2:]
    grouped = query.reshape(len(query), key.shape[1], -1, width)  # the query heads of one key head, end to end
    if cap is None:  # a shift of all keys changes no weight, and smaller scores lose less when they are rounded
        key = key - key.detach().mean(2, keepdim=True)
    scores = (grouped @ key.mT).unflatten(2, (-1, length)).mul_(scale or width**-0.5)
    scores = scores if cap is None else (scores / cap).tanh() * cap
    weights = (scores if mask is None else scores.add_(mask.unsqueeze(-3))).softmax(-1).to(value.dtype)
    return (nn.functional.dropout(weights, dropout_p).flatten(2, 3) @ value).view(*query.shape[:3], -1)


def _tower_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    is_causal = kwargs["is_causal"] if kwargs.get("is_causal") is not None else getattr(module, "is_causal", True)
    is_plain = attention_mask is None and not is_causal and query.shape == key.shape and query.dtype == value.dtype
    if not (is_plain and _products_are_faster(query, key)):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    heads = max(1, SCORES_AT_A_TIME // query.shape[2] ** 2)  # so that the scores stay in the processor's cache
    pieces = (tensor.flatten(0, 1)[None].split(heads, 1) for tensor in (query, key, value))
    outputs = [
        _by_products(q, k, v, None, kwargs.get("scaling"), kwargs.get("dropout", 0.0))
        for q, k, v in zip(*pieces, strict=True)
    ]
    return torch.cat(outputs, 1).view(*query.shape[:3], -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(TOWER_ON_CPU, _tower_attention)
AttentionMaskInterface.register(TOWER_ON_CPU, sdpa_mask)


def choose_tower_attention(net: nn.Module, paths: tuple[str, ...]) -> None:
    """For the modules under `paths` that would use PyTorch's kernel."""
    for module in (module for path in paths for module in net.get_submodule(path).modules()):
        config: Any = getattr(module, "config", None)
        if config is not net.config and getattr(config, "_attn_implementation", None) == "sdpa":
            config._attn_implementation_internal = TOWER_ON_CPU

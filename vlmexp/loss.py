"""Cross-entropy at target positions, in memory that does not grow with their number."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

MAX_LOGITS = 2**25  # alive at a time: 128 MiB in float32


def count_chunks(targets: int, vocab_size: int) -> int:
    return max(1, math.ceil(targets / max(1, MAX_LOGITS // vocab_size)))


def target_losses(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, chunks: int) -> Tensor:
    """The loss [N] of each target [N], given the hidden state [N, D] that predicts it."""

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(head(hidden).float(), targets, reduction="none")

    *earlier, last = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
    # The backward pass starts with the last chunk, so only the earlier ones drop their logits and recompute them.
    return torch.cat([*(checkpoint(losses, *chunk, use_reentrant=False) for chunk in earlier), losses(*last)])

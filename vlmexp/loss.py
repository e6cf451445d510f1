"""Cross-entropy at target positions, in memory that does not grow with their number."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

MAX_LOGITS = 2**25  # alive at a time: 128 MiB in float32


class _CrossEntropy(torch.autograd.Function):
    """In float32. PyTorch's own makes four more tensors of the logits' size, which costs more than the head does."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        shifted = logits.to(torch.float32, copy=True)
        chosen = shifted.sub_(shifted.amax(1, keepdim=True)).gather(1, targets[:, None])
        sums = shifted.exp_().sum(1, keepdim=True)
        context.save_for_backward(shifted, sums, targets)
        context.dtype = logits.dtype
        return (sums.log() - chosen)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None]:
        powers, sums, targets = context.saved_tensors
        gradient = powers.scatter_add_(1, targets[:, None], -sums).mul_(outer[:, None] / sums)
        return gradient.to(context.dtype), None


def count_chunks(targets: int, vocab_size: int) -> int:
    return max(1, math.ceil(targets / max(1, MAX_LOGITS // vocab_size)))


def target_losses(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, chunks: int) -> Tensor:
    """The loss [N] of each target [N], given the hidden state [N, D] that predicts it."""

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        if (logits := head(hidden)).dtype == torch.float32:  # rounded as the plain path is, to be compared with it
            return torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return _CrossEntropy.apply(logits, targets)

    *earlier, last = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
    # The backward pass starts with the last chunk, so only the earlier ones drop their logits and recompute them.
    return torch.cat([*(checkpoint(losses, *chunk, use_reentrant=False) for chunk in earlier), losses(*last)])

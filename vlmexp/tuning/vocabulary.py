"""Rows for tokens that a checkpoint's embedding table and head lack."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

ROWS = "added_rows"  # the name of the weight on the table and on the head


def tables(net: PreTrainedModel) -> tuple[Any, Any]:
    return net.get_input_embeddings(), net.get_output_embeddings()


@torch.no_grad()
def add_rows(net: PreTrainedModel, ids: range) -> None:
    """They start as the mean of the others, which leaves the model's predictions almost as they were."""
    if ids:
        means = [table.weight.mean(0, dtype=torch.float32) for table in tables(net)]
        net.resize_token_embeddings(ids.stop, mean_resizing=False)
        for table, mean in zip(tables(net), means, strict=True):
            table.weight[ids.start :] = mean


def train_rows(net: PreTrainedModel, ids: range) -> None:
    """Let only these rows of a frozen table train, as a weight of their own that overrides the table's last rows."""

    def embed(table: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        rows = getattr(table, ROWS)[(inputs[0] - ids.start).clamp(min=0)]
        return torch.where(inputs[0][..., None] >= ids.start, rows.to(output.dtype), output)

    def score(head: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return torch.cat([output[..., : ids.start], nn.functional.linear(inputs[0], getattr(head, ROWS))], -1)

    embedding, head = tables(net)
    for table, hook in ((embedding, embed), (head, score)):
        if table.weight.requires_grad:
            continue
        is_tied = table is head and head.weight is embedding.weight
        rows = (
            getattr(embedding, ROWS)
            if is_tied
            else nn.Parameter(table.weight[ids.start :].to(torch.float32, copy=True))
        )
        table.register_parameter(ROWS, rows)
        table.register_forward_hook(hook)

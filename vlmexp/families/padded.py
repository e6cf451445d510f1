"""A language model through its own forward pass, for one that cannot take a tree: each row stands alone."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from vlmexp.batch import Batch


def logits_of_rows(model: Any, inputs: dict[str, Any], batch: Batch, wanted: Tensor) -> Tensor:
    """`inputs` are padded at the right. It gives logits, since a model may transform them after its head."""
    rows = torch.from_numpy(np.repeat(np.arange(len(batch.paths)), list(map(len, batch.paths)))).to(wanted.device)
    columns, keep = torch.from_numpy(batch.depth).to(wanted.device)[wanted], {}
    if model._supports_logits_to_keep():
        keep["logits_to_keep"], columns = columns.unique(return_inverse=True)
    return model(**inputs, **keep, use_cache=False).logits[rows[wanted], columns]


def padded(values: Tensor, batch: Batch, side: str) -> tuple[Tensor, Tensor]:
    """A row for each conversation, and the attention mask."""
    lengths = list(map(len, batch.paths))
    rows, ones = (list(tensor.split(lengths)) for tensor in (values, torch.ones_like(batch.ids)))
    return pad_sequence(rows, True, padding_side=side), pad_sequence(ones, True, padding_side=side)


def generate_rows(
    model: Any, inputs: dict[str, Any], stop_ids: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    model.generation_config = GenerationConfig()  # the checkpoint's sampling and penalties are not to apply
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, eos_token_id=list(stop_ids), pad_token_id=0)
    answers = output[:, inputs["input_ids"].shape[1] if "input_ids" in inputs else 0 :].tolist()
    return [ids[: next((at + 1 for at, id in enumerate(ids) if id in stop_ids), None)] for ids in answers]

"""Greedy decoding of a packed batch of prompts: one pass per shared prefix, and no work on finished rows."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from vlmexp.attention.tree import GrowingAttention
from vlmexp.batch import Batch
from vlmexp.model import VisionLanguageModel


@torch.no_grad()
def generate(
    model: VisionLanguageModel, prompts: Batch, stop_ids: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """The new tokens of each example, with the stop token if one came."""
    if model.family.packing == "padded":
        with model.autocast():
            return model.family.generate(model.net, model.encode(prompts)[0], stop_ids, max_new_tokens)
    attention = GrowingAttention(prompts)
    device = prompts.ids.device
    last = torch.from_numpy(np.array([path[-1] for path in prompts.paths])).to(device)
    ids = model(prompts, attention, logits_at=last).argmax(-1)  # [R]
    positions = prompts.positions[..., last]
    answers: list[list[int]] = [[] for _ in prompts.examples]
    unfinished = answers
    while True:
        for answer, token in zip(unfinished, ids.tolist(), strict=True):
            answer.append(token)
        rows = [row for row, answer in enumerate(unfinished) if answer[-1] not in stop_ids]
        if not rows or len(unfinished[0]) == max_new_tokens:
            return answers
        unfinished = [unfinished[row] for row in rows]
        kept = torch.tensor(rows, device=device)
        attention.advance(kept)
        positions = positions[..., kept] + 1
        step = replace(prompts, ids=ids[kept], positions=positions, image_slots=kept[:0], images=[], features={})
        ids = model(step, attention, logits_at=torch.arange(len(rows), device=device)).argmax(-1)

"""Checks that need the loaded model."""

from dataclasses import replace

import torch

from vlmexp.chat import ChatEncoder
from vlmexp.data.packing import pack
from vlmexp.data.probes import probe_conversations
from vlmexp.errors import VlmexpError, first_line
from vlmexp.families.generic import Generic
from vlmexp.features.source import FeatureSource
from vlmexp.images import ImageRef
from vlmexp.model import VisionLanguageModel


@torch.no_grad()
def check_generic_model(model: VisionLanguageModel, chat: ChatEncoder) -> None:
    """A model with no family must get the tokens that its processor would give, and must not see ahead."""
    family = model.family
    if not isinstance(family, Generic):
        return
    refusal = f"vlmexp cannot run models of type '{family.config.model_type}'"
    features = FeatureSource(model)
    was_training = model.training
    model.eval()
    conversation = probe_conversations()[0]
    (prompt,) = chat.encode_prompts([conversation])
    content = [
        {"type": "image", "image": item.decode()} if isinstance(item, ImageRef) else {"type": "text", "text": item}
        for item in conversation.messages[0].content
    ]
    try:
        expected = family.processor.apply_chat_template(
            [{"role": "user", "content": content}], family.chat_template, add_generation_prompt=True, tokenize=True
        )
        (batch,) = pack(chat.encode([conversation]), family, 1)
        batch = features.attach(batch, features.fetch(batch.examples))
        changed = replace(batch, ids=torch.cat([batch.ids[:-1], batch.ids[-2:-1]]))
        logits, other = (model(one, logits_at=batch.sources[:-1]).float() for one in (batch, changed))
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise VlmexpError(f"{refusal}: {first_line(error)}") from error
    if prompt.ids.tolist() != list(expected[0]):
        raise VlmexpError(f"{refusal}: its processor changes the text in a way that vlmexp does not reproduce.")
    if (logits - other).norm() > torch.finfo(model.compute_dtype).eps ** 0.5 * logits.norm() / 10:
        raise VlmexpError(f"{refusal}: its tokens see later ones, so training would show it the answers.")
    model.train(was_training)

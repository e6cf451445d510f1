"""LLaVA 1.5 and its kin: one tile, a CLIP or SigLIP tower and an MLP."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlmexp.families.blocks import layer_outputs
from vlmexp.families.native import TowerAndProjector
from vlmexp.images import ImageRef

# LLaVA 1.5 was trained with EOS after each answer, but its published template leaves that out. A model tuned on it
# would never learn to stop, so this goes before the template.
END_ANSWERS = """\
{%- set closed = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {%- set text = message.content if message.content is string else message.content | map(attribute='text') | join -%}
    {%- set message = {'role': 'assistant', 'content': [{'type': 'text', 'text': text + eos_token}]} -%}
  {%- endif -%}
  {%- set closed.messages = closed.messages + [message] -%}
{%- endfor -%}
{%- set messages = closed.messages -%}
"""


class Llava(TowerAndProjector):
    model_types = ("llava",)

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Pixtral has this model type too, and quite another tower."""
        tower = config.get("vision_config", {}).get("model_type", "clip_vision_model")
        return super().recognises(config) and tower in ("clip_vision_model", "siglip_vision_model")

    def open(self) -> None:
        super().open()
        special = ["eos_token", *(set(self.tokenizer.all_special_tokens) - {self.placeholder})]
        if not any(token in self.chat_template for token in special):
            self.chat_template = self.custom_template = END_ANSWERS + self.chat_template
        layers, read = self.config.vision_config.num_hidden_layers, self.config.vision_feature_layer
        self.depths = [layer % (layers + 1) for layer in (read if isinstance(read, list) else [read])]
        beyond = [f"encoder.layers.{layer}" for layer in range(max(self.depths), layers)]
        self.unused = tuple(f"model.vision_tower.{path}" for path in (*beyond, "post_layernorm", "head"))

    def tower(self, model: PreTrainedModel, pixels: Tensor) -> Tensor:
        """transformers reads inner layers through hooks, whose tensors slip past those of ZeRO-3."""
        outputs = layer_outputs(model.model.vision_tower, pixels, max(self.depths))
        first = int(self.config.vision_feature_select_strategy == "default")  # which drops the class token
        return torch.cat([outputs[depth][:, first:] for depth in self.depths], -1)

    def image_text(self, image: ImageRef) -> str:
        is_cropped = self.processor.image_processor.do_center_crop
        return self._cropped_text if is_cropped else super().image_text(image)

    @cached_property
    def _cropped_text(self) -> str:
        return super().image_text(ImageRef("", (64, 64), b""))

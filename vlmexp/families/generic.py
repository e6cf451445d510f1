"""Any other image-text model in transformers, through its own forward pass on padded rows.

Nothing is assumed about its insides: packing would be silently wrong for a model with recurrent layers, for one.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vlmexp.batch import Batch, Tensors
from vlmexp.conversation import Message
from vlmexp.errors import VlmexpError
from vlmexp.families.base import Stage, within
from vlmexp.families.native import NativeFamily
from vlmexp.families.padded import generate_rows, logits_of_rows, padded
from vlmexp.images import ImageRef


class Generic(NativeFamily):
    packing = "padded"

    def open(self) -> None:
        kind = self.checkpoint.config.get("model_type")
        refusal = f"The model '{self.checkpoint.name}' is of type '{kind}'"
        if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            raise VlmexpError(
                f"{refusal}, which is neither a family of vlmexp nor an image-text model of transformers."
            )
        try:
            super().open()
        except AttributeError as error:
            raise VlmexpError(f"{refusal}, which has no image token in its text, as vlmexp needs.") from error
        with torch.device("meta"):
            model = self.new_model(torch.float32)
        paths = {module: path for path, module in model.named_modules()}
        vision, decoder = model.get_encoder("image"), model.get_decoder()
        if self.config.is_encoder_decoder or {vision, decoder} & {model, model.base_model}:
            raise VlmexpError(f"{refusal}, in which vlmexp finds no separate vision tower and decoder.")
        known = {"vision": (paths[vision],), "language": (paths[decoder], paths[model.get_output_embeddings()])}
        outer = [path for group in known.values() for path in group]
        rest = [path for path in paths.values() if path and not within(path, outer)]
        rest = [path for path in rest if not any(within(inner, [path]) for inner in outer)]
        connector = tuple(path for path in rest if path.rpartition(".")[0] not in rest)
        self.parts = {"vision": known["vision"], "connector": connector, "language": known["language"]}

    def image_text(self, image: ImageRef) -> str:
        blank = Image.new("RGB", image.size)
        ids = self.processor(text=[self.placeholder], images=[[blank]], add_special_tokens=False)["input_ids"][0]
        return self.tokenizer.decode(ids)

    def reference_ids(self, question: Message) -> list[int]:
        content = [
            {"type": "image", "image": item.decode()} if isinstance(item, ImageRef) else {"type": "text", "text": item}
            for item in question.content
        ]
        chat = [{"role": "user", "content": content}]
        (ids,) = self.processor.apply_chat_template(chat, self.chat_template, add_generation_prompt=True, tokenize=True)
        return list(ids)

    def preprocess(self, image: Image.Image) -> Tensors:
        """The processor pads a batch's images to each other, so it can run only once the batch is known."""
        return {"rgb": torch.from_numpy(np.array(image))[None]}

    def stages(self, model: PreTrainedModel) -> list[Stage]:
        return []

    def decode(self, model: PreTrainedModel, batch: Batch, wanted: Tensor, **arguments: Any) -> Tensor:
        return logits_of_rows(model, self.inputs(model, batch, "right"), batch, wanted)

    def logits(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        return states

    def generate(
        self, model: PreTrainedModel, prompts: Batch, stop_ids: Collection[int], max_new_tokens: int
    ) -> list[list[int]]:
        return generate_rows(model, self.inputs(model, prompts, "left"), stop_ids, max_new_tokens)

    def inputs(self, model: PreTrainedModel, batch: Batch, side: str) -> dict[str, Any]:
        ids, mask = padded(batch.ids, batch, side)
        inputs = {"input_ids": ids, "attention_mask": mask}
        images = [
            [Image.fromarray(batch.features[image]["rgb"][0].cpu().numpy()) for image in example.images]
            for example in batch.examples
            if example.images
        ]
        if images:
            texts = [self.placeholder * len(row) for row in images]
            processed = self.processor(text=texts, images=images, padding=True, return_tensors="pt")
            processed = processed.to(device=ids.device, dtype=next(model.get_encoder("image").parameters()).dtype)
            for name, value in processed.items():
                if name.endswith("token_type_ids"):  # they follow from the token, so they carry over to our rows
                    types = torch.zeros(len(self.tokenizer), dtype=value.dtype, device=ids.device)
                    value = types.index_put((processed["input_ids"],), value)[ids] * mask
                inputs.setdefault(name, value)
        return inputs

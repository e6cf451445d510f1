"""Idefics2: images at their own aspect ratio, a SigLIP tower and a perceiver that yields a fixed number of tokens."""

import re
from collections.abc import Sequence

from PIL import Image
from transformers import PreTrainedModel

from vlmexp.batch import Tensors
from vlmexp.families.base import Stage
from vlmexp.families.native import NativeFamily
from vlmexp.families.ported import turns
from vlmexp.images import ImageRef

VIEWS_WHEN_SPLIT = 5  # four crops and the whole image
END_OF_TURN = "<end_of_utterance>"
TEMPLATE = turns(
    "{{ role | capitalize + (':' if text.startswith('<image>') else ': ') + text + '" + END_OF_TURN + "\\n' }}",
    "Assistant:",
)


class Idefics2(NativeFamily):
    model_types = ("idefics2",)
    parts = {
        "vision": ("model.vision_model",),
        "connector": ("model.connector",),
        "language": ("model.text_model", "lm_head"),
    }

    default_template = TEMPLATE

    def open(self) -> None:
        super().open()
        # The base model's tables end just before the token with which the chat format ends a turn.
        end_id = self.tokenizer.convert_tokens_to_ids(END_OF_TURN)
        if end_id == self.vocab_size and END_OF_TURN in self.chat_template:
            self.added_ids = range(end_id, end_id + 1)

    def image_text(self, image: ImageRef) -> str:
        boundary = self.processor.fake_image_token
        views = VIEWS_WHEN_SPLIT if self.processor.image_processor.do_image_splitting else 1
        return boundary + (self.placeholder * self.processor.image_seq_len + boundary) * views

    def expand(self, text: str, image_texts: Sequence[str]) -> str:
        """As the processor does: neighbouring images share a boundary, and a word after an image gets a space."""
        boundary = self.processor.fake_image_token
        text = super().expand(text, image_texts).replace(boundary * 2, boundary)
        return re.sub(rf"{re.escape(boundary)}(?=[^\s<])", f"{boundary} ", text)

    def preprocess(self, image: Image.Image) -> Tensors:
        views = self.processor.image_processor([[image]], return_tensors="pt", do_pad=True)
        side = self.config.vision_config.patch_size
        patches = views["pixel_attention_mask"][0].bool().unfold(1, side, side).unfold(2, side, side)
        return {"pixels": views["pixel_values"][0], "mask": patches.all(dim=(-1, -2))}

    def stages(self, model: PreTrainedModel) -> list[Stage]:
        def tower(views: Tensors) -> Tensors:
            output = model.model.vision_model(views["pixels"], patch_attention_mask=views["mask"])
            return {"hidden": output.last_hidden_state, "mask": views["mask"].flatten(1)}

        def connector(views: Tensors) -> Tensors:
            return {"embeds": model.model.connector(views["hidden"], attention_mask=views["mask"])}

        return self.two_stages(tower, connector)

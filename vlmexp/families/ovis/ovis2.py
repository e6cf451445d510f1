"""Ovis1.6 and Ovis2, in AIDC-AI's layout."""

import math
from typing import Any

import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlmexp.batch import Tensors
from vlmexp.config.section import Section
from vlmexp.families.base import Stage
from vlmexp.families.blocks import normalised
from vlmexp.families.ovis.modeling import OvisConfig, OvisModel
from vlmexp.families.ovis.templates import FORMATS
from vlmexp.families.ovis.tiling import cells, choose_grid
from vlmexp.families.ported import PortedFamily
from vlmexp.files import read_json
from vlmexp.images import ImageRef


class Ovis(PortedFamily):
    model_types = ("ovis",)
    model_class = OvisModel
    parts = {
        "vision": ("visual_tokenizer.backbone",),
        "connector": ("visual_tokenizer.head", "vte"),
        "language": ("llm",),
    }
    unused = tuple(f"visual_tokenizer.backbone.{path}" for path in ("post_layernorm", "head", "trunk.post_trunk_norm"))
    plain_captions = True

    class Preprocessing(Section):
        max_partition: PositiveInt = 9

    def open(self) -> None:
        self.config = OvisConfig.from_original(self.checkpoint.config)
        formatter = self.checkpoint.config.get("conversation_formatter_class")
        if formatter not in FORMATS and not self.custom_template:
            raise ValueError(f"its conversation format {formatter} is unknown; give model.chat_template=FILE")
        self.open_tokenizer(FORMATS.get(str(formatter), ""))
        self.open_preprocessing()
        stored = read_json(self.checkpoint.folder / "preprocessor_config.json")
        self.pixel_settings = {name: stored[name] for name in ("image_mean", "image_std", "resample")}
        self.side = self.config.vision_config.image_size

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        return choose_grid(size, self.side, self.preprocessing.max_partition)

    def image_text(self, image: ImageRef) -> str:
        config = self.config
        per_tile = math.ceil(self.side // config.vision_config.patch_size / config.hidden_stride) ** 2
        per_tile += config.vision_config.model_type == "clip_vision_model" and not config.drop_cls_token
        count = math.prod(self.grid(image.size))
        # The whole image between two indicators, and then each cell with one after it.
        return self.placeholder * (per_tile + 2 + (count * (per_tile + 1) if count > 1 else 1))

    def describe_preprocessing(self) -> Any:
        return [self.preprocessing.model_dump(), self.pixel_settings]

    def preprocess(self, image: Image.Image) -> Tensors:
        boxes = cells(image.size, *self.grid(image.size))
        crops = [image, *map(image.crop, boxes)] if len(boxes) > 1 else [image]
        return {"pixels": torch.stack([self._tile(crop) for crop in crops])}

    def _tile(self, crop: Image.Image) -> Tensor:
        """Resized so that its long side fits, and centred on zeros."""
        width, height = (max(1, int(length / max(crop.size) * self.side)) for length in crop.size)
        settings = self.pixel_settings
        pixels = normalised(
            crop.resize((width, height), settings["resample"]), settings["image_mean"], settings["image_std"]
        )
        left, top = (self.side - width) // 2, (self.side - height) // 2
        return nn.functional.pad(pixels, (left, self.side - width - left, top, self.side - height - top))

    def stages(self, model: PreTrainedModel) -> list[Stage]:
        def tower(tiles: Tensors) -> Tensors:
            return {"hidden": model.visual_tokenizer.encode(tiles["pixels"])}

        def connector(tiles: Tensors) -> Tensors:
            embeds, indicators = model.vte(model.visual_tokenizer.tokenize(tiles["hidden"]))
            # Gemma scaled all its input when Ovis1.6 was trained; transformers now does that in the text table only.
            scale = getattr(model.get_input_embeddings(), "embed_scale", 1)
            return {"embeds": embeds * scale, "indicators": (indicators * scale).expand(len(embeds), -1, -1)}

        is_random = self.config.tokenize_function == "gumbel_argmax"
        return [
            Stage("vision", self.parts["vision"], tower),
            Stage("connector", self.parts["connector"], connector, random=is_random),
        ]

    def arrange(self, image: ImageRef, features: Tensors) -> Tensor:
        whole, *tiles = features["embeds"]
        start, after_whole, next_column, next_row, end = features["indicators"][0].to(whole.dtype).split(1)
        columns = self.grid(image.size)[1]
        pieces = [start, whole, after_whole]
        for index, tile in enumerate(tiles):
            pieces += [next_column if index % columns else next_row, tile] if index else [tile]
        return torch.cat([*pieces, end])

    def logits(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        logits = super().logits(model, states)
        cap = getattr(self.config.text_config, "final_logit_softcapping", None)
        return logits if cap is None else (logits / cap).tanh() * cap

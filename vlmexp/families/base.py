"""The contract between a model family and the rest of vlmexp, with defaults that suit transformers' own models."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from huggingface_hub.dataclasses import validate_typed_dict
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedModel

from vlmexp import attention
from vlmexp.batch import Batch, Example, Tensors
from vlmexp.checkpoint import Checkpoint
from vlmexp.errors import VlmexpError, first_line, suggest
from vlmexp.families.merge import merge
from vlmexp.images import ImageRef

Chat = list[dict[str, Any]]  # messages in the form that chat templates take


@dataclass(frozen=True)
class Stage:
    """One leg of an image's way from pixels to the decoder. The feature cache cuts between stages."""

    name: str
    modules: tuple[str, ...]  # paths of everything that `run` reads weights from
    # Named tensors in and out, whose first axis counts tiles. Images are batched along it.
    run: Callable[[Tensors], Tensors]


class Family(ABC):
    """What vlmexp must know about one architecture. It holds the config and processor, and no weights."""

    registry: ClassVar[list[type["Family"]]] = []
    model_types: ClassVar[tuple[str, ...]] = ()
    parts: ClassVar[Mapping[str, tuple[str, ...]]]  # the module paths of vision, connector and language

    def __init_subclass__(cls) -> None:
        Family.registry.append(cls)

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        self.checkpoint = checkpoint
        try:
            self.config = self.load_config()
            self.processor = self.load_processor()
        except (OSError, ValueError) as error:
            raise VlmexpError(f"The model '{checkpoint.name}' cannot be opened: {first_line(error)}") from error
        self.configure_processor(processor_options)
        self.tokenizer = self.processor.tokenizer

    # Loading

    def load_config(self) -> Any:
        return AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    def load_processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.checkpoint.processor_folder, trust_remote_code=False)

    def configure_processor(self, options: Mapping[str, Any]) -> None:
        """Apply `model.processor.*`, refusing what transformers would silently ignore or read as true."""
        current = self.processor.image_processor
        known = current.valid_kwargs.__annotations__
        for name, value in options.items():
            if name not in known:
                raise VlmexpError(f"Unknown option 'model.processor.{name}'. {suggest(name, sorted(known))}")
            try:
                validate_typed_dict(current.valid_kwargs, {name: value})
            except (StrictDataclassError, TypeError, ValueError) as error:
                raise VlmexpError(
                    f"model.processor.{name} cannot be {value!r}; the checkpoint has {getattr(current, name, None)!r}."
                ) from error
        if options:
            self.processor.image_processor = type(current).from_dict(current.to_dict(), **options)

    def load_model(self, dtype: torch.dtype | str) -> PreTrainedModel:
        self.checkpoint.weight_files()
        try:
            model, report = AutoModelForImageTextToText.from_pretrained(
                self.checkpoint.folder,
                config=self.config,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, SafetensorError, RuntimeError) as error:
            raise VlmexpError(f"The model '{self.checkpoint.name}' cannot be loaded: {first_line(error)}") from error
        if missing := sorted(report["missing_keys"]):
            raise VlmexpError(
                f"The model '{self.checkpoint.name}' lacks {len(missing)} weights, which would be left random. "
                f"The first is {missing[0]}."
            )
        model.set_attn_implementation({"text_config": attention.IMPLEMENTATION})
        return model

    # Text

    @property
    def vocab_size(self) -> int:
        """Rows in the embedding table, which can be fewer than the tokenizer has tokens."""
        return self.config.get_text_config().vocab_size

    @property
    def max_length(self) -> int:
        return self.config.get_text_config().max_position_embeddings

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.processor.image_token

    @cached_property
    def image_token_id(self) -> int:
        """The token whose positions take image features."""
        return self.config.image_token_id

    def render(self, chat: Chat, add_generation_prompt: bool) -> str:
        if not self.processor.chat_template:
            raise VlmexpError(f"The model '{self.checkpoint.name}' has no chat template.")
        return self.tokenizer.apply_chat_template(
            chat,
            chat_template=self.processor.chat_template,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )

    def image_text(self, image: ImageRef) -> str:
        """The tokens that stand for an image of this size. Override it with arithmetic if sizes vary much."""
        blank = [[Image.new("RGB", image.size)]]
        options = getattr(self.processor, "images_kwargs", None) or {}
        return self.processor.replace_image_token(self.processor.image_processor(blank, **options), 0)

    def expand(self, text: str, image_texts: Sequence[str]) -> str:
        """Replace each placeholder in rendered text by its image's tokens."""
        remaining = iter(image_texts)
        return re.sub(re.escape(self.placeholder), lambda _: next(remaining), text)

    def positions(self, example: Example) -> np.ndarray:
        return np.arange(len(example))

    # Images

    @abstractmethod
    def preprocess(self, image: Image.Image) -> Tensors:
        """The first stage's input. It runs in background threads."""

    @abstractmethod
    def stages(self, model: PreTrainedModel) -> list[Stage]:
        """The last stage returns `embeds`: one vector per image token."""

    def describe_features(self) -> dict[str, Any]:
        """Every setting besides weights and dtype that image features depend on."""
        volatile = ("_name_or_path", "dtype", "transformers_version")

        def stable(settings: dict[str, Any]) -> dict[str, Any]:
            return {k: stable(v) if isinstance(v, dict) else v for k, v in settings.items() if k not in volatile}

        image_processor = self.processor.image_processor
        return {
            "config": stable(self.config.to_dict()),
            "preprocessing": [type(image_processor).__name__, image_processor.to_dict()],
        }

    # Decoder

    def decode(self, model: PreTrainedModel, batch: Batch, images: list[Tensors], **arguments: Any) -> Tensor:
        """Embed the text, merge the images in, and return the final hidden states [T, D]."""
        text = model.get_input_embeddings()(batch.ids.index_fill(0, batch.image_slots, 0))
        merged = merge(text, batch.image_slots, [image["embeds"] for image in images])
        positions = batch.positions.unsqueeze(-2)
        output = model.get_decoder()(inputs_embeds=merged[None], position_ids=positions, **arguments)
        return output.last_hidden_state[0]

    def head(self, model: PreTrainedModel) -> nn.Module:
        return model.get_output_embeddings()

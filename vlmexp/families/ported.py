"""Defaults for families whose publishers ship their own code, which vlmexp never runs."""

from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

from vlmexp.config.section import Section, validate_section
from vlmexp.families.base import Family


class PortedFamily(Family):
    """Every position that an image fills, separators included, is one image token that only vlmexp's tokenizer has."""

    Preprocessing: ClassVar[type[Section]]  # `model.processor.*`
    placeholder = "<image>"

    def open_tokenizer(self, template: str, control_tokens: tuple[str, ...] = (), **arguments: Any) -> None:
        folder = self.checkpoint.folder
        if "auto_map" in self.checkpoint.side_file("tokenizer_config.json"):  # its class is the publisher's code
            self.tokenizer = TokenizersBackend.from_pretrained(folder, **arguments)
        else:  # a config is passed so that the publisher's is not looked up
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder, config=PreTrainedConfig(), trust_remote_code=False, **arguments
            )
        self.placeholder = getattr(self.tokenizer, "image_token", None) or self.placeholder
        self.tokenizer.add_tokens([self.placeholder, *control_tokens], special_tokens=True)
        self.image_token_id = self.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.chat_template = self.custom_template or template.replace("<image>", self.placeholder)

    def open_preprocessing(self, **defaults: Any) -> None:
        self.preprocessing: Any = validate_section(
            self.Preprocessing, defaults | self.processor_options, "model.processor"
        )


def turns(turn: str, prompt: str, opening: str = "") -> str:
    """A chat template. In `turn`, `role` and `text` are those of the message, with `<image>` for each image."""
    return (
        opening
        + "{% for message in messages %}{% set role = message.role %}{% set text %}"
        + "{% if message.content is string %}{{ message.content }}{% else %}{% for item in message.content %}"
        + "{{ item.text if item.type == 'text' else '<image>' }}{% endfor %}{% endif %}{% endset %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + prompt
        + "{% endif %}"
    )


def native_config(settings: Mapping[str, Any], **changes: Any) -> Any:
    """transformers' config for a part of a publisher's config, such as its language model."""
    fields = {**settings, **changes}
    return type(AutoConfig.for_model(fields.pop("model_type"))).from_dict(fields)

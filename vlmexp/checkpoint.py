"""A pretrained checkpoint, in a folder or on the Hugging Face hub."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from vlmexp.errors import VlmexpError, first_line
from vlmexp.files import read_json

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Checkpoint:
    """Opening one fetches its config, tokenizer and processor. The weights come when they are asked for."""

    name: str  # the hub id or the absolute path
    revision: str | None  # the commit on the hub; None for a folder
    folder: Path
    config: dict[str, Any]
    processor_folder: Path

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        if Path(name).expanduser().exists():
            folder = Path(name).expanduser().resolve()
            name, revision = str(folder), None
        elif name.startswith(("/", ".", "~")) or name.count("/") != 1:
            raise VlmexpError(f"The model '{name}' is neither a folder nor a hub id such as 'owner/name'.")
        else:
            folder = _download(name, revision, _SMALL_FILES)
            revision = folder.name
        try:
            return cls(name, revision, folder, read_json(folder / "config.json"), folder)
        except (OSError, ValueError) as error:
            raise VlmexpError(f"The model '{name}' has no readable config.json: {first_line(error)}") from error

    def with_processor_from(self, folder: Path) -> "Checkpoint":
        """An adapter folder may bring the tokenizer and preprocessing that it was trained with."""
        return replace(self, processor_folder=folder) if (folder / "processor_config.json").exists() else self

    def weight_files(self) -> list[Path]:
        for pattern in _WEIGHT_FILES:
            if self.revision is not None:
                _download(self.name, self.revision, [pattern])
            if files := sorted(self.folder.glob(pattern)):
                return files
        raise VlmexpError(f"The model '{self.name}' has no weights ({' or '.join(_WEIGHT_FILES)}).")


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        raise VlmexpError(
            f"The model '{name}' is not a folder, and the Hugging Face hub did not supply it ({first_line(error)}). "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from error

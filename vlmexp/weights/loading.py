"""A model for inference, from a run, an adapter or a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME

from vlmexp import libraries
from vlmexp.chat import ChatEncoder
from vlmexp.checkpoint import Checkpoint
from vlmexp.checks import check_generic_model
from vlmexp.config.schema import ModelConfig
from vlmexp.families import open_family
from vlmexp.families.base import Family
from vlmexp.hardware import pick_device, pick_dtype
from vlmexp.model import VisionLanguageModel
from vlmexp.runs import Run
from vlmexp.vocabulary import add_rows
from vlmexp.weights.adapters import attach_adapter, read_adapter


@dataclass(frozen=True)
class Source:
    """What a path stands for, found without loading weights."""

    family: Family  # of the checkpoint to be loaded
    adapter: Path | None

    @classmethod
    def find(cls, path: str, settings: ModelConfig) -> "Source":
        libraries.settle()
        base_path, revision = None, settings.revision
        if (run := Run(path)).config_file.is_file() and not (run.folder / "config.json").exists():
            # A base that has moved can be named anew in the run's config.yaml.
            path, base_path = str(run.weights()), run.config().model.path
        folder = Path(path).expanduser()
        if not (folder / CONFIG_NAME).is_file():
            return cls(open_family(Checkpoint.open(path, revision), settings), None)
        adapter, _ = read_adapter(folder)
        base = Checkpoint.open(base_path or str(adapter.base_model_name_or_path), adapter.revision)
        return cls(open_family(base.with_settings_from(folder), settings), folder)

    def load(self, dtype: torch.dtype, device: torch.device) -> tuple[VisionLanguageModel, list[str]]:
        """The model, and the names of the weights that the adapter replaced."""
        net = self.family.load_model(dtype)
        add_rows(net, self.family.added_ids)
        net.requires_grad_(False)
        replaced = attach_adapter(net, self.adapter) if self.adapter else []
        net.requires_grad_(False)
        return VisionLanguageModel(self.family, net, dtype).to(device).eval(), replaced


def load_model(path: str, settings: ModelConfig, device: str) -> VisionLanguageModel:
    target = pick_device(device)
    model, _ = Source.find(path, settings).load(pick_dtype(settings.dtype, target), target)
    if model.family.packing == "padded":
        check_generic_model(model, ChatEncoder(model.family))
    return model

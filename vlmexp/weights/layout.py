"""A checkpoint written as a copy of its base in which some tensors differ.

Nothing is regenerated from a loaded model, since that rewrites names, `architectures` and other fields that servers
depend on.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from vlmexp.chat import ChatEncoder
from vlmexp.console import progress
from vlmexp.errors import VlmexpError
from vlmexp.families.base import Family
from vlmexp.files import edit_json, write_json, write_text
from vlmexp.pretrained import SETTINGS_FILE, SIDE_FILES
from vlmexp.runs import FORMAT_VERSION
from vlmexp.weights.stored import StoredModel, in_base_layout, read_shard

Updates = Mapping[str, Callable[[], Tensor]]  # by the loaded model's names; each is computed when its shard is written

_MODEL_FILES = ("config.json", "generation_config.json", "*.py")


def write_checkpoint(base: StoredModel, updates: Updates, folder: Path, keep_dtype: bool) -> None:
    """One shard at a time, always as safetensors. With `keep_dtype`, new tensors are cast to that of the old ones."""
    family, net, stored = base.family, base.net, base.files
    shards, names = family.checkpoint.weight_files(), base.aliases
    sources: dict[str, tuple[str, str]] = {}  # a stored name, to the name that it is loaded as and that of its update
    for name in updates:
        for alias in names[name]:
            keys = in_base_layout(net, alias, torch.empty_like(base.loaded[alias], device="meta"))
            sources |= {key: (alias, name) for key in keys if key in stored}
    if unplaced := sorted(updates.keys() - {alias for _, name in sources.values() for alias in names[name]}):
        raise VlmexpError(f"The trained weight {unplaced[0]} has no counterpart in '{family.checkpoint.name}'.")

    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    with progress("Writing weights", len(stored), "tensor") as bar:
        for number, path in enumerate(shards, 1):
            tensors = read_shard(path)
            for key, old in tensors.items():
                if key in sources:
                    alias, name = sources[key]
                    new = in_base_layout(net, alias, updates[name]().detach())[key]
                    old = new.to("cpu", old.dtype if keep_dtype else new.dtype)
                tensors[key] = old.clone(memory_format=torch.contiguous_format)  # tied tensors must not share memory
                bar.update()
            file = (
                path.name if path.suffix == ".safetensors" else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            )
            file = "model.safetensors" if len(shards) == 1 else file
            save_file(tensors, folder / file, metadata={"format": "pt"})
            index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
            index["weight_map"] |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", index)
    write_side_files(family, folder, with_model_files=True)


def write_side_files(family: Family, folder: Path, with_model_files: bool, **settings: Any) -> None:
    """The base's own files byte for byte, but for what training changed."""
    skipped = ("*.index.json", "adapter_config.json", ".*", *(() if with_model_files else _MODEL_FILES))
    for path in family.checkpoint.folder.iterdir():
        if path.is_file() and any(map(path.match, SIDE_FILES)) and not any(map(path.match, skipped)):
            shutil.copyfile(path, folder / path.name)
    if family.custom_template:
        write_text(folder / "chat_template.jinja", family.custom_template)
        (folder / "chat_template.json").unlink(missing_ok=True)
        for name in ("tokenizer_config.json", "processor_config.json"):
            edit_json(folder / name, lambda stored: stored.pop("chat_template", None))
    if with_model_files and (family.custom_template or family.added_ids):  # either may bring a new stop token
        generation = family.checkpoint.side_file("generation_config.json")
        write_json(
            folder / "generation_config.json", generation | {"eos_token_id": sorted(ChatEncoder(family).stop_ids)}
        )
    if family.added_ids:
        edit_json(folder / "config.json", lambda config: _set_vocab_size(config, family.vocab_size))
    settings |= {"processor": family.processor_options, "chat_template": family.custom_template}
    if settings := {name: value for name, value in settings.items() if value}:
        write_json(folder / SETTINGS_FILE, {"format_version": FORMAT_VERSION, **settings})
    family.adjust_files(folder)


def _set_vocab_size(config: dict[str, Any], size: int) -> None:
    config["text_config"]["vocab_size"] = size
    if "vocab_size" in config:
        config["vocab_size"] = size

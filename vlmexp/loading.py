"""A model for inference, from a run, an adapter or a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open

from vlmexp import libraries
from vlmexp.checkpoint import Checkpoint
from vlmexp.errors import VlmexpError, first_line
from vlmexp.families import open_family
from vlmexp.hardware import pick_device, pick_dtype
from vlmexp.lora import fuse_adapters
from vlmexp.model import VisionLanguageModel
from vlmexp.runs import Run


def load_model(
    path: str, dtype: str, device: str, processor_options: Mapping[str, Any], revision: str | None = None
) -> VisionLanguageModel:
    libraries.settle()
    target = pick_device(device)
    compute_dtype = pick_dtype(dtype, target)
    base_path = None
    if (run := Run(path)).config_file.is_file() and not (run.folder / "config.json").exists():
        stored = run.config().model
        path, base_path = str(run.weights()), stored.path
        processor_options = {**stored.processor, **processor_options}
    folder = Path(path).expanduser()
    if is_adapter := (folder / CONFIG_NAME).is_file():
        adapter = PeftConfig.from_pretrained(folder)
        checkpoint = Checkpoint.open(base_path or adapter.base_model_name_or_path, adapter.revision)
        checkpoint = checkpoint.with_processor_from(folder)
    else:
        checkpoint = Checkpoint.open(path, revision)
    family = open_family(checkpoint, processor_options)
    net = family.load_model(compute_dtype)
    if is_adapter:
        _attach_adapter(net, folder)
    net.requires_grad_(False)
    return VisionLanguageModel(family, net, compute_dtype).to(target).eval()


def _attach_adapter(net: Any, folder: Path) -> None:
    """PEFT passes over stored tensors that match no layer, which would silently give the untuned model."""
    try:
        with safe_open(folder / SAFETENSORS_WEIGHTS_NAME, "pt") as file:
            stored = set(file.keys())
        adapted = PeftModel.from_pretrained(net, folder, torch_device="cpu")
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        raise VlmexpError(f"The adapter {folder} cannot be loaded: {first_line(error)}") from error
    if unmatched := sorted(stored ^ set(get_peft_model_state_dict(adapted, save_embedding_layers=False))):
        raise VlmexpError(f"The adapter {folder} does not fit its base model, for example at {unmatched[0]}.")
    fuse_adapters(net)

"""Trained weights as a standard PEFT adapter folder, or as a transformers checkpoint."""

import copy
from pathlib import Path

from peft import get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from vlmexp.config.schema import TuningConfig
from vlmexp.files import atomic
from vlmexp.model import VisionLanguageModel
from vlmexp.runs import Run
from vlmexp.tuning import module_paths

PEFT_PREFIX = "base_model.model."


def save_weights(model: VisionLanguageModel, tuning: TuningConfig, run: Run) -> None:
    """The folder also gets the processor, with the preprocessing that was used in training."""
    target = run.adapter if tuning.lora else run.model
    if target.exists():  # the job was stopped in its last evaluation
        return
    with atomic(target) as folder:
        folder.mkdir()
        if tuning.lora:
            _save_adapter(model, module_paths(model.family, tuning.full), folder)
        else:
            model.net.save_pretrained(folder)
        model.family.processor.save_pretrained(folder)


def _save_adapter(model: VisionLanguageModel, whole_modules: list[str], folder: Path) -> None:
    tensors = get_peft_model_state_dict(model.net, save_embedding_layers=False)
    # Parts that trained in full did so in place, without the copy that PEFT's `modules_to_save` keeps in memory.
    for path in whole_modules:
        tensors.update(model.net.get_submodule(path).state_dict(prefix=f"{path}."))
    named = {PEFT_PREFIX + name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(named, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = copy.copy(model.net.peft_config["default"])
    config.base_model_name_or_path = model.family.checkpoint.name
    config.revision = model.family.checkpoint.revision
    config.modules_to_save = whole_modules or None
    config.inference_mode = True
    config.save_pretrained(folder)

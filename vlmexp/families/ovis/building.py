"""A new Ovis from a language model and a vision backbone, written as a checkpoint in the original layout.

It is drawn once and then loaded like any other, so it is the same on every rank and under every strategy.
"""

import re
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub import save_torch_state_dict
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vlmexp.config.section import Section
from vlmexp.errors import VlmexpError
from vlmexp.families.ovis.modeling import INDICATORS, OvisConfig, VisualTokenizer
from vlmexp.families.ovis.templates import MARKERS, PLAIN
from vlmexp.families.ported import native_config
from vlmexp.files import write_json
from vlmexp.pretrained import SETTINGS_FILE, Checkpoint
from vlmexp.runs import FORMAT_VERSION
from vlmexp.weights.stored import read_shard

KINDS = {"siglip_vision_model": "siglip", "clip_vision_model": "clip", "aimv2_vision_model": "aimv2", "aimv2": "aimv2"}
# transformers' names in AIMv2, and Apple's.
AIMV2_NAMES = {
    "embeddings.patch_embed.": "preprocessor.patchifier.proj.",
    "embeddings.rms_norm.": "preprocessor.patchifier.norm.",
    "embeddings.position_embedding.weight": "preprocessor.pos_embed",
    "encoder.layers.": "trunk.blocks.",
    "attention.out_proj": "attn.proj",
    "ffn.gate_proj": "mlp.fc1",
    "ffn.down_proj": "mlp.fc2",
    "ffn.up_proj": "mlp.fc3",
    "rms_norm1": "norm_1",
    "rms_norm2": "norm_2",
    "rms_norm.": "trunk.post_trunk_norm.",
}


class Recipe(Section):
    """`model.new.*`. conf/model/ovis_new.yaml explains each."""

    llm: str
    backbone: str | None = None
    visual_tokenizer: str | None = None
    vocab_size: PositiveInt | None = None
    tokenize_function: Literal["softmax", "gumbel_argmax", "st_argmax"] | None = None
    tau: PositiveFloat | None = None
    depth: PositiveInt | None = None
    drop_cls_token: bool | None = None
    hidden_stride: PositiveInt | None = None
    vte_re_init: bool = False


def write_side_files(recipe: Recipe, folder: Path, has_template: bool) -> None:
    llm, vision = _sources(recipe)
    if llm.config.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "vision_config" in llm.config:
        raise VlmexpError(f"model.new.llm: '{llm.name}' is not a causal language model that transformers knows.")
    tokenizer = AutoTokenizer.from_pretrained(llm.folder, config=PreTrainedConfig(), trust_remote_code=False)
    own = str(tokenizer.chat_template or "")
    formatter = next((name for name, marker in MARKERS.items() if marker in (own or tokenizer.get_added_vocab())), None)
    text = native_config(llm.config)
    config = {
        "architectures": ["Ovis"],
        "model_type": "ovis",
        "conversation_formatter_class": formatter,
        "hidden_size": text.hidden_size,
        "multimodal_max_length": getattr(text, "max_position_embeddings", 8192),
        "disable_tie_weight": False,
        "llm_attn_implementation": None,
        "llm_config": llm.config,
        "visual_tokenizer_config": _visual_config(recipe, vision),
    }
    write_json(folder / "config.json", config)
    tokenizer.save_pretrained(folder)
    if recipe.visual_tokenizer:
        write_json(folder / "preprocessor_config.json", vision.side_file("preprocessor_config.json"))
    else:  # which fills in the defaults that the file may leave out
        AutoImageProcessor.from_pretrained(vision.folder, trust_remote_code=False).save_pretrained(folder)
    if generation := llm.side_file("generation_config.json"):
        write_json(folder / "generation_config.json", generation)
    if formatter is None and not has_template:
        write_json(folder / SETTINGS_FILE, {"format_version": FORMAT_VERSION, "chat_template": own or PLAIN})


def write_weights(recipe: Recipe, config: OvisConfig, seed: int, folder: Path) -> None:
    """Pretrained weights stay mapped, and in their own dtype."""
    llm, vision = _sources(recipe)
    llm.weight_files()
    language, report = AutoModelForCausalLM.from_pretrained(
        llm.folder, dtype="auto", trust_remote_code=False, weights_only=True, output_loading_info=True
    )
    if report["missing_keys"]:
        raise VlmexpError(f"model.new.llm: '{llm.name}' lacks the weight {min(report['missing_keys'])}.")
    distinct = dict(language.named_parameters())
    tied = {name for name, _ in language.named_parameters(remove_duplicate=False) if name not in distinct}
    weights = {f"llm.{name}": tensor for name, tensor in language.state_dict().items() if name not in tied}

    generator = torch.Generator().manual_seed(seed)
    weights |= {f"visual_tokenizer.{name}": t for name, t in _visual_weights(recipe, vision, config, generator).items()}
    table = language.get_input_embeddings().weight.detach().float()
    mean, deviation = (table.mean().item(), table.std().item()) if recipe.vte_re_init else (0.0, 1.0)
    weights["vte.weight"] = torch.normal(
        mean, deviation, (config.visual_vocab_size, table.shape[1]), generator=generator
    )
    save_torch_state_dict(weights, folder, max_shard_size="2GB", metadata={"format": "pt"})


def _sources(recipe: Recipe) -> tuple[Checkpoint, Checkpoint]:
    if not (vision := recipe.visual_tokenizer or recipe.backbone):
        raise VlmexpError("Give model.new.backbone, or model.new.visual_tokenizer.")
    return Checkpoint.open(recipe.llm), Checkpoint.open(vision)


def _visual_config(recipe: Recipe, vision: Checkpoint) -> dict[str, Any]:
    names = {"vocab_size", "tokenize_function", "tau", "drop_cls_token", "hidden_stride"}
    given = recipe.model_dump(include=names, exclude_none=True) | ({"depths": [recipe.depth]} if recipe.depth else {})
    if recipe.visual_tokenizer:
        trained = vision.config.get("visual_tokenizer_config", vision.config)
        if "backbone_config" not in trained:
            raise VlmexpError(f"model.new.visual_tokenizer: '{vision.name}' is neither an Ovis nor its tokenizer.")
        for name in given.keys() - {"tokenize_function", "tau"}:
            if given[name] != trained.get(name):
                raise VlmexpError(f"model.new: the visual tokenizer was trained with {name}={trained.get(name)}.")
        return trained | given

    stored, kind = vision.config, vision.config.get("model_type")
    if "vision_config" in stored and kind in KINDS.values():  # it comes with its text tower
        stored = {**stored["vision_config"], "model_type": f"{kind}_vision_model"}
    if (kind := KINDS.get(stored.get("model_type", ""))) is None or stored.get("is_native"):
        raise VlmexpError(f"model.new.backbone: '{vision.name}' is not a SigLIP, CLIP or AIMv2 of one resolution.")
    backbone = native_config({**stored, "model_type": f"{kind}_vision_model"}).to_dict()
    if kind == "aimv2":
        backbone |= {"model_type": "aimv2", "use_bias": stored.get("use_bias", backbone["mlp_bias"])}
    defaults = {"vocab_size": 8192, "tokenize_function": "softmax", "tau": 1.0, "depths": None, "hidden_stride": 1}
    visual = {"model_type": f"{kind}_visual_tokenizer", **defaults, **given, "backbone_config": backbone}
    visual["drop_cls_token"] = kind == "clip" and bool(recipe.drop_cls_token)  # the others have none
    if (recipe.depth or 0) > backbone["num_hidden_layers"]:
        raise VlmexpError(f"model.new.depth: the backbone has only {backbone['num_hidden_layers']} layers.")
    if visual["vocab_size"] < INDICATORS + 2:
        raise VlmexpError(f"model.new.vocab_size must hold {INDICATORS} indicators and at least two words.")
    if kind == "clip" and visual["hidden_stride"] > 1 and not visual["drop_cls_token"]:
        raise VlmexpError("model.new.hidden_stride joins a grid of patches, so it needs model.new.drop_cls_token=true.")
    return visual


def _visual_weights(
    recipe: Recipe, vision: Checkpoint, config: OvisConfig, generator: torch.Generator
) -> dict[str, Tensor]:
    stored = {name: tensor for path in vision.weight_files() for name, tensor in read_shard(path).items()}
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in VisualTokenizer(config).named_parameters()}
    if recipe.visual_tokenizer:
        found = {name.removeprefix("visual_tokenizer.").replace("vision_model.", ""): t for name, t in stored.items()}
    else:
        own = {n.removeprefix("vision_model."): t for n, t in stored.items() if not n.startswith("text_model.")}
        found = {f"backbone.{name}": tensor for name, tensor in _in_apple_names(own).items()}
        words, width = shapes["head.0.weight"]
        found["head.0.weight"] = torch.empty(words, width).uniform_(-(width**-0.5), width**-0.5, generator=generator)
        found |= {"head.1.weight": torch.ones(words), "head.1.bias": torch.zeros(words)}
    if lacking := [name for name, shape in shapes.items() if name not in found or found[name].shape != shape]:
        raise VlmexpError(f"model.new: '{vision.name}' has no weight that fits {lacking[0]}.")
    level = "backbone." if config.vision_config.model_type == "aimv2_vision_model" else "backbone.vision_model."
    return {re.sub(r"^backbone\.", level, name): found[name] for name in shapes}


def _in_apple_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """If they are those of transformers' AIMv2."""
    if "embeddings.patch_embed.weight" not in weights:
        return weights
    renamed = {}
    for name, tensor in weights.items():
        if ".attention.q_proj." in name:
            tensor = torch.cat([weights[name.replace("q_proj", f"{kind}_proj")] for kind in "qkv"])
            name = name.replace("attention.q_proj", "attn.qkv")
        for theirs, apples in AIMV2_NAMES.items():
            name = name.replace(theirs, apples)
        renamed[name] = tensor[None] if name.endswith("pos_embed") else tensor
    return renamed

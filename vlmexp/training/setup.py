"""Everything that can fail before step 1. No run is begun."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
from transformers.utils import is_flash_attn_2_available

from vlmexp import libraries
from vlmexp.batch import Batch
from vlmexp.cache import Cache
from vlmexp.chat import ChatEncoder
from vlmexp.checks.estimates import Estimates
from vlmexp.checks.generic import check_generic_model
from vlmexp.checks.gradients import check_gradients, probe_example
from vlmexp.config.identity import result_settings
from vlmexp.config.schema import Config
from vlmexp.console import labelled, say
from vlmexp.data.examples import Examples, check_tokens
from vlmexp.data.packing import pack
from vlmexp.data.probes import filler_conversation
from vlmexp.data.schedule import Schedule
from vlmexp.data.splits import Data, data_cache
from vlmexp.data.table import Rows
from vlmexp.distributed.ranks import Ranks
from vlmexp.distributed.strategies import Ddp, Fsdp, Strategy
from vlmexp.distributed.support import check_model
from vlmexp.distributed.zero import Zero
from vlmexp.errors import DataError, VlmexpError
from vlmexp.evaluation.evaluator import Evaluator
from vlmexp.families.base import Family, within
from vlmexp.families.new import open_base
from vlmexp.features.source import FeatureSource
from vlmexp.hardware import pick_dtype, set_freed_memory
from vlmexp.inference import VLM
from vlmexp.model import VisionLanguageModel
from vlmexp.runs import Run
from vlmexp.training.callbacks import Stopwatch
from vlmexp.training.checkpoints import list_checkpoints
from vlmexp.training.memory_plan import fit_to_device
from vlmexp.training.summary import summarise
from vlmexp.tuning.assembly import Tuned, assemble, checkpoint_activations, compile_decoder, empty_model
from vlmexp.tuning.selection import module_paths

# Trained weights mean the same only while these do.
WARM_START_SETTINGS = ("model.path", "model.new.", "tuning.alpha", "tuning.rslora", "tuning.init", "quantization.")


@dataclass(frozen=True)
class Setup:
    tuned: Tuned
    strategy: Strategy
    features: FeatureSource
    vlm: VLM
    examples: Examples
    schedule: Schedule
    with_images: Rows  # enough of the rows that are trained on to bring every image
    evaluator: Evaluator
    filler: Batch
    warm_start: Path | None  # a checkpoint
    held_share: float


def check_data(config: Config, data: Data, run: Run, strategy_name: str, clock: Stopwatch) -> Examples:
    """All that needs no weights."""
    try:
        with clock.paused():
            libraries.settle()
            family = open_base(config, run)
    except VlmexpError as error:
        if data.faults and config.data.on_fault == "stop":
            raise DataError(data.faults, f"Also: {error}") from error
        raise
    names = [*config.tuning.lora, *config.tuning.full, *config.optim.part_lr, *config.quantization.parts]
    if not set(names) <= family.parts.keys():
        module_paths(family, empty_model(family, torch.float32), names)
    trains_more = bool(config.tuning.targets or {*config.tuning.lora, *config.tuning.full} - {"language"})
    check_model(strategy_name, family.packing == "tree", trains_more)
    return check_tokens(data, ChatEncoder(family, config.data), config, data_cache(config))


def set_up(
    examples: Examples, run: Run, ranks: Ranks, device: torch.device, strategy_name: str, clock: Stopwatch
) -> Setup:
    """Load the model, and prove on one row that it trains as it is meant to."""
    config, data, chat, family = examples.config, examples.data, examples.chat, examples.chat.family
    dtype = pick_dtype(config.model.dtype, device)
    if device.type == "cuda":
        smallest = min(ranks.gather(torch.cuda.get_device_properties(device).total_memory))
        config = fit_to_device(
            Estimates(examples, dtype), examples.counts["train"], smallest, strategy_name, ranks.size
        )
        examples = replace(examples, config=config)
    elif config.trainer.attention == "flex":
        raise VlmexpError("trainer.attention=flex needs CUDA: on a CPU, FlexAttention has no backward pass.")
    warm_start = _find_warm_start(config) if config.init_from and not list_checkpoints(run.checkpoints) else None
    schedule = examples.schedule()
    evaluator = Evaluator(data.held_out, chat, config.eval)
    if (config.eval.patience or config.eval.use_best) and "val" not in evaluator.jobs:
        raise VlmexpError(
            "eval.patience and eval.use_best need validation rows, and there are too few to hold any out."
        )
    (filler,) = pack(ChatEncoder(family).encode([filler_conversation()]), family, 1)

    with clock.paused():
        strategy = _make_strategy(strategy_name, config, ranks, device, dtype, family)
        if strategy.shards_weights and (device.type == "cpu" or config.strategy.offload):
            set_freed_memory(keep=False)
        tuned = assemble(family, config, dtype, device, strategy.shard)
        model = _configure(tuned, config, chat)
        strategy.prepare(model, tuned.rates)
        if device.type == "cpu" and not strategy.shards_weights:
            set_freed_memory(keep=True)
    if not len(data.train.images) and not tuned.selection.touches(family.parts["language"]):
        raise VlmexpError("Only the vision side is set to train, and no training row has an image.")
    cache = Cache(config.cache.dir, config.cache.max_gb) if config.reuse.features else None
    features = FeatureSource(model, cache, ranks)
    held_share = max(ranks.gather(strategy.held_share()))
    execution = f"{strategy_name} on {ranks.size} process{'es' * (ranks.size > 1)}"
    if strategy.shards_weights:
        execution += f", each holding {held_share:.0%} of the parameters"
        execution += "; the frozen vision side is loaded only to encode images" if model.frozen else ""
    say(summarise(tuned, execution, features, examples, schedule))
    if model.tuned_stages and model.needs_every_gradient:
        model.spare_image()  # while the frozen stages are at hand
    with_images, probe = data.train[schedule.visits() > 0].covering_images(), probe_example(examples, schedule)
    features.open(chain(with_images, evaluator.examples))
    features.fill([probe], park=False)
    say(labelled([("real step", check_gradients(tuned, strategy, features, probe))]))
    vlm = VLM(model, config, features, chat, filler if strategy.splits_optimizer else None)
    return Setup(
        tuned, strategy, features, vlm, examples, schedule, with_images, evaluator, filler, warm_start, held_share
    )


def _make_strategy(
    name: str, config: Config, ranks: Ranks, device: torch.device, dtype: torch.dtype, family: Family
) -> Strategy:
    if name.startswith("zero"):
        return Zero(config, ranks, device, dtype, int(name[-1]), family.config.get_text_config().hidden_size)
    return {"single_device": Strategy, "ddp": Ddp, "fsdp": Fsdp}[name](config, ranks, device, dtype)


def _configure(tuned: Tuned, config: Config, chat: ChatEncoder) -> VisionLanguageModel:
    model = tuned.model
    check_generic_model(model, chat)
    model.neftune_alpha = config.tuning.neftune_alpha
    if config.trainer.activation_checkpointing:
        checkpoint_activations(model)
    if config.trainer.attention == "flex":
        from vlmexp.flex import FlexTreeAttention

        model.attention = FlexTreeAttention
    if config.trainer.compile:
        compile_decoder(model)
    is_half_on_cuda = model.device.type == "cuda" and model.compute_dtype != torch.float32
    if config.trainer.flash_attention and is_half_on_cuda and is_flash_attn_2_available():
        _use_flash_attention(model)
    is_quantized = any(within(path, list(model.frozen.modules)) for path in tuned.selection.quantized)
    model.frozen.separate(None if is_quantized else tuned.stored.read)
    return model.train()


def _use_flash_attention(model: VisionLanguageModel) -> None:
    """It takes no tree mask, so on the fast path only the tower can use it."""
    tower = getattr(model.net.config, "vision_config", None)
    for module in model.net.modules():
        config = getattr(module, "config", None)
        if getattr(module, "_supports_flash_attn", False) and (config is tower or model.family.packing == "padded"):
            config._attn_implementation = "flash_attention_2"  # type: ignore[union-attr]


def _find_warm_start(config: Config) -> Path:
    path = Path(str(config.init_from))
    is_checkpoint = (path / "state.json").exists()
    source = Run(path.parents[1] if is_checkpoint else path)
    theirs, ours = result_settings(source.config()), result_settings(config)
    seeds = ("seed",) if config.model.new else ()  # it draws the new model's weights
    for key in filter(lambda key: key.startswith(WARM_START_SETTINGS + seeds), ours):
        if theirs.get(key) != ours[key]:
            raise VlmexpError(
                f"init_from: that run had {key}={theirs.get(key)}, so its weights would mean something else here. "
                "Use the same value, or give that run as model.path (if it has an adapter, its export)."
            )
    if not is_checkpoint and not list_checkpoints(source.checkpoints):
        raise VlmexpError(f"init_from: {path} has no checkpoint. Export it, and give the export as model.path.")
    return path if is_checkpoint else list_checkpoints(source.checkpoints)[-1]

"""Everything that can fail before step 1. Nothing is written to the run folder."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.utils import is_flash_attn_2_available

from vlmexp import libraries
from vlmexp.batch import Batch, Example
from vlmexp.chat import ChatEncoder
from vlmexp.checkpoint import Checkpoint
from vlmexp.checks import check_generic_model
from vlmexp.config.identity import result_settings
from vlmexp.config.schema import Config
from vlmexp.console import say
from vlmexp.conversation import Conversation
from vlmexp.data.packing import pack
from vlmexp.data.probes import filler_conversation
from vlmexp.data.schedule import Schedule
from vlmexp.data.splits import Data
from vlmexp.distributed.ranks import Ranks
from vlmexp.distributed.strategies import Ddp, Fsdp, Strategy
from vlmexp.distributed.support import check_model
from vlmexp.distributed.zero import Zero
from vlmexp.errors import VlmexpError
from vlmexp.evaluation.evaluator import Evaluator
from vlmexp.families import open_family
from vlmexp.families.base import Family, within
from vlmexp.features.source import FeatureSource
from vlmexp.features.store import Cache
from vlmexp.hardware import pick_dtype, return_freed_memory
from vlmexp.inference import VLM
from vlmexp.model import VisionLanguageModel
from vlmexp.runs import Run
from vlmexp.training.callbacks import Stopwatch
from vlmexp.training.checkpoints import list_checkpoints
from vlmexp.training.summary import summarise
from vlmexp.tuning.assembly import Tuned, assemble, checkpoint_activations
from vlmexp.tuning.selection import module_paths

# Trained weights mean the same only while these do.
WARM_START_SETTINGS = ("model.path", "tuning.alpha", "tuning.rslora", "tuning.init", "quantization.")


@dataclass(frozen=True)
class Setup:
    tuned: Tuned
    strategy: Strategy
    features: FeatureSource
    vlm: VLM
    examples: list[Example]
    schedule: Schedule
    evaluator: Evaluator
    filler: Batch
    warm_start: Path | None  # a checkpoint
    held_share: float


def set_up(
    config: Config, data: Data, run: Run, ranks: Ranks, device: torch.device, strategy_name: str, clock: Stopwatch
) -> Setup:
    dtype = pick_dtype(config.model.dtype, device)
    warm_start = _find_warm_start(config) if config.init_from and not list_checkpoints(run.checkpoints) else None
    with clock.paused():
        libraries.settle()
        revision = run.inputs().get("model_revision", config.model.revision)
        family = open_family(Checkpoint.open(str(config.model.path), revision), config.model)
    module_paths(family, [*config.tuning.lora, *config.optim.part_lr, *config.quantization.parts])
    trains_more = bool(config.tuning.targets or {*config.tuning.lora, *config.tuning.full} - {"language"})
    check_model(strategy_name, family.packing == "tree", trains_more)

    if config.trainer.overfit:
        rows = [data.train[row] for row in next(_schedule(data.train, config).steps()).rows]
        data = Data(rows, {"val": rows})
    schedule = _schedule(data.train, config)
    chat = ChatEncoder(family, config.data.max_length)
    examples = chat.encode(data.train)
    evaluator = Evaluator(data.held_out, chat, config.eval)
    (filler,) = pack(ChatEncoder(family).encode([filler_conversation()]), family, 1)

    with clock.paused():
        strategy = _make_strategy(strategy_name, config, ranks, device, dtype, family)
        if strategy.shards_weights and (device.type == "cpu" or config.strategy.offload):
            return_freed_memory()
        tuned = assemble(family, config, dtype, device, strategy.shard)
        model = _configure(tuned, config, chat)
        strategy.prepare(model)
    if not any(row.images for row in data.train) and not tuned.selection.touches(family.parts["language"]):
        raise VlmexpError("Only the vision side is set to train, and no training row has an image.")
    cache = Cache(config.cache.dir, config.cache.max_gb) if config.reuse.features else None
    features = FeatureSource(model, cache, ranks)
    held_share = max(ranks.gather(strategy.held_share()))
    execution = f"{strategy_name} on {ranks.size} process{'es' * (ranks.size > 1)}"
    if strategy.shards_weights:
        execution += f", each holding {held_share:.0%} of the parameters"
        execution += "; the frozen vision side is loaded only to encode images" if model.frozen else ""
    first = examples[next(schedule.steps()).rows[0]]
    say(summarise(config, tuned, execution, features, data, schedule, chat, first))
    if model.tuned_stages and model.needs_every_gradient:
        model.spare_image()  # while the frozen stages are at hand
    features.prepare([examples[row] for row in schedule.rows_used()], evaluator.examples)
    vlm = VLM(model, config, features, chat, filler if strategy.splits_optimizer else None)
    return Setup(tuned, strategy, features, vlm, examples, schedule, evaluator, filler, warm_start, held_share)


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
    for key in filter(lambda key: key.startswith(WARM_START_SETTINGS), ours):
        if theirs[key] != ours[key]:
            raise VlmexpError(
                f"init_from: that run had {key}={theirs[key]}, so its weights would mean something else here. "
                "Use the same value, or export that run and give the export as model.path."
            )
    if not is_checkpoint and not list_checkpoints(source.checkpoints):
        raise VlmexpError(f"init_from: {path} has no checkpoint. Export it, and give the export as model.path.")
    return path if is_checkpoint else list_checkpoints(source.checkpoints)[-1]


def _schedule(conversations: list[Conversation], config: Config) -> Schedule:
    group_size = config.data.questions_per_image if config.data.schedule == "grouped" else 1
    limits = config.trainer.max_epochs, config.trainer.max_steps
    return Schedule(conversations, config.batch_size, config.seed, group_size, *limits)

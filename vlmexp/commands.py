"""What each command does with a validated config. PyTorch is imported only once the cheap checks have passed."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmexp.cache import Cache
from vlmexp.config.schema import Config
from vlmexp.console import labelled, say, table
from vlmexp.conversation import Conversation
from vlmexp.data.splits import data_cache, read_data
from vlmexp.distributed.placement import Placement, is_first_rank
from vlmexp.distributed.support import check_combination, strategy_name
from vlmexp.errors import FAULTS_SHOWN, DataError, VlmexpError, list_faults, needs_extra, suggest
from vlmexp.evaluation.display import format_result
from vlmexp.evaluation.metrics import find_metrics
from vlmexp.files import json_lines, write_text
from vlmexp.runs import Run

if TYPE_CHECKING:
    from vlmexp.inference import VLM
    from vlmexp.weights.loading import Source


def train(config: Config) -> dict[str, Any]:
    result = train_here(_placed(config), may_launch=True)
    if is_first_rank():
        print(format_result(result))
    return result


def check(config: Config, take_step: bool) -> None:
    """All that `train` does before step 1, as a report. It makes no run."""
    config = _placed(config)
    data, run = read_data(config.data, data_cache(config)), Run.of(config)

    from vlmexp.checks.report import describe_costs, describe_data
    from vlmexp.hardware import pick_dtype, planned_devices
    from vlmexp.training.clock import Stopwatch
    from vlmexp.training.plan import make_plan

    placement = Placement.detect()
    device, count = planned_devices(config.trainer.accelerator, config.trainer.devices)
    count = placement.world_size if placement else count
    name = strategy_name(config, count)
    try:
        plan = make_plan(config, data, run, name, Stopwatch())
    except DataError as error:
        raise DataError(error.faults, error.advice, shown=None) from None
    run.check_is_for(config, data.fingerprint)
    costs = describe_costs(plan.examples, plan.schedule, pick_dtype(config.model.dtype, device), name, count)
    if is_first_rank():
        print(labelled([*describe_data(plan.examples, None), *costs]), flush=True)
    if take_step:
        train_here(config, may_launch=True, only_check=True)
    if is_first_rank():
        print(f"The data {'and one real step are' if take_step else 'is'} in order.")


def check_settings(config: Config) -> None:
    """What can be told from the settings alone."""
    if config.data.train in (None, "auto"):
        raise VlmexpError("data.train is not set.")
    if not config.model.path and not config.model.new:
        raise VlmexpError("model.path is not set.")
    if config.model.path and config.model.new:
        raise VlmexpError("Give either model.path or the parts of a new model (model=ovis_new), not both.")
    if (config.eval.patience or config.eval.use_best) and config.data.val is None:
        raise VlmexpError("eval.patience and eval.use_best need validation rows, and data.val is null.")
    scores = ["loss", *(find_metrics(config.eval.metrics) if config.eval.generate else ())]
    if config.eval.monitor not in (names := [f"val/{name}" for name in scores]):
        raise VlmexpError(f"eval.monitor cannot be '{config.eval.monitor}'. {suggest(config.eval.monitor, names)}")
    check_combination(config)


def is_finished(config: Config) -> bool:
    """It is an error if the run's folder holds other work."""
    run = Run.of(config)
    run.check_is_for(config, read_data(config.data, data_cache(config)).fingerprint)
    return run.result() is not None


def _placed(config: Config) -> Config:
    """With its run folder settled."""
    check_settings(config)
    return config.model_copy(update={"output_dir": str(Run.of(config).folder)})


def train_here(config: Config, may_launch: bool = False, only_check: bool = False) -> dict[str, Any]:
    """As one rank of a run. With `may_launch`, a process that no launcher started starts the ranks if need be."""
    start = time.perf_counter()
    data = read_data(config.data, data_cache(config))
    run = Run.of(config)
    if not data.faults or config.data.on_fault == "skip":  # otherwise they are raised, with those of the tokens
        run.check_is_for(config, data.fingerprint)
        if not only_check and (result := run.result()):
            say("This run is already finished.")
            return result
    data_seconds = time.perf_counter() - start

    from vlmexp.hardware import count_devices

    placement = Placement.detect()
    if config.trainer.num_nodes > 1 and not placement and not only_check:
        raise VlmexpError(
            "trainer.num_nodes is for hydra/launcher=submitit_slurm. Otherwise start with torchrun or srun."
        )
    count = count_devices(config.trainer.accelerator, config.trainer.devices) if may_launch and not placement else 1
    if count > 1:
        from vlmexp.distributed.launch import run_ranks

        run_ranks(config, count, only_check)
        return run.result() or {}

    from vlmexp.training.job import run_job

    return run_job(config, data, run, placement, data_seconds, only_check)


def evaluate(config: Config, run: Run | None) -> dict[str, Any]:
    """Score a run, or with none the untuned model. Without `output_dir` the scores are only printed."""
    data = read_data(config.data, data_cache(config), need_train=False)
    if not data.held_out and not data.faults:
        raise VlmexpError("There is nothing to score: give data.val=FILE.")
    output = Run(config.output_dir) if config.output_dir else None
    if output is not None:
        output.check_has_no_scores()

    from vlmexp.chat import ChatEncoder
    from vlmexp.data.examples import check_tokens
    from vlmexp.evaluation.evaluator import Evaluator
    from vlmexp.hardware import dtype_name, peak_memory

    source = _find_model(config, run)
    checked = check_tokens(data, chat := ChatEncoder(source.family, config.data), config, data_cache(config)).data
    if checked.faults:
        say("\n  ".join(["Skipped:", *list_faults(checked.faults, FAULTS_SHOWN)]))
    evaluator = Evaluator(checked.held_out, chat, config.eval)
    vlm = _open(source, config)
    vlm.features.prepare(evaluator.examples)
    report = evaluator.evaluate(vlm)
    result = {
        "metrics": report.metrics,
        "groups": report.groups,
        "model": str(run.folder) if run else config.model.path,
        "dtype": dtype_name(vlm.model.compute_dtype),
        "data_fingerprint": data.fingerprint,
        "images_encoded": vlm.features.encoded,
        "peak_memory": peak_memory(vlm.model.device),
        "settings": config.model_dump(mode="json", include={"model", "data", "eval"}),
    }
    if output is not None:
        with output.locked():
            output.check_has_no_scores()
            output.list_skipped(checked.faults)
            write_text(output.predictions_file, json_lines(report.records))
            result = output.finish(result)
    print(format_result(result))
    return result


def predict(config: Config, run: Run | None, conversations: list[Conversation]) -> list[dict[str, Any]]:
    from vlmexp.evaluation.evaluator import answer_limit, describe
    from vlmexp.inference import Job

    vlm = _open(_find_model(config, run), config)
    prompts = vlm.chat.encode_prompts(conversations)
    vlm.features.prepare(prompts)
    limit = config.eval.max_new_tokens or answer_limit(vlm.chat, conversations)
    _, answers = vlm.run([Job(None, prompt) for prompt in prompts], limit, "Generating")
    if truncated := sum(answer.truncated for answer in answers.values()):
        say(f"{truncated} of {len(answers)} answers reached the limit of {limit} tokens (eval.max_new_tokens).")
    metrics = find_metrics(config.eval.metrics)
    return [describe(prompt.conversation, answers[prompt], metrics) for prompt in prompts]


def export(config: Config, run: Run, target: Path, adapter: bool, push_to: str | None, public: bool) -> None:
    if target.exists() or target.is_symlink():
        raise VlmexpError(f"{target} exists already, and an export never overwrites.")

    from vlmexp.weights.export import export_adapter, export_merged
    from vlmexp.weights.hub import upload

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if adapter:
            export_adapter(run, config, target)
            print(f"Wrote the adapter, in its base's module names, to {target}")
        else:
            print(f"Wrote {target} and reloaded it: {export_merged(run, config, target)}")
    except OSError as error:
        raise VlmexpError(f"{target} cannot be written: {error.strerror or error}.") from error
    if push_to:
        print(f"Uploaded it, {'public' if public else 'private'}, to {upload(target, push_to, public)}")


def compare(folders: Sequence[str | Path], metric: str | None, target: Path) -> None:
    from vlmexp.reports.comparison import Comparison

    comparison = Comparison(folders, metric)
    print(comparison.text(), flush=True)

    from vlmexp.reports.page import render_page

    try:
        target.mkdir(parents=True, exist_ok=True)
        write_text(target / "comparison.csv", comparison.csv())
        write_text(target / "comparison.html", render_page(comparison))
    except OSError as error:
        raise VlmexpError(f"The report cannot be written to {target}: {error.strerror}. Give to=DIR.") from error
    print(f"\nWrote {target / 'comparison.html'} and comparison.csv")


def chat(config: Config, run: Run, port: int | None) -> None:
    if find_spec("gradio") is None:
        raise needs_extra("vlmexp chat", "web")
    from vlmexp.reports.chat_page import serve
    from vlmexp.reports.pair import Pair

    serve(Pair(run, config), port)


def show_cache(config: Config, clear: bool) -> None:
    cache = Cache(config.cache.dir, config.cache.max_gb)
    rows, used = [], 0
    for shelf in cache.shelves():
        about, sizes = shelf.about(), [entry.size for entry in shelf.entries()]
        used += sum(sizes)
        if sizes:
            rows.append([about["model"], about["dtype"], about["cut"], f"{len(sizes):,}", f"{sum(sizes) / 1e6:,.1f}"])
    if clear:
        cache.clear()
        print(f"Removed {used / 1e6:,.1f} MB from {cache.root}")
        return
    print(f"{cache.root}: {used / 1e6:,.1f} MB of at most {cache.limit(used) / 1e6:,.0f} MB")
    if rows:
        print(table([["model", "dtype", "kept after", "entries", "MB"], *rows]))


def _find_model(config: Config, run: Run | None) -> "Source":
    from vlmexp.weights.loading import Source

    if not run and config.model.path is None:
        raise VlmexpError("A new model must be trained first." if config.model.new else "model.path is not set.")
    quantization = config.quantization if run or config.quantization.method != "none" else None
    return Source.find(str(run.folder if run else config.model.path), config.model, quantization)


def _open(source: "Source", config: Config) -> "VLM":
    from vlmexp.features.source import FeatureSource, feature_cache
    from vlmexp.inference import VLM

    model = source.load_for_inference(config.model.dtype, config.trainer.accelerator)
    return VLM(model, config, FeatureSource(model, feature_cache(config)))

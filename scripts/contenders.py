"""What both sides of the benchmark are given and report, and vlmexp's side."""

import csv
import json
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workloads import Workload

RANK, ALPHA, LEARNING_RATE, NEW_TOKENS = 8, 16, 2e-4, 24


@dataclass(frozen=True)
class Task:
    workload: Workload
    model: str
    rows: Path
    batch_size: int
    dtype: str
    folder: Path
    settings: list[str]  # further overrides for vlmexp

    @property
    def processor(self) -> dict[str, Any]:
        from vlmexp.pretrained import Checkpoint

        files = map(Checkpoint.open(self.model).side_file, ("preprocessor_config.json", "processor_config.json"))
        stored = json.dumps(list(files))
        return {name: value for name, value in self.workload.processor.items() if name in stored}

    @property
    def parts(self) -> list[str]:
        return ["language", "vision"] if self.workload.trains_tower else ["language"]

    def chats(self) -> list[list[dict[str, Any]]]:
        chats = []
        for row in map(json.loads, self.rows.read_text().splitlines()):
            image = [{"type": "image", "image": row["image"]}] if "image" in row else []
            question = {"role": "user", "content": [*image, {"type": "text", "text": row["question"]}]}
            chats.append([question, {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}])
        return chats


@dataclass(frozen=True)
class Measurement:
    seconds: float
    whole_seconds: float  # with imports and model loading
    peak_bytes: int  # on the GPU if there is one; otherwise resident in the main process
    examples: int
    hardware: str
    losses: list[float] = field(default_factory=list)  # per step
    answers: list[str] = field(default_factory=list)
    flops: float = 0  # in the linear layers


def overrides(task: Task) -> list[str]:
    settings = {
        "model.path": task.model,
        "model.dtype": task.dtype,
        **{f"model.processor.{name}": value for name, value in task.processor.items()},
        "data.train": str(task.rows),
        "data.val": None,
        "trainer.devices": 1,
        "batch_size": task.batch_size,
        "trainer.max_epochs": task.workload.epochs,
        "tuning.lora": task.parts,
        "tuning.r": RANK,
        "tuning.alpha": ALPHA,
        "optim.lr": LEARNING_RATE,
        "optim.schedule": "constant",
        "optim.warmup": 0,
        "cache.dir": str(task.folder / "cache"),
    }
    plain = ["logger=none", f"quantization={task.workload.quantization}", f"output_dir={task.folder / 'run'}"]
    return [*(f"{key}={json.dumps(value)}" for key, value in settings.items()), *plain, *task.settings]


def run_vlmexp(task: Task) -> Measurement:
    began = time.perf_counter()
    import vlmexp

    if task.workload.generates:
        vlm, chats = vlmexp.load(task.model, task.dtype, **task.processor), task.chats()
        start = time.perf_counter()
        answers = vlm.generate_many(chats, NEW_TOKENS)
        return measured(task, time.perf_counter() - start, began, len(chats), answers=answers)
    result = vlmexp.train(overrides(task))
    with (task.folder / "run/metrics.csv").open() as file:
        steps = list(csv.DictReader(file))
    figures = measured(task, result["train_seconds"], began, result["examples"])
    losses, targets = [float(step["train/loss"]) for step in steps], sum(int(step["train/targets"]) for step in steps)
    return replace(figures, losses=losses, flops=_flops(task, result, targets))


def measured(task: Task, seconds: float, began: float, examples: int, **others: Any) -> Measurement:
    import torch

    from vlmexp.hardware import dtype_name, peak_memory, pick_device, pick_dtype

    device = pick_device("auto")
    peak = peak_memory(device)
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    hardware = f"{dtype_name(pick_dtype(task.dtype, device))} on {where}"
    return Measurement(
        seconds, time.perf_counter() - began, peak.get("cuda", peak["host"]), examples, hardware, **others
    )


def _flops(task: Task, result: dict[str, Any], targets: int) -> float:
    """Of the work really done: two per weight and token forward, and two more where a gradient passes through."""
    import torch

    from vlmexp.checks.estimates import Estimates
    from vlmexp.config.compose import compose
    from vlmexp.data.splits import read_data
    from vlmexp.runs import Run
    from vlmexp.training.clock import Stopwatch
    from vlmexp.training.plan import make_plan

    config = compose(overrides(task))
    examples = make_plan(config, read_data(config.data), Run.of(config), "single_device", Stopwatch()).examples
    estimates, rows = Estimates(examples, torch.float32), examples.data.train
    family, net = estimates.family, estimates.net
    tower, decoder = (
        sum(layer.weight.numel() for layer in estimates.linear(family.parts[p]).values())
        for p in ("vision", "language")
    )
    patches = estimates.patches_per_token * examples.counts["train"].image_tokens.mean()
    passes = 2 * len(rows.images) * task.workload.epochs if task.workload.trains_tower else result["images_encoded"]
    head = net.get_output_embeddings().weight.numel()
    return float(4 * decoder * result["tokens_computed"] + 4 * head * targets + 2 * tower * patches * passes)

"""What happens between optimizer steps: recording, validation, checkpoints and profiling."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from vlmexp.console import progress, say
from vlmexp.files import atomic, write_text
from vlmexp.runs import Run, StepLog
from vlmexp.training.checkpoints import Checkpoints
from vlmexp.training.data import LoadedStep
from vlmexp.training.module import FineTuning


class Stopwatch:
    def __init__(self) -> None:
        self.origin = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.origin

    def add(self, seconds: float) -> None:
        self.origin -= seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = self.seconds
        yield
        self.add(start - self.seconds)


@dataclass
class Totals:
    """What a run has done so far, over all its starts."""

    step: int = 0
    examples: int = 0
    tokens: int = 0  # in the conversations
    tokens_computed: int = 0
    metrics_before: dict[str, float] = field(default_factory=dict)


class Recorder(Callback):
    """Writes each step to metrics.csv, the logger and the progress bar."""

    def __init__(self, run: Run, logger: Logger | None, totals: Totals, clock: Stopwatch) -> None:
        self.logger, self.totals, self.clock = logger, totals, clock
        self.steps = StepLog(run.metrics_file, totals.step)
        self.evaluations = StepLog(run.evaluations_file, totals.step or -1)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = progress("Training", module.total_steps, "step", initial=self.totals.step)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, step: LoadedStep, index: int) -> None:
        computed = sum(len(batch.ids) for batch in step.micro_batches)
        self.totals.step = step.number
        self.totals.examples += len(step.examples)
        self.totals.tokens += sum(map(len, step.examples))
        self.totals.tokens_computed += computed
        counts = {"train/examples": len(step.examples), "train/targets": step.target_count, "train/tokens": computed}
        self._record(self.steps, {"epoch": step.epoch, **outputs, **counts, "seconds": round(self.clock.seconds, 3)})
        self.bar.set_postfix(loss=f"{outputs['train/loss']:.3f}", refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "bar"):
            self.bar.close()

    def record_evaluation(self, metrics: Mapping[str, float]) -> None:
        if metrics:
            self._record(self.evaluations, metrics)

    def _record(self, log: StepLog, values: Mapping[str, float]) -> None:
        log.append({"step": self.totals.step, **values})
        if self.logger is not None:
            self.logger.log_metrics(dict(values), step=self.totals.step)


class Validator(Callback):
    """Validates at an interval. The last step is left to the final evaluation."""

    def __init__(self, every_steps: int, validate: Callable[[], Mapping[str, float]]) -> None:
        self.every_steps, self.validate = every_steps, validate

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, step: LoadedStep, index: int) -> None:
        if step.number % self.every_steps == 0 and step.number < module.total_steps and (metrics := self.validate()):
            say(f"Step {step.number}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))


class Saver(Callback):
    def __init__(self, every_steps: int, checkpoints: Checkpoints, totals: Totals, clock: Stopwatch) -> None:
        self.every_steps, self.checkpoints, self.totals, self.clock = every_steps, checkpoints, totals, clock

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, step: LoadedStep, index: int) -> None:
        assert isinstance(module, FineTuning)
        if step.number % self.every_steps == 0 or step.number == module.total_steps:
            state = {
                "step": step.number,
                "totals": asdict(self.totals),
                "train_seconds": self.clock.seconds,
                "precision": trainer.precision_plugin.state_dict(),
            }
            self.checkpoints.save(module, state)


class Profiler(Callback):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.profile = torch.profiler.profile()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.profile.start()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.profile.stop()
        order = "self_device_time_total" if module.device.type == "cuda" else "self_cpu_time_total"
        write_text(self.run.folder / "profile.txt", self.profile.key_averages().table(sort_by=order, row_limit=40))
        with atomic(self.run.folder / "profile.json") as partial:
            self.profile.export_chrome_trace(str(partial))

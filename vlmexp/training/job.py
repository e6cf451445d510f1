"""One training run from its data to its result: first everything that can fail, then the run folder and the steps."""

import logging
import uuid
import warnings
from dataclasses import asdict
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment

from vlmexp import libraries
from vlmexp.chat import ChatEncoder
from vlmexp.checkpoint import Checkpoint
from vlmexp.checks import check_generic_model
from vlmexp.config.schema import Config
from vlmexp.console import say
from vlmexp.conversation import Conversation
from vlmexp.data.schedule import Schedule
from vlmexp.data.splits import Data
from vlmexp.errors import VlmexpError
from vlmexp.evaluation.evaluator import Evaluator, Report
from vlmexp.families import open_family
from vlmexp.features.source import FeatureSource
from vlmexp.features.store import Cache
from vlmexp.files import json_lines, write_text
from vlmexp.hardware import dtype_name, peak_memory, pick_device, pick_dtype
from vlmexp.inference import VLM
from vlmexp.runs import Run
from vlmexp.training.callbacks import Profiler, Recorder, Saver, Stopwatch, Totals, Validator
from vlmexp.training.checkpoints import Checkpoints
from vlmexp.training.data import StepData
from vlmexp.training.loggers import check_logger, open_logger
from vlmexp.training.module import FineTuning
from vlmexp.training.summary import shortcuts, summarise
from vlmexp.tuning import checkpoint_activations, module_paths, trainable_weights, tune
from vlmexp.weights.saving import save_weights


class TrainingJob:
    def __init__(self, config: Config, data: Data, run: Run, data_seconds: float = 0.0) -> None:
        """Load, tokenize and check. Nothing is written to the run folder."""
        self.config, self.run, self.clock = config, run, Stopwatch()
        self.clock.add(data_seconds)
        self.fingerprint = data.fingerprint
        check_logger(config.logger)
        self.device = pick_device(config.trainer.accelerator)
        dtype = pick_dtype(config.model.dtype, self.device)
        with self.clock.paused():
            libraries.settle()
            revision = run.inputs().get("model_revision", config.model.revision)
            family = open_family(Checkpoint.open(str(config.model.path), revision), config.model)
        module_paths(family, [*config.tuning.lora, *config.tuning.full])

        if config.trainer.overfit:
            rows = [data.train[row] for row in next(_schedule(data.train, config).steps()).rows]
            data = Data(rows, {"val": rows})
        if "language" not in config.tuning.lora + config.tuning.full and not any(row.images for row in data.train):
            raise VlmexpError("Only the vision side is set to train, and no training row has an image.")
        self.schedule = _schedule(data.train, config)
        chat = ChatEncoder(family, config.data.max_length)
        self.examples = chat.encode(data.train)
        self.evaluator = Evaluator(data.held_out, chat, config.eval)

        with self.clock.paused():
            self.model = tune(family, config.tuning, dtype, config.seed).to(self.device)
        check_generic_model(self.model, chat)
        if config.trainer.activation_checkpointing:
            checkpoint_activations(self.model)
        cache = Cache(config.cache.dir, config.cache.max_gb) if config.reuse.features else None
        self.features = FeatureSource(self.model, cache)
        self.vlm = VLM(self.model, config, self.features, chat)
        first = self.examples[next(self.schedule.steps()).rows[0]]
        say(summarise(config, self.features, data, self.schedule, chat, first))
        self.features.prepare([self.examples[row] for row in self.schedule.rows_used()], self.evaluator.examples)

    def execute(self) -> dict[str, Any]:
        config, run = self.config, self.run
        with run.locked():
            run.check_is_for(config, self.fingerprint)  # again, now that no other job can be writing
            if result := run.result():
                return result
            inputs: dict[str, Any] = {
                "id": run.inputs().get("id") or uuid.uuid4().hex[:12],
                "data_fingerprint": self.fingerprint,
                "model_revision": self.model.family.checkpoint.revision,
            }
            run.begin(config, inputs)
            checkpoints = Checkpoints(run.checkpoints)
            state = checkpoints.state()
            totals = Totals(**state.get("totals", {}))
            resumed_from = totals.step
            self.clock.add(state.get("train_seconds", 0.0))
            with open_logger(config, run, inputs["id"]) as logger:
                self.recorder = Recorder(run, logger, totals, self.clock)
                if resumed_from:
                    say(f"Resuming after step {resumed_from}.")
                elif config.eval.before:
                    totals.metrics_before = self._evaluate("val").metrics
                self._fit(checkpoints, state, totals)
                save_weights(self.model, trainable_weights(self.model), run)
                train_seconds = self.clock.seconds
                report = self._evaluate("val", "test")
            write_text(run.predictions_file, json_lines(report.records))
            reuse = shortcuts(config, self.features)
            return run.finish(
                {
                    "metrics": report.metrics,
                    "groups": report.groups,
                    **{"steps" if name == "step" else name: value for name, value in asdict(totals).items()},
                    "train_seconds": train_seconds,
                    "resumed_from_step": resumed_from,
                    "strategy": "single_device",
                    "world_size": 1,
                    "device": self.device.type,
                    "dtype": dtype_name(self.model.compute_dtype),
                    "reuse": {name: on for name, (on, _) in reuse.items()},
                    "reuse_notes": {name: detail for name, (_, detail) in reuse.items()},
                    "images_encoded": self.features.encoded,
                    "peak_memory": peak_memory(self.device),
                    **inputs,
                }
            )

    def _fit(self, checkpoints: Checkpoints, state: dict[str, Any], totals: Totals) -> None:
        config = self.config
        module = FineTuning(self.model.train(), self.features, config, len(self.schedule))
        checkpoints.restore(module)
        if totals.step == len(self.schedule):
            return
        callbacks: list[Callback] = [self.recorder]
        if config.eval.every_steps:
            callbacks.append(Validator(config.eval.every_steps, lambda: self._evaluate("val").metrics))
        if config.checkpoint.every_steps:
            callbacks.append(Saver(config.checkpoint.every_steps, checkpoints, totals, self.clock))
        if config.trainer.profile:
            callbacks.append(Profiler(self.run))
        # The model applies autocast itself, so Lightning is needed only to scale a float16 loss.
        precision = Precision()
        if module.scales_loss:
            precision = MixedPrecision("16-mixed", self.device.type, torch.GradScaler(self.device.type))
        if state.get("precision"):
            precision.load_state_dict(state["precision"])
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # the frozen stages
            warnings.filterwarnings("ignore", r".*LeafSpec.* is deprecated")  # Lightning's use of PyTorch
            trainer = Trainer(
                accelerator=self.device.type,
                devices=1,
                max_epochs=1,
                callbacks=callbacks,
                plugins=[precision, LightningEnvironment()],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
                default_root_dir=self.run.folder,
            )
            trainer.fit(module, datamodule=StepData(self.examples, self.schedule, self.features, config, totals.step))
        self.model.to(self.device)  # Lightning moves it to the CPU when it is done

    def _evaluate(self, *splits: str) -> Report:
        with self.clock.paused():
            report = self.evaluator.evaluate(self.vlm, splits)
        self.recorder.record_evaluation(report.metrics)
        return report


def _schedule(conversations: list[Conversation], config: Config) -> Schedule:
    group_size = config.data.questions_per_image if config.data.schedule == "grouped" else 1
    limits = config.trainer.max_epochs, config.trainer.max_steps
    return Schedule(conversations, config.batch_size, config.seed, group_size, *limits)

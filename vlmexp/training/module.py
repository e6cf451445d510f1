"""The training step."""

import math
from typing import Any

import numpy as np
import torch
from lightning import LightningModule

from vlmexp.config.schema import Config
from vlmexp.errors import VlmexpError
from vlmexp.features.source import FeatureSource
from vlmexp.model import VisionLanguageModel
from vlmexp.training.data import LoadedStep
from vlmexp.training.optim import learning_rate, make_optimizer
from vlmexp.tuning import trainable_weights


class FineTuning(LightningModule):
    def __init__(self, model: VisionLanguageModel, features: FeatureSource, config: Config, total_steps: int) -> None:
        super().__init__()
        self.automatic_optimization = False  # the number of micro-batches differs from step to step
        self.model, self.features, self.config, self.total_steps = model, features, config, total_steps
        self.weights = trainable_weights(model)
        # Under float16, loss scaling makes gradients overflow now and then; the scaler skips such a step.
        self.scales_loss = model.compute_dtype == torch.float16
        self.optimizer = make_optimizer(self.weights.values(), config.optim, fused=not self.scales_loss)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def training_step(self, step: LoadedStep) -> dict[str, Any]:
        self.current_step = step
        # Seeding each step makes dropout the same after a resume, with no random state to store.
        torch.manual_seed(np.random.SeedSequence([self.config.seed, step.number]).generate_state(1)[0])
        rate = learning_rate(self.config.optim, step.number, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

        self.loss = torch.zeros((), device=self.device)
        for batch in step.micro_batches:
            share = self.model(self.features.attach(batch, step.images)).sum() / step.target_count
            if share.requires_grad:  # not so for rows without images when only the vision side trains
                self.manual_backward(share)
            self.loss += share.detach()

        self.optimizers().step()  # type: ignore[union-attr]
        self.optimizer.zero_grad()
        return {"train/loss": self.loss.item(), "train/grad_norm": self.grad_norm, "train/lr": rate}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning has undone any loss scaling by now."""
        limit = self.config.optim.max_grad_norm or math.inf
        self.grad_norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), limit, foreach=True).item()
        if not self.loss.isfinite() or not (self.scales_loss or math.isfinite(self.grad_norm)):
            rows = ", ".join(example.conversation.origin for example in self.current_step.examples)
            raise VlmexpError(
                f"The loss or its gradient is not finite at step {self.current_step.number}, so training stopped "
                f"before changing any weight. The step's rows: {rows}"
            )

"""The training step."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from lightning import LightningModule

from vlmexp.config.schema import Config
from vlmexp.distributed.strategies import Strategy
from vlmexp.errors import VlmexpError
from vlmexp.features.source import FeatureSource
from vlmexp.training.data import LoadedStep
from vlmexp.training.optim import rate_factor, set_rates


class FineTuning(LightningModule):
    def __init__(self, strategy: Strategy, features: FeatureSource, config: Config, total_steps: int) -> None:
        super().__init__()
        self.automatic_optimization = False  # the number of micro-batches differs from step to step
        self.strategy, self.features, self.config, self.total_steps = strategy, features, config, total_steps
        self.model = strategy.root

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.strategy.optimizer

    def training_step(self, step: LoadedStep) -> dict[str, Any]:
        strategy, ranks = self.strategy, self.strategy.ranks
        # Seeding each step makes dropout the same after a resume, with no random state to store.
        torch.manual_seed(np.random.SeedSequence([self.config.seed, step.number, ranks.rank]).generate_state(1)[0])
        factor = self.rate_factor = rate_factor(self.config.optim, step.number, self.total_steps)
        set_rates(strategy.optimizer, factor)
        family, net = self.model.family, self.model.net
        family.begin_step(net, self.config.seed, step.number, self.total_steps)
        is_monitored = step.number in (1, self.total_steps) or step.number % self.config.logger.monitor_every == 0

        own_loss = torch.zeros((), device=strategy.root_device)
        with family.monitor(net, ranks.sum) if is_monitored else nullcontext({}) as figures:
            for index, (batch, weight) in enumerate(step.micro_batches, 1):
                with strategy.micro_batch(is_last=index == len(step.micro_batches)):
                    share = strategy.forward(self.features.attach(batch, step.images)).sum() * weight
                    self.manual_backward(share)
                own_loss += share.detach()
        norm, by_part = strategy.update(by_part=is_monitored)
        if is_monitored:
            figures |= {f"grad_norm/{part}": value for part, value in by_part.items()}
            figures |= {f"weight_norm/{part}": value for part, value in strategy.weight_norms().items()}

        (loss,) = ranks.sum(own_loss.item())
        was_skipped = strategy.loss_scale.record(math.isfinite(norm))
        if not math.isfinite(loss) or not (math.isfinite(norm) or was_skipped):
            rows = ", ".join(example.conversation.origin for example in step.examples)
            raise VlmexpError(
                f"The loss or its gradient is not finite at step {step.number}, so training stopped, and the "
                f"checkpoints are from before it. The step's rows: {rows}"
            )
        return {"train/loss": loss, "train/grad_norm": norm, "train/lr": factor * self.config.optim.lr, **figures}

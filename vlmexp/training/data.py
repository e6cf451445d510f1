"""The schedule's steps, packed and fetched ahead of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning import LightningDataModule

from vlmexp.batch import Batch, Example
from vlmexp.config.schema import Config
from vlmexp.data.packing import pack
from vlmexp.data.schedule import Schedule, Step
from vlmexp.features.source import FeatureSource, Fetched
from vlmexp.images import ImageRef
from vlmexp.threads import prefetch


@dataclass(frozen=True)
class LoadedStep:
    number: int
    epoch: int
    examples: list[Example]
    micro_batches: list[Batch]
    images: dict[ImageRef, Fetched]
    target_count: int


class StepData(LightningDataModule):
    """To Lightning the whole run is one epoch, and each of its batches is one optimizer step."""

    def __init__(
        self, examples: Sequence[Example], schedule: Schedule, features: FeatureSource, config: Config, after_step: int
    ) -> None:
        super().__init__()
        self.examples, self.schedule, self.features, self.config = examples, schedule, features, config
        self.after_step = after_step

    def train_dataloader(self) -> Iterator[LoadedStep]:
        return prefetch(self._load, self.schedule.steps(self.after_step))

    def transfer_batch_to_device(self, batch: LoadedStep, device: object, dataloader_idx: int) -> LoadedStep:
        return batch  # micro-batches move one at a time

    def _load(self, step: Step) -> LoadedStep:
        examples = [self.examples[row] for row in step.rows]
        family, budget = self.features.model.family, self.config.trainer.micro_batch_tokens
        batches = pack(examples, family, budget, share_prefixes=bool(self.config.reuse.prefix))
        target_count = sum(len(batch.targets) for batch in batches)
        return LoadedStep(step.number, step.epoch, examples, batches, self.features.fetch(examples), target_count)

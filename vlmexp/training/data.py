"""The schedule's steps, divided among the ranks, packed and fetched ahead of the model."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning import LightningDataModule

from vlmexp.batch import Batch, Example
from vlmexp.data.examples import Examples
from vlmexp.data.packing import pack
from vlmexp.data.schedule import Schedule, Step
from vlmexp.distributed.balance import balance
from vlmexp.features.source import FeatureSource, Fetched
from vlmexp.images import ImageRef
from vlmexp.threads import prefetch


@dataclass(frozen=True)
class LoadedStep:
    number: int
    epoch: int
    # Of all ranks:
    examples: list[Example]
    target_count: int
    token_count: int
    # Of this rank:
    micro_batches: list[tuple[Batch, float]]  # each with the weight of its targets in the step's loss
    images: dict[ImageRef, Fetched]


class StepData(LightningDataModule):
    """To Lightning the whole run is one epoch, and each of its batches is one optimizer step."""

    def __init__(
        self,
        examples: Examples,
        schedule: Schedule,
        features: FeatureSource,
        filler: Batch,
        after_step: int,
    ) -> None:
        super().__init__()
        self.examples, self.schedule, self.features, self.config = examples, schedule, features, examples.config
        self.filler, self.after_step = filler, after_step

    def train_dataloader(self) -> Iterator[LoadedStep]:
        return prefetch(self._load, self.schedule.steps(self.after_step))

    def transfer_batch_to_device(self, batch: LoadedStep, device: object, dataloader_idx: int) -> LoadedStep:
        return batch  # micro-batches move one at a time

    def _load(self, step: Step) -> LoadedStep:
        examples = self.examples.of(step)
        family, ranks, share = self.features.model.family, self.features.ranks, bool(self.config.reuse.prefix)
        shares = balance(examples, ranks.size, share)
        packed = [pack(own, family, self.config.trainer.token_budget, share) for own in shares]
        target_count = sum(len(example.targets) for example in examples)
        token_count = sum(len(batch.ids) for batches in packed for batch in batches)
        own = [(batch, 1 / target_count) for batch in packed[ranks.rank]]
        own += [(self.filler, 0.0)] * (max(map(len, packed)) - len(own))  # to stay in step with the busiest rank
        images = self.features.fetch(shares[ranks.rank])
        return LoadedStep(step.number, step.epoch, examples, target_count, token_count, own, images)

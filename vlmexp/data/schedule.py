"""Which conversations form each optimizer step. Nothing about execution enters into it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from vlmexp.conversation import Conversation


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    epoch: int  # from 1
    rows: list[int]


class Schedule:
    """Each epoch visits every row once. Up to `group_size` rows with the same first image stay next to each other.

    A `group_size` of 1 is a full shuffle.
    """

    def __init__(
        self,
        conversations: Sequence[Conversation],
        batch_size: int,
        seed: int,
        group_size: int,
        max_epochs: int | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.batch_size, self.seed, self.group_size = batch_size, seed, group_size
        self.steps_per_epoch = math.ceil(len(conversations) / batch_size)
        limits = [limit for limit in (max_steps, max_epochs and max_epochs * self.steps_per_epoch) if limit]
        self.length = min(limits, default=self.steps_per_epoch)
        by_image = defaultdict(list)
        for row, conversation in enumerate(conversations):
            by_image[conversation.images[:1] if conversation.images and group_size > 1 else row].append(row)
        self.images = list(by_image.values())

    def __len__(self) -> int:
        return self.length

    def steps(self, after: int = 0) -> Iterator[Step]:
        first_epoch, skipped = divmod(after, self.steps_per_epoch)
        steps = (step for epoch in count(first_epoch) for step in self._epoch(epoch))
        return islice(steps, skipped, skipped + self.length - after)

    def rows_used(self) -> list[int]:
        """In the order of first use. A run of less than an epoch leaves some out."""
        return [row for step in islice(self.steps(), self.steps_per_epoch) for row in step.rows]

    def _epoch(self, epoch: int) -> Iterator[Step]:
        rng = np.random.default_rng([self.seed, epoch])
        groups = []
        for rows, offset in zip(self.images, rng.random(len(self.images)).tolist(), strict=True):
            if len(rows) > self.group_size:
                rows = rng.permutation(rows).tolist()
            # An image's groups are spread evenly over the epoch, which keeps them out of each other's steps.
            parts = math.ceil(len(rows) / self.group_size)
            groups += [((part + offset) / parts, rows[part::parts]) for part in range(parts)]
        order = [row for _, rows in sorted(groups) for row in rows]
        for index in range(self.steps_per_epoch):
            rows = order[index * self.batch_size : (index + 1) * self.batch_size]
            yield Step(epoch * self.steps_per_epoch + index + 1, epoch + 1, rows)

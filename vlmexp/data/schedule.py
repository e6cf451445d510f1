"""Which conversations form each optimizer step. Nothing about execution enters into it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    epoch: int  # from 1
    rows: list[int]


class Schedule:
    """Up to `group_size` rows with the same first image stay next to each other; 1 is a full shuffle.

    An epoch visits every row once, or takes as many from each range of rows as `draws` says.
    """

    def __init__(
        self,
        first_images: np.ndarray,
        batch_size: int,
        seed: int,
        group_size: int,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        draws: Sequence[tuple[range, int]] | None = None,
    ) -> None:
        """`first_images` has a positive number for each image, and 0 for a row with none."""
        self.first_images, self.batch_size, self.seed, self.group_size = first_images, batch_size, seed, group_size
        self.draws = [draw for draw in draws or [(range(len(first_images)), len(first_images))] if draw[1]]
        self.steps_per_epoch = math.ceil(sum(wanted for _, wanted in self.draws) / batch_size)
        limits = [limit for limit in (max_steps, max_epochs and max_epochs * self.steps_per_epoch) if limit]
        self.length = min(limits, default=self.steps_per_epoch)

    def __len__(self) -> int:
        return self.length

    def steps(self, after: int = 0) -> Iterator[Step]:
        first_epoch, skipped = divmod(after, self.steps_per_epoch)
        steps = (step for epoch in count(first_epoch) for step in self._steps(epoch))
        return islice(steps, skipped, skipped + self.length - after)

    def visits(self) -> np.ndarray:
        """How often the whole run trains on each row."""
        epochs, steps = divmod(self.length, self.steps_per_epoch)
        rows = len(self.first_images)
        visits = np.bincount(self._order(epochs)[: steps * self.batch_size], minlength=rows) if steps else 0
        return sum((np.bincount(self._draw(epoch)[0], minlength=rows) for epoch in range(epochs)), np.asarray(visits))

    def _steps(self, epoch: int) -> Iterator[Step]:
        order = self._order(epoch)
        for index in range(self.steps_per_epoch):
            rows = order[index * self.batch_size : (index + 1) * self.batch_size].tolist()
            yield Step(epoch * self.steps_per_epoch + index + 1, epoch + 1, rows)

    def _draw(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's rows, and for each the number of times that it was drawn before."""
        rng = np.random.default_rng([self.seed, epoch, 1])
        rows, repeats = [], []
        for span, wanted in self.draws:
            passes, rest = divmod(wanted, len(span))
            own = np.arange(span.start, span.stop)
            rows += [np.tile(own, passes), np.sort(rng.choice(own, rest, replace=False))]
            repeats.append(np.arange(wanted) // len(span))
        return np.concatenate(rows), np.concatenate(repeats)

    def _order(self, epoch: int) -> np.ndarray:
        rows, repeats = self._draw(epoch)
        images = self.first_images[rows]
        # A repeated row is not to share a step with itself, so each pass has groups of its own.
        keys = np.where((images > 0) & (self.group_size > 1), images ^ (repeats << 32), -1 - np.arange(len(rows)))
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        groups = np.argsort(np.argsort(firsts))[groups]  # numbered as they first appear
        rows, sizes = rows[np.argsort(groups, kind="stable")], np.bincount(groups)
        rng = np.random.default_rng([self.seed, epoch])
        offsets, starts = np.repeat(rng.random(len(sizes)), sizes), np.cumsum(sizes) - sizes
        for start, size in zip(starts[sizes > self.group_size], sizes[sizes > self.group_size], strict=True):
            rng.shuffle(rows[start : start + size])
        # An image's groups are spread evenly over the epoch, which keeps them out of each other's steps.
        parts = np.repeat(-(-sizes // self.group_size), sizes)
        part = (np.arange(len(rows)) - np.repeat(starts, sizes)) % parts
        return rows[np.argsort((part + offsets) / parts, kind="stable")]

"""The clock behind `train_seconds`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self, seconds: float = 0.0) -> None:
        self.origin = time.perf_counter() - seconds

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

"""The signals on which a run saves and stops."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TIME_LIMIT = signal.SIGUSR2  # which submitit has SLURM send shortly before a job's time is up
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, TIME_LIMIT)


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can handle signals; in another this does nothing."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

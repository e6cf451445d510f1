"""Errors that are the user's to fix. The command line prints them without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

FAULTS_SHOWN = 20


class VlmexpError(Exception):
    pass


class Interrupted(KeyboardInterrupt):
    """A run stopped by SIGTERM or Ctrl-C."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(signal_number, message)
        self.exit_code, self.message = 128 + signal_number, message


class DataError(VlmexpError):
    """Every fault found in one pass over the data, each naming its file and row."""

    def __init__(self, faults: Sequence[str]) -> None:
        super().__init__(faults)
        self.faults = list(faults)

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        lines = [f"{len(self.faults)} faults in the data:", *self.faults[:FAULTS_SHOWN]]
        if len(self.faults) > FAULTS_SHOWN:
            lines.append(f"... and {len(self.faults) - FAULTS_SHOWN} more")
        return "\n  ".join(lines)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or all of them."""
    choices = list(choices)
    if nearest := get_close_matches(str(word), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

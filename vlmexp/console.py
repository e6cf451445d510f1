"""Messages and progress bars. Both go to standard error, so that standard output holds only results."""

import sys
from collections.abc import Sequence

from tqdm import tqdm

from vlmexp.distributed.placement import is_first_rank


def say(text: str) -> None:
    if is_first_rank():
        tqdm.write(text, file=sys.stderr)


def progress(title: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
    """A bar with an ETA. It appears only if the phase takes a while, and redraws rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        initial=initial,
        delay=1.0,
        mininterval=interval,
        smoothing=0.1,
        disable=not is_first_rank(),
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def labelled(lines: Sequence[tuple[str, str]]) -> str:
    return "\n".join(printable(f"{label:<16}{value}") for label, value in lines)


def printable(text: str) -> str:
    """Control characters, which a row's text may hold, are shown and not obeyed."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"

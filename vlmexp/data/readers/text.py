"""Opening a text file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vlmexp.errors import VlmexpError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise VlmexpError(f"The data file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        with path.open("rb") as raw:
            number = next(n for n, line in enumerate(raw, 1) if line.decode(errors="ignore").encode() != line)
        raise VlmexpError(
            f"{path}:{number}: this is not UTF-8 text. Save the file in UTF-8 (in a spreadsheet, as 'CSV UTF-8')."
        ) from error

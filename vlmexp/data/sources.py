"""Data files as conversations. A file is read to its end, and all its faults are reported together."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from vlmexp.console import progress
from vlmexp.conversation import Conversation
from vlmexp.data.invoices import invoice_rows
from vlmexp.data.rows import RowError, parse_row
from vlmexp.errors import DataError, VlmexpError
from vlmexp.images import ImageError, ImageRef

BUILTIN = {"builtin:invoices": invoice_rows}


class ImageOpener:
    """Turns a row's image field into a reference, reading each file once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.opened: dict[str | bytes, ImageRef] = {}

    def __call__(self, source: Any) -> ImageRef:
        if isinstance(source, Image.Image):
            return ImageRef.of(source)
        if not isinstance(source, str | bytes | os.PathLike) or not source:
            raise RowError(f"an image must be given as a path, not as {source!r:.60}")
        key = os.fspath(source)
        if key not in self.opened:
            self.opened[key] = ImageRef.of(key if isinstance(key, bytes) else self.root / Path(key).expanduser())
        return self.opened[key]


def read_conversations(source: str, image_root: str | None = None, need_answer: bool = True) -> list[Conversation]:
    rows = list(enumerate(BUILTIN[source](), 1) if source in BUILTIN else _json_lines(Path(source)))
    open_image = ImageOpener(Path(image_root) if image_root else Path(source).absolute().parent)
    conversations, faults = [], []
    with progress(f"Reading {Path(source).name}", len(rows), "row") as bar:
        for number, row in rows:
            origin = f"{source}:{number}"
            try:
                if isinstance(row, RowError):
                    raise row
                conversations.append(parse_row(row, origin, open_image, need_answer))
            except (RowError, ImageError) as error:
                faults.append(f"{origin}: {error}")
            bar.update()
    if faults:
        raise DataError(faults)
    if not conversations:
        raise VlmexpError(f"The data file {source} has no rows.")
    return conversations


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError as error:
        raise VlmexpError(f"The data file {path} does not exist.") from error
    except OSError as error:
        raise VlmexpError(f"The data file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise VlmexpError(f"{path}:{number}: this is not UTF-8 text. Save the file as JSON Lines in UTF-8.") from error
    if text.lstrip().startswith("["):
        raise VlmexpError(f"The data file {path} is one JSON array. Save it as JSON Lines: one object on each line.")
    # Numbers stay as they were typed: the answer 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, decoder.decode(line)
            except json.JSONDecodeError as error:
                yield number, RowError(f"this is not a whole JSON object ({error.msg} at column {error.colno})")

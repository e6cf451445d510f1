"""The rows of a data file, one at a time, with their values as they were written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlmexp.data.layouts import Layout
from vlmexp.data.readers.delimited import read_delimited
from vlmexp.data.readers.json_rows import read_json_rows
from vlmexp.errors import VlmexpError

COLUMNAR = (".parquet", ".arrow")
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def read_rows(path: Path, layout: Layout) -> Iterator[tuple[str, Any]]:
    """Each with its place: a line number, or `row N` where lines mean nothing. A broken one comes as its error."""
    suffix = path.suffix.lower()
    if suffix in SPREADSHEETS:
        raise VlmexpError(f"{path} is a spreadsheet. Save it as 'CSV UTF-8'.")
    if suffix in COLUMNAR:
        from vlmexp.data.readers.columnar import read_columnar

        return read_columnar(path)
    return read_delimited(path, layout.leading_names) if suffix in (".csv", ".tsv") else read_json_rows(path)

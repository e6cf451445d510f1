"""`vlmexp compare`."""

from collections.abc import Sequence
from pathlib import Path

from vlmexp.errors import VlmexpError
from vlmexp.files import write_text

REPORT_MARKS = (b" against the best,folders\r\n", b"<title>vlmexp: comparison</title>")


def compare(folders: Sequence[str | Path], metric: str | None, target: Path) -> None:
    from vlmexp.reports.comparison import Comparison

    comparison = Comparison(folders, metric)
    print(comparison.text(), flush=True)

    from vlmexp.reports.page import render_page

    files = {target / "comparison.csv": comparison.csv(), target / "comparison.html": render_page(comparison)}
    try:
        for path in filter(Path.exists, files):
            if not any(mark in path.read_bytes() for mark in REPORT_MARKS):
                raise VlmexpError(f"{path} is no report of vlmexp's, so it is not overwritten. Give to=DIR.")
        target.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            write_text(path, text)
    except OSError as error:
        raise VlmexpError(f"The report cannot be written to {target}: {error.strerror}. Give to=DIR.") from error
    print(f"\nWrote {target / 'comparison.html'} and comparison.csv")

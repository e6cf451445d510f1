"""Time reading and checking many rows, from an empty cache and again.

    python scripts/benchmark_data.py --rows 100000 1000000

Each row is a question on a small picture, four to a picture. The pictures claim next to no time for decoding, and
have the model's full count of image tokens. Each measurement has a process to itself.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from processes import alone
from vlmexp.console import table
from vlmexp.data.invoices import QUESTIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", default="jsonl", choices=["jsonl", "json", "csv"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    lines = [["rows", "first s", "peak GB", "again s", "peak GB", "whole command again s"]]
    for count in arguments.rows:
        with tempfile.TemporaryDirectory(prefix="vlmexp-benchmark-") as name:
            file = write_rows(Path(name) / f"rows.{arguments.format}", count)
            overrides = [f"model.path={arguments.model}", f"data.train={file}", f"cache.dir={name}/cache"]
            figures = [*alone(check, overrides), *alone(check, overrides)]
            start = time.perf_counter()
            command = [sys.executable, "-m", "vlmexp", "check", "step=false", *overrides]
            subprocess.run(command, check=True, stdout=sys.stderr)
            lines.append([f"{count:,}", *(f"{figure:.2f}" for figure in [*figures, time.perf_counter() - start])])
    print(table(lines))


def check(overrides: list[str]) -> tuple[float, float]:
    """Seconds for `vlmexp check step=false` once the libraries are imported, and gigabytes with them."""
    import torch

    from vlmexp.checks import report  # noqa: F401
    from vlmexp.commands import check as command
    from vlmexp.config.compose import compose
    from vlmexp.hardware import peak_memory
    from vlmexp.training import plan  # noqa: F401

    start = time.perf_counter()
    command.check(compose(overrides), take_step=False)
    return time.perf_counter() - start, peak_memory(torch.device("cpu"))["host"] / 1e9


def write_rows(file: Path, count: int) -> Path:
    with file.open("w", newline="") as output:
        if file.suffix == ".csv":
            writer = csv.DictWriter(output, ["image", "question", "answer"])
            writer.writeheader()
            writer.writerows(rows(file.parent, count))
        elif file.suffix == ".json":
            json.dump(list(rows(file.parent, count)), output)
        else:
            output.writelines(json.dumps(row) + "\n" for row in rows(file.parent, count))
    return file


def rows(folder: Path, count: int) -> Iterator[dict[str, str]]:
    questions = list(QUESTIONS.values())
    for row in range(count):
        number, kind = divmod(row, len(questions))
        image = f"{number // 1000}/{number}.png"
        if kind == 0:
            (folder / image).parent.mkdir(exist_ok=True)
            Image.new("RGB", (8 + number % 16, 8 + number % 13), number).save(folder / image)
        yield {"image": image, "question": questions[kind], "answer": f"Invoice {number} for {row * 7919 % 100003}.50"}


if __name__ == "__main__":
    main()

"""Time each command whole, on a small input and on one ten times larger: python scripts/benchmark_commands.py

Also stage 1 of a new Ovis with the feature cache and without it: python scripts/benchmark_commands.py --stage
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vlmexp.console import table
from vlmexp.data.shapes import question_rows
from vlmexp.files import json_lines, read_json
from workloads import Workload, write_rows

PYTHON = """\
import json, sys, vlmexp
rows = list(map(json.loads, open(sys.argv[1])))
items = [[{"type": "image", "image": row["image"]}, {"type": "text", "text": row["question"]}] for row in rows]
vlmexp.load("run").generate_many([[{"role": "user", "content": content}] for content in items], 16)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[2, 20], help="with four questions each")
    parser.add_argument("--stage", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="vlmexp-benchmark-") as name:
        if arguments.stage:
            return time_stage(Path(name))
        columns = [time_commands(Path(name, str(count)), count) for count in arguments.images]
    header = ["seconds", *(f"{4 * count} rows" for count in arguments.images)]
    print(table([header, *([name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0])]))


def timed(folder: Path, *arguments: str, fails: bool = False) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if bool(done.returncode) != fails:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def time_commands(folder: Path, images: int) -> dict[str, float]:
    folder.mkdir()
    rows = write_rows(Workload(0, images), None, 1, folder)
    run = ["model.processor.do_image_splitting=false", f"data.train={rows}", "data.val=null", "trainer.max_steps=1"]
    run += [f"cache.dir={folder}/cache", "output_dir=run"]

    def command(*arguments: str, fails: bool = False) -> float:
        return timed(folder, "-m", "vlmexp", *arguments, fails=fails)

    seconds = {"--help": command("--help"), "a config error": command("train", "optim.lrr=1", fails=True)}
    seconds |= {"check": command("check", *run), "train, one step": command("train", *run)}
    (folder / "run/result.json").unlink()
    seconds["resume"] = command("train", *run)
    seconds["eval"] = command("eval", "run=run", f"data.val={rows}", "output_dir=scores")
    seconds["predict, images cached"] = command("predict", "run=run", f"file={rows}")
    seconds["export"] = command("export", "run=run", "to=merged")
    seconds["compare"] = command("compare", "scores", "run")
    return seconds | {"load and generate_many": timed(folder, "-c", PYTHON, str(rows))}


def time_stage(folder: Path) -> None:
    rows = list(question_rows(48))
    for number, row in enumerate(rows):
        (folder / f"{number // 3}.png").write_bytes(row["image"])
        row["image"] = f"{number // 3}.png"
    (folder / "rows.jsonl").write_text(json_lines(rows))
    settings = [
        "experiment=ovis_stage1",
        "data.train=rows.jsonl",
        "data.val=null",
        "trainer.max_epochs=3",
        "logger=none",
    ]
    lines, norms = [["cache", "train s", "images encoded"]], []
    for name, cache in {"off": "reuse.features=false", "empty": "cache.dir=cache", "warm": "cache.dir=cache"}.items():
        timed(folder, "-m", "vlmexp", "train", *settings, cache, f"output_dir={name}")
        result = read_json(folder / name / "result.json")
        lines.append([name, f"{result['train_seconds']:.1f}", str(result["images_encoded"])])
        with (folder / name / "metrics.csv").open() as file:
            norms.append([float(row["train/grad_norm"]) for row in csv.DictReader(file)])
    differences = [abs(cached / plain - 1) for plain, cached, _ in zip(*norms, strict=True)]
    print(table(lines))
    print(f"Gradient norms differ by {differences[0]:.1e} at step 1, and by at most {max(differences):.1e}.")


if __name__ == "__main__":
    main()

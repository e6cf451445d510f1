"""Time vlmexp beside TRL's SFTTrainer on the same rows, model, LoRA, precision and batch size.

    python scripts/benchmark.py                          SmolVLM-256M on drawn invoices, four questions each
    python scripts/benchmark.py --data train.jsonl       your own question and answer rows
    python scripts/benchmark.py --random idefics2-8b --images 256     offline, with random weights; uses CUDA if any

Each measurement has a process to itself. TRL's time is that of `trainer.train()`. vlmexp's is its `train_seconds`,
which leaves out model loading and includes reading the data, the checks, filling the cache and saving.
"""

import argparse
import json
import platform
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from contenders import Measurement, Workload, run_trl, run_vlmexp
from processes import alone
from vlmexp.console import table
from vlmexp.data.invoices import QUESTIONS, invoice_rows
from vlmexp.data.splits import read_conversations
from vlmexp.files import json_lines, write_json
from vlmexp.threads import default_workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub id or folder")
    parser.add_argument("--random", metavar="NAME", help="build this model with random weights instead")
    parser.add_argument("--data", help="JSONL rows with one image, question and answer each")
    parser.add_argument("--images", type=int, default=32, help="use the rows of this many images")
    parser.add_argument("--questions", type=int, default=4, help="at most this many per image")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--processor", type=json.loads, default={"do_image_splitting": False}, metavar="JSON")
    parser.add_argument("--trl-workers", type=int, nargs="+", default=[0, min(default_workers(), 8)])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="vlmexp-benchmark-") as name:
        folder = Path(name)
        workload = Workload(
            model=alone(build_random, arguments.random, folder / "model") if arguments.random else arguments.model,
            rows=write_rows(arguments.data, arguments.images, arguments.questions, folder),
            epochs=min(arguments.epochs),
            batch_size=arguments.batch_size,
            dtype=arguments.dtype,
            processor=arguments.processor,
        )
        results = compare(workload, sorted(arguments.epochs), arguments.trl_workers, folder)
    report(results, arguments.random or arguments.model)
    if arguments.json:
        write_json(arguments.json, results)


def compare(workload: Workload, epochs: list[int], worker_counts: list[int], folder: Path) -> list[dict[str, Any]]:
    results = []
    for count in epochs:
        workload = replace(workload, epochs=count)
        # TRL tries each number of loader workers on the shortest run, and keeps its fastest.
        trials = {workers: alone(run_trl, workload, workers, folder / "trl") for workers in worker_counts}
        workers = min(trials, key=lambda workers: trials[workers].seconds)
        worker_counts = [workers]
        for cache in ("empty", "warm"):
            ours = alone(run_vlmexp, workload, folder / f"cache-{count}", folder / f"run-{count}-{cache}")
            if ours.examples != trials[workers].examples:
                raise RuntimeError(f"vlmexp trained on {ours.examples} examples and TRL on {trials[workers].examples}")
            results.append(
                {
                    "epochs": count,
                    "cache": cache,
                    "trl_workers": workers,
                    "trl": asdict(trials[workers]),
                    "vlmexp": asdict(ours),
                    "ratio": trials[workers].seconds / ours.seconds,
                }
            )
    return results


def report(results: list[dict[str, Any]], model: str) -> None:
    first = results[0]
    rows = first["trl"]["examples"] // first["epochs"]
    print(f"{model}, {rows} rows, {first['trl']['hardware']}, {platform.machine()}")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl")), end="")
    print(f"; TRL with {first['trl_workers']} loader workers\n")
    lines = [["epochs", "cache", "TRL s", "vlmexp s", "ratio", "TRL GB", "vlmexp GB", "TRL loss", "vlmexp loss"]]
    for result in results:
        both = [Measurement(**result[name]) for name in ("trl", "vlmexp")]
        lines.append(
            [
                str(result["epochs"]),
                result["cache"],
                *(f"{one.seconds:.1f}" for one in both),
                f"{result['ratio']:.1f}x",
                *(f"{one.peak_bytes / 1e9:.2f}" for one in both),
                *(f"{sum(one.losses) / len(one.losses):.3f}" for one in both),
            ]
        )
    print(table(lines))


def write_rows(source: str | None, images: int, questions: int, folder: Path) -> Path:
    """The one file that both sides read."""
    by_image: dict[str, list[dict[str, str]]] = {}
    if source:
        for row in read_conversations(source):
            pair = {"question": row.prompt[-1].text, "answer": row.references[0]}
            by_image.setdefault(row.images[0].name, []).append(pair)
    else:
        for number, drawn in enumerate(invoice_rows(images)):
            path = folder / f"{number // len(QUESTIONS)}.png"
            path.write_bytes(drawn["image"])
            by_image.setdefault(str(path), []).append({name: drawn[name] for name in ("question", "answer")})
    rows = [{"image": image, **pair} for image, pairs in islice(by_image.items(), images) for pair in pairs[:questions]]
    (folder / "rows.jsonl").write_text(json_lines(rows), encoding="utf-8")
    return folder / "rows.jsonl"


def build_random(name: str, folder: Path) -> str:
    import torch

    import random_models

    known = random_models.FULL_SIZE | random_models.TINY
    if name not in known:
        sys.exit(f"--random takes one of: {', '.join(known)}")
    return str(random_models.build(name, folder, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu"))


if __name__ == "__main__":
    main()

"""Peak memory per rank under each strategy, loading included, for LoRA on a random model of 1.1B parameters.

python scripts/memory.py [more overrides for vlmexp train]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmark import alone, build_random
from vlmexp.console import table
from vlmexp.files import read_json
from vlmexp.runs import peak_gigabytes

CASES = [
    "trainer.devices=1",
    *(f"trainer.devices=2 strategy={name}" for name in ("ddp", "zero2", "fsdp", "zero3")),
    *(f"trainer.devices=2 strategy={name} quantization=nf4" for name in ("fsdp", "zero3")),
]
SHORT_RUN = "model.dtype=bfloat16 batch_size=2 trainer.max_steps=2 data.val=null logger=none"


def main() -> None:
    rows = [["", "share of parameters", "peak GB per rank"]]
    with tempfile.TemporaryDirectory(prefix="vlmexp-memory-") as name:
        model = alone(build_random, "idefics3-1b", Path(name) / "model")
        for number, case in enumerate(CASES):
            folders = [f"model.path={model}", f"cache.dir={name}/cache{number}", f"output_dir={name}/run{number}"]
            overrides = [*SHORT_RUN.split(), *folders, *case.split(), *sys.argv[1:]]
            subprocess.run([sys.executable, "-m", "vlmexp", "train", *overrides], stdout=sys.stderr, check=True)
            result = read_json(Path(name) / f"run{number}/result.json")
            rows.append([case, f"{result['parameter_share']:.0%}", f"{peak_gigabytes(result['peak_memory']):.2f}"])
    print(table(rows))


if __name__ == "__main__":
    main()

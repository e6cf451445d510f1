"""That the benchmark runs and compares like with like. How fast either side is has no place here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import random_models
from workloads import WORKLOADS

SCRIPT = Path(__file__).parents[1] / "scripts/benchmark.py"


SLOW = ["image-splitting", "tower-trains", "long-answers", "text-only", "qlora", "generation"]


def benchmark(name, workload, scale):
    options = ["--random", name, "--only", workload, "--scale", str(scale), "--dtype", "float32", "--trl-workers", "0"]
    command = [sys.executable, SCRIPT, *options, "--json", "figures.json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(Path("figures.json").read_text())
    return row


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("idefics3", "4-questions"),
        *(pytest.param("idefics3", workload, marks=pytest.mark.slow) for workload in SLOW),
        pytest.param("ovis2_5", "4-questions", marks=pytest.mark.slow),
        pytest.param("smolvlm-256m", "4-questions", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_both_sides_start_from_the_same_loss_offline(name, workload):
    row = benchmark(name, workload, 2 / WORKLOADS[workload].images)
    # One step holds all the rows, and the adapters start at zero.
    assert row["vlmexp"]["losses"][:1] == pytest.approx(row["peer"]["losses"][:1], rel=1e-3)
    assert row["vlmexp"]["losses"] or row["vlmexp"]["answers"]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("smolvlm-256m", 256_484_928),
        ("idefics2-8b", 8_402_768_112),
        ("ovis2.5-2b", 2_570_429_672),
        ("ovis2.5-9b", 9_174_807_784),
        ("qwen2.5-vl-7b", 8_292_166_656),
        ("xcomposer2-4khd", pytest.approx(8.60e9, abs=0.005e9)),
    ],
)
def test_full_size_models_have_the_published_size(tmp_path, name, parameters):
    model = random_models.new_model(name, tmp_path, torch.bfloat16, "meta")
    assert sum(weight.numel() for weight in model.parameters()) == parameters

"""That the benchmark runs and compares like with like. How fast either side is has no place here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import random_models

SCRIPT = Path(__file__).parents[1] / "scripts/benchmark.py"


@pytest.mark.parametrize("name", ["idefics3", pytest.param("smolvlm-256m", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_both_sides_start_from_the_same_loss_offline(tmp_path, name):
    options = ["--random", name, "--images", "2", "--epochs", "2", "--dtype", "float32", "--trl-workers", "0"]
    command = [sys.executable, SCRIPT, *options, "--json", "figures.json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    empty, warm = json.loads((tmp_path / "figures.json").read_text())
    assert (empty["cache"], warm["cache"], empty["vlmexp"]["examples"]) == ("empty", "warm", 16)
    # One step holds all eight rows, and the adapters start at zero.
    assert empty["vlmexp"]["losses"][0] == pytest.approx(empty["trl"]["losses"][0], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("smolvlm-256m", 256_484_928),
        ("idefics2-8b", 8_402_768_112),
        ("ovis2.5-2b", 2_570_429_672),
        ("ovis2.5-9b", 9_174_807_784),
        ("xcomposer2-4khd", pytest.approx(8.60e9, abs=0.005e9)),
    ],
)
def test_full_size_models_have_the_published_size(tmp_path, name, parameters):
    model = random_models.new_model(name, tmp_path, torch.bfloat16, "meta")
    assert sum(weight.numel() for weight in model.parameters()) == parameters

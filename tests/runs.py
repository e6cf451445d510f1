"""Helpers for tests of whole runs."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file

from samples import read_csv, read_jsonl, relative_error

# With so large an epsilon Adam no longer hides the scale of the gradient. Some steps clip and some do not.
EXPOSING = ["optim.lr=0.1", "optim.eps=1", "optim.weight_decay=0.01", "optim.max_grad_norm=2"]

# Columns that depend on how the work was done.
EXECUTION = {"seconds", "train/tokens", "vocabulary/entropy", "vocabulary/used"}


def trained_weights(run):
    files = sorted([*run.glob("adapter/*.safetensors"), *run.glob("model/*.safetensors")])
    return torch.cat([tensor.flatten() for file in files for _, tensor in sorted(load_file(file).items())])


def assert_same_run(actual, expected, tolerance=1e-5):
    for file in ("metrics.csv", "evaluations.csv"):
        for ours, theirs in zip(read_csv(actual / file), read_csv(expected / file), strict=True):
            for name in theirs.keys() - EXECUTION:
                assert ours[name] == pytest.approx(theirs[name], rel=tolerance), (file, theirs["step"], name)
    assert relative_error(trained_weights(actual), trained_weights(expected)) <= tolerance
    answers = [
        [(r["row"], r.get("prediction")) for r in read_jsonl(run / "predictions.jsonl")] for run in (actual, expected)
    ]
    assert answers[0] == answers[1]
    assert len({json.loads((run / "result.json").read_text())["examples"] for run in (actual, expected)}) == 1


@contextmanager
def start(*overrides):
    """`vlmexp train` as a process. On leaving, it is killed, and its ranks must follow by themselves."""
    command = [sys.executable, "-m", "vlmexp", "train", *overrides]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            workers = psutil.Process(job.pid).children() if job.poll() is None else []
            job.kill()
            deadline = time.monotonic() + 30
            while any(map(_is_alive, workers)):
                assert time.monotonic() < deadline
                time.sleep(0.01)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(job, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert job.poll() is None, job.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def wait_for_steps(job, run, count):
    log = run / "metrics.csv"
    wait_until(job, lambda: log.exists() and log.read_text().count("\n") > count)

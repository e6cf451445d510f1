"""Sweeps in turn, side by side and through a real SLURM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import vlmexp
from offline_wandb import read_wandb
from runs import EXPOSING, assert_same_run, start, wait_for_steps, wait_until
from samples import SIZES, error_of, read_csv
from vlmexp.cli import main
from vlmexp.config.compose import launch
from vlmexp.runs import runs_in
from vlmexp.sweeps.job import Job
from vlmexp.sweeps.launchers import _slurm_settings

SLURM = ["hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=1"]


def results(folder="sweep"):
    return {run.folder.name: run.result() for run in runs_in(Path(folder))}


def assert_as_if_run_alone(settings, folder="sweep"):
    for number, run in enumerate(runs_in(Path(folder))):
        config = run.config()
        vlmexp.train([*settings, f"seed={config.seed}", f"tuning.r={config.tuning.r}", f"output_dir=alone{number}"])
        assert_same_run(run.folder, Path(f"alone{number}"))


def test_a_failed_job_loses_no_other_and_only_it_is_run_again(quick, jsonl, samples, capfd):
    sweep = ["train", "-m", *quick, "logger=wandb", "data.val=null", "hydra.sweep.dir=sweep"]
    sweep.append(f"data.train=later.jsonl,{samples}")
    assert "1 of 2 jobs did not finish" in error_of(*sweep)
    assert "later.jsonl does not exist" in capfd.readouterr().out
    ((done, first),) = [(name, result) for name, result in results().items() if result]

    jsonl([{"question": "?", "answer": "a"}], "later.jsonl")
    main([*sweep, "trainer.micro_batch_tokens=99"])  # as after running out of memory
    assert results()[done] == first and len(results()) == 2 and all(results().values())
    assert not list(Path("sweep").glob("*/failure.json")) and Path("sweep/comparison.html").exists()
    logs = [read_wandb(run.folder)[0].run for run in runs_in(Path("sweep"))]
    assert {log.run_group for log in logs} == {"sweep"} and len({log.run_id for log in logs}) == 2


def test_a_mistake_in_any_job_is_found_before_the_first_starts(quick):
    assert "tuning.r cannot be 0" in error_of("train", "-m", *quick, "tuning.r=2,0", "hydra.sweep.dir=sweep")
    assert results() == {}


def test_jobs_side_by_side_with_their_own_ranks_encode_each_image_once(quick):
    local = ["hydra/launcher=submitit_local", "hydra.launcher.array_parallelism=2", "hydra.sweep.dir=sweep"]
    main(["train", "-m", *quick, *EXPOSING, *local, "trainer.devices=1,2"])
    assert sorted(result["world_size"] for result in results().values()) == [1, 2]
    assert sum(result["images_encoded"] for result in results().values()) == len(SIZES)
    assert_as_if_run_alone([*quick, *EXPOSING])


def test_a_search_gets_each_jobs_metric_and_meets_its_trials_again(quick, capfd):
    search = ["train", *quick, "hydra/sweeper=search", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=sweep"]
    search += ["optim.lr=tag(log,interval(1e-4,1e-1))", "eval.generate=false"]
    main(search)
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    losses = sorted(result["metrics"]["val/loss"] for result in results().values())
    assert best["best_value"] == losses[0] < losses[1]
    main(search)
    assert capfd.readouterr().err.count("already finished") == 2


def test_the_slurm_preset_follows_the_trainer_and_the_site(tmp_path):
    site = Path(os.environ["XDG_CONFIG_HOME"], "vlmexp/site/slurm.yaml")
    site.parent.mkdir(parents=True)
    site.write_text("partition: h100\naccount: lab\n")
    found = []

    def note(config, folder, launcher, overrides):
        found.append(_slurm_settings(Job(config.model_dump_json(), ""), launcher))

    shape = ["trainer.devices=2,4", "trainer.num_nodes=3", "trainer.accelerator=cuda"]
    launch(["hydra/launcher=submitit_slurm", *shape, "hydra.launcher.account=mine"], note)
    wanted = ("nodes", "tasks_per_node", "gpus_per_node", "partition", "account")
    assert [[own[name] for name in wanted] for own in found] == [[3, 2, 2, "h100", "mine"], [3, 4, 4, "h100", "mine"]]


@pytest.mark.slurm
def test_a_submission_with_two_ranks_and_a_job_that_fails(quick, samples, capfd):
    sweep = ["train", "-m", *quick, *EXPOSING, *SLURM, "trainer.devices=2", "hydra.sweep.dir=sweep"]
    assert "1 of 2 jobs did not finish" in error_of(*sweep, "data.max_length=null,5")
    assert "and the limit is 5" in capfd.readouterr().err
    (run,) = [run for run in runs_in(Path("sweep")) if run.result()]
    assert run.result()["world_size"] == 2
    vlmexp.train([*quick, *EXPOSING, "output_dir=alone"])
    assert_same_run(run.folder, Path("alone"))
    assert "SLURM refused" in error_of(*sweep, "seed=1", "hydra.launcher.partition=none")


@pytest.mark.slurm
@pytest.mark.slow
def test_four_jobs_of_two_ranks_end_as_unbroken_ones_though_requeued_and_preempted(quick):
    settings = [*quick, *EXPOSING, "optim.lr=0.01", "trainer.max_steps=150", "checkpoint.every_minutes=null"]
    sweep = ["-m", *settings, *SLURM, "trainer.devices=2", "seed=0,1", "tuning.r=2,4", "hydra.sweep.dir=sweep"]
    with start(*sweep) as job:
        wait_until(job, lambda: len(list(Path("sweep").glob(".submitit/*.id"))) == 4)
        waiting = [["scancel", "--signal=USR2"], ["scontrol", "requeue"]]  # a time limit's warning, and a pre-emption
        for note, command in zip(sorted(Path("sweep").glob(".submitit/*.id")), waiting, strict=False):
            wait_for_steps(job, Path("sweep", note.stem), 3)
            subprocess.run([*command, note.read_text()], check=True)
    # The launcher is gone now. A second one must wait for the same jobs, and submit none.
    again = subprocess.run([sys.executable, "-m", "vlmexp", "train", *sweep], capture_output=True, text=True)
    assert again.returncode == 0 and "submitted" not in again.stderr, again.stderr
    resumed = sorted(result["resumed_from_step"] for result in results().values())
    assert resumed[:2] == [0, 0] and 3 <= resumed[2] <= resumed[3] < 150
    assert_as_if_run_alone(settings)


@pytest.mark.slurm
@pytest.mark.slow
def test_a_real_time_limit_saves_requeues_and_resumes(quick):
    limit = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=45", "hydra.sweep.dir=sweep"]
    with start("-m", *quick, *SLURM, *limit, "trainer.max_steps=1000000", "checkpoint.every_minutes=null") as job:
        wait_until(job, lambda: list(Path("sweep").glob("*/checkpoints/step-*")))
        (checkpoint,) = Path("sweep").glob("*/checkpoints/step-*")
        step = json.loads((checkpoint / "state.json").read_text())["step"]
        wait_for_steps(job, checkpoint.parents[1], step + 5)
        subprocess.run(["scancel", next(Path("sweep").glob(".submitit/*.id")).read_text()], check=True)
        log = job.communicate(timeout=120)[1]
    steps = [row["step"] for row in read_csv(checkpoint.parents[1] / "metrics.csv")]
    assert steps == list(range(1, len(steps) + 1)) and "cancelled or killed" in log
    assert f"Resuming after step {step}." in next(Path("sweep").glob(".submitit/*/*_0_log.err")).read_text()

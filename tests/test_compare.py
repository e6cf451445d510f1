import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import vlmexp
from browser import open_page
from samples import error_of, noise, qa
from vlmexp.cli import main
from vlmexp.config.compose import compose
from vlmexp.files import json_lines
from vlmexp.reports.comparison import Comparison
from vlmexp.reports.statistics import estimate
from vlmexp.runs import Run

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>{{ 7*7 }}"


def records(scores, per_image=4):
    return [
        {
            "split": "val",
            "row": f"val.jsonl:{row}",
            "images": [str(Path(f"{row // per_image}.png").absolute())],
            "question": MARKUP,
            "references": ["=1+1"],
            "prediction": f"{MARKUP} {score}",
            "exact_match": float(score),
            "loss": 1.0 - score,
            "targets": 1 + row % 3,
        }
        for row, score in enumerate(np.asarray(scores, dtype=float).tolist())
    ]


def made_up_run(folder, scores, *overrides):
    run = Run(folder)
    run.folder.mkdir(parents=True)
    run.begin(compose(["eval.monitor=val/exact_match", *overrides]), {})
    run.metrics_file.write_text("step,train/loss\n1,2.0\n2,1.5\n3,1.")
    if scores is not None:
        run.predictions_file.write_text(json_lines(records(scores)))
        metrics = {"val/loss": 1 - np.mean(scores), "val/exact_match": np.mean(scores), "val/truncated": 0}
        run.finish({"metrics": metrics, "train_seconds": 5.0, "peak_memory": {"host": 2e9}})


def test_intervals_cover_the_truth_when_the_questions_on_an_image_go_together():
    rng = np.random.default_rng(0)
    intervals = [estimate([records(np.repeat(rng.random(60) < 0.6, 4))], "exact_match").interval() for _ in range(200)]
    assert 0.9 < np.mean([low <= 0.6 <= high for low, high in intervals]) < 0.99


def test_pairing_finds_a_small_steady_gain_and_rarely_one_that_is_not_there():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        difficulty = np.repeat(rng.random(40), 4)
        first, equal, better = (
            estimate([records(difficulty + rng.normal(gain, 0.02, 160))], "exact_match") for gain in (0, 0, 0.02)
        )
        assert better.minus(first).interval()[0] > 0 and better.interval()[0] < first.interval()[1]
        alarms += np.prod(equal.minus(first).interval()) > 0
    assert alarms <= 12


def test_a_difference_within_the_spread_of_the_seeds_is_not_real():
    base = np.random.default_rng(0).random(200) / 2
    for rank, shifts in ((4, (0.0, 0.1, 0.2)), (8, (0.02, 0.12, 0.22))):
        for seed, shift in enumerate(shifts):
            made_up_run(f"sweep/{rank}-{seed}", base + shift, f"tuning.r={rank}", f"seed={seed}")
    comparison = Comparison(["sweep"])
    assert [len(entry.group.members) for entry in comparison.entries] == [3, 3]
    assert comparison.verdict(comparison.entries[1]).startswith("may be chance: -0.020")


@pytest.fixture
def sweep():
    good = np.arange(200) % 10 < 8
    made_up_run("sweep/best", good, "optim.lr=1e-3", "data.instruction='=cmd()'")
    made_up_run("sweep/close", good & (np.arange(200) != 0), "optim.lr=2e-3", "logger=none")
    made_up_run("sweep/poor", np.arange(200) % 10 < 3, "optim.lr=1e-5", "data.instruction='<b>x</b>'")
    made_up_run("sweep/other", good[:100] & (np.arange(100) > 9), "optim.lr=3e-3")
    made_up_run("sweep/running", None, "optim.lr=4e-3")
    Run("sweep/failed").record_failure(compose(["optim.lr=5e-3", "eval.monitor=val/exact_match"]), MARKUP)
    for image in range(50):
        noise((60, 40), image).save(f"{image}.png")


def test_the_table_has_only_what_differs_and_says_what_is_real(sweep, capsys):
    main(["compare", "sweep"])
    text = capsys.readouterr().out
    assert text.split("\n")[0].split()[:3] == ["data.instruction", "optim.lr", "seeds"]
    assert "unfinished at step 2" in text and "failed" in text
    with Path("sweep/comparison.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    verdicts = [(row["optim.lr"], row["val/exact_match against the best"].partition(":")[0]) for row in rows[:4]]
    assert verdicts == [("0.001", "best"), ("0.002", "may be chance"), ("0.003", "not comparable"), ("1e-05", "real")]
    assert float(rows[0]["val/exact_match low"]) < 0.8 == float(rows[0]["val/exact_match"])
    assert rows[0]["data.instruction"] == "'=cmd()"


@pytest.mark.browser
def test_the_report_loads_nothing_and_shows_markup_as_text(sweep):
    main(["compare", "sweep", "to=out"])
    moved = shutil.move("out/comparison.html", "elsewhere.html")
    for image in Path().glob("*.png"):
        image.unlink()
    with open_page(Path(moved).absolute().as_uri()) as (page, elsewhere):
        assert page.title() == "vlmexp: comparison" and not elsewhere and not page.query_selector("script, b")
        assert page.inner_text("article .question") == MARKUP and "<b>x</b>" in page.inner_text(".runs")
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) == 25 and all(widths)


def test_real_runs_and_an_evaluation_compare_with_their_own_figures(quick, tiny, capsys):
    settings = [override for override in quick if not override.startswith("data.")] + ["data.val_fraction=0.2"]
    results = [vlmexp.train([*settings, f"trainer.max_steps={steps}", f"output_dir={steps}"]) for steps in (1, 9)]
    main(["eval", *settings, "output_dir=untuned"])
    comparison = Comparison(["1", "9", "untuned"])
    found = [entry.scores["val/loss"].value for entry in comparison.entries]
    assert found[:2] == pytest.approx([result["metrics"]["val/loss"] for result in results[::-1]])
    assert comparison.verdict(comparison.entries[2]).startswith("real")
    main(["compare", "1", "9"])
    assert "data:image/jpeg" in Path("comparison.html").read_text()  # the demo's images are no files


@pytest.mark.parametrize("name", ["comparison.csv", "comparison.html"])
def test_a_report_replaces_an_earlier_one_and_no_other_file(sweep, name):
    for _ in range(2):
        main(["compare", "sweep"])
    Path("sweep", name).write_text("my own figures")
    assert "is not overwritten" in error_of("compare", "sweep")
    assert Path("sweep", name).read_text() == "my own figures"


@pytest.mark.parametrize(
    ("rates", "shown"),
    [((0.00026938830, 0.5), ["0.0002694", "0.5"]), ((0.100001, 0.100002), ["0.100001", "0.100002"])],
)
def test_settings_are_rounded_only_while_they_stay_apart(rates, shown):
    for rate in rates:
        made_up_run(f"sweep/{rate}", [1, 0], f"optim.lr={rate}")
    assert [row[1] for row in Comparison(["sweep"]).rows()[1:]] == shown


def test_mistakes(sweep, jsonl):
    assert "does not exist" in error_of("compare", "absent")
    assert "holds no run" in error_of("compare", jsonl([qa(None, "?", "a")]).parent)
    assert "Did you mean 'val/loss'" in error_of("compare", "sweep", "metric=val/los")

"""Each notebook in a real kernel, with a tiny model in its first cell's overrides."""

from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import vlmexp
from samples import qa
from vlmexp.reports.views import Preview, TrainedRun

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SHOWN = {
    "quickstart": ["<end_of_utterance>"],
    "what_the_model_sees": ["image/png", "image features"],
    "a_trained_run": ["image/png", "loss ", "before"],
    "a_sweep": ["image/png", "is best by val/loss"],
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs(tiny, tmp_path, path):
    notebook = nbformat.read(path, 4)
    small = [f"model.path={tiny()}", "trainer.max_steps=2", "eval.max_rows=4", "eval.max_new_tokens=2", "logger=none"]
    small.append("model.processor.size.longest_edge=64")
    next(cell for cell in notebook.cells if cell.cell_type == "code").source += f"\noverrides += {small!r}"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert all(expected in outputs for expected in SHOWN[path.stem])


def test_the_tree_shows_a_shared_image_once_and_text_as_text(quick, jsonl):
    rows = jsonl([qa("wide", "<b>Who?", "Me"), qa("wide", "Why?", "So")])
    preview = Preview([*quick, f"data.train={rows}", "model.processor.do_image_splitting=false"])
    tree = preview.tree()
    assert tree.count("image features") == 1 and tree.count("margin-left: 2em") == 2 and "<b>" not in tree
    assert preview.tokens().count("target") == len(preview.examples[0].targets)


def test_adapter_norms_are_those_of_the_change_in_each_weight(quick):
    vlmexp.train([*quick, "tuning=rslora", "output_dir=run"])
    layer = vlmexp.load("run", dtype="float32").model.net.get_submodule("model.text_model.layers.1.mlp.up_proj")
    with torch.no_grad():
        expected = layer.get_delta_weight("default").norm().item()
    assert TrainedRun("run").adapter_norms().loc[1, "up_proj"] == pytest.approx(expected, rel=1e-4)

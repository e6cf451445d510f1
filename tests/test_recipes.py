"""Each recipe from the command line, with only the model, the data and the sizes overridden."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from samples import ROWS, tensor_layout
from vlmexp.cli import main
from vlmexp.config.compose import CONF

SEVEN = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
# The tiny model, other overrides, the strategy, and the layers that get adapters.
RECIPES = {
    "ovis2_5_qlora": ("ovis2_5", "trainer.devices=2", "zero3", SEVEN),
    "idefics2_base_documents": ("idefics2_base", "", "single_device", SEVEN),
    "idefics2_base_documents tuning=dora": ("idefics2_base", "", "single_device", SEVEN),
    "xcomposer2_4khd_lora": (
        "xcomposer",
        "model.processor.hd_num=2",
        "single_device",
        {"wqkv", "wo", "w1", "w2", "w3"},
    ),
    "idefics2_docvqa_fsdp": ("idefics2", "trainer.devices=2", "fsdp", SEVEN),
    "idefics2_docvqa_zero3": ("idefics2", "trainer.devices=2", "zero3", SEVEN | {"fc1", "fc2", "out_proj"}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_trains_and_exports(tiny, jsonl, recipe):
    model, sizes, strategy, layers = RECIPES[recipe]
    data = jsonl([row for row in ROWS if row.get("image")])
    sizes += " trainer.max_steps=2 eval.max_new_tokens=2"
    main(["train", *f"experiment={recipe} model.path={tiny(model)} data.train={data} {sizes} output_dir=run".split()])
    result = json.loads(Path("run/result.json").read_text())
    assert result["strategy"] == strategy and result["examples"] < 7 * result["steps"]  # some rows were held out
    ups = {key: t for key, t in load_file("run/adapter/adapter_model.safetensors").items() if "lora_B" in key}
    assert {key.split(".")[-3] for key in ups} == layers and all(up.abs().max() > 0 for up in ups.values())
    main(["export", "run=run", "to=merged"])
    assert tensor_layout(Path("merged")).keys() == tensor_layout(tiny(model)).keys()


@pytest.mark.slow
def test_under_torchrun_from_a_table_of_addresses(tiny, server):
    rows = "".join(f"{server[0]}/{'x' * number},What?,{number}\n" for number in range(1, 9))
    Path("urls.csv").write_text("image_url,question,answer\n" + rows)
    settings = f"experiment=idefics2_docvqa_fsdp model.path={tiny('idefics2')} data.train=urls.csv output_dir=run"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*launcher, "-m", "vlmexp", "train", *settings.split()], check=True)
    assert json.loads(Path("run/result.json").read_text())["world_size"] == 2 and set(server[1].values()) == {1}


@pytest.mark.parametrize("path", sorted((CONF / "experiment").glob("*.yaml")), ids=lambda path: path.stem)
def test_it_opens_with_its_command_and_hardware(path):
    opening = path.read_text().split("\n", 5)[1:5]
    assert opening[0].startswith(f"# vlmexp train experiment={path.stem}")
    assert any("Hardware" in line and ("(measured)" in line or "(estimated)" in line) for line in opening)

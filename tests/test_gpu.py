import pytest
import torch

import vlmexp
from parity import assert_same_step, fast_step, plain_step
from plain import plain_for
from random_models import TINY
from runs import EXPOSING, assert_same_run
from samples import family_of, tuned_model
from vlmexp.cache import Cache
from vlmexp.data.splits import read_conversations

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("full", [[], ["vision", "connector"]])
def test_the_fast_path_on_cuda_equals_the_plain_one_on_the_cpu(tiny, samples, tmp_path, monkeypatch, name, full):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    conversations = read_conversations(str(samples))
    model = tuned_model(family_of(tiny(name)), full=full)
    on_cuda = tuned_model(model.family, full=full, device="cuda")
    expected = plain_step(plain_for(tiny(name)), model, conversations)
    assert_same_step(fast_step(on_cuda, conversations, Cache(tmp_path)), expected, tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
def test_a_run_on_cuda_ends_near_one_on_the_cpu(quick, dtype):
    expected = vlmexp.train([*quick, "optim.lr=1e-3", "output_dir=cpu"])
    result = vlmexp.train([*quick, "optim.lr=1e-3", "trainer.accelerator=cuda", f"model.dtype={dtype}"])
    assert result["device"] == "cuda" and result["peak_memory"]["cuda"] > 0
    assert result["metrics"]["val/loss"] == pytest.approx(expected["metrics"]["val/loss"], rel=0.03)


@pytest.mark.parametrize(
    "strategy", ["ddp", "fsdp", "zero2", "zero3", "fsdp_offload", "zero2_offload", "zero3_offload"]
)
@pytest.mark.parametrize("options", ["tuning.full=[connector]", "quantization=nf4"])
def test_each_strategy_on_every_gpu_equals_one_process(quick, tmp_path, strategy, options):
    settings = [*quick, *EXPOSING, options, "trainer.accelerator=cuda"]
    vlmexp.train([*settings, f"strategy={strategy}", "output_dir=all"])
    vlmexp.train([*settings, "trainer.devices=1", "output_dir=one"])
    assert_same_run(tmp_path / "all", tmp_path / "one", tolerance=1e-3)


def test_flash_attention_changes_only_rounding(quick):
    pytest.importorskip("flash_attn")
    settings = [*quick, "optim.lr=1e-3", "trainer.accelerator=cuda", "model.dtype=bfloat16", "reuse.features=false"]
    on, off = (vlmexp.train([*settings, f"trainer.flash_attention={x}", f"output_dir={x}x"]) for x in ("auto", "false"))
    assert on["metrics"]["val/loss"] == pytest.approx(off["metrics"]["val/loss"], rel=0.01)

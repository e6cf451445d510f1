import pytest
import torch

import vlmexp
from parity import assert_same_step, fast_step, plain_step
from plain import plain_for
from random_models import TINY
from samples import family_of, tuned_model
from vlmexp.data.sources import read_conversations
from vlmexp.features.store import Cache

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

"""What every family must do. A new family is covered by adding its tiny model to `random_models.TINY`."""

from itertools import product

import pytest
import torch
from peft import PeftModel

import vlmexp
from parity import assert_same_step, fast_step, plain_step
from plain import as_chat, plain_for
from random_models import TINY
from samples import family_of, relative_error, tensor_layout, tuned_model
from vlmexp import loss
from vlmexp.attention import tree
from vlmexp.cache import Cache
from vlmexp.chat import ChatEncoder
from vlmexp.cli import main
from vlmexp.data.packing import pack
from vlmexp.data.splits import read_conversations
from vlmexp.evaluation.generation import generate
from vlmexp.families.base import within
from vlmexp.features.source import FeatureSource
from vlmexp.tuning.assembly import checkpoint_activations

ALL_PARTS = ["vision", "connector", "language"]
TUNINGS = {
    "lora": {"lora": ["language"]},
    "lora-and-connector": {"lora": ["language"], "full": ["connector"]},
    "lora-everywhere": {"lora": ALL_PARTS},
    "vision-only": {"lora": [], "full": ["vision"]},
    "full": {"lora": [], "full": ALL_PARTS},
}
# Each family's default preprocessing is tested, and these too.
OTHER_PREPROCESSING = [
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"do_resize": False}),
    ("idefics2", {"do_image_splitting": True}),
    ("internvl", {"max_patches": 1}),
    ("qwen2_5_vl", {"max_pixels": 24 * 24}),
    ("ovis_clip", {"max_partition": 4}),
]
KNOWN = [name for name in TINY if name not in ("qwen3_5", "llava_next")]
# Gemma's connector has no linear layer, and that of a Qwen with no family lies within its tower.
REFUSED = [("gemma3", "lora-everywhere"), ("qwen3_5", "lora-and-connector")]
every_family = pytest.mark.parametrize("name", TINY)


def matrix(tunings, quick, names=TINY):
    """Every family with the `quick` tunings and Idefics2 with all; the other pairs are slow tests."""
    pairs = [
        pytest.param(name, tuning, marks=[] if tuning in quick or name == "idefics2" else [pytest.mark.slow])
        for name, tuning in product(names, tunings)
        if (name, tuning) not in REFUSED
    ]
    return pytest.mark.parametrize(("name", "tuning"), pairs)


@pytest.fixture(scope="module")
def conversations(samples):
    return read_conversations(str(samples))


@matrix(TUNINGS, quick=["lora", "full"])
def test_every_combination_of_shortcuts_equals_the_plain_path(tiny, conversations, tmp_path, name, tuning):
    model = tuned_model(family_of(tiny(name)), **TUNINGS[tuning])
    expected = plain_step(plain_for(tiny(name)), model, conversations)
    assert set(expected[2]) == {
        part for parts in TUNINGS[tuning].values() for part in parts if model.family.parts[part]
    }
    for checkpointing in (False, True):
        if checkpointing:
            checkpoint_activations(model)
        budgets = (1, 150, 4096) if tuning == "lora" else (150,)
        for cache, share, budget in product((None, Cache(tmp_path)), (False, True), budgets):
            assert_same_step(fast_step(model, conversations, cache, share, budget), expected)


@pytest.mark.parametrize(("name", "options"), OTHER_PREPROCESSING)
def test_other_preprocessing_equals_the_plain_path(tiny, conversations, tmp_path, name, options):
    model = tuned_model(family_of(tiny(name), **options), **TUNINGS["lora-and-connector"])
    expected = plain_step(plain_for(tiny(name), **options), model, conversations)
    assert_same_step(fast_step(model, conversations, Cache(tmp_path)), expected)


@pytest.mark.parametrize("name", KNOWN)
def test_every_weight_that_is_set_to_train_gets_a_gradient(tiny, conversations, name):
    for tuning in ("full", "lora-and-connector"):
        model = tuned_model(family_of(tiny(name)), **TUNINGS[tuning])
        fast_step(model, conversations)
        assert [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []


@every_family
@pytest.mark.parametrize("call_cost", [0, 10**9])
def test_attention_blocks_and_loss_chunks_change_nothing(tiny, conversations, monkeypatch, name, call_cost):
    model = tuned_model(family_of(tiny(name)), **TUNINGS["full"])
    monkeypatch.setitem(tree.CALL_COST, "cpu", call_cost)
    monkeypatch.setattr(loss, "MAX_LOGITS", 7 * model.family.vocab_size)
    assert_same_step(fast_step(model, conversations), plain_step(plain_for(tiny(name)), model, conversations))


# In bfloat16 the tiny Qwen3.5's gradients are as far off in plain transformers.
@matrix(TUNINGS, quick=["lora-and-connector"], names=[name for name in TINY if name != "qwen3_5"])
def test_bfloat16_trains_float32_weights_and_stays_near_float32(tiny, conversations, name, tuning):
    family = family_of(tiny(name))
    exact, rounded = (tuned_model(family, dtype, **TUNINGS[tuning]) for dtype in (torch.float32, torch.bfloat16))
    for name, weight in rounded.net.named_parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16) or within(
            name, family.unused
        )
    assert_same_step(fast_step(rounded, conversations), fast_step(exact, conversations), tolerance=0.1)


@pytest.mark.parametrize("name", [name for name in TINY if name != "qwen3_5"])
def test_checkpointing_never_backpropagates_through_a_frozen_tower(tiny, conversations, name):
    model = tuned_model(family_of(tiny(name)), **TUNINGS["lora-and-connector"])
    checkpoint_activations(model)
    graphs, layer_calls = [], []
    for path in model.family.parts["vision"]:
        for module in model.net.get_submodule(path).modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda _, inputs, output: graphs.append(output.requires_grad))
    adapted = next(module for path, module in model.net.named_modules() if path.endswith("lora_A.default"))
    adapted.register_forward_hook(lambda *_: layer_calls.append(torch.is_grad_enabled()))
    fast_step(model, conversations)
    assert graphs and not any(graphs)
    assert layer_calls.count(True) == 2  # the forward pass and its repetition


@every_family
@pytest.mark.parametrize("share", [False, True])
def test_generation_equals_transformers(tiny, conversations, tmp_path, name, share):
    model = tuned_model(family_of(tiny(name))).eval()
    plain = plain_for(tiny(name)).copy_from(model)
    # Stopping at tokens that this model does write makes rows finish at different times.
    stop_ids = {plain.generate(conversations[row], 6, [10**4])[at] for row, at in ((0, 2), (7, 5))}
    expected = [plain.generate(conversation, 12, stop_ids) for conversation in conversations]
    assert len({len(ids) for ids in expected}) > 1

    prompts = ChatEncoder(model.family).encode_prompts(conversations)
    for cache in (None, Cache(tmp_path)):
        features, answers = FeatureSource(model, cache), {}
        features.prepare(prompts)
        for batch in pack(prompts, model.family, 4096, share):
            batch = features.attach(batch, features.fetch(batch.examples))
            answers.update(zip(batch.examples, generate(model, batch, stop_ids, 12), strict=True))
        assert [answers[prompt] for prompt in prompts] == expected


OVERRIDES = {
    "lora": [],
    "lora-and-connector": ["tuning.full=[connector]"],
    "vision-lora": ["tuning.lora=[vision]", "tuning.full=[language]"],
    "full": ["tuning=full"],
}


@matrix(OVERRIDES, quick=["lora-and-connector"])
def test_what_is_saved_and_exported_loads_elsewhere(tiny, quick, conversations, tmp_path, name, tuning):
    settings = [f"model.path={tiny(name)}", *OVERRIDES[tuning], "eval.generate=false", "output_dir=run"]
    result = vlmexp.train([*quick, *settings])
    if tuning == "full":
        plain = plain_for(tmp_path / "run/model")
    else:
        plain = plain_for(tiny(name))
        PeftModel.from_pretrained(plain.model, tmp_path / "run/adapter")
    plain.model.requires_grad_(False)
    plain_loss, logits = plain.backward(conversations)
    assert plain_loss == pytest.approx(result["metrics"]["val/loss"], rel=1e-5)  # as it was in memory
    assert plain_loss < plain_for(tiny(name)).backward(conversations)[0] - 0.02

    vlm = vlmexp.load("run", dtype="float32", device="cpu")
    assert relative_error(fast_step(vlm.model, conversations)[1], torch.cat(logits)) < 1e-5
    scores = vlm.score(as_chat(conversations[9].messages))
    assert relative_error(scores.logprobs, logits[9].log_softmax(-1).gather(1, scores.ids[:, None])[:, 0]) < 1e-5

    main(["export", "run=run", "to=merged"])
    assert tensor_layout(tmp_path / "merged") == tensor_layout(tiny(name))
    assert (tmp_path / "merged/config.json").read_bytes() == (tiny(name) / "config.json").read_bytes()
    merged = plain_for(tmp_path / "merged", as_stored=True)
    assert relative_error(torch.cat(merged.backward(conversations)[1]), torch.cat(logits)) < 1e-5

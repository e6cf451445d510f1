"""Quantization and the kinds of adapter, against transformers, PEFT and bitsandbytes on their own."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

import vlmexp
from parity import assert_same_step, fast_step, plain_step
from plain import Plain
from samples import error_of, family_of, fresh_model, relative_error, tensor_layout, tuned_model
from vlmexp.cli import main
from vlmexp.config.compose import compose
from vlmexp.data.splits import read_conversations
from vlmexp.tuning.assembly import assemble, trainable_weights


@pytest.fixture(scope="module")
def conversations(samples):
    return read_conversations(str(samples))


def assembled(path, *overrides, dtype=torch.float32):
    return assemble(family_of(path), compose(overrides), dtype, torch.device("cpu"))


@pytest.mark.parametrize(
    "options", [{"dora": True}, {"rslora": True}, {"dora": True, "targets": "all-linear"}], ids=str
)
def test_adapters_equal_those_of_peft(tiny, conversations, options):
    model = tuned_model(family_of(tiny("idefics2")), **options)
    assert_same_step(fast_step(model, conversations), plain_step(Plain(tiny("idefics2")), model, conversations))


@pytest.mark.parametrize("method", ["nf4", "fp4", "int8"])
def test_quantized_layers_are_those_that_transformers_makes(tiny, method):
    net = assembled(tiny(), f"quantization={method}").model.net
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": method, "bnb_4bit_use_double_quant": True}
    skipped = ["model.vision_model", "model.connector", "lm_head"]
    settings = BitsAndBytesConfig(
        **{"load_in_8bit": True} if method == "int8" else four_bits, llm_int8_skip_modules=skipped
    )
    theirs = AutoModelForImageTextToText.from_pretrained(tiny(), quantization_config=settings, dtype=torch.float32)
    ours = {name.replace(".base_layer", ""): weight for name, weight in net.named_parameters()}
    assert any(not weight.is_floating_point() for weight in ours.values())
    for name, weight in theirs.named_parameters():
        assert torch.equal(ours[name], weight), name


@pytest.mark.parametrize(
    "options",
    [
        "quantization=nf4",
        "quantization=fp4 quantization.double=false tuning=dora",
        "quantization=nf4 quantization.parts=[vision,connector,language] tuning.full=[lm_head,norm]",
        "quantization=nf4 tuning.init=loftq",
        "quantization=nf4 tuning.init=pissa tuning.targets=all-linear tuning.rslora=true",
        "quantization=int8",
        "tuning.init=pissa",
        "tuning.init=pissa tuning=dora tuning.rslora=true",
        "tuning.init=gaussian tuning.dropout=0.1 tuning.neftune_alpha=5 optim.lora_plus=4",
        r"tuning.targets='.*layers\.1\..*(q|v)_proj' tuning.full=[embed_tokens]",
        "optim.name=adamw_8bit",
    ],
)
def test_every_kind_of_run_reloads_and_exports_as_it_trained(tiny, quick, conversations, tmp_path, options):
    result = vlmexp.train([*quick, *options.split(), "optim.lr=3e-3", "eval.every_steps=1", "output_dir=run"])
    loss, logits, _ = fast_step(
        vlmexp.load("run", dtype="float32").model.requires_grad_(False), conversations, train=False
    )
    # int8 also rounds each pass's activations, which no merged model does.
    tolerance = 3e-2 if "int8" in options else 1e-5
    assert loss == pytest.approx(result["metrics"]["val/loss"], rel=tolerance)
    main(["export", "run=run", "to=merged"])
    assert tensor_layout(tmp_path / "merged") == tensor_layout(tiny())
    assert relative_error(torch.cat(Plain("merged").backward(conversations)[1]), logits) < tolerance
    if "quantization" not in options:
        plain = Plain(tiny())
        PeftModel.from_pretrained(plain.model, "run/adapter")
        assert relative_error(torch.cat(plain.backward(conversations)[1]), logits) < tolerance


def test_pissa_starts_as_the_base_with_the_factors_of_peft(tiny, conversations):
    model, plain = assembled(tiny(), "tuning.init=pissa").model, Plain(tiny())
    assert relative_error(fast_step(model, conversations)[1], torch.cat(plain.backward(conversations)[1])) < 1e-5
    path = "model.text_model.layers.0.mlp.up_proj"
    get_peft_model(plain.model, LoraConfig(r=8, lora_alpha=16, target_modules=[path], init_lora_weights="pissa"))
    ours, theirs = (net.get_submodule(path).get_delta_weight("default") for net in (model.net, plain.model))
    assert relative_error(ours, theirs) < 1e-5


def test_loftq_starts_nearer_to_the_base_than_qlora(tiny, conversations):
    exact, qlora, loftq = (
        fast_step(assembled(tiny(), *options).model, conversations)[1]
        for options in ([], ["quantization=nf4"], ["quantization=nf4", "tuning.init=loftq"])
    )
    assert relative_error(loftq, exact) < 0.8 * relative_error(qlora, exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dora_starts_as_the_base_in_half_precision(tiny, conversations, dtype):
    dora, lora = (
        fast_step(fresh_model(family_of(tiny()), dtype, dora=dora), conversations)[1] for dora in (True, False)
    )
    assert relative_error(dora, lora) < 4 * torch.finfo(dtype).eps


def test_each_part_and_matrix_moves_at_its_own_rate(tiny, quick, tmp_path):
    settings = ["tuning.full=[connector]", "optim.part_lr.connector=1e-4", "optim.lora_plus=8", "optim.lr=1e-3"]
    vlmexp.train([*quick, *settings, "trainer.max_steps=1", "output_dir=run"])
    before = trainable_weights(assembled(tiny(), *settings).model)
    after = load_file(next(tmp_path.glob("run/checkpoints/*/tensors-*")))
    for marker, rate in (("connector", 1e-4), ("lora_B", 8e-3)):  # Adam's first step is its rate
        moved = max((after[f"{name}/weight"] - w).abs().max().item() for name, w in before.items() if marker in name)
        assert moved == pytest.approx(rate, rel=1e-2)


@pytest.mark.parametrize("name", ["idefics3", "llava_next"])
def test_neftune_adds_noise_of_the_published_size_in_training_only(tiny, conversations, name):
    model, seen = fresh_model(family_of(tiny(name))), []
    model.net.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["inputs_embeds"][0]), with_kwargs=True
    )
    for alpha, train in ((0, True), (5, True), (5, False)):
        model.neftune_alpha = alpha
        fast_step(model, conversations[7:8], train=train)
    clean, noisy, evaluated = seen[::2]
    assert (noisy - clean).abs().max().item() == pytest.approx(5 / clean.numel() ** 0.5, rel=0.02)
    assert torch.equal(evaluated, clean)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tuning.targets=q_proj", "matches no whole path"),
        ("tuning.targets='('", "not a regular expression"),
        ("tuning.full=[lm_hed]", "Did you mean 'lm_head'?"),
        ("optim.part_lr.visoin=1e-5", "Did you mean 'vision'?"),
    ],
)
def test_mistakes_are_named(quick, override, message):
    assert message in error_of("train", *quick, override)


def test_evaluation_uses_the_quantization_of_training(tiny, quick, samples, tmp_path):
    result = vlmexp.train([*quick, "quantization=nf4", "eval.before=true", "output_dir=run"])
    main(["eval", *quick, "quantization=nf4", "output_dir=untuned"])
    untuned = json.loads((tmp_path / "untuned/result.json").read_text())["metrics"]
    assert untuned == pytest.approx(result["metrics_before"], rel=1e-5)
    assert "fits only the quantized base" in error_of("eval", "run=run", "quantization=none")

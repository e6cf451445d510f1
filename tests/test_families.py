"""What is particular to one family or another."""

import json
import shutil

import pytest
import torch
from peft import PeftModel

import vlmexp
from parity import fast_step
from plain import Plain
from samples import assistant, error_of, family_of, qa, read_jsonl, relative_error, tensor_layout, user
from vlmexp.chat import ChatEncoder
from vlmexp.cli import main
from vlmexp.data.splits import read_conversations
from vlmexp.families.merge import merge
from vlmexp.files import edit_json

STRING_TEMPLATE = (
    "{% for m in messages %}{{ '### ' + m.role + ': ' + m.content + '<end_of_utterance>' }}{% endfor %}"
    "{{ '### assistant:' if add_generation_prompt }}"
)


def test_the_merge_is_out_of_place_and_refuses_a_mismatch():
    text, image = torch.zeros(4, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    merge(text, torch.tensor([1, 2]), [image]).sum().backward()
    assert text.grad[:, 0].tolist() == [1, 0, 0, 1] and image.grad.all()
    with pytest.raises(RuntimeError, match="3 image tokens, but its images gave 2"):
        merge(text, torch.tensor([0, 1, 2]), [image])


@pytest.mark.parametrize("tuning", [[], ["tuning=full"], ["tuning.lora=[]", "tuning.full=[connector]"]], ids=" ".join)
def test_idefics2_base_gets_a_row_for_its_missing_token(tiny, quick, samples, tmp_path, tuning):
    base = tiny("idefics2_base")
    result = vlmexp.train([*quick, "model=idefics2_base", f"model.path={base}", *tuning, "output_dir=run"])
    main(["export", "run=run", "to=merged"])
    conversations, before, after = read_conversations(str(samples)), Plain(base), Plain("merged")
    loss, logits = after.backward(conversations)
    assert loss == pytest.approx(result["metrics"]["val/loss"], rel=1e-5)
    end = after.processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    assert end in after.model.generation_config.eos_token_id
    for old, new in zip(*((p.model.get_input_embeddings(), p.model.lm_head) for p in (before, after)), strict=True):
        assert (len(old.weight), len(new.weight)) == (end, end + 1)
        assert (new.weight[end] - old.weight.mean(0)).abs().mean() > 1e-3  # it trained
        assert torch.equal(new.weight[:end], old.weight) == (tuning != ["tuning=full"])
    if not tuning:
        before.model.resize_token_embeddings(end + 1, mean_resizing=False)
        before.processor = after.processor
        PeftModel.from_pretrained(before.model, "run/adapter")
        assert relative_error(torch.cat(before.backward(conversations)[1]), torch.cat(logits)) < 1e-5


def test_another_token_beyond_the_table_is_still_refused(tiny, jsonl):
    family = family_of(tiny("idefics2_base"))
    family.tokenizer.add_tokens(["<extra>"])
    with pytest.raises(vlmexp.VlmexpError, match="token '<extra>'"):
        ChatEncoder(family).encode(read_conversations(str(jsonl([qa(None, "Hi", "<extra>")]))))


def test_a_custom_template_travels_with_the_run_and_the_export(quick, samples, tmp_path, capsys):
    (tmp_path / "mine.jinja").write_text(STRING_TEMPLATE)
    result = vlmexp.train([*quick, "model.chat_template=mine.jinja", "output_dir=run"])
    assert "### assistant:[[ " in capsys.readouterr().err
    (tmp_path / "mine.jinja").unlink()
    main(["export", "run=run", "to=merged"])
    assert Plain("merged").processor.chat_template == STRING_TEMPLATE
    for model in ("run=run", "model.path=merged", "model.path=run/adapter"):
        shutil.rmtree("scores", ignore_errors=True)
        main(["eval", model, f"data.val={samples}", "model.dtype=float32", "eval.generate=false", "output_dir=scores"])
        scores = json.loads((tmp_path / "scores/result.json").read_text())["metrics"]
        assert scores["val/loss"] == pytest.approx(result["metrics"]["val/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("idefics3", "model.chat_template=absent.jinja", "absent.jinja cannot be read"),
        ("idefics3", "model.chat_template={{ oops", "The chat template fails"),
        ("idefics3", "model.chat_template={{ messages[-1].content }}", "could never stop"),
        ("idefics3", "model.options.enable_thinking=true", "This model has none"),
        ("xcomposer", "model.processor.hdnum=4", "Did you mean 'hd_num'?"),
        ("xcomposer", "model.processor.hd_num=0", "hd_num cannot be 0"),
        ("ovis2_5", "model.processor.max_pixels=10", "below min_pixels"),
        ("gemma3", "model.processor.do_pan_and_scan=true", "an export would see other images"),
        ("gemma3", "tuning.lora=[connector]", "no linear layer for LoRA"),
        ("qwen3_5", "tuning.full=[connector]", "no connector part of its own"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny, quick, name, override, message):
    assert message in error_of("train", *quick, f"model.path={tiny(name)}", override)


def shown(family, jsonl, row, prompt=False):
    chat, rows = ChatEncoder(family), read_conversations(str(jsonl([row])), need_answer=not prompt)
    return chat.show((chat.encode_prompts if prompt else chat.encode)(rows)[0])


def test_llava_answers_end_with_eos(tiny, jsonl):
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
    text = shown(family_of(tiny("llava")), jsonl, row)
    assert [piece.split("]]")[0].strip() for piece in text.split("[[")[1:]] == ["b</s>", "d</s>"]


def test_ovis_formats_for_llama_3_and_gemma(tiny, jsonl, tmp_path):
    assert shown(family_of(tiny("ovis_clip")), jsonl, qa(None, " a ", "b")) == (
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nYou are a helpful and honest multimodal "
        "assistant.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[[b<|eot_id|>]]"
    )
    gemma = shutil.copytree(tiny("ovis1_6"), tmp_path / "gemma", ignore=shutil.ignore_patterns("vlmexp.json"))
    text = "<bos><start_of_turn>user\na<end_of_turn>\n<start_of_turn>model\n[[b<end_of_turn>]]"
    assert shown(family_of(gemma), jsonl, qa(None, "a", "b")) == text


def test_ovis_thinks_only_when_asked_and_is_scored_on_what_follows(tiny, quick, jsonl, tmp_path):
    question = [user("Why?")]
    for thinking in (False, True):
        family = vlmexp.load(tiny("ovis2_5"), options={"enable_thinking": thinking}).model.family
        assert shown(family, jsonl, {"messages": question}, prompt=True).endswith("</think>\n\n") != thinking
    rows = jsonl([qa(None, "Why?", "<think>\nHm.\n</think>\n\nSo.")])
    settings = [f"model.path={tiny('ovis2_5')}", f"data.train={rows}", f"data.val={rows}", "eval.max_new_tokens=null"]
    vlmexp.train([*quick, *settings, "tuning=full", "trainer.max_steps=60", "output_dir=run"])
    (record,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert record["prediction"] == "<think>\nHm.\n</think>\n\nSo." and record["exact_match"] == 1


def test_partial_lora_dropout_is_off_unless_set(tiny, samples):
    conversations = read_conversations(str(samples))
    for rate in (0.0, 0.5):
        options = {"partial_lora_dropout": rate} if rate else {}
        model = vlmexp.load(tiny("xcomposer"), dtype="float32", options=options).model
        assert (fast_step(model, conversations)[0] != fast_step(model, conversations)[0]) == bool(rate)


def test_a_model_with_no_family_runs_padded_and_says_so(tiny, quick, tmp_path, capsys):
    result = vlmexp.train([*quick, "model=auto", f"model.path={tiny('qwen3_5')}", "output_dir=run"])
    assert result["reuse"] == {"features": False, "prefix": False}
    assert "no family for 'qwen3_5', so it runs on the padded path" in capsys.readouterr().err
    main(["export", "run=run", "to=merged"])
    assert tensor_layout(tmp_path / "merged") == tensor_layout(tiny("qwen3_5"))


def test_a_model_with_no_family_that_sees_ahead_is_refused(tiny, quick, tmp_path):
    folder = shutil.copytree(tiny("llava_next"), tmp_path / "ahead")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(is_causal=False))
    assert "would show it the answers" in error_of("train", *quick, f"model.path={folder}")

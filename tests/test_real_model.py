import pytest
import torch

from parity import assert_same_step, fast_step, plain_step
from plain import Plain
from samples import assistant, family_of, qa, tuned_model, user
from vlmexp.chat import ChatEncoder
from vlmexp.data.invoices import invoice_rows
from vlmexp.data.sources import read_conversations
from vlmexp.features.store import Cache
from vlmexp.inference import VLM

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.hub


def test_the_fast_path_equals_the_plain_one_on_smolvlm(jsonl, tmp_path):
    rows = list(invoice_rows(1))
    (tmp_path / "invoice.png").write_bytes(rows[0]["image"])
    rows = [qa("invoice", row["question"], row["answer"]) for row in rows]
    rows.append({"messages": [user("Hello"), assistant("Hi"), user("Two and two?"), assistant("4")]})
    conversations = read_conversations(str(jsonl(rows)))
    model = tuned_model(family_of(SMOLVLM, do_image_splitting=False))
    plain = Plain(SMOLVLM, do_image_splitting=False)
    assert_same_step(fast_step(model, conversations, Cache(tmp_path)), plain_step(plain, model, conversations))

    vlm = VLM(model)
    with torch.no_grad():
        expected = plain.generate(conversations[1], 12, vlm.chat.stop_ids)
    answer = vlm.generate(
        [user([{"type": "image", "image": "invoice.png"}, {"type": "text", "text": rows[1]["question"]}])], 12
    )
    assert answer == plain.processor.decode(expected, skip_special_tokens=True).strip()


def test_split_images_get_the_processors_tokens(samples):
    conversations = read_conversations(str(samples))
    plain = Plain(SMOLVLM)
    for example in ChatEncoder(family_of(SMOLVLM)).encode(conversations):
        labels = plain.labelled(example.conversation)
        assert example.ids.tolist() == labels["input_ids"][0, : len(example)].tolist()
        assert example.targets.tolist() == (labels["labels"][0] != -100).nonzero()[:, 0].tolist()


@pytest.mark.slow
def test_the_demo_learns():
    import vlmexp

    result = vlmexp.train(["experiment=demo"])
    assert result["metrics"]["val/anls"] > max(0.9, result["metrics_before"]["val/anls"] + 0.3)

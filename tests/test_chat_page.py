import re
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

import vlmexp
from browser import open_page
from samples import qa, user
from vlmexp.data.splits import read_conversations
from vlmexp.reports.pair import Pair
from vlmexp.runs import Run

MARKUP = "<b>=1</b>"


@pytest.mark.parametrize(
    "tuning", ["tuning=lora", "tuning=dora", "tuning.init=pissa", "tuning.full=lm_head", "tuning=full"]
)
def test_the_base_side_is_the_untuned_model(quick, tiny, samples, tuning):
    vlmexp.train([*quick, tuning, "output_dir=run"])
    pair, row = Pair(Run("run")), read_conversations(str(samples))[7]
    messages = [user(row.prompt[0].text), {"role": "assistant", "content": "4"}]
    with pair.base() as base:
        before = base.score(messages).logprobs
    for actual, path in ((before, tiny()), (pair.tuned.score(messages).logprobs, "run")):
        assert actual.tolist() == pytest.approx(vlmexp.load(path, dtype="float32").score(messages).logprobs.tolist())


@pytest.mark.browser
def test_the_page_asks_for_an_image_answers_twice_and_stays_on_this_machine(quick, jsonl, tmp_path):
    rows = jsonl([qa("wide", MARKUP, MARKUP)])
    settings = [f"data.train={rows}", "data.val=null", "tuning=full", "trainer.max_steps=40", "eval.max_new_tokens=16"]
    vlmexp.train([*quick, *settings, "output_dir=run"])
    with subprocess.Popen(
        [sys.executable, "-m", "vlmexp", "chat", "run=run"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            with open_page(address) as (page, elsewhere):
                page.get_by_label("Question").fill(MARKUP)
                page.get_by_role("button", name="Ask").click()
                expect(page.locator("#note textarea, #note input")).to_have_value("Please add an image first.")
                with page.expect_response(re.compile("/upload(\\?|$)")):
                    page.set_input_files("input[type=file]", tmp_path / "wide.png")
                expect(page.locator("img[src*='wide.png']")).to_be_visible()
                page.get_by_role("button", name="Ask").click()
                expect(page.get_by_label("Tuned")).to_have_value(MARKUP, timeout=60_000)
                assert page.get_by_label("Base").input_value() not in ("", MARKUP) and not page.query_selector("b")
                assert elsewhere == []
            sockets = psutil.Process(server.pid).net_connections()
            assert {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end} == {"127.0.0.1"}
        finally:
            server.kill()

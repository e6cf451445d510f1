"""Files as people, spreadsheets and pandas save them."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samples import noise
from vlmexp import VlmexpError
from vlmexp.data.readers import json_rows
from vlmexp.data.splits import read_conversations

CLEAN = 'image,question,answer\n收据 1.png,Number?,007\n收据 1.png,"Total,\nwith tax?",1.50\n,Ποιος;,None\n,Due?,N/A\n'
EXPECTED = [(1, "Number?", "007"), (1, "Total,\nwith tax?", "1.50"), (0, "Ποιος;", "None"), (0, "Due?", "N/A")]


@pytest.fixture(autouse=True)
def image():
    noise((8, 8), 0).save("收据 1.png")


def read(text, name="rows.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return [(len(row.images), row.prompt[-1].text, *row.references) for row in read_conversations(name)]


def rewritten(**dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        rewritten(delimiter=";"),
        "sep=;\n" + rewritten(delimiter=";", quoting=csv.QUOTE_ALL),
        rewritten(delimiter="\t"),
        CLEAN.replace("image,question,answer", " Image ,QUESTION ,Answer"),
        CLEAN.replace("007\n", "007\n\n,,\n  \n") + ",,\n",
        'Question,,\n"Receipts, March\n\n' + CLEAN,
        CLEAN.replace("answer\n", "answer,,\n").replace("007", "007,,"),
        CLEAN.replace(",Due", "\ufeffimage,question,answer\n,Due"),
        CLEAN.replace("image,question,", "image, question, ").replace("png,", "png, "),
        CLEAN.replace("收据 1.png,N", "['收据 1.png'],N").rstrip(),
    ],
)
def test_a_table_reads_like_the_clean_one(text):
    assert read(text) == EXPECTED


def test_only_a_plural_column_holds_lists():
    assert read('question,answer\nBox?,"[1, 2]"') == [(0, "Box?", "[1, 2]")]
    assert read('question,answers\na,"[1.50, ""b""]"\na,"[\'007\', ""it\'s""]"') == [
        (0, "a", "1.50", "b"),
        (0, "a", "007", "it's"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Title\nquestion,answer\n"a\nb",c\nTotal?,1,50', "rows.csv:5: it has more cells than the header's 2"),
        ('question,answer\na,"b\nc,d\ne,f', "rows.csv:2: a quotation mark is not closed"),
        ('question\tanswer\n"Big" who?\tme', "rows.csv:2: a quotation mark"),
        ("question,answer,Answer \na,b,c", "rows.csv:1: 2 columns are called 'answer'"),
        ("Bild;Frage;Antwort\na;b;c", "no line is a header .*'Bild;Frage;Antwort'.*data.columns.question"),
        ("question,antwort\na,b", "rows.csv:2: it ends without an answer.*data.columns.answer"),
        ("question,answer\n,b", "rows.csv:2: its 'question' is empty"),
        ("question,answer,instruction,text\n,b,c,d", "rows.csv:2: its 'question' is empty"),
        ("question,answers\na,['b' 'c']", "could be a list or one text"),
        ("question,answer\na,b\nc,é".encode("cp1252"), "rows.csv:3: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "rows.csv:1: this is not UTF-8"),
        ("question,answer\n", "has no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(text, message):
    with pytest.raises(VlmexpError, match=message):
        read(text)


def test_types_may_change_from_row_to_row():
    text = """\ufeff[{"Image": "收据 1.png", "question": "a", "answer": 1.50},\r
        {"image": ["收据 1.png"], "question": 2, "answer": "N/A"}, {"image": NaN, "question": "c", "answer": true}]"""
    assert read(text, "rows.json") == [(1, "a", "1.50"), (1, "2", "N/A"), (0, "c", "true")]


texts = st.text('ab ,;"\n\t[]{}\\é0.', min_size=1, max_size=8).filter(str.strip)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=6), st.sampled_from(",;\t"), st.integers(1, 40))
def test_any_text_survives_any_container(monkeypatch, pairs, delimiter, chunk):
    expected = [(0, *pair) for pair in pairs]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("question", "answer"), *pairs])
    assert read(text.getvalue()) == expected
    monkeypatch.setattr(json_rows, "CHUNK", chunk)
    assert read(json.dumps([{"question": q, "answer": a} for q, a in pairs], indent=chunk % 3), "rows.json") == expected


@pytest.mark.parametrize(
    ("ending", "message"),
    [(",\n{'question': 1}]", ":4: this is not valid JSON"), ("", ":3: this is not valid JSON"), ("]\n[]", "goes on")],
)
def test_a_broken_list_is_refused_with_its_line(monkeypatch, ending, message):
    monkeypatch.setattr(json_rows, "CHUNK", 8)
    row = '{"question": "a", "answer": "b"}'
    with pytest.raises(VlmexpError, match=message):
        read(f"[\n{row},\n{row}{ending}", "rows.json")

import json

import pytest

from samples import assistant, qa, user
from vlmexp import VlmexpError
from vlmexp.data.splits import read_conversations


def contents(path):
    (conversation,) = read_conversations(str(path))
    return [
        [item if isinstance(item, str) else item.source.name.upper() for item in message.content]
        for message in conversation.messages
    ]


@pytest.mark.parametrize(
    "row",
    [
        qa("wide", "Who?", "Me"),
        {"images": ["wide.png"], "question": "<image>Who?", "answers": ["Me", "I"]},
        {"images": "wide.png", "messages": [user("<ImageHere>Who?"), assistant("Me")]},
        {"image": ["wide.png"], "messages": [user("Who?")], "answer": "Me"},
        {
            "image": "wide.png",
            "messages": [user([{"type": "image"}, {"type": "text", "text": "Who?"}]), assistant("Me")],
        },
        {
            "messages": [
                user([{"type": "image", "image": "wide.png"}, {"type": "text", "text": "Who?"}]),
                assistant("Me"),
            ]
        },
    ],
)
def test_every_way_to_write_a_row_gives_the_same_conversation(jsonl, row):
    assert contents(jsonl([row])) == [["WIDE.PNG", "Who?"], ["Me"]]


def test_a_placeholder_in_a_typed_item_is_text(jsonl):
    system = {"role": "system", "content": "Be brief."}
    row = {"image": "wide.png", "messages": [system, user([{"type": "text", "text": "<image>?"}]), assistant("A tag")]}
    assert contents(jsonl([row])) == [["Be brief."], ["WIDE.PNG", "<image>?"], ["A tag"]]


def test_a_file_saved_on_windows_with_numbers_for_answers(tmp_path):
    text = '\ufeff{"question": "Größe\u2028?", "answer": 1.50}\r\n\r\n{"question": "n?", "answers": [7, "007"]}'
    (tmp_path / "rows.jsonl").write_bytes(text.encode())
    first, second = read_conversations("rows.jsonl")
    assert (first.messages[0].text, first.references) == ("Größe\u2028?", ("1.50",))
    assert (second.origin, second.references) == (f"{tmp_path}/rows.jsonl:3", ("7", "007"))


FAULTS = [
    (qa("absent", "?", "a"), "absent.png does not exist"),
    ({**qa(None, "?", "a"), "image": "rows.jsonl"}, "is not in a known image format"),
    (qa("wide", "<image><image>?", "a"), "2 image placeholder(s) but 1 image(s)"),
    (qa("wide", "?", " "), "an answer is empty"),
    (qa("wide", "?", None), "it ends without an answer"),
    (qa("wide", "?", {"text": "a"}), "'answer' must be text"),
    (qa(None, "\ud83d", "a"), "half of a surrogate pair"),
    ({"frage": "?"}, "neither 'messages' nor 'question'; its fields are 'frage'"),
    ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'?"),
    ({"messages": [user("?"), assistant("")]}, "message 2 (assistant) is empty"),
    ({"messages": [assistant("a")]}, "a user message must come before"),
    ({"image": "wide.png", "messages": [user("?"), assistant("<image>")]}, "an answer with an image"),
    ({**qa(None, "?", "a"), "videos": ["a.mp4"]}, "video and audio are not supported"),
    ({"messages": [user([{"type": "audio"}]), assistant("a")]}, "video and audio are not supported"),
    ({"question": "?", "answer": "a", "photo": "wide.png"}, "'photo' looks like one. Set data.columns.image='photo'"),
    ({"question": "?" * 2_000_000, "answer": "a"}, "2,000,001 characters of text, and the limit is 2,000,000"),
    ({"conversations": [{"from": "human", "value": "?"}, {"from": "observation", "value": "a"}]}, "unknown role"),
    ({"messages": [user("?"), assistant("a") | {"weight": 0}]}, "last answer is marked as not to be trained"),
    ({"query": {"en": "?", "de": "?"}, "answers": ["a"]}, "data.columns.question=query.en"),
    (["a"], "a row must be an object"),
]


def test_all_faults_are_reported_at_once_by_row(jsonl):
    path = jsonl([qa("wide", "?", "a"), *(row for row, _ in FAULTS)])
    path.write_text(path.read_text() + json.dumps(qa(None, "?", "a"))[:-3])
    with pytest.raises(VlmexpError) as raised:
        read_conversations(str(path))
    causes = [*(cause for _, cause in FAULTS), "not a whole JSON object"]
    for number, (fault, cause) in enumerate(zip(raised.value.faults, causes, strict=True), 2):
        assert fault.origin == f"{path}:{number}" and cause in fault.cause


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n", "has no rows"), (b'\n{"a": "\xe9"}', ":2: this is not UTF-8")]
)
def test_unusable_files(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(VlmexpError, match=message):
        read_conversations("rows.jsonl")

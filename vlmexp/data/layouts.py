"""The layouts that rows come in, recognised from their fields and brought into one."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from vlmexp.config.data import Columns
from vlmexp.errors import RowError, suggest

CHATS = ("messages", "conversations")
# Each name for a question, with those that its answer may have.
QUESTIONS = {
    "question": ("answer", "answers"),
    "query": ("response", "answer", "answers"),
    "prompt": ("completion", "response", "answer", "answers"),
    "instruction": ("output", "response", "answer", "answers"),
}
CAPTIONS = ("caption", "captions", "text")
ROLE_NAMES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
DEFAULT_CAPTION_TEMPLATE = "<image>Describe this image."

# Numbers stay as they were typed: the answer 1.50 is not 1.5. NaN is how pandas writes a missing value.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_IMAGE_LIKE = re.compile(r"^data:image/|\.(jpe?g|png|webp|gif|bmp|tiff?)(\?\S*)?$", re.IGNORECASE)


class Cell(str):
    """Text from a CSV file, where a list too can only be text."""


class Turn(NamedTuple):
    role: Any
    content: Any
    trained: bool = True


class Plain(NamedTuple):
    """A row in the one layout. Its values are not checked yet."""

    turns: list[Turn]
    answers: list[Any]
    images: list[Any]
    is_caption: bool = False


def normal(name: str) -> str:
    return "_".join(name.casefold().split())


class Fields:
    """A row's fields, whatever their case and spacing. A null is as good as absent."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row, self.names = row, _by_normal_name(tuple(row))

    def get(self, name: str) -> Any:
        if name in self.row:
            return self.row[name]
        if (stored := self.names.get(normal(name))) is not None:
            return self.row[stored]
        if "|" in name:
            return next((value for one in name.split("|") if (value := self.get(one)) is not None), None)
        outer, dot, inner = name.rpartition(".")
        value = self.get(outer) if dot else None
        if isinstance(value, list):  # such as `answers.answer`, from a list of objects
            return [Fields(item).get(inner) if isinstance(item, Mapping) else None for item in value]
        return Fields(value).get(inner) if isinstance(value, Mapping) else None

    def first(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self.names and self.get(name) is not None), None)

    def mapped(self, name: str, setting: str) -> Any:
        if (value := self.get(name)) is None:
            nested = [f"{key}.{inner}" for key, v in self.row.items() if isinstance(v, Mapping) for inner in v]
            hint = "" if normal(name) in self.names else f". {suggest(name, [*self.row, *nested])}"
            raise RowError(f"it has no value for '{name}' (data.columns.{setting}){hint}")
        return value


@lru_cache(256)
def _by_normal_name(names: tuple[str, ...]) -> dict[str, str]:
    return {normal(str(name)): name for name in names}


@dataclass(frozen=True)
class Layout:
    """What is known of a file's rows beforehand, from the settings or a registry."""

    columns: Columns = field(default_factory=Columns)
    instruction: str | None = None
    caption_template: str | None = None
    require_image: bool = False
    image_names: tuple[str, ...] = ("image_path", "image_url")  # besides `image` and `images`
    role_key: str = "role"
    content_key: str = "content"
    roles: Mapping[str, str] = field(default_factory=dict)

    @property
    def leading_names(self) -> set[str]:
        """A table's header has one of these."""
        given = [name for name in (self.columns.messages, self.columns.question, self.columns.caption) if name]
        return set(map(normal, "|".join(given or [*CHATS, *QUESTIONS, *CAPTIONS]).split("|")))

    def plain(self, row: Mapping[str, Any]) -> Plain:
        fields, columns = Fields(row), self.columns
        system = fields.get(columns.system) if columns.system else None
        is_mapped = columns.messages or columns.question or columns.caption
        # An empty question is a fault, and no reason to train on some other column in its place.
        present = None if is_mapped else next((name for name in (*QUESTIONS, *CAPTIONS) if name in fields.names), None)
        if columns.messages or (name := None if is_mapped else fields.first(CHATS)):
            chat = fields.mapped(columns.messages, "messages") if columns.messages else fields.get(str(name))
            turns, answers = self._turns(chat), self._answers(fields, QUESTIONS["question"])
            system = system or (fields.get("system") if fields.first(CHATS) == "conversations" else None)
        elif not is_mapped and (empty := _empty_field(fields, present)):
            raise RowError(f"its '{empty}' is empty")
        elif columns.question or present in QUESTIONS:
            name = columns.question or str(present)
            turns, answers = self._question(fields, name)
            system = system or (fields.get("system") if name in QUESTIONS and name != "question" else None)
        elif columns.caption or present:
            prompt = Turn("user", self.caption_template or DEFAULT_CAPTION_TEMPLATE)
            caption = fields.mapped(columns.caption or str(present), "caption")
            return Plain([prompt], _listed(caption, present == "captions"), self._images(fields), is_caption=True)
        else:
            raise RowError(
                f"it has neither 'messages' nor 'question'; its fields are {', '.join(map(repr, row))}. "
                "Name them with data.columns.question=... data.columns.answer=... data.columns.image=..."
            )
        if system and turns[0].role != "system":
            turns.insert(0, Turn("system", system))
        return Plain(turns, answers, self._images(fields))

    def check_for_unused_image(self, row: Mapping[str, Any]) -> None:
        """For a row that came out with no image. Training it as text would go unnoticed."""
        if self.require_image:
            raise RowError("it has no image (data.require_image)")
        for name, value in row.items() if self.columns.image is not False else ():
            first = next(iter(value), None) if isinstance(value, list) else value
            is_embedded = isinstance(first, bytes) or (isinstance(first, Mapping) and first.get("bytes"))
            is_named = isinstance(first, str) and "\n" not in first and _IMAGE_LIKE.search(first)
            if (is_embedded or is_named) and normal(name) not in self._text_names:
                raise RowError(
                    f"it has no image, but '{name}' looks like one. "
                    f"Set data.columns.image='{name}', or data.columns.image=false to train on the text alone"
                )

    @property
    def _text_names(self) -> set[str]:
        answers = [name for names in QUESTIONS.values() for name in names]
        return {*self.leading_names, *answers, "input", normal(self.columns.answer or "")}

    def _turns(self, chat: Any, trained: bool = True) -> list[Turn]:
        chat = _decoded(chat) if isinstance(chat, str) else chat
        if not isinstance(chat, list) or not chat:
            raise RowError("the conversation must be a list of at least one message")
        return [self._turn(message, trained) for message in chat]

    def _turn(self, message: Any, trained: bool) -> Turn:
        for role_key, content_key in ((self.role_key, self.content_key), ("from", "value")):
            if isinstance(message, Mapping) and message.get(role_key) is not None and content_key in message:
                if message.get("tool_calls"):
                    raise RowError("it has 'tool_calls', which are not supported")
                role = str(message[role_key])
                role = self.roles.get(role) or ROLE_NAMES.get(normal(role), normal(role))
                # OpenAI's and ms-swift's marks for an answer that is only context.
                is_context = message.get("weight") in (0, "0", "0.0") or message.get("loss") is False
                return Turn(role, message[content_key], trained and not is_context)
        raise RowError("each message needs 'role' and 'content', or 'from' and 'value'")

    def _question(self, fields: Fields, name: str) -> tuple[list[Turn], list[Any]]:
        question = fields.mapped(name, "question")
        answers = self._answers(fields, QUESTIONS.get(name, QUESTIONS["question"]))
        if isinstance(question, list) and name == "prompt":  # TRL trains only the completion
            turns = self._turns(question, trained=False)
            is_chat = answers and isinstance(answers[0], Mapping)
            return (turns + self._turns(answers), []) if is_chat else (turns, answers)
        if isinstance(question, Mapping):
            example = f"{name}.{'en' if 'en' in question else next(iter(question), '')}"
            raise RowError(f"'{name}' has fields of its own. Choose one, as in data.columns.question={example}")
        extra = fields.get(self.columns.input or "input") if self.columns.input or name == "instruction" else None
        question = f"{question}\n{extra}" if extra and isinstance(question, str) else question
        has_history = self.columns.history or name in ("query", "instruction")
        pairs = _listed(fields.get(self.columns.history or "history")) if has_history else []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise RowError("its history must be a list of [question, answer] pairs")
        earlier = [Turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]
        return [*earlier, Turn("user", question)], answers

    def _answers(self, fields: Fields, names: tuple[str, ...]) -> list[Any]:
        if name := self.columns.answer:
            names = (name,)
        elif (name := fields.first(names)) not in (None, "answer", "answers"):
            names = (str(name),)
        # In a table, only a column with a plural name holds lists: the answer `[1, 2]` may be a box.
        return [answer for name in names for answer in _listed(fields.get(name), name.lower().endswith("s"))]

    def _images(self, fields: Fields) -> list[Any]:
        if self.columns.image is not None:
            return _listed(fields.get(self.columns.image)) if self.columns.image else []
        image, images = _listed(fields.get("image")), _listed(fields.get("images"))
        if image and images and image != images:
            raise RowError("it has both 'image' and 'images', and they differ")
        return image or images or _listed(fields.get(fields.first(self.image_names) or "image"))


def _empty_field(fields: Fields, present: str | None) -> str | None:
    name = present if present in QUESTIONS else next((name for name in CHATS if name in fields.names), present)
    return name if name and fields.get(name) is None else None


def _listed(value: Any, cell_may_be_list: bool = True) -> list[Any]:
    if cell_may_be_list and isinstance(value, Cell) and value.startswith("[") and value.endswith("]"):
        value = _decoded(value)
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _decoded(text: str) -> Any:
    """A list as JSON or pandas writes it. Python would join the items of NumPy's `['a' 'b']` into one."""
    with suppress(ValueError):
        return JSON.decode(text)
    with suppress(ValueError, SyntaxError, TypeError):
        if repr(value := ast.literal_eval(text)).replace(", ", ",") == text.replace(", ", ","):
            return value
    raise RowError(f'{text!r:.60} could be a list or one text. Write it as a JSON list, such as ["a", "b"]')

"""One row of a data file as a conversation."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from vlmexp.conversation import ROLES, Conversation, Message
from vlmexp.data.image_fields import ImageOpener
from vlmexp.data.layouts import Layout, Turn
from vlmexp.errors import RowError, suggest
from vlmexp.images import ImageRef

PLACEHOLDER = re.compile("<image>|<ImageHere>")
UNSUPPORTED_MEDIA = ("video", "videos", "video_url", "audio", "audios", "audio_url", "input_audio")
MAX_CHARACTERS = 2_000_000  # in a row's texts together

OpenImage = Callable[[Any], ImageRef]
_Item = str | ImageRef | None  # None is a placeholder that waits for one of the row's images
_STANDARD = Layout()


def parse_row(
    row: Any, origin: str, open_image: OpenImage, need_answer: bool = True, layout: Layout = _STANDARD
) -> Conversation:
    if not isinstance(row, Mapping):
        raise RowError(f"a row must be an object with named fields, not {_kind(row)}")
    if media := [name for name in UNSUPPORTED_MEDIA if row.get(name)]:
        raise RowError(f"it has a '{media[0]}' field, and video and audio are not supported")
    turns, answers, sources, is_caption = layout.plain(row)
    images = [open_image(source) for source in sources]
    references = tuple(_text(answer, "'answer'") for answer in answers)
    if not all(answer.strip() for answer in references):
        raise RowError("an answer is empty")
    turns = [turn._replace(content=_content(turn, open_image)) for turn in turns]
    if references and turns[-1].role == "user":
        turns.append(Turn("assistant", [references[0]]))
    messages = _place_images(turns, images, None if is_caption else layout.instruction)
    _check_turns(messages)
    if need_answer and messages[-1].role != "assistant":
        raise RowError(
            "it ends without an answer: the answer is empty, or data.columns.answer must name it. "
            f"Its fields are {', '.join(map(repr, row))}"
        )
    if need_answer and not messages[-1].trained:
        raise RowError("its last answer is marked as not to be trained")
    votes = references if len(set(references)) < len(references) else ()
    if messages[-1].role == "assistant":
        references = tuple(dict.fromkeys([messages[-1].text, *references]))
    conversation = Conversation(messages, references, origin, row, votes, is_caption)
    if (size := sum(len(message.text) for message in messages) + sum(map(len, references[1:]))) > MAX_CHARACTERS:
        raise RowError(f"it has {size:,} characters of text, and the limit is {MAX_CHARACTERS:,}")
    if not images and not conversation.images:
        layout.check_for_unused_image(row)
    return conversation


def parse_given(
    rows: Iterable[Any], origin: str, need_answer: bool = False, instruction: str | None = None
) -> list[Conversation]:
    """Rows that come from no data file. Their images' paths start from the current folder, and each is read once."""
    open_image, layout = ImageOpener(Path.cwd()), Layout(instruction=instruction)
    return [parse_row(row, origin, open_image, need_answer, layout) for row in rows]


def _content(turn: Turn, open_image: OpenImage) -> list[_Item]:
    if turn.role not in ROLES:
        raise RowError(f"unknown role {turn.role!r}. {suggest(turn.role, ROLES)}")
    if isinstance(turn.content, list):
        return [_typed_item(item, open_image) for item in turn.content]
    first, *rest = PLACEHOLDER.split(_text(turn.content, f"the {turn.role}'s message"))
    return [item for item in [first, *(item for piece in rest for item in (None, piece))] if item != ""]


def _typed_item(item: Any, open_image: OpenImage) -> _Item:
    kind = item.get("type") if isinstance(item, Mapping) else None
    if kind == "text":
        return _text(item.get("text"), "a text item's 'text'")
    if kind in ("image", "image_url"):
        source = next((item[key] for key in ("image", "path", "url", "image_url") if item.get(key) is not None), None)
        return None if source is None else open_image(source)
    if kind in UNSUPPORTED_MEDIA:
        raise RowError(f"it has a '{kind}' item, and video and audio are not supported")
    raise RowError(f"a content item must have the type 'text' or 'image', not {kind!r}")


def _place_images(turns: list[Turn], images: list[ImageRef], instruction: str | None) -> tuple[Message, ...]:
    first_user = next((turn.content for turn in turns if turn.role == "user"), None)
    if first_user is None:
        raise RowError("a user message must come before the first answer")
    placeholders = sum(item is None for turn in turns for item in turn.content)
    if placeholders == 0:
        at = next((index for index, item in enumerate(first_user) if isinstance(item, str)), len(first_user))
        first_user[at:at] = images
    elif placeholders != len(images):
        raise RowError(f"it has {placeholders} image placeholder(s) but {len(images)} image(s)")
    if instruction and first_user:
        first_user.insert(0, f"{instruction}\n" if isinstance(first_user[0], str) else instruction)
    remaining = iter(images)
    return tuple(
        Message(
            role, tuple(next(remaining) if item is None else item for item in items), trained or role != "assistant"
        )
        for role, items, trained in turns
    )


def _check_turns(messages: tuple[Message, ...]) -> None:
    for number, message in enumerate(messages, 1):
        has_image = any(isinstance(item, ImageRef) for item in message.content)
        if message.role == "assistant" and has_image:
            raise RowError(f"message {number} is an answer with an image in it")
        if not has_image and not message.text.strip():
            raise RowError(f"message {number} ({message.role}) is empty")
    roles = [message.role for message in messages]
    if "assistant" in roles[: roles.index("user")]:
        raise RowError("a user message must come before the first answer")


def _text(value: Any, what: str) -> str:
    if isinstance(value, int | float) and value == value:  # from a typed column; text files keep numbers as typed
        return str(value).lower()
    if not isinstance(value, str):
        raise RowError(f"{what} must be text, not {_kind(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"{what} holds half of a surrogate pair, which is no character") from error
    return str(value)


def _kind(value: Any) -> str:
    return "null" if value is None else "a path" if isinstance(value, os.PathLike) else f"a {type(value).__name__}"

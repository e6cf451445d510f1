"""One row of a data file as a conversation."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from vlmexp.conversation import ROLES, Conversation, Message
from vlmexp.errors import VlmexpError, suggest
from vlmexp.images import ImageRef

PLACEHOLDER = re.compile("<image>|<ImageHere>")
UNSUPPORTED_MEDIA = ("video", "videos", "video_url", "audio", "audios", "audio_url", "input_audio")

OpenImage = Callable[[Any], ImageRef]
_Item = str | ImageRef | None  # None is a placeholder that waits for one of the row's images


class RowError(VlmexpError):
    pass


def parse_row(row: Any, origin: str, open_image: OpenImage, need_answer: bool = True) -> Conversation:
    if not isinstance(row, Mapping):
        raise RowError(f"a row must be an object with named fields, not {_kind(row)}")
    if media := [name for name in UNSUPPORTED_MEDIA if row.get(name)]:
        raise RowError(f"it has a '{media[0]}' field, and video and audio are not supported")
    references = _references(row)
    if row.get("messages") is not None:
        if not isinstance(row["messages"], list) or not row["messages"]:
            raise RowError("'messages' must be a list of at least one message")
        turns = [_turn(message, open_image) for message in row["messages"]]
    elif "question" in row:
        turns = [("user", _items(_text(row["question"], "'question'")))]
    else:
        raise RowError(f"it has neither 'messages' nor 'question'; its fields are {', '.join(map(repr, row))}")
    if references and turns[-1][0] == "user":
        turns.append(("assistant", [references[0]]))
    messages = _place_images(turns, [open_image(source) for source in _image_sources(row)])
    _check_turns(messages, need_answer)
    if messages[-1].role == "assistant":
        references = tuple(dict.fromkeys([messages[-1].text, *references]))
    return Conversation(messages, references, origin, row)


def _references(row: Mapping[str, Any]) -> tuple[str, ...]:
    answers = [_text(answer, f"'{name}'") for name in ("answer", "answers") for answer in _listed(row.get(name))]
    if not all(answer.strip() for answer in answers):
        raise RowError("an answer is empty")
    return tuple(answers)


def _image_sources(row: Mapping[str, Any]) -> list[Any]:
    image, images = _listed(row.get("image")), _listed(row.get("images"))
    if image and images and image != images:
        raise RowError("it has both 'image' and 'images', and they differ")
    return image or images


def _turn(message: Any, open_image: OpenImage) -> tuple[str, list[_Item]]:
    if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
        raise RowError("each message needs 'role' and 'content'")
    role, content = message["role"], message["content"]
    if role not in ROLES:
        raise RowError(f"unknown role {role!r}. {suggest(role, ROLES)}")
    if message.get("tool_calls"):
        raise RowError("it has 'tool_calls', which are not supported")
    if isinstance(content, list):
        return role, [_typed_item(item, open_image) for item in content]
    return role, _items(_text(content, "a message's 'content'"))


def _typed_item(item: Any, open_image: OpenImage) -> _Item:
    kind = item.get("type") if isinstance(item, Mapping) else None
    if kind == "text":
        return _text(item.get("text"), "a text item's 'text'")
    if kind in ("image", "image_url"):
        source = next((item[key] for key in ("image", "path", "url", "image_url") if item.get(key) is not None), None)
        if isinstance(source, Mapping) and "url" in source:
            source = source["url"]
        return None if source is None else open_image(source)
    if kind in UNSUPPORTED_MEDIA:
        raise RowError(f"it has a '{kind}' item, and video and audio are not supported")
    raise RowError(f"a content item must have the type 'text' or 'image', not {kind!r}")


def _items(text: str) -> list[_Item]:
    first, *rest = PLACEHOLDER.split(text)
    return [item for item in [first, *(item for piece in rest for item in (None, piece))] if item != ""]


def _place_images(turns: list[tuple[str, list[_Item]]], images: list[ImageRef]) -> tuple[Message, ...]:
    placeholders = sum(item is None for _, items in turns for item in items)
    if placeholders == 0 and images:
        first_user = next((items for role, items in turns if role == "user"), None)
        if first_user is None:
            raise RowError("it has an image but no user message")
        at = next((index for index, item in enumerate(first_user) if isinstance(item, str)), len(first_user))
        first_user[at:at] = images
    elif placeholders != len(images):
        raise RowError(f"it has {placeholders} image placeholder(s) but {len(images)} image(s)")
    remaining = iter(images)
    return tuple(
        Message(role, tuple(next(remaining) if item is None else item for item in items)) for role, items in turns
    )


def _check_turns(messages: tuple[Message, ...], need_answer: bool) -> None:
    for number, message in enumerate(messages, 1):
        has_image = any(isinstance(item, ImageRef) for item in message.content)
        if message.role == "assistant" and has_image:
            raise RowError(f"message {number} is an answer with an image in it")
        if not has_image and not message.text.strip():
            raise RowError(f"message {number} ({message.role}) is empty")
    roles = [message.role for message in messages]
    if "user" not in roles or "assistant" in roles[: roles.index("user")]:
        raise RowError("a user message must come before the first answer")
    if need_answer and roles[-1] != "assistant":
        raise RowError("it ends without an answer: add 'answer', 'answers' or an assistant message")


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{what} must be text, not {_kind(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"{what} holds half of a surrogate pair, which is no character") from error
    return value


def _kind(value: Any) -> str:
    return "null" if value is None else "a path" if isinstance(value, os.PathLike) else f"a {type(value).__name__}"

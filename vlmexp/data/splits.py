"""The training, validation and test conversations of a run."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from vlmexp.config.schema import DataConfig
from vlmexp.conversation import Conversation
from vlmexp.data.sources import read_conversations
from vlmexp.errors import DataError

MAX_HELD_OUT_ROWS = 1000

Splits = dict[str, list[Conversation]]


@dataclass(frozen=True)
class Data:
    train: list[Conversation]
    held_out: Splits  # "val" and "test", where there are any

    @cached_property
    def fingerprint(self) -> str:
        """It changes with any text, picture or row order, and not with file names."""
        digest = hashlib.sha256()
        for name, conversations in {"train": self.train, **self.held_out}.items():
            digest.update(name.encode())
            for conversation in conversations:
                digest.update(_content_hash(conversation))
        return digest.hexdigest()


def read_data(config: DataConfig, need_train: bool = True) -> Data:
    sources = {"train": config.train if need_train or config.val == "auto" else None, "val": config.val}
    splits: Splits = {}
    faults = []
    for name, source in {**sources, "test": config.test}.items():
        if source not in (None, "auto"):
            try:
                splits[name] = read_conversations(str(source), config.image_root)
            except DataError as error:
                faults += error.faults
    if faults:
        raise DataError(faults)
    train = splits.pop("train", [])
    if config.val == "auto":
        train, val = hold_out(train, config.val_fraction)
        splits = {"val": val, **splits} if val else splits
    return Data(train, splits)


def hold_out(conversations: Sequence[Conversation], fraction: float) -> tuple[list[Conversation], list[Conversation]]:
    """Split off about `fraction` of the rows so that no image is on both sides.

    The choice follows from content and not from the seed, so that all runs on one file are scored on the same rows.
    """
    wanted = min(MAX_HELD_OUT_ROWS, max(1, round(fraction * len(conversations))))
    held: set[int] = set()
    groups = _linked_rows(conversations)
    for group in sorted(groups, key=lambda rows: min(_content_hash(conversations[row]) for row in rows)):
        if len(held) < wanted and len(held) + len(group) <= max(wanted, len(conversations) / 2):
            held.update(group)
    if len(held) == len(conversations):
        held.clear()
    return (
        [conversation for row, conversation in enumerate(conversations) if row not in held],
        [conversation for row, conversation in enumerate(conversations) if row in held],
    )


def _linked_rows(conversations: Sequence[Conversation]) -> list[list[int]]:
    """Rows that share an image, directly or through other rows. Rows without images are linked by their prompt."""
    parent: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    keys: list[Sequence[Hashable]] = [conversation.images or [conversation.prompt] for conversation in conversations]
    for first, *others in keys:
        for other in others:
            parent[root(other)] = root(first)
    groups = defaultdict(list)
    for row, (first, *_) in enumerate(keys):
        groups[root(first)].append(row)
    return list(groups.values())


def _content_hash(conversation: Conversation) -> bytes:
    turns = [
        (message.role, [item if isinstance(item, str) else [item.digest] for item in message.content])
        for message in conversation.messages
    ]
    return hashlib.sha256(ascii((turns, conversation.references)).encode()).digest()

"""Reads what W&B wrote offline: a LevelDB-style log of protobuf records, in blocks of 32 KiB."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record


def read_wandb(run):
    """For each start of the run: its `run` record, its `config` and its `history`."""
    starts = []
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        records = list(_records(path.read_bytes()))
        first = next(record.run for record in records if record.HasField("run"))
        history = [_values(record.history.item) for record in records if record.HasField("history")]
        starts.append(SimpleNamespace(run=first, config=_values(first.config.update), history=history))
    return starts


def _values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    at, pieces = 7, b""
    while at + 7 <= len(data):
        if 0 < -at % 32768 < 7:
            at += -at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""

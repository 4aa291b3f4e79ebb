"""The record stream: what a collector says, live, in a file or over ssh.

A record is a kind and a payload. The stream describes itself, so its reader needs no kernel.
"""

from __future__ import annotations

import json
from enum import IntEnum
from typing import Any, NamedTuple


class Kind(IntEnum):
    START = 1  # JSON, first: the host, its kernel, the clock and the options. Tracing is on.
    NAMES = 2  # JSON {table: {key: value}}: adds to the tables that later records refer to
    EVENTS = 3  # bytes from the kernel's ring, laid out as in layout.py
    WAITING = 4  # the same layout: copies of the logs of packets that are still alive
    TICK = 5  # JSON: the time, and the counters of losses so far
    NOTICE = 6  # JSON {"text": ...}
    END = 7  # JSON, last: the final counters
    ERROR = 8  # JSON {"text": ..., "exit_code": ...}: the collector failed


class Record(NamedTuple):
    kind: int
    payload: bytes

    @classmethod
    def of(cls, kind: Kind, content: dict[str, Any]) -> Record:
        return cls(kind, json.dumps(content, separators=(",", ":")).encode())

    def json(self) -> Any:
        return json.loads(self.payload)

"""The trace as a capture file for Wireshark."""

from __future__ import annotations

from typing import BinaryIO

from pktrace.model import Event


class PcapngOutput:
    def __init__(self, stream: BinaryIO) -> None:
        pass

    def handle(self, event: Event) -> None:
        raise NotImplementedError

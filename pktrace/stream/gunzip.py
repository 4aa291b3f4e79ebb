"""Unpacks gzip a piece at a time, up to wherever it was cut off."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

from pktrace.typed import Malformed

_GZIP_FORMAT = 16 + zlib.MAX_WBITS


def gunzip(pieces: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """No piece that it gives is longer than `limit`, however well the data was packed."""
    member = zlib.decompressobj(_GZIP_FORMAT)
    for data in pieces:
        unpacked = b""
        while data or len(unpacked) == limit:
            if member.eof:  # another may follow, or padding
                if not (data := data.lstrip(b"\0")):
                    break
                member = zlib.decompressobj(_GZIP_FORMAT)
            try:
                unpacked = member.decompress(data, limit)
            except zlib.error as error:
                raise Malformed(f"its gzip data is bad ({str(error).rpartition(': ')[2]})") from None
            data = member.unused_data if member.eof else member.unconsumed_tail
            if unpacked:
                yield unpacked

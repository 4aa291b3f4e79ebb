"""C structs as named tuples. pktrace/abi.py, which the build generates, has the structs."""

from __future__ import annotations

import struct
from typing import Any, Generic, NamedTuple, TypeVar

from pktrace.typed import Malformed

T = TypeVar("T", bound=tuple[Any, ...])


class Member(NamedTuple):
    offset: int
    size: int


class Form(Generic[T]):
    """A struct's numbers and short arrays. What follows them, such as a frame, begins at `size`."""

    def __init__(self, kind: type[T], code: str) -> None:
        layout = struct.Struct(code)
        self.kind, self.size, self.unpack, self._pack = kind, layout.size, layout.unpack_from, layout.pack

    def read(self, data: bytes, at: int = 0) -> T:
        try:
            return tuple.__new__(self.kind, self.unpack(data, at))
        except struct.error:
            raise Malformed(f"a {self.kind.__name__} is cut short") from None

    def pack(self, value: T) -> bytes:
        return self._pack(*value)


def text(raw: bytes) -> str:
    """A C string from the kernel."""
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")

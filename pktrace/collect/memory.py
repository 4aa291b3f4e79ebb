"""The memory that the collector shares with the programs: the ring, the counters and the live logs."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator

from pktrace.collect.templates import Templates
from pktrace.kernel.btf import STRUCT, Btf
from pktrace.stream import layout

BATCH_BYTES = 1 << 18
_BUSY = 1 << 31
_COPY_ATTEMPTS = 1000


def _members(types: Btf, name: str) -> dict[str, int]:
    found = types.find(name, STRUCT)
    assert found, name
    return {
        "": found.size_or_type,
        **{member.name: member.bit_offset // 8 for member in types.members(found)},
    }


class Ring:
    """Read here rather than by libbpf, whose callback for each record would cost more than decoding it."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor, self._size = descriptor, size
        self._consumer = mmap.mmap(descriptor, mmap.PAGESIZE)
        self._memory = mmap.mmap(descriptor, mmap.PAGESIZE + size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)
        self._consumed = memoryview(self._consumer).cast("Q")
        self._produced = memoryview(self._memory)[:8].cast("Q")

    def end(self) -> int:
        return self._produced[0]

    def waiting(self) -> int:
        return self._produced[0] - self._consumed[0]

    def is_empty(self) -> bool:
        return self._consumed[0] == self._produced[0]

    def batches(self, end: int) -> Iterator[tuple[bytes, list[bytes]]]:
        """Whole records up to `end`, each batch with those of its events that the collector acts on."""
        while (start := self._consumed[0]) < end:
            size, notable = self._finished(start, min(end - start, BATCH_BYTES))
            at = mmap.PAGESIZE + start % self._size
            data = self._memory[at : at + size]
            if len(data) < size:
                data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + size - len(data)]
            self._consumed[0] = start + size
            if size:  # if not, another CPU is in the middle of writing one
                yield data, [data[offset : offset + length] for offset, length in notable]

    def _finished(self, start: int, limit: int) -> tuple[int, list[tuple[int, int]]]:
        size, notable, mask = 0, [], self._size - 1
        with memoryview(self._memory)[mmap.PAGESIZE :] as data, data.cast("I") as words:
            while size < limit and (length := words[(start + size & mask) >> 2]) < _BUSY:
                if data[start + size + 8 & mask] >= layout.EVENT_NEW_RULE:
                    notable.append((size + 8, length))
                size += length + 15 & ~7
        return size, notable

    def close(self) -> None:
        self._consumed.release()
        self._produced.release()
        self._consumer.close()
        self._memory.close()


class Shared:
    """struct shared and the logs of bpf/state.h, at the offsets that the object's BTF gives."""

    def __init__(self, templates: Templates, slots: int) -> None:
        types = templates.types
        self._at, self._log = _members(types, "shared"), _members(types, "log")
        self._counters, self._offsets = _members(types, "counters"), _members(types, "offsets")
        self._sections = types.enum("log_section")
        self._slots = slots
        self._memory = mmap.mmap(templates.object.map_fd(".bss"), self._at[""])
        self._logs = mmap.mmap(templates.object.map_fd("logs"), slots * self._log[""], prot=mmap.PROT_READ)
        self._no_ids = bytes(8 * slots)

    def set(self, name: str, value: int, form: str = "I") -> None:
        struct.pack_into(form, self._memory, self._at[name], value)

    def set_offset(self, name: str, value: int) -> None:
        struct.pack_into("I", self._memory, self._at["offsets"] + self._offsets[name], value)

    def set_field(self, index: int, pointers: tuple[int, ...], offset: int, size: int) -> None:
        words = (len(pointers), *(*pointers, 0, 0, 0, 0, 0)[:5], offset, min(size, layout.FIELD_SIZE))
        struct.pack_into("8H", self._memory, self._at["fields"] + 16 * index, *words)

    def counter(self, name: str) -> int:
        return int(struct.unpack_from("q", self._memory, self._at["counters"] + self._counters[name])[0])

    def forget_all(self) -> None:
        """No skb is recognised after this, so the logs stay as they are."""
        self._memory[: self._at["marks"]] = bytes(self._at["marks"])

    def _ids(self) -> bytes:
        return self._memory[self._at["ids"] : self._at["ids"] + 8 * self._slots]

    def any_live(self) -> bool:
        return self._ids() != self._no_ids

    def live(self) -> dict[int, int]:
        """The slot of each packet that is followed, by its id."""
        ids = self._ids()
        if ids == self._no_ids:
            return {}
        slots = dict(zip(memoryview(ids).cast("Q"), range(self._slots)))
        slots.pop(0, None)
        return slots

    def copy_log(self, packet_id: int, slot: int) -> bytes:
        """A live log as the record that it would be sent as; empty if the packet has ended meanwhile."""
        size, event, body = self._log[""], self._log["event"], self._log["body"]
        for _ in range(_COPY_ATTEMPTS):
            log = self._logs[slot * size : (slot + 1) * size]
            after = self._logs[slot * size : slot * size + body]
            if struct.unpack_from("Q", self._memory, self._at["ids"] + 8 * slot)[0] != packet_id:
                break
            if after[self._log["packing"]] or log[self._log["packing"]] or log[event:body] != after[event:]:
                continue
            hops, notes, headers = layout.PACKET.unpack_from(log, event)[4:7]
            notes_at, headers_at = body + self._sections["NOTES_AT"], body + self._sections["HEADERS_AT"]
            story = log[event : body + 8 * hops] + log[notes_at : notes_at + notes]
            story += log[headers_at : headers_at + headers]
            return layout.RING_HEADER.pack(len(story), 0) + story
        return b""

    def close(self) -> None:
        self._memory.close()
        self._logs.close()

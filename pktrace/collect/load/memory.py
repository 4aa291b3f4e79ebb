"""The memory that the collector shares with the programs: the ring, the counters and the live logs."""

from __future__ import annotations

import _thread
import mmap
import struct
from array import array
from collections.abc import Iterator

from pktrace import abi
from pktrace.collect.load.templates import Templates
from pktrace.kernel.fields import Field
from pktrace.kernel.machines import HERE
from pktrace.stream.records import RING_HEADER

BATCH_BYTES = 1 << 18
_BUSY = 1 << 31
# In an event's first word: a kind beyond those of plain packets, or one of these flags of a packet.
_HEAD = abi.PACKET_EVENT.read(bytes(abi.PACKET_EVENT.size))._replace(
    kind=-abi.EVENT_RULE & 0xFF, flags=abi.PACKET_ASKS | abi.PACKET_PART
)
_NOTABLE = int.from_bytes(abi.PACKET_EVENT.pack(_HEAD)[:4], "little")
_STRETCH = 128  # slots
_UNUSED_STRETCH = bytes(8 * _STRETCH)
_COPY_ATTEMPTS = 1000
_IDS = abi.SHARED["ids"].offset
_COUNTER = struct.Struct("q")
_COUNTERS = {name: abi.SHARED["counters"].offset + each.offset for name, each in abi.COUNTERS.items()}


_fence = _thread.allocate_lock()


def fence() -> None:
    """Keeps loads and stores from passing it: giving a lock back and taking it again is a full barrier."""
    for _ in range(2):
        with _fence:
            pass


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

    def batches(self, end: int) -> Iterator[tuple[bytes, list[tuple[int, int]]]]:
        """Whole records up to `end`, each batch with the places of the events that the collector acts on."""
        while (start := self._consumed[0]) < end:
            fence()
            size, notable = self._finished(start, min(end - start, BATCH_BYTES))
            if HERE.is_weakly_ordered:  # the flags may have been read before their record was finished
                fence()
                size, notable = self._finished(start, size)
            at = mmap.PAGESIZE + start % self._size
            data = self._memory[at : at + size]
            if len(data) < size:
                data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + size - len(data)]
            fence()
            self._consumed[0] = start + size
            if size:  # if not, another CPU is in the middle of writing one
                yield data, notable

    def _finished(self, start: int, limit: int) -> tuple[int, list[tuple[int, int]]]:
        size, notable, mask = 0, [], self._size - 1
        with memoryview(self._memory)[mmap.PAGESIZE :] as data, data.cast("I") as words:
            while size < limit and (length := words[(start + size & mask) >> 2]) < _BUSY:
                if words[(start + size + 8 & mask) >> 2] & _NOTABLE:
                    notable.append((size + 8, length))
                size += length + 15 & ~7
        return size, notable

    def close(self) -> None:
        self._consumed.release()
        self._produced.release()
        self._consumer.close()
        self._memory.close()


class Shared:
    """struct shared and the logs of bpf/state.h."""

    def __init__(self, templates: Templates, slots: int) -> None:
        self._slots = slots
        self._memory = mmap.mmap(templates.object.map_fd(".bss"), abi.SHARED_SIZE)
        self._logs = mmap.mmap(templates.object.map_fd("logs"), slots * abi.LOG_SIZE, prot=mmap.PROT_READ)
        self._no_ids = bytes(8 * slots)

    def _write(self, name: str, at: int, data: bytes) -> None:
        start, size = abi.SHARED[name]
        assert at + len(data) <= size, f"shared.{name} is too small"
        self._memory[start + at : start + at + len(data)] = data

    def set(self, name: str, value: int) -> None:
        self._write(name, 0, value.to_bytes(abi.SHARED[name].size, "little"))

    def set_item(self, name: str, index: int, data: bytes) -> None:
        self._write(name, index * len(data), data)

    def set_offset(self, name: str, value: int) -> None:
        self._write("offsets", abi.OFFSETS[name].offset, struct.pack("I", value))

    def set_path(self, index: int, field: Field, *, root: int = 0, is_root: bool = False) -> None:
        path = abi.Path(
            root=root,
            flags=abi.PATH_OF_ARGUMENT * is_root | abi.PATH_STRING * (field.kind == "string"),
            size=min(field.size, abi.MAX_EVIDENCE_SIZE),
            pointer_count=len(field.pointers),
            pointers=array("H", field.pointers).tobytes(),
            offset=field.offset,
        )
        self._write("paths", index * abi.PATH.size, abi.PATH.pack(path))

    def set_evidence(self, number: int, evidence: abi.Evidence) -> None:
        self._write("evidence", number * abi.EVIDENCE.size, abi.EVIDENCE.pack(evidence))

    def counter(self, name: str) -> int:
        value: int = _COUNTER.unpack_from(self._memory, _COUNTERS[name])[0]
        return value

    def forget_all(self) -> None:
        """No skb is recognised after this, so the logs stay as they are."""
        self._write("hints", 0, bytes(abi.SHARED["hints"].size))

    def any_live(self) -> bool:
        with memoryview(self._memory)[_IDS : _IDS + 8 * self._slots] as ids:
            return not self._no_ids.startswith(ids)  # which compares in place

    def live(self) -> dict[int, int]:
        """The slot of each packet that is followed, by its id."""
        if not self.any_live():
            return {}
        ids, slots = self._memory[_IDS : _IDS + 8 * self._slots], dict[int, int]()
        words = memoryview(ids).cast("Q")
        for first in range(0, self._slots, _STRETCH):  # mostly few are in use
            if not ids.startswith(_UNUSED_STRETCH, 8 * first):
                slots.update(zip(words[first : first + _STRETCH], range(first, first + _STRETCH)))
        slots.pop(0, None)
        return slots

    def copy_log(self, packet_id: int, slot: int) -> bytes:
        """A live log as the record that it would be sent as; empty if the packet has ended meanwhile."""
        start, (event, body, packing) = (
            slot * abi.LOG_SIZE,
            (abi.LOG[n].offset for n in ("event", "body", "packing")),
        )
        for _ in range(_COPY_ATTEMPTS):
            log = self._logs[start : start + abi.LOG_SIZE]
            fence()
            # Where stores may be seen out of order, a count that stays the same does not vouch for the body.
            after = self._logs[start : start + (abi.LOG_SIZE if HERE.is_weakly_ordered else body)]
            if struct.unpack_from("Q", self._memory, _IDS + 8 * slot)[0] != packet_id:
                break
            if after[packing] or log[packing] or log[event : len(after)] != after[event:]:
                continue
            head = abi.PACKET_EVENT.read(log, event)
            data = log[event : body + abi.HOP.size * head.hops]
            data += (
                log[body + abi.NOTES_AT :][: head.notes_size]
                + log[body + abi.HEADERS_AT :][: head.headers_size]
            )
            return RING_HEADER.pack(len(data), 0) + data
        return b""

    def close(self) -> None:
        self._memory.close()
        self._logs.close()

"""The names that a stream's NAMES records give. Those that keep coming are bounded."""

from __future__ import annotations

from typing import TypeVar

from pktrace.kernel.namespaces import is_host
from pktrace.model import HOST, HostNamespace, Process
from pktrace.packets.cluster import Cluster
from pktrace.packets.places import Places
from pktrace.stream.records import EvidenceLayout, Names, Survey, Traced, Uprobed

K = TypeVar("K")
V = TypeVar("V")
_MAX_SURVEYS, _SURVEY_BYTES = 128, 16 << 20


class Recent(dict[K, V]):
    """Forgets its older half when it is full."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self._limit:
            for old in list(self)[: self._limit // 2]:
                del self[old]
        self[key] = value
        return value


class Tables:
    def __init__(self) -> None:
        self.functions: dict[int, Traced] = {}
        self.names: set[str] = set()  # of those functions
        self.reasons: dict[int, str] = {}
        self.enums: dict[str, dict[int, str]] = {}
        self.symbols: dict[int, str] = {}
        self.namespaces: Recent[int, str] = Recent(1 << 16)  # by cookie
        self.host_netns: str | None = None
        self.is_host_name_taken = False  # by a namespace or a container that the user has called so
        self.owners: Recent[int, Process] = Recent(1 << 14)  # by socket inode
        self.rules: Recent[str, str] = Recent(1 << 14)
        self.unread_rules: Recent[str, str] = Recent(1 << 14)
        self.evidence: dict[int, EvidenceLayout] = {}
        self.with_evidence: dict[str, str | None] = {}  # each function's name for its result
        self.untraced: dict[str, str] = {}
        self.why_absent: str | None = None
        self.ways_in: Recent[str, list[str]] = Recent(1 << 16)
        self.answers: Recent[str, object] = Recent(1 << 14)
        self.answers_added = 0
        self.surveys: list[Survey] = []  # oldest first
        self.cluster = Cluster()
        self.places = Places()
        self.uprobes: dict[int, Uprobed] = {}
        self.version = 0  # changes with anything but the sockets' owners and the answers

    def add(self, names: Names) -> None:
        self.version += any(names._replace(sockets=None, answers=None, survey=None))
        self.functions.update(names.functions or {})
        self.names.update(traced.name for traced in (names.functions or {}).values())
        self.reasons.update(names.reasons or {})
        self.uprobes.update(names.uprobes or {})
        self.enums.update(names.enums or {})
        self.symbols.update(names.symbols or {})
        self.evidence.update(names.evidence or {})
        for function, _, result in (names.evidence or {}).values():
            self.with_evidence[function] = result or self.with_evidence.get(function)
        self.untraced.update(names.untraced or {})
        for cookie, name in (names.namespaces or {}).items():
            self.namespaces.keep(cookie, name)
            self.is_host_name_taken |= name == HOST
        for inode, owner in (names.sockets or {}).items():
            self.owners.keep(inode, Process(*owner))
        for key, text in (names.rules or {}).items():
            self.rules.keep(key, text)
            self.unread_rules.pop(key, None)
        for key, why in (names.unread_rules or {}).items():
            self.unread_rules.keep(key, why)
        for name, words in (names.ways_in or {}).items():
            self.ways_in.keep(name, words)
        for key, answer in (names.answers or {}).items():
            self.answers.keep(key, answer)
            self.answers_added += 1
        if names.survey:
            self.surveys.append(names.survey)
            while len(self.surveys) > _MAX_SURVEYS or sum(s.size for s in self.surveys[:-1]) > _SURVEY_BYTES:
                del self.surveys[0]
        self.cluster.add(names)
        self.places.add(names)

    def forget_namespace(self, cookie: int) -> None:
        name = self.namespaces.pop(cookie, None)
        if name and name not in self.namespaces.values():
            self.ways_in.pop(name, None)
            self.places.names.discard(("netns", name))
        for key in self.answers_in(cookie):
            del self.answers[key]

    def answers_in(self, cookie: int) -> dict[str, object]:
        return {key: each for key, each in self.answers.items() if key.startswith(f"[{cookie},")}

    def namespace(self, inode: int, cookie: int) -> str | None:
        name = self.namespaces.get(cookie) or (str(inode) if inode else None)
        self.places.note("netns", str(inode) if inode else None)
        if name and is_host(inode, cookie):
            self.host_netns = name
            return name if self.is_host_name_taken else HostNamespace(name)
        return name

    def function(self, number: int) -> Traced:
        return self.functions.get(number) or Traced(f"function-{number}")

    def function_at(self, address: int) -> str | None:
        """`ip_rcv_core.isra.0+0x1f/0x90 [module]` is in ip_rcv_core."""
        if self.is_not_after_a_call(address):
            return f"{address:#x}"
        symbol = self.symbols.get(address)
        return symbol.partition("+")[0].partition(".")[0] if symbol else None

    def is_not_after_a_call(self, address: int) -> bool:
        """The kernel names a return address by the byte before it. So the hook of a return probe, which is
        returned to at its start, appears as the very end of whatever precedes it: `other+0x10/0x10`."""
        offset, _, size = self.symbols.get(address, "").partition("+")[2].partition(" ")[0].partition("/")
        return bool(size) and offset == size

"""Turns the records of format 1 into today's as they are read, so that nothing further on knows of it."""

from __future__ import annotations

import ipaddress
import re

from pktrace import abi, typed
from pktrace.errors import PktraceError
from pktrace.packets.logs import Log, each_note
from pktrace.stream.records import EvidenceLayout, Kind, Names, Record, Start, Value, events_in
from pktrace.subsystems.netfilter.xtables import RUNS_IPV4_TABLE, RUNS_IPV6_TABLE

WHY_ABSENT = "a recording of format 1 does not hold what is needed of it, so record again"

_IPV4_TABLE, _IPV6_TABLE, _NFPROTO_IPV6 = 1, 2, 10
# The evidence takes the bytes of the old note, so no size changes. No table of the kernel has a longer name.
_TABLE_NAME_SIZE = abi.XTABLES_NOTE.size - abi.EVIDENCE_NOTE.size - 2
_TABLE_VALUES = [
    Value(name, size, shift=0, bits=0, signed=False, kind=kind, big_endian=False, names={})
    for name, size, kind in (("family", 1, "int"), ("hook", 1, "int"), ("table", _TABLE_NAME_SIZE, "string"))
]
_EVIDENCE = {
    _IPV4_TABLE: EvidenceLayout(RUNS_IPV4_TABLE, _TABLE_VALUES),
    _IPV6_TABLE: EvidenceLayout(RUNS_IPV6_TABLE, _TABLE_VALUES),
}

_OPTION = re.compile(r"(?:^|, )(ifname|netns|mark|container|pod) (\S+)$")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(-\d+)?|[0-9a-f]{2}(:[0-9a-f]{2}){5}|\d+:[124]")
_PCAP_WORDS = re.compile(
    "and|or|not|src|dst|host|net|mask|port|portrange|proto|ether|vlan|arp|ip6?|icmp6?|tcp|udp|sctp|esp"
    "|len|less|greater|broadcast|multicast|inbound|outbound|tcpflags|tcp-(fin|syn|rst|push|ack|urg)"
)


class Converter:
    """For the records of one host. Raises Malformed for a damaged one."""

    def __init__(self, *, is_of_a_probe: bool = False) -> None:
        self._is_of_a_probe = is_of_a_probe  # its text is a packet, not a filter
        self._is_format_1 = False

    def convert(self, record: Record) -> list[Record]:
        if record.kind == Kind.START:
            return [self._start(record)]
        if not self._is_format_1:
            return [record]
        if record.kind == Kind.NAMES:
            return [Record.of(Kind.NAMES, _with_ways_in(typed.loads(Names, record.payload)))]
        return _events(record) if record.kind in (Kind.EVENTS, Kind.WAITING) else [record]

    def _start(self, record: Record) -> Record:
        recorded = start = typed.loads(Start, record.payload)
        self._is_format_1 = not start.has_evidence
        if self._is_format_1:
            names = _with_ways_in(start.names)._replace(evidence=_EVIDENCE)
            start = start._replace(names=names, has_evidence=True, why_absent=WHY_ABSENT)
        # The first recordings of format 2 lack the tree too.
        if start.filter and start.filter_tree is None and not self._is_of_a_probe:
            start = start._replace(filter_tree=_tree(start.filter))
        return record if start is recorded else Record.of(Kind.START, start)


def _with_ways_in(names: Names) -> Names:
    """How to enter a namespace was not recorded, so a command is for whichever one it is run in."""
    return names._replace(ways_in={name: [] for name in ("", *(names.namespaces or {}).values())})


def _events(record: Record) -> list[Record]:
    """A namespace without a name is known only from the packets, so its way in goes before them."""
    data, inodes = bytearray(record.payload), set()
    for at, size in events_in(record.payload):
        if data[at] != abi.EVENT_PACKET:
            continue
        log = Log(record.payload, at, size)
        notes_at = at + size - len(log.headers) - len(log.notes)
        for kind, _, offset in each_note(log.notes, 0):
            if kind == abi.NOTE_PLACE:
                inodes.add(abi.PLACE_NOTE.read(log.notes, offset).netns)
            elif kind == abi.NOTE_XTABLES:
                evidence = _table_evidence(log.notes, offset)
                data[notes_at + offset : notes_at + offset + len(evidence)] = evidence
    ways_in = Names(ways_in={str(inode): [] for inode in inodes})
    return [Record.of(Kind.NAMES, ways_in), Record(record.kind, bytes(data))]


def _table_evidence(notes: bytes, at: int) -> bytes:
    head, note = abi.NOTE.read(notes, at), abi.XTABLES_NOTE.read(notes, at)
    number = _IPV6_TABLE if note.family == _NFPROTO_IPV6 else _IPV4_TABLE
    return (
        abi.NOTE.pack(head._replace(kind=abi.NOTE_EVIDENCE))
        + abi.EVIDENCE_NOTE.pack(abi.EvidenceNote(number, readable=0b111))[abi.NOTE.size :]
        + bytes((note.family, note.hook))
        + note.table[:_TABLE_NAME_SIZE]
    )


def _tree(text: str) -> object:
    """None unless the text means here what it meant there. A name may not, and must not be looked up."""
    from pktrace.filter.parse import parse

    options = {}
    while option := _OPTION.search(text):
        options[option[1]], text = option[2], text[: option.start()]
    if not all(map(_is_no_name, re.findall(r"[^\s()\[\]&|!=<>]+", text.lower()))):
        return None
    try:
        return typed.plain(parse(text, **options), tagged=True)
    except PktraceError:  # as without libpcap
        return None


def _is_no_name(word: str) -> bool:
    try:
        return bool(_PCAP_WORDS.fullmatch(word) or _NUMBER.fullmatch(word) or ipaddress.ip_interface(word))
    except ValueError:
        return False

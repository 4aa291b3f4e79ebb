"""Puts a rule of a notification into nft's words. No tool can list a rule that has been deleted.

What is not known here becomes three dots, of which the evaluator says that it cannot tell.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, NamedTuple

from pktrace.kernel.netlink import Attributes, attribute_list, attributes, big, string
from pktrace.words import endpoint

UNKNOWN = "..."
UNKNOWN_SET = "{ ... }"
Ranges = Sequence[tuple[int, int]]

_MAX_SHOWN = 16  # of a set's elements
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 47: "gre", 50: "esp", 58: "ipv6-icmp", 132: "sctp"}
_VERDICTS = {0: "drop", 1: "accept", -1: "continue", -3: "jump", -4: "goto", -5: "return"}
_RELATIONS = ("", "!= ", "< ", "<= ", "> ", ">= ")
_STATES = {1: "invalid", 2: "established", 4: "related", 8: "new", 64: "untracked"}
_VERSIONS = {2: "ip", 10: "ip6"}
_TARGETS = {"REJECT": "reject", "MASQUERADE": "masquerade", "LOG": "log", "NFLOG": "log"}
_NETWORK, _TRANSPORT = 1, 2
_XT_STATE, _XT_STATE_ALIAS, _XT_STATE_AT = 1, 1 << 13, 146


def address_text(value: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(value) == 4 else socket.AF_INET6, value)


def _decimal(value: bytes) -> str:
    return str(big(value))


def _protocol(value: bytes) -> str:
    return _PROTOCOLS.get(value[0], str(value[0]))


def _device(value: bytes) -> str:
    return f'"{string(value)}{"" if value.endswith(bytes(1)) else "*"}"'


def _mark(value: bytes) -> str:
    return f"{int.from_bytes(value, 'little'):#010x}"


def _states(value: bytes) -> str:
    bits = int.from_bytes(value, "little")
    if bits & ~sum(_STATES) or not bits:
        raise ValueError(bits)
    return ",".join(name for bit, name in _STATES.items() if bits & bit)


class _Field(NamedTuple):
    name: str
    size: int
    word: Callable[[bytes], str]
    implies: str = ""  # the condition that nft leaves out before it
    mask: bytes = b""


_META = {
    3: _Field("meta mark", 4, _mark),
    6: _Field("iifname", 16, _device),
    7: _Field("oifname", 16, _device),
    15: _Field("meta nfproto", 1, lambda value: {2: "ipv4", 10: "ipv6"}[value[0]]),
    16: _Field("meta l4proto", 1, _protocol),
}
_CONNECTION = {0: _Field("ct state", 4, _states), 3: _Field("ct mark", 4, _mark)}
_HEADERS = {
    ("ip", 9): ("protocol", 1, _protocol),
    ("ip", 12): ("saddr", 4, address_text),
    ("ip", 16): ("daddr", 4, address_text),
    ("ip6", 6): ("nexthdr", 1, _protocol),
    ("ip6", 8): ("saddr", 16, address_text),
    ("ip6", 24): ("daddr", 16, address_text),
    ("icmp", 0): ("type", 1, _decimal),
    ("icmpv6", 0): ("type", 1, _decimal),
    **{
        (header, at): (name, 2, _decimal)
        for header in ("tcp", "udp", "sctp", "th")
        for at, name in ((0, "sport"), (2, "dport"))
    },
}


def range_text(first: int, last: int, size: int, word: Callable[[bytes], str] | None = None) -> str:
    word = word or (_decimal if size == 2 else address_text)
    low, high, count = word(first.to_bytes(size, "big")), word(last.to_bytes(size, "big")), last - first + 1
    if word is address_text and count > 1 and not count & (count - 1) and not first % count:
        return f"{low}/{8 * size + 1 - count.bit_length()}"
    return low if first == last else f"{low}-{high}"


def rule_text(family: str, expressions: bytes, anonymous_sets: Mapping[str, Ranges]) -> str:
    rule = _Rule(family, anonymous_sets)
    for _, element in attribute_list(expressions):
        parts = attributes(element)
        rule.add(string(parts.get(1, b"")), attributes(parts.get(2, b"")))
    return " ".join(rule.words)


def _value(data: bytes) -> bytes:
    return attributes(data)[1]


class _Rule:
    """Each expression's attributes go by their numbers in linux/netfilter/nf_tables.h."""

    def __init__(self, family: str, sets: Mapping[str, Ranges]) -> None:
        self.words: list[str] = []
        self._sets, self._network, self._transport = sets, family, "th"
        self._loaded: list[_Field] = []  # for the next test; empty if what was loaded is not known
        self._loads = 0  # since the last test: several are a concatenation
        self._constants: dict[int, bytes] = {}  # by register

    def add(self, name: str, data: Attributes) -> None:
        is_load = name in ("payload", "meta", "ct", "fib", "exthdr", "rt", "socket", "xfrm") and 1 in data
        try:
            if is_load:
                self._loaded, self._loads = [], self._loads + 1
                self._loaded = list(self._load(name, data)) if self._loads == 1 else []
            elif name in ("bitwise", "byteorder", "hash", "numgen"):
                loaded, self._loaded = self._loaded, []
                [field] = loaded
                if name == "bitwise" and not any(_value(data[5])) and not field.mask:
                    self._loaded = [field._replace(mask=_value(data[4]))]
            else:
                loaded, self._loaded, self._loads = self._loaded, [], 0
                self._say(list(self._statement(name, data, loaded)), loaded)
        except (ValueError, LookupError, struct.error):
            if not is_load and name not in ("bitwise", "byteorder", "hash", "numgen"):
                self.words.append(UNKNOWN if name in ("cmp", "range", "lookup") else f"{name} {UNKNOWN}")

    def _say(self, words: list[str], loaded: Sequence[_Field]) -> None:
        if loaded and loaded[0].implies in self.words:
            self.words.remove(loaded[0].implies)
        self.words += words

    def _load(self, name: str, data: Attributes) -> Iterator[_Field]:
        if name != "payload":
            yield {"meta": _META, "ct": _CONNECTION}[name][big(data[2])]
            return
        header = {_NETWORK: self._network, _TRANSPORT: self._transport}[big(data[2])]
        at, end = big(data[3]), big(data[3]) + big(data[4])
        while at < end:  # nft merges the loads of neighbouring fields, and shortens that of a prefix
            field = self._field(header, at)
            if at + field.size > end and field.word is not address_text:
                raise ValueError(field)
            yield field if at + field.size <= end else field._replace(mask=b"\xff" * (end - at))
            at += field.size

    @staticmethod
    def _field(header: str, at: int) -> _Field:
        name, size, word = _HEADERS[header, at]
        implied = {"ip": "nfproto ipv4", "ip6": "nfproto ipv6", "icmpv6": "l4proto ipv6-icmp"}
        return _Field(f"{header} {name}", size, word, f"meta {implied.get(header, f'l4proto {header}')}")

    def _statement(self, name: str, data: Attributes, loaded: Sequence[_Field]) -> Iterator[str]:
        if name == "cmp" and len(loaded) > 1 and not big(data[2]):
            value = _value(data[3])
            for field in loaded:
                yield self._comparison(field, "", value[: field.size])
                value = value[field.size :]
        elif name == "cmp":
            [field], relation, value = loaded, _RELATIONS[big(data[2])], _value(data[3])
            lower_bound = f"{field.name} >= "
            if relation == "<= " and not field.mask and "".join(self.words[-1:]).startswith(lower_bound):
                yield f"{field.name} {self.words.pop().removeprefix(lower_bound)}-{field.word(value)}"
            else:
                yield self._comparison(field, relation, value)
            self._loaded = [field] if relation == ">= " else []  # a range is two tests of one load
        elif name == "range":
            [field] = (each for each in loaded if not each.mask)
            low, high = (field.word(_value(data[each])) for each in (3, 4))
            yield f"{field.name} {_RELATIONS[big(data[2])]}{low}-{high}"
        elif name == "lookup":
            yield self._lookup(data, loaded)
        elif name == "immediate" and big(data[1]):
            self._constants[big(data[1])] = _value(data[2])
        elif name == "immediate":
            verdict = attributes(attributes(data[2])[2])
            code = int.from_bytes(verdict[1], "big", signed=True)
            yield f"{_VERDICTS[code]} {string(verdict.get(2, b''))}".strip()
        elif name == "match":
            yield from self._match(string(data[1]), big(data[2]), data[3])
        elif name == "target":
            yield self._target(string(data[1]), big(data[2]), data[3])
        elif name == "nat":
            yield self._translation(data)
        elif name == "redir":
            yield f"redirect to :{big(self._constants[big(data[1])])}" if 1 in data else "redirect"
        elif name == "meta" and big(data[2]) == 3:
            yield f"meta mark set {_mark(self._constants.pop(big(data[3])))}"
        else:
            yield {"masq": "masquerade"}.get(name) or {n: n for n in ("counter", "log", "reject", "notrack")}[
                name
            ]

    def _comparison(self, field: _Field, relation: str, value: bytes) -> str:
        if field.mask and field.word is _states and relation == "!= " and not any(value):
            return f"{field.name} {_states(field.mask)}"
        if field.mask and field.word is address_text and relation in _RELATIONS[:2]:
            first, rest = big(value.ljust(field.size, b"\0")), ~big(field.mask.ljust(field.size, b"\0"))
            rest &= (1 << 8 * field.size) - 1
            if not rest & (rest + 1):
                return f"{field.name} {relation}{range_text(first, first + rest, field.size)}"
        if field.mask and field.word is _mark:
            return f"{field.name} & {_mark(field.mask)} {relation or '== '}{_mark(value)}"
        if field.mask or field.word is _states:
            raise ValueError(field)
        word = field.word(value)
        if not relation and field.word is _protocol:
            self._transport = {"ipv6-icmp": "icmpv6"}.get(word, word)
        elif not relation and field.name == "meta nfproto":
            self._network = _VERSIONS[value[0]]
        return f"{field.name} {relation}{word}"

    def _lookup(self, data: Attributes, loaded: Sequence[_Field]) -> str:
        name, relation = string(data[1]), _RELATIONS[big(data.get(5, b"")) & 1]
        if 3 in data:
            return f"{UNKNOWN} {'map' if big(data[3]) else 'vmap'} {UNKNOWN}"
        [field] = (each for each in loaded if not each.mask)
        if not name.startswith("__set"):
            return f"{field.name} {relation}@{name}"
        ranges = self._sets.get(name, ())
        if not 0 < len(ranges) <= _MAX_SHOWN:
            return f"{field.name} {relation}{UNKNOWN_SET}"
        if field.word not in (address_text, _decimal, _protocol) and any(a != b for a, b in ranges):
            raise ValueError(field)  # the bounds of an interval are in another byte order
        shown = ", ".join(range_text(*each, field.size, field.word) for each in ranges)
        return f"{field.name} {relation}{{ {shown} }}"

    def _translation(self, data: Attributes) -> str:
        address, last_address, port, last_port = (
            self._constants[big(data[each])] if each in data else b"" for each in (3, 4, 5, 6)
        )
        if last_address not in (b"", address) or last_port not in (b"", port):
            raise ValueError(data)
        target = endpoint(address_text(address), big(port) or None)
        return f"{'dnat' if big(data[1]) else 'snat'} to {target}"

    def _match(self, name: str, revision: int, info: bytes) -> Iterator[str]:
        """The structs are those of linux/netfilter/xt_*.h."""
        if name in ("tcp", "udp") and not (name == "tcp" and any(info[8:11])):
            ports, inverted = struct.unpack_from("=4H", info), info[11 if name == "tcp" else 8]
            for at, end in enumerate(("sport", "dport")):
                first, last = ports[2 * at : 2 * at + 2]
                if (first, last) != (0, 0xFFFF) or inverted >> at & 1:
                    self._say([], [self._field(name, 0)])
                    yield f"{name} {end} {_RELATIONS[inverted >> at & 1]}{range_text(first, last, 2)}"
        elif (name, revision) == ("multiport", 1) and info[0] < 2:
            field, listed = self._field(self._transport, 2 * info[0]), struct.unpack_from("=15H", info, 2)
            words = (f"{port}{'-' if info[32 + at] else ', '}" for at, port in enumerate(listed[: info[1]]))
            self._say([], [field])
            yield f"{field.name} {_RELATIONS[bool(info[47])]}{{ {''.join(words)[:-2]} }}"
        elif (name, revision) == ("conntrack", 3):
            tested, inverted, states = struct.unpack_from("=3H", info, _XT_STATE_AT)
            is_plain = tested & ~_XT_STATE_ALIAS == _XT_STATE and not inverted and 0 < states < 16
            yield f"ct state {_states(bytes([states]))}" if is_plain else 'xt match "conntrack"'
        elif name != "comment":
            yield f'xt match "{name}"'

    @staticmethod
    def _target(name: str, revision: int, info: bytes) -> str:
        if name in ("DNAT", "SNAT") and revision and info[4:20] == info[20:36] and info[36:38] == info[38:40]:
            address = info[4:20] if any(info[8:20]) else info[4:8]
            if any(address):
                return f"{name.lower()} to {endpoint(address_text(address), big(info[36:38]) or None)}"
        return _TARGETS.get(name, f'xt target "{name}"')

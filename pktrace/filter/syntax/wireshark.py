"""Recognises a Wireshark display filter, and words it as a filter of pktrace's.

It is asked only about a text that both of our languages have refused, so it changes no filter's meaning.
A translation is exact if it picks what Wireshark 4 picks by a packet's own headers: not by those that it
carries in a tunnel or quotes in an ICMP error, and with each fragment taken by itself.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from pktrace.filter.ranges import Ranges, normalize
from pktrace.filter.syntax.source import STRING, excerpt
from pktrace.filter.syntax.wireshark_fields import (
    BY_PORT,
    DIFFERENCES,
    FIELDS,
    NETWORKS,
    PROTOCOLS,
    TRANSPORTS,
    Field,
    Spelling,
)

_TOKEN = re.compile(rf"{STRING}|\[[^][]*\]|[=!]==|[=!<>~]=|&&|\|\||\^\^|\.\.|(?:[\w:/-]|\.(?!\.))+|\S")
_SYNONYMS = {"&&": "and", "||": "or", "!": "not", "^^": "xor", "~=": "!==", "bitwise_and": "&"}
_SYNONYMS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "~": "matches"}
_SYNONYMS |= {"any_eq": "==", "all_ne": "!=", "all_eq": "===", "any_ne": "!=="}
_EQUALITIES = ("==", "!=", "===", "!==")
_OPERATORS = (*_EQUALITIES, "<", "<=", ">", ">=", "contains", "matches")
_PCAP_PROTOCOLS = {"eth": "ether", "ipv6": "ip6"}
_ADDRESS_KINDS = {"ipv4": "an IPv4", "ipv6": "an IPv6", "mac": "an Ethernet"}
_MAX_TOKENS = 2000
_Stacks = frozenset[tuple[str, ...]]  # each is the protocols that one packet can have together
_ANY_STACK: _Stacks = frozenset([*product(NETWORKS, TRANSPORTS), ("arp",)])
_RARP = "Ether.type == 0x8035 or Dot1Q.type == 0x8035"
_IS_A_TYPE = "Ether.type not in [(1, 1535)]"  # and not the length of an 802.3 frame
_LOOKS_INSIDE = "Wireshark also tests the packet inside a tunnel or an ICMP error, and a filter does not."


class _NotWireshark(Exception):
    pass


class _NoEquivalent(Exception):
    pass


class _BadValue(Exception):
    pass


class _Term(NamedTuple):
    spelling: Spelling
    joints: tuple[str, str] = ("", "")  # the outermost `and` or `or` in each of the two languages
    stacks: _Stacks = _ANY_STACK  # those for which it may hold


class Translation(NamedTuple):
    filter: str | None
    lacking: list[str]  # the conditions that have no equivalent
    by_port: list[str]  # the protocols for which their usual ports stand
    differences: list[str]  # sentences on why `filter` is only near
    bad_value: str = ""  # a sentence on one that its field cannot have
    exact: str | None = None  # scapy-style, since pcap syntax stops at IPv6 extension headers


def translate(text: str) -> Translation | None:
    """None if it is not a display filter."""
    parser = _Parser(text)
    try:
        pcap, scapy = parser.whole().spelling
    except (_NotWireshark, RecursionError):
        return None
    except _BadValue as error:
        return Translation(None, [], [], [], bad_value=str(error))
    if not parser.is_wireshark:
        return None
    near = None if parser.lacking else pcap or scapy
    is_exact = near and not (parser.by_port or parser.differences or parser.is_misspelt)
    return Translation(
        near, parser.lacking, parser.by_port, parser.differences, exact=scapy if is_exact else None
    )


def refusal(text: str, found: Translation) -> str:
    start = f"bad filter {excerpt(' '.join(text.split()))}: it is a Wireshark display filter."
    if found.bad_value:
        return f"{start} {found.bad_value}"
    if found.filter is None:
        lacking, advice = ", ".join(map(excerpt, found.lacking[:3])), "Leave that out"
        if found.by_port:
            advice = f"Filter on the usual port instead ('{_usual_ports(found.by_port[0]).spelling.pcap}')"
        return (
            f"{start} pktrace knows no equivalent of {lacking}. {advice}, and apply the display filter in "
            "Wireshark to what --pcapng FILE writes (with --snaplen for payloads)."
        )
    lead = "The equivalent here is:"
    if found.by_port:
        names = " or ".join(dict.fromkeys(found.by_port))
        lead = f"There is no exact equivalent, as a filter does not recognise {names}. By the usual ports:"
    elif found.differences:
        lead = f"There is no exact equivalent: {found.differences[0]} The nearest is:"
    return f"{start} {lead}\n    '{found.filter}'"


def _usual_ports(protocol: str) -> _Term:
    return _Parser(BY_PORT[protocol]).whole()


def _joined(joint: str, terms: Sequence[_Term]) -> _Term:
    """Always in parentheses where `and` meets `or`: pcap syntax gives both the same precedence."""
    if len(terms) == 1:
        return terms[0]
    pcap, scapy = ([_operand(term, language, joint) for term in terms] for language in (0, 1))
    between = f" {joint} "
    spelling = Spelling(between.join(pcap) if all(pcap) else None, between.join(scapy))
    combine = frozenset.intersection if joint == "and" else frozenset.union
    return _Term(spelling, (joint, joint), combine(*(term.stacks for term in terms)))


def _scapy(text: str) -> _Term:
    return _Term(Spelling(None, text))


def _present(protocol: str) -> _Term:
    """A layer's bare name would take in later fragments, in which Wireshark sees no such header."""
    pcap, layer = PROTOCOLS[protocol]
    if protocol == "arp":
        return _Term(Spelling(pcap, f"{layer} or {_RARP}"), ("", "or"))
    return _Term(Spelling(pcap, f"{layer} in pkt" if protocol in TRANSPORTS else layer))


def _operand(term: _Term, language: int, joint: str) -> str:
    text = term.spelling[language] or ""
    return f"({text})" if text and term.joints[language] not in ("", joint) else text


def _negated(term: _Term) -> _Term:
    pcap, scapy = (_operand(term, language, "not") for language in (0, 1))
    return _Term(Spelling(f"not {pcap}" if pcap else None, f"not {scapy}"))


class _Parser:
    def __init__(self, text: str) -> None:
        self._words = [_SYNONYMS.get(word, word) for word in _TOKEN.findall(text)]
        self._at = 0
        self.is_wireshark = False  # something in it belongs to neither of our languages
        self.lacking: list[str] = []
        self.by_port: list[str] = []
        self.differences: list[str] = []
        self.is_misspelt = False  # Wireshark would refuse it, so it may be meant as something else
        self._protocols: set[str] = set()

    def whole(self) -> _Term:
        if len(self._words) > _MAX_TOKENS:
            raise _NotWireshark
        term = self._either()
        if self._at < len(self._words):
            raise _NotWireshark
        if "gre" in self._protocols and len(self._protocols) > 1:
            self.differences.append(_LOOKS_INSIDE)
        return term

    def _take(self, *words: str) -> str:
        """The next word if it is one of these, else nothing."""
        return self._next() if self._at < len(self._words) and self._words[self._at] in words else ""

    def _next(self) -> str:
        if self._at == len(self._words):
            raise _NotWireshark
        self._at += 1
        return self._words[self._at - 1]

    def _either(self) -> _Term:
        terms = [self._both()]
        while joint := self._take("or", "xor"):
            self.lacking += ["xor"] if joint == "xor" else []
            terms.append(self._both())
        return _joined("or", terms)

    def _both(self) -> _Term:
        terms = [self._single()]
        while self._take("and"):
            terms.append(self._single())
        term = _joined("and", terms)
        if not term.stacks:  # as in `icmp and udp.port == 53`
            self.differences.append(_LOOKS_INSIDE)
        return term

    def _single(self) -> _Term:
        if self._take("not"):
            return _negated(self._single())
        if not self._take("("):
            return self._condition()
        term = self._either()
        if not self._take(")"):
            raise _NotWireshark
        return term

    def _condition(self) -> _Term:
        start, name = self._at, self._name()
        is_sliced = "".join(self._words[self._at : self._at + 1]).startswith("[") and bool(self._next())
        mask = self._next() if self._take("&") else None
        is_negated = bool(self._take("not"))
        operator = self._take("in", *(() if is_negated else ("=", *_OPERATORS)))
        if operator == "=":
            operator, self.is_misspelt = "==", True
        if is_negated and not operator:
            raise _NotWireshark
        values = self._set() if operator == "in" else [(self._next(),) * 2] if operator else []
        protocol, dot, _ = name.partition(".")
        self.is_wireshark |= bool(dot or name in BY_PORT or operator in ("contains", "matches"))
        self.is_wireshark |= name in ("eth", "frame", "ipv6", "icmpv6", "gre")
        self.by_port += [protocol] if protocol in BY_PORT else []
        self.differences += [DIFFERENCES[each] for each in (name, protocol) if each in DIFFERENCES]
        self._protocols.add(protocol)
        try:
            if is_sliced or operator in ("contains", "matches"):
                raise _NoEquivalent
            term = self._meaning(name, mask, operator, values)
        except _NoEquivalent:
            self.lacking.append(" ".join(self._words[start : self._at]))
            return _Term(Spelling(None, ""))
        if is_negated:
            self.differences.append("Wireshark's versions differ on `not in` for a packet without the field.")
            return _negated(term)
        return term._replace(stacks=frozenset(each for each in _ANY_STACK if protocol in each) or _ANY_STACK)

    def _name(self) -> str:
        word = self._next()
        name = word.lower()
        protocol, _, field = name.partition(".")
        if protocol not in PROTOCOLS and protocol not in BY_PORT:
            raise _NotWireshark
        # TCP.port is a habit from Wireshark. TCP.dprt and tcp.dport are attempts at a scapy-style filter.
        if field and word != name and (name not in FIELDS or _scapy_has(protocol, field)):
            raise _NotWireshark
        if field and name not in FIELDS and _scapy_has(protocol, field):
            raise _NotWireshark
        self.is_misspelt |= word != name
        return name

    def _set(self) -> list[tuple[str, str]]:
        if not self._take("{"):
            raise _NotWireshark
        members: list[tuple[str, str]] = []
        while not (members and self._take("}")):
            low = self._next()
            members.append((low, self._next() if self._take("..") else low))
            self._take(",")
        return members

    def _meaning(self, name: str, mask: str | None, operator: str, values: list[tuple[str, str]]) -> _Term:
        if not operator and mask is None and name in BY_PORT:
            return _usual_ports(name)
        if not operator and mask is None and name in PROTOCOLS:
            return _present(name)
        if not (field := FIELDS.get(name)):
            raise _NoEquivalent
        if mask is not None:
            term = _masked(field, mask, operator, values)
        elif not operator:  # even a flag's name alone asks only whether it is there
            term = _present(field.protocol)
        else:
            term = (_numbers if field.bits else _addresses)(field, operator, values)
        if name == "eth.type":
            return _joined("and", [term, _scapy(_IS_A_TYPE)])
        if name == "tcp.flags" and operator and mask is None:  # Wireshark's include the reserved bits
            if operator in ("!=", "!==", ">", ">="):
                return _joined("or", [term, _scapy("TCP.reserved != 0")])
            return _joined("and", [term, _scapy("TCP.reserved == 0")])
        return term


def _scapy_has(protocol: str, field: str) -> bool:
    from pktrace.filter.syntax.scapy_fields import load_layer

    layer = load_layer(PROTOCOLS[protocol].scapy if protocol in PROTOCOLS else protocol.upper())
    return bool(layer and field in layer.fields and (protocol, field) != ("tcp", "options"))


def _number(text: str, field: Field) -> int:
    if field.kind == "flag" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text[0] in "\"'":  # as in tcp.flags == "S"
        raise _NotWireshark
    try:
        number = int(text, 8 if re.fullmatch("0[0-7]+", text) else 0)
    except ValueError:
        number = -1
    if not 0 <= number < 1 << field.bits:
        raise _BadValue(f"Write a number from 0 to {(1 << field.bits) - 1} in place of {excerpt(text)}.")
    return number


def _masked(field: Field, mask: str, operator: str, values: list[tuple[str, str]]) -> _Term:
    if field.kind != "number" or operator not in ("", "==", "!="):
        raise _NoEquivalent
    value = _number(values[0][0], field) if values else 0
    return _scapy(f"{field.scapy[0]} & {_number(mask, field):#x} {operator or '!='} {value:#x}")


def _numbers(field: Field, operator: str, values: list[tuple[str, str]]) -> _Term:
    spans = [(_number(low, field), _number(high, field)) for low, high in values]
    first, top = spans[0][0], (1 << field.bits) - 1
    if field.kind == "number" and operator != "in":
        return _scapy(f"{field.scapy[0]} {operator[:2]} {first}")
    orders = {"<": (0, first - 1), "<=": (0, first), ">": (first + 1, top), ">=": (first, top)}
    ranges = normalize(
        [span for span in ([orders[operator]] if operator in orders else spans) if span[0] <= span[1]]
    )
    if not ranges:
        raise _NoEquivalent
    if field.kind == "flag":
        return _flag(field, ranges, is_equal=operator not in ("!=", "!=="))
    pcap = [f"port {low}" if low == high else f"portrange {low}-{high}" for low, high in ranges]
    items = [str(low) if low == high else f"({low}, {high})" for low, high in ranges]
    scapy = f"== {items[0]}" if ranges == [(ranges[0][0],) * 2] else f"in [{', '.join(items)}]"
    return _compared(field, operator, pcap if field.kind == "port" else [], scapy)


def _flag(field: Field, ranges: Ranges, *, is_equal: bool) -> _Term:
    present, is_set = _present(field.protocol), _scapy(field.scapy[0])
    if ranges == [(0, 1)]:
        return present
    return is_set if (ranges == [(1, 1)]) == is_equal else _joined("and", [present, _negated(is_set)])


def _addresses(field: Field, operator: str, values: list[tuple[str, str]]) -> _Term:
    if operator not in (*_EQUALITIES, "in") or any(low != high for low, high in values):
        raise _NoEquivalent
    addresses = [_address(text, field.kind) for text, _ in values]
    pcap = [f"{'net' if '/' in address else 'host'} {address}" for address in addresses]
    items = ", ".join(f'"{address}"' for address in addresses)
    return _compared(
        field, operator, pcap, f"in [{items}]" if len(values) > 1 or "/" in items else f"== {items}"
    )


def _address(text: str, kind: str) -> str:
    text = text.strip("\"'")
    bad_value = _BadValue(f"Write {_ADDRESS_KINDS[kind]} address in place of {excerpt(text)}.")
    if kind == "mac":
        if not re.fullmatch("[0-9a-f]{2}([-:.][0-9a-f]{2}){5}", text.lower()):
            raise bad_value
        return re.sub("[-.]", ":", text.lower())
    try:
        network = (ipaddress.IPv4Network if kind == "ipv4" else ipaddress.IPv6Network)(text, strict=False)
    except ValueError:
        raise bad_value from None
    return str(network if network.num_addresses > 1 else network.network_address)


def _compared(field: Field, operator: str, pcap: list[str], scapy: str) -> _Term:
    """`pcap` has the alternatives without their qualifiers, and `scapy` what follows the field's name."""
    protocol = _PCAP_PROTOCOLS.get(field.protocol, field.protocol)

    def at(direction: str, names: Sequence[str]) -> _Term:
        in_pcap = " or ".join(f"{protocol} {direction}{each}" for each in pcap) or None
        in_scapy = " or ".join(f"{name} {scapy}" for name in names)
        return _Term(Spelling(in_pcap, in_scapy), ("or" * (len(pcap) > 1), "or" * (len(names) > 1)))

    equal = at(field.direction, field.scapy)
    if operator in ("===", "!==") and len(field.scapy) == 2:
        equal = _joined("and", [at("src ", field.scapy[:1]), at("dst ", field.scapy[1:])])
    if operator not in ("!=", "!=="):
        return equal
    # Unlike `not ==`, this needs the packet to have the field. Every packet has Ethernet addresses.
    present = [] if field.protocol == "eth" else [_present(field.protocol)]
    return _joined("and", [*present, _negated(equal)])

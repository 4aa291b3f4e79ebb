"""Recognises a Wireshark display filter, and words it as a filter of pktrace's.

It is asked only about a text that both of our languages have refused, so it changes no filter's meaning.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple

from pktrace.filter.ranges import Ranges, normalize
from pktrace.filter.source import STRING, excerpt
from pktrace.filter.wireshark_fields import BY_PORT, FIELDS, PROTOCOLS, Field, Spelling

_TOKEN = re.compile(rf"{STRING}|\[[^][]*\]|[=!]==|[=!<>~]=|&&|\|\||\^\^|\.\.|(?:[\w:/-]|\.(?!\.))+|\S")
_SYNONYMS = {"&&": "and", "||": "or", "!": "not", "^^": "xor", "~=": "!==", "bitwise_and": "&"}
_SYNONYMS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "~": "matches"}
_SYNONYMS |= {"any_eq": "==", "all_ne": "!=", "all_eq": "===", "any_ne": "!==", "=": "=="}
_EQUALITIES = ("==", "!=", "===", "!==")
_OPERATORS = (*_EQUALITIES, "<", "<=", ">", ">=", "contains", "matches")
_PCAP_PROTOCOLS = {"eth": "ether", "ipv6": "ip6"}
_ADDRESS_KINDS = {"ipv4": "an IPv4", "ipv6": "an IPv6", "mac": "an Ethernet"}
_MAX_TOKENS = 2000


class _NotWireshark(Exception):
    pass


class _NoEquivalent(Exception):
    pass


class _BadValue(Exception):
    pass


class _Term(NamedTuple):
    spelling: Spelling
    joints: tuple[str, str] = ("", "")  # the outermost `and` or `or` in each of the two languages


class Translation(NamedTuple):
    filter: str | None
    lacking: list[str]  # the conditions that have no equivalent
    by_port: list[str]  # the protocols for which their usual ports stand
    remarks: list[str]
    bad_value: str = ""  # a sentence on one that its field cannot have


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
    return Translation(
        None if parser.lacking else pcap or scapy, parser.lacking, parser.by_port, parser.remarks
    )


def refusal(text: str, found: Translation) -> str:
    start = f"bad filter {excerpt(' '.join(text.split()))}: it is a Wireshark display filter."
    if found.bad_value:
        return f"{start} {found.bad_value} With that, pktrace gives the equivalent."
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
    return " ".join([start, *found.remarks[:1], lead]) + f"\n    '{found.filter}'"


def _usual_ports(protocol: str) -> _Term:
    return _Parser(BY_PORT[protocol]).whole()


def _joined(joint: str, terms: Sequence[_Term]) -> _Term:
    """Always in parentheses where `and` meets `or`: pcap syntax gives both the same precedence."""
    if len(terms) == 1:
        return terms[0]
    pcap, scapy = ([_operand(term, language, joint) for term in terms] for language in (0, 1))
    between = f" {joint} "
    return _Term(Spelling(between.join(pcap) if all(pcap) else None, between.join(scapy)), (joint, joint))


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
        self.remarks: list[str] = []

    def whole(self) -> _Term:
        if len(self._words) > _MAX_TOKENS:
            raise _NotWireshark
        term = self._either()
        if self._at < len(self._words):
            raise _NotWireshark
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
        return _joined("and", terms)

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
        operator = self._take("in", *(() if is_negated else _OPERATORS))
        if is_negated and not operator:
            raise _NotWireshark
        values = self._set() if operator == "in" else [(self._next(),) * 2] if operator else []
        protocol, dot, _ = name.partition(".")
        self.is_wireshark |= bool(dot or name in BY_PORT or operator in ("contains", "matches"))
        self.is_wireshark |= name in ("eth", "frame", "ipv6", "icmpv6")
        self.by_port += [protocol] if protocol in BY_PORT else []
        try:
            if is_sliced or operator in ("contains", "matches"):
                raise _NoEquivalent
            term = self._meaning(name, mask, operator, values)
        except _NoEquivalent:
            self.lacking.append(" ".join(self._words[start : self._at]))
            return _Term(Spelling(None, ""))
        return _negated(term) if is_negated else term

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
            return _Term(PROTOCOLS[name])
        if not (field := FIELDS.get(name)):
            raise _NoEquivalent
        if not operator and mask is None:
            if field.kind == "flag":
                self.remarks.append(f"There, {name} alone holds whether or not the flag is set; add == 1.")
            return _Term(PROTOCOLS[field.protocol])
        if mask is not None:
            return _masked(field, mask, operator, values)
        if field.bits:
            return _numbers(field, operator, values)
        return _addresses(field, operator, values)


def _scapy_has(protocol: str, field: str) -> bool:
    from pktrace.filter.scapy_fields import load_layer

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
    return _Term(
        Spelling(None, f"{field.scapy[0]} & {_number(mask, field):#x} {operator or '!='} {value:#x}")
    )


def _numbers(field: Field, operator: str, values: list[tuple[str, str]]) -> _Term:
    spans = [(_number(low, field), _number(high, field)) for low, high in values]
    first, top = spans[0][0], (1 << field.bits) - 1
    if field.kind == "number" and operator != "in":
        return _Term(Spelling(None, f"{field.scapy[0]} {operator[:2]} {first}"))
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
    present, is_set = _Term(PROTOCOLS[field.protocol]), _Term(Spelling(None, field.scapy[0]))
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
    present = [] if field.protocol == "eth" else [_Term(PROTOCOLS[field.protocol])]
    return _joined("and", [*present, _negated(equal)])

"""A DNS message's header and question. As with the other headers, a test keeps this agreed with scapy."""

from __future__ import annotations

from struct import Struct

from pktrace.model import Dns

PORT = 53
_HEADER = Struct(">6H")
_IS_RESPONSE, _MUST_BE_ZERO, _TRUNCATED, _RESULT = 0x8000, 0x7840, 0x0200, 0x000F
_RESULTS = dict(enumerate(("NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED")))
_TYPES = {1: "A", 2: "NS", 5: "CNAME", 6: "SOA", 12: "PTR", 15: "MX", 16: "TXT", 28: "AAAA", 33: "SRV"}
_TYPES |= {35: "NAPTR", 43: "DS", 48: "DNSKEY", 52: "TLSA", 64: "SVCB", 65: "HTTPS", 255: "ANY", 257: "CAA"}


def decode(message: bytes) -> Dns | None:
    """None for what is neither a plain query nor an answer to one. `message` may be cut off anywhere."""
    if len(message) < _HEADER.size:
        return None
    number, flags, questions, answers, servers, others = _HEADER.unpack_from(message)
    is_response = flags & _IS_RESPONSE
    if not _is_header(flags, questions, answers, servers, others):
        return None
    name, kind = _question(message[_HEADER.size :]) if questions else (None, None)
    result = _RESULTS.get(flags & 15, f"RCODE{flags & 15}") if is_response else None
    return Dns(id=number, name=name, type=kind, result=result, answers=answers)


def _is_header(flags: int, questions: int, answers: int, servers: int, others: int) -> bool:
    """As in bpf/headers.h. Any program can use the port."""
    if flags & _MUST_BE_ZERO:
        return False
    if not flags & _IS_RESPONSE:
        return questions == 1 and not flags & _RESULT and not answers and servers <= 1 and others <= 2
    if not questions:
        return bool(flags & (_RESULT | _TRUNCATED)) and not answers and not servers and others <= 2
    return questions == 1 and servers | others < 256


def _question(data: bytes) -> tuple[str | None, str | None]:
    labels, at = [], 0
    while at < len(data) and 0 < data[at] < 64:
        labels.append(data[at + 1 : at + 1 + data[at]])
        at += 1 + data[at]
    name = b".".join(labels).decode("ascii", "backslashreplace")
    if at + 3 > len(data) or data[at]:
        return f"{name}..." if name else None, None
    kind = int.from_bytes(data[at + 1 : at + 3], "big")
    return name or ".", _TYPES.get(kind, f"TYPE{kind}")

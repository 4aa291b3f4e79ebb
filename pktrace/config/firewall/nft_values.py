"""nft's words for a packet's fields, and for their values."""

from __future__ import annotations

import re

from pktrace.config.firewall.matching import (
    ADDRESSES,
    WILDCARD,
    Operand,
    Pattern,
    address_range,
    flags,
    number,
    prefix,
    protocol_number,
)
from pktrace.config.firewall.packet import ICMP, ICMPV6, PROTOCOLS, STATES, TCP


def _numbered(first: int, names: str) -> dict[str, int]:
    return {name: value for value, name in enumerate(names.split(), first) if name != "-"}


def _bits(names: str) -> dict[str, int]:
    return {name: 1 << place for name, place in _numbered(0, names).items()}


FLAGS = {
    "tcp_flags": _bits("fin syn rst psh ack urg ecn cwr"),
    "state": STATES,
    "status": _bits("expected seen-reply assured confirmed snat dnat - - - dying"),
}
_PRESENCE = {"missing": 0, "exists": 1}
_NAMES = {
    "version": {"ipv4": 4, "ipv6": 6, "ip": 4, "ip6": 6},
    "is_reply": {"original": 0, "reply": 1},
    "ipsec_in": _PRESENCE,
    "ipsec_out": _PRESENCE,
}
_ICMP_TYPES = {
    ICMP: _numbered(
        0,
        """echo-reply - - destination-unreachable source-quench redirect - - echo-request router-advertisement
        router-solicitation time-exceeded parameter-problem timestamp-request timestamp-reply info-request
        info-reply address-mask-request address-mask-reply""",
    ),
    ICMPV6: _numbered(1, "destination-unreachable packet-too-big time-exceeded parameter-problem")
    | _numbered(
        128,
        """echo-request echo-reply mld-listener-query mld-listener-report mld-listener-done nd-router-solicit
        nd-router-advert nd-neighbor-solicit nd-neighbor-advert nd-redirect router-renumbering - -
        ind-neighbor-solicit ind-neighbor-advert mld2-listener-report""",
    )
    | {"mld-listener-reduction": 132},
}
_ENDS = {"saddr": "src", "daddr": "dst"}
_VERSIONS = {"ip": 4, "ip6": 6}
OPERANDS = {
    **{
        f"{ip} {word}": Operand(end, version)
        for ip, version in _VERSIONS.items()
        for word, end in _ENDS.items()
    },
    **{
        f"ct original {ip} {word}": Operand(f"original_{end}", version)
        for ip, version in _VERSIONS.items()
        for word, end in _ENDS.items()
    },
    **{
        f"{name} {end}": Operand(end, None, PROTOCOLS.get(name))
        for name in ("tcp", "udp", "udplite", "sctp", "dccp", "th")
        for end in ("sport", "dport")
    },
    **{
        f"{meta}{end}{name}": Operand(end)
        for meta in ("", "meta ")
        for end in ("iif", "oif")
        for name in ("", "name")
    },
    **{f"fib {word} type": Operand(f"{end}_type") for word, end in _ENDS.items()},
    "ip protocol": Operand("protocol", 4),
    "ip6 nexthdr": Operand("next_header", 6),
    "ip length": Operand("length", 4),
    "meta l4proto": Operand("protocol"),
    "meta nfproto": Operand("version"),
    "meta protocol": Operand("version"),
    "meta length": Operand("length"),
    "meta mark": Operand("mark"),
    "meta skuid": Operand("uid"),
    "meta ipsec": Operand("ipsec_in"),
    "meta secpath": Operand("ipsec_in"),
    "rt ipsec": Operand("ipsec_out"),
    "tcp flags": Operand("tcp_flags", None, TCP),
    "icmp type": Operand("icmp_type", None, ICMP),
    "icmp code": Operand("icmp_code", None, ICMP),
    "icmpv6 type": Operand("icmp_type", None, ICMPV6),
    "icmpv6 code": Operand("icmp_code", None, ICMPV6),
    "ct state": Operand("state"),
    "ct status": Operand("status"),
    "ct mark": Operand("ct_mark"),
    "ct direction": Operand("is_reply"),
    "ct original proto-src": Operand("original_sport"),
    "ct original proto-dst": Operand("original_dport"),
}
# Fields that are not evaluated, but whose words are known, so that the rest of their rule can be.
OTHER_OPERAND = re.compile(
    r"""fib\ (?:\w+\ \.\ )*\w+\ \w+ | ct\ (?:original|reply)\ (?:ip6?\ )?\S+
    | tcp\ option\ \S+\ (?:size|kind|length)
    | numgen\ \w+\ mod\ \d+(?:\ offset\ \d+)? | [io]if(?:group|type) | rt\ (?:ip6?\ )?\w+
    | (?!ct\ count|tcp\ option|ip\ option|sctp\ chunk|socket\ cgroupv2)
      (?:ip6?|tcp|udp|sctp|icmp|icmpv6|igmp|esp|ah|ether|vlan|meta|ct|socket|frag|exthdr)\ [a-z][\w-]*""",
    re.VERBOSE,
)
_ELEMENT = re.compile(r'(?:"[^"]*"|[^,"]+)+')
_WORD = re.compile(r'"[^"]*"|\S+')
_ABOUT_AN_ELEMENT = re.compile(r' (?:comment "[^"]*"|counter(?: packets \d+ bytes \d+)?)')


def constant(operand: Operand, word: str) -> int:
    """Raises ValueError or LookupError, as do the others."""
    if operand.field in ADDRESSES:
        return address_range(word)[0]
    if operand.field in FLAGS:
        return flags(word, FLAGS[operand.field])
    if operand.field in _NAMES:
        return _NAMES[operand.field][word]
    if operand.field in ("protocol", "next_header"):
        return protocol_number(word)
    names = _ICMP_TYPES[operand.protocol or 0] if operand.field == "icmp_type" else {}
    return names[word] if word in names else number(word)


def pattern(operand: Operand, word: str) -> Pattern:
    field = operand.field
    if field == "unknown" or word == "*":
        return WILDCARD if field in ("iif", "oif", "src_type", "dst_type") else (0, 1 << 128)
    if field in ADDRESSES:
        return address_range(word)
    if field in ("iif", "oif"):
        if word.isdecimal():  # the index of a device that is gone
            return "/" + word
        name = word.strip('"')
        return (
            name[:-2] + "*" if name.endswith("\\*") else name[:-1] + WILDCARD if name.endswith("*") else name
        )
    if field in ("src_type", "dst_type"):
        return word
    if field in ("mark", "ct_mark") and "/" in word:
        value, length = word.split("/")
        return prefix(number(value), int(length), 32)
    if word[0].isdecimal() and "-" in word:
        low, high = word.split("-")
        return constant(operand, low), constant(operand, high)
    return (constant(operand, word),) * 2


def elements(operands: list[Operand], braces: str) -> tuple[list[list[Pattern]], list[str]]:
    """The keys of a set or a map, and the values of a map."""
    rows, values = [], []
    for element in _ELEMENT.findall(braces[1:-1].strip()):
        words = _WORD.findall(_ABOUT_AN_ELEMENT.sub("", element).replace(" | ", "|"))
        size = 2 * len(operands) - 1
        if len(words) < size or set(words[1:size:2]) - {"."} or words[size : size + 1] not in ([], [":"]):
            raise ValueError(element)
        rows.append([pattern(operand, word) for operand, word in zip(operands, words[::2])])
        values.append(" ".join(words[size + 1 :]))
    if "*" in braces:  # the element for all others comes last
        everything = [pattern(operand, "*") for operand in operands]
        order = sorted(range(len(rows)), key=lambda row: rows[row] == everything)
        return [rows[row] for row in order], [values[row] for row in order]
    return rows, values

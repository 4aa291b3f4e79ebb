"""Tells a scapy-style expression from pcap syntax, without loading scapy."""

from __future__ import annotations

from pktrace.filter.protocols import protocol_of
from pktrace.filter.syntax.tokens import ParseError, Token, tokenize

_EXPRESSION_WORDS = ("pkt", "skb", "pcap", "dev", "netns", "container", "pod", "pid", "comm", "cgroup")
_BEFORE_A_HOST = ("host", "net", "src", "dst", "gateway", ".", "-")
_AFTER_A_SUBJECT = ("==", "!=", "=", "<", "<=", ">", ">=", "&", "in")
_LOGIC = ("and", "or", "not", "(", ")", "")
_ALSO_PCAP = ("ARP", "IP", "TCP", "UDP", "ICMP", "SCTP", "ESP", "GENEVE")


def is_scapy_style(text: str) -> bool:
    tokens = tokenize(text)
    words = [token.text for token in tokens]
    names = {word for word in words if word not in _LOGIC}
    if any(map(protocol_of, names)) and all(protocol_of(name) or name.endswith("bound") for name in names):
        if names.issubset(_ALSO_PCAP):
            _refuse_ambiguity(tokens)
        return True
    if words[0] in _EXPRESSION_WORDS:
        return True
    words += ["", "", ""]
    return any(
        token.kind == "name"
        and words[index - 1].lower() not in _BEFORE_A_HOST
        and _starts_expression(*words[index : index + 4])
        for index, token in enumerate(tokens)
    )


def _starts_expression(name: str, second: str, third: str, fourth: str) -> bool:
    """Whether these four tokens cannot be pcap syntax."""
    if name in _EXPRESSION_WORDS:
        is_compared = second in _AFTER_A_SUBJECT or (second, third) == ("not", "in")
        return name == "pkt" or is_compared or (name, second) in (("skb", "."), ("pcap", "("))
    if protocol_of(name) and second in ("(", ".", "/"):
        return True
    # Near misses get better advice from this parser: Tcp(dport=80), tcp.port == 80, ifindex == 2.
    is_call = second == "(" and (third == ")" or fourth == "=")
    is_field = second == "." and fourth in _AFTER_A_SUBJECT
    return is_call or is_field or second == "in" or (name == "ifindex" and second in _AFTER_A_SUBJECT)


def _refuse_ambiguity(tokens: list[Token]) -> None:
    """In `TCP or UDP and IP`, Python takes the `and` first and pcap the `or`."""
    after_or = [False]
    for token in tokens:
        if token.text == "(":
            after_or.append(False)
        elif token.text == ")" and len(after_or) > 1:
            after_or.pop()
        elif token.text == "or":
            after_or[-1] = True
        elif token.text == "and" and after_or[-1]:
            raise ParseError(token.position, "pcap and scapy would group this differently. Add parentheses.")

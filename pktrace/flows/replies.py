"""Whether a filter would have picked the reply to a packet. It is run on the replies that could come."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import Callable

from pktrace import typed
from pktrace.errors import UsageError
from pktrace.filter import tree
from pktrace.filter.interpret.matcher import matcher
from pktrace.model import Headers, Packet, Verdict
from pktrace.packets.headers import decode
from pktrace.wire import SYN

_SYN_ACK, _RESET, _ACK = 0x12, 0x14, 0x10
_LARGE = 1500


def _is_a_device(leaf: tree.Leaf) -> bool:
    return isinstance(leaf, tree.ViewText) and leaf.name == "dev"


def _anywhere(node: tree.Node | None) -> tree.Node | None:
    """A reply comes back by the namespace and the device that its request was picked at."""
    if all(isinstance(leaf, tree.Namespace) or _is_a_device(leaf) for leaf in tree.leaves(node)):
        return None
    if isinstance(node, tree.Group) and node.op == "and":
        rest = [arg for arg in map(_anywhere, node.args) if arg]
        return tree.all_of(rest) if rest else None
    return node


class ReplyTest:
    def __init__(self, recorded: object, further: Sequence[tree.Tree]) -> None:
        self.names_a_device = False
        self._matchers: list[Callable[[Packet], bool]] = [lambda _packet: False]
        with contextlib.suppress(UsageError, typed.Malformed):
            trees = [*further, *([] if recorded is None else [typed.load(tree.Tree, recorded)])]
            self._matchers = [matcher(each._replace(test=_anywhere(each.test))) for each in trees]
            self.names_a_device = any(_is_a_device(leaf) for each in trees for leaf in tree.leaves(each.test))

    def __call__(self, request: Headers, is_error: bool) -> bool:
        """`is_error`: the reply is an ICMP error."""
        packets = [_packet(reply) for reply in _replies(request, is_error)]
        try:
            return bool(packets) and all(matches(each) for each in packets for matches in self._matchers)
        except (UsageError, LookupError):  # the tree may be from a damaged recording
            return False


def _packet(headers: Headers) -> Packet:
    return Packet(
        id=0,
        host="",
        time_ns=0,
        matched=False,
        complete=True,
        verdict=Verdict("unknown"),
        legs=(),
        hops=(),
        offsets_ns=(),
        headers=headers,
    )


def _replies(request: Headers, is_error: bool) -> Iterator[Headers]:
    flow, at, is_ipv6 = request.flow, request.transport_at, ":" in (request.flow.src or "")
    source, destination = (
        socket.inet_pton(socket.AF_INET6 if is_ipv6 else socket.AF_INET, each or "") for each in flow[1::2]
    )
    frame = bytearray(request.frame[6:12] + request.frame[:6] + request.frame[12:].ljust(at + 8, b"\0"))
    addresses = frame.rfind(source + destination, 0, at)
    frame[addresses : addresses + 2 * len(source)] = destination + source
    if is_error:
        frame[addresses - (2 if is_ipv6 else 3)] = 58 if is_ipv6 else 1
        frame[at : at + 2] = (1, 4) if is_ipv6 else (3, 3)
        # A probe's filter reads the quote.
        frame[at + 8 :] = request.frame[addresses - (8 if is_ipv6 else 12) :]
    elif flow.sport is None:
        frame[at] = 129 if is_ipv6 else 0
    else:
        frame[at : at + 4] = frame[at + 2 : at + 4] + frame[at : at + 2]
    if request.dns and not is_error:
        frame[at + 10] |= 0x80
    is_tcp = request.tcp_seq is not None and not is_error
    for flags in ((_SYN_ACK, _RESET) if request.tcp_flags & SYN else (_ACK,)) if is_tcp else (None,):
        if flags:
            frame[at + 13] = flags
        for length in (len(frame), _LARGE) if flow.sport is not None or is_error else (request.length,):
            yield decode(bytes(frame), length, request.has_link)

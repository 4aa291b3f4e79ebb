"""`pktrace probe PACKET`: sends one crafted packet, and traces it and its answer."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from pktrace.cli import requests
from pktrace.cli.trace import Trace
from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.model import Event
from pktrace.packets.headers import decode
from pktrace.packets.probing import Probing
from pktrace.probe.craft import craft, is_routed
from pktrace.probe.exchange import Exchange
from pktrace.probe.sender import Sender
from pktrace.probe.signature import signature
from pktrace.probe.text import parse_packet

FATE_SECONDS = 5.0  # the kernel gives up on a silent neighbour after 3
ANSWER_SECONDS = 1.0


def main(options: Namespace) -> int:
    if not options.words:
        raise UsageError("""probe needs a packet, as in: pktrace probe 'IP(dst="10.0.2.2")/ICMP()'""")
    if options.dev and options.inject:
        raise UsageError("--dev sends through a device, and --inject receives on one. Give one of them.")
    text, options.words = " ".join(options.words), []
    layers = parse_packet(text)
    sender = Sender(options.netns, options.inject or options.dev, inbound=bool(options.inject))
    with contextlib.closing(sender):
        frame = craft(layers, sender)
        wanted = signature(frame)
        if options.explain_filter:
            from pktrace.filter.explain import explain

            print(explain(wanted.with_answers))
            return 0
        sender.prepare(frame, routed=is_routed(layers, inbound=sender.inbound))
        # With conntrack a reply is followed from its start, where NAT has given it other addresses.
        request = replace(
            requests.build_request(options),
            filter=wanted.with_answers,
            filter_text=" ".join(text.split()),
            conntrack=True,
        )
        return _Probe(options, request, sender, frame, Exchange(wanted)).run()


class _Probe(Trace):
    def __init__(
        self, options: Namespace, request: Request, sender: Sender, frame: bytes, exchange: Exchange
    ) -> None:
        flow = decode(frame, len(frame), True).flow
        source = (flow.src or "", flow.sport or 0)
        super().__init__(options, request, source)
        self._probing = Probing(*source)
        self._sender = sender
        self._frame = frame
        self._exchange = exchange

    def _begin(self) -> None:
        super()._begin()
        self._wait_at_most(FATE_SECONDS)
        self._sender.send(self._frame)

    def _events(self) -> Iterator[Event]:
        exchange = self._exchange
        for event in self._probing.over(super()._events()):
            self._sender.take_answers()
            had_arrived = exchange.arrived
            events = exchange.feed(event)
            if exchange.over:
                self._session.stop("probe", grace=True)
            elif exchange.arrived and not had_arrived:
                self._wait_at_most(ANSWER_SECONDS)
            yield from events

    def _wait_at_most(self, seconds: float) -> None:
        if not self._options.duration and not self._signals.received:
            self._signals.arm(seconds)

"""A DHCP client that gets no lease: nothing is offered, it takes no offer, or it is refused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.findings.case import PATIENCE_NS, FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom
from pktrace.findings.detectors.drops import LOSS
from pktrace.findings.detectors.silence import last_seen
from pktrace.findings.evidence import SECOND, within
from pktrace.findings.facts import Duration, Endpoint, Party
from pktrace.findings.observation import MAX_EXAMPLES, Observation
from pktrace.findings.rules import NOT_YET, Undecided, detects, harmless
from pktrace.flows.dhcp import (
    CLIENT_PORT,
    SERVER_PORT,
    Message,
    answered_by,
    fruitless_discovers,
    messages_of,
)
from pktrace.flows.state import Direction, Protocol
from pktrace.model import Leg
from pktrace.packets.codes import Dhcp

_OFFER_NS = 4 * SECOND  # a server may first ping the address for three
_STARTS_OVER_NS = 15 * SECOND

NO_OFFER = Symptom(
    "dhcp",
    "No offer was seen for the DHCP discovers of {client}",
    "{last_seen} Check that a server or a relay serves that link, and has addresses left.",
    subcause="no-offer",
)
OFFER_IGNORED = Symptom(
    "dhcp",
    "The DHCP offers of {server} were not taken, and {client} went on asking",
    "{last_seen} They are lost after that, or the client discards them. See its log.",
    subcause="offer-ignored",
)
UNFINISHED = OFFER_IGNORED.variant(
    "They go into {dev} with their UDP checksum left to offload, and a client that checks it discards "
    "them. Fill the checksum in, with `ethtool -K {dev} tx off`, or where the server is with iptables' "
    "CHECKSUM --checksum-fill for port 68.",
    check="ethtool -k {dev}",
    apart_by="dev",
    root_cause="unfinished-checksum",
)
LEASED_LATE = Symptom(
    "dhcp",
    "The DHCP discover of {client} had to be repeated, and {server} gave a lease only after {waited}",
    "See the server's log.",
    subcause="at-first",
    severity=Severity.RECOVERED,
)
NAK = Symptom(
    "dhcp",
    "The DHCP server {server} refused a request with a NAK",
    "The address that the client asked for is another's, or not of this network. Look for a second server "
    "on the link, and see this one's log.",
    subcause="nak",
)
_STARTED_OVER = Sentence("The DHCP server {server} refused an address, and the client went on to another")


def _messages(case: FlowCase, port: int) -> list[Message]:
    return messages_of(case.flow.directions, port) if case.client.codes or case.server.codes else []


@detects(Protocol.UDP)
def in_what_clients_send(case: FlowCase) -> Iterator[Observation]:
    """A client that has an offer requests it. Where one was seen, the server's flow says more."""
    if not (messages := _messages(case, SERVER_PORT)):
        return
    case.history.dhcp.add(case.flow)  # it never counts as answered, so the history has not been told
    for discovers in _in_vain(messages, case):
        first, last = discovers[0], discovers[-1].packet
        if not _would_show_offers(case, first):
            continue
        facts = {"client": _client(first), "last_seen": last_seen(last)}
        yield _observe(case, NO_OFFER, discovers, first.packet.netns, **facts)


def _in_vain(messages: Sequence[Message], case: FlowCase) -> Iterator[list[Message]]:
    for discovers in fruitless_discovers(messages):
        first, last = discovers[0].packet, discovers[-1].packet
        has_repeated = last.time_ns - first.time_ns >= PATIENCE_NS  # and is not just seen twice
        if has_repeated and case.now_ns(first) - first.time_ns >= _OFFER_NS:
            yield discovers


def _would_show_offers(case: FlowCase, discover: Message) -> bool:
    return case.would_show_replies(discover.direction, discover.packet)


def _client(message: Message) -> object:
    packet = message.packet
    return Party(packet.sender.comm, packet.netns) if packet.sender else packet.headers.frame[6:12].hex(":")


def _observe(
    case: FlowCase, symptom: Symptom, messages: Sequence[Message], netns: str | None, **facts: object
) -> Observation:
    found = case.observe(symptom, messages[0].packet, netns, messages[-1].packet.time_ns, **facts)
    found.packets, found.sender = len(messages), messages[0].direction
    found.examples = tuple(each.packet.id for each in messages[:MAX_EXAMPLES])
    return found


@detects(Protocol.UDP)
def in_what_servers_send(case: FlowCase) -> Iterator[Observation]:
    if not (replies := _messages(case, CLIENT_PORT)):
        return
    server = Endpoint(replies[0].packet.headers.flow.src)
    if naks := [each for each in replies if each.type == Dhcp.NAK]:
        first = naks[0].packet
        yield _observe(case, NAK, naks, first.netns if first.is_local else None, server=server)
    for messages in case.history.dhcp.flows():
        for discovers in _in_vain(messages, case):
            its = [each for each in replies if answered_by(each, messages) in discovers]
            yield from _of_replies(case, discovers, [each for each in its if not each.packet.is_lost], server)


def _of_replies(
    case: FlowCase, discovers: Sequence[Message], replies: Sequence[Message], server: Endpoint
) -> Iterator[Observation]:
    first = discovers[0].packet
    facts = {"client": _client(discovers[0]), "server": server}
    if acks := [each for each in replies if each.type == Dhcp.ACK]:  # a rapid commit needs no request
        waited = Duration(acks[0].packet.time_ns - first.time_ns)
        yield _observe(case, LEASED_LATE, acks, first.netns, waited=waited, **facts)
        return
    offers = [each for each in replies if each.type == Dhcp.OFFER]
    if not offers or not _would_show_offers(case, discovers[0]):
        return
    offer = offers[0]
    if offer.packet is offer.direction.first and (leg := _left_unfinished(offer.direction, discovers[0])):
        yield _observe(case, UNFINISHED, offers, leg.netns, dev=leg.dev, **facts)
    else:
        end = offers[-1].packet
        yield _observe(case, OFFER_IGNORED, offers, end.verdict.netns, last_seen=last_seen(end), **facts)


def _left_unfinished(server: Direction, discover: Message) -> Leg | None:
    """Where its first packet went so into the client's tap or veth. A device after that may finish it."""
    doors = {route.places[0][1:3] for route, _ in discover.direction.routes if route.places}
    for packet in server.lineage[-1:]:
        if (hop := packet.unfinished_checksum_at) is None:
            continue
        legs = [leg for leg in packet.legs if leg.start + len(leg.functions) > hop and leg.dev]
        devices = list(dict.fromkeys(leg[:2] for leg in legs))
        if 0 < len(devices) <= 2 and devices[-1] in doors:
            return legs[0]
    return None


@harmless(NAK, within_ns=_STARTS_OVER_NS)
def if_the_client_started_over(nak: Observation, case: FlowCase) -> Remark | Undecided:
    """As one does that has come from another network. It was offered an address, and not refused again."""
    last = [each for each in _messages(case, CLIENT_PORT) if each.type == Dhcp.NAK][-1]
    for messages in case.history.dhcp.flows():
        refused = answered_by(last, messages)
        later = [each for each in messages if 0 < each.packet.time_ns - nak.last_ns <= _STARTS_OVER_NS]
        types = [each.type for each in later if not refused or each.client == refused.client]
        if types[:1] == [Dhcp.DISCOVER] and Dhcp.REQUEST in types:
            return _STARTED_OVER()
    return NOT_YET


def _is_about_that_client(cause: Observation, silence: Observation) -> bool:
    return cause.host == silence.host and cause.facts["client"] == silence.facts["client"]


def _lost_its_messages(loss: Observation, silence: Observation) -> bool:
    """That client's discovers, or the offers for it."""
    if not loss.sender or not silence.sender or not within(_OFFER_NS)(loss, silence):
        return False
    asked = messages_of([silence.sender], SERVER_PORT)
    lost = [each for each in messages_of([loss.sender], SERVER_PORT) if each.packet.is_lost]
    offers = (each for each in messages_of([loss.sender], CLIENT_PORT) if each.packet.is_lost)
    lost += filter(None, (answered_by(each, asked) for each in offers))
    return any(_client(each) == silence.facts["client"] for each in lost)


(OFFER_IGNORED | LEASED_LATE).explains(NO_OFFER, _is_about_that_client, across_flows=True)
LOSS.explains(NO_OFFER, _lost_its_messages, "So {client} got no DHCP offer.", across_flows=True)

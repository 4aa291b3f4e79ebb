"""One end of a WireGuard tunnel against the other: keys, AllowedIPs, the endpoint, and the route to that."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.config.namespace import Link
from pktrace.config.wireguard import Peer, WireGuard, short
from pktrace.findings.decisions import addresses
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, line, missing
from pktrace.findings.decisions.remotes import DIFFER, about_its_remote
from pktrace.findings.declarations import Sentence
from pktrace.model import Decision, Flow
from pktrace.subsystems.ip import fib

_OTHER_KEY = Sentence(
    "No peer of {dev} in {place} has the public key of {other} in {there}.", root_cause="tunnel-mismatch"
)
_NOT_ALLOWED = Sentence(
    "The peer for {there} on {dev} in {place} lacks {address} in its AllowedIPs.",
    root_cause="tunnel-mismatch",
)
_INTO_ITSELF = Sentence(
    "{place} routes the endpoint {address} into {dev} itself. Exempt the tunnel's own packets, as by a mark.",
    root_cause="tunnel-loop",
)


def compared(
    attempt: Attempt, flow: Flow, link: Link, device: WireGuard, far: Link | None
) -> Iterator[Contrast]:
    other, peer = far.namespace.wireguards.get(far.name) if far else None, device.peer_for(flow.dst)
    # One that was made in another namespace sends from there, so the trace must have seen it go round.
    if peer and peer.address and any(each.carried and each.oif == link.name for each in attempt.way):
        yield from _about_a_loop(link, device, peer)
    if not far or not other:
        yield Contrast(
            None, (), [line("tunnel", link, each) for each in ([peer] if peer else device.peers[:2])]
        )
        return
    mine, theirs = device.peer_with(other.key), other.peer_with(device.key)
    yield from _about_the_peer(attempt, link, far, flow.dst)
    if mine:
        yield from _about_the_endpoint(attempt, link, mine, far, other)
    yield from _about_the_peer(attempt, far, link, flow.src)
    if mine and theirs and (mine.has_preshared_key or theirs.has_preshared_key):
        says = DIFFER(place=link.namespace.name, there=far.namespace.name, what="preshared key")
        is_sure = mine.has_preshared_key != theirs.has_preshared_key
        if is_sure or attempt.subcause == "bad-response":
            yield Contrast(says if is_sure else None, [_with_its_key(link, mine), _with_its_key(far, theirs)])


def _with_its_key(link: Link, peer: Peer) -> Decision:
    return line("tunnel", link, peer, f"{'a' if peer.has_preshared_key else 'no'} preshared key")


def _about_a_loop(link: Link, device: WireGuard, peer: Peer) -> Iterator[Contrast]:
    config, nowhere = link.namespace, "::" if ":" in peer.address else "0.0.0.0"
    port = int(peer.port) if peer.port.isdecimal() else None
    routing = config.decide(fib.Lookup(Flow("udp", nowhere, None, peer.address, port), "lo", device.mark))
    if not routing or not routing.route or routing.route.devices != [link.name]:
        return
    blamed = [line("route", link, routing.route.line)]
    blamed += [
        line("tunnel", link, device) if device.mark else missing("tunnel", link, f"no fwmark on {link.name}")
    ]
    if routing.rule and routing.rule not in fib.DEFAULT_RULES:
        blamed.append(line("routing-rule", link, f"{routing.rule.priority}: {routing.rule}"))
    says = _INTO_ITSELF(place=config.name, address=peer.address, dev=link.name)
    yield Contrast(says, blamed, [line("tunnel", link, peer)])


def _about_the_peer(attempt: Attempt, link: Link, far: Link, address: str | None) -> Iterator[Contrast]:
    """How one end has the other, for which it sends or takes that address."""
    device, other = (each.namespace.wireguards[each.name] for each in (link, far))
    words = {"dev": link.name, "place": link.namespace.name, "there": far.namespace.name, "other": far.name}
    theirs = (
        line("tunnel", far, other) if other.key else missing("tunnel", far, f"no private key on {far.name}")
    )
    peer, chosen = device.peer_with(other.key), device.peer_for(address)
    if not peer and (meant := chosen or next(iter(device.peers), None)):
        yield Contrast(_OTHER_KEY(**words), [line("tunnel", link, meant), theirs])
    elif not peer:
        lacks = missing("tunnel", link, f"no peer {short(other.key)} on {link.name}")
        yield Contrast(_OTHER_KEY(**words), [lacks], [theirs])
    elif chosen != peer:
        lines = [line("tunnel", link, each) for each in (chosen, peer) if each]
        yield Contrast(
            _NOT_ALLOWED(**words, address=address), lines, addresses.original_source(attempt, address)
        )


def _about_the_endpoint(
    attempt: Attempt, link: Link, peer: Peer, far: Link, other: WireGuard
) -> Iterator[Contrast]:
    """Only the end that begins must know one."""
    mine = line("tunnel", link, peer)
    if not peer.address:
        yield Contrast(None, (), [mine, missing("tunnel", link, f"no endpoint for that peer of {link.name}")])
    elif not far.namespace.link_with(peer.address):
        yield about_its_remote(attempt, link, far, peer.address, [mine])
    elif peer.port != other.port:
        says = DIFFER(place=link.namespace.name, there=far.namespace.name, what="port")
        yield Contrast(says, [mine, line("tunnel", far, other)])

"""Tunnels and their endpoints, and one end against the other."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.config.namespace import TUNNELS, Link
from pktrace.config.wireguard import Peer, WireGuard, short
from pktrace.findings.decisions import addresses, ipsec
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, Step, compares, line, lists, missing
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.facts import Endpoint
from pktrace.model import Decision, Flow
from pktrace.subsystems.ip import fib
from pktrace.words import protocol_name

_NO_MAC = "00:00:00:00:00:00"
_IN_A_TUNNEL = (
    "wireguard",
    "awaiting-handshake",
    "unknown-vni",
    "vxlan-own-address",
    "tunnel-failed",
    "no-target",
)

_WITHOUT_A_ROUTE = ("tunnel-remote", "tunnel-source", "endpoint-unreachable")

_WHAT_IT_WAS = Sentence("There it was inside {proto} from {src} to {dst}.")
_OWN_ADDRESS = Sentence(
    "{dev} in {place} sends to the remote {address}, which is {place}'s own address, so the frame "
    "comes back to it.",
    root_cause="own-address-as-remote",
    headline="{traffic} never left {place}, whose tunnel {dev} leads to itself",
    check="in place: ip -d link show dev {dev}",
)
_DIFFER = Sentence(
    "The two ends of the tunnel, in {place} and {there}, differ in their {what}.",
    root_cause="tunnel-mismatch",
)
_OTHER_REMOTE = Sentence(
    "{dev} in {place} sends to {address}, which {there} does not have, where its other end is.",
    root_cause="tunnel-mismatch",
)
_NO_REMOTE = Sentence(
    "{dev} in {place} has no remote for its other end, in {there}.", root_cause="tunnel-mismatch"
)
_NOT_LOCAL = Sentence(
    "{dev} in {place} sends from {address}, which {place} does not have.", root_cause="tunnel-mismatch"
)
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
_IS_DOWN = Sentence("The tunnel's other end, {dev} in {place}, is down.", root_cause="device-down")


def what_it_was(attempt: Attempt) -> Remark | None:
    """The headline names the traffic that was carried."""
    end, verdict = attempt.end, attempt.verdict
    if not end.carried or attempt.is_of_a_handshake or not verdict or verdict.kind == "delivered":
        return None
    flow = end.left
    ends = {"src": Endpoint(flow.src), "dst": Endpoint(flow.dst, flow.dport)}
    return _WHAT_IT_WAS(proto=protocol_name(flow.proto), **ends)


def _tunnel_of(attempt: Attempt, visit: Visit) -> Link | None:
    """The device that took the packet in the end, or that it was routed to."""
    if visit.is_delivered or any(each.unwrapped is visit for each in attempt.visits):
        return None
    way_on, last = attempt.exit_of(visit), visit.devices[bool(visit.unwrapped) :][-1:]
    names = (*last, visit.oif, way_on[0].name if way_on else None)
    return next((each for dev in names if (each := attempt.link(visit, dev)) and each.kind in TUNNELS), None)


def _lines(link: Link, flow: Flow | None, remote: str | None, mac: str | None = None) -> list[Decision]:
    """What chose the remote for that packet comes first."""
    if device := link.namespace.wireguards.get(link.name):
        peer = device.peer_for(flow.dst) if flow else None
        return [line("tunnel", link, peer or device)]
    entries = [each for each in link.namespace.forwardings if each.dev == link.name and each.remote]
    entries = [each for each in entries if remote in (None, each.remote) and mac in (None, each.mac, _NO_MAC)]
    own = [each for each in entries if each.mac != _NO_MAC or each.remote != link.setting("remote")]
    return [*(line("bridge", link, each) for each in own[:1]), line("tunnel", link, link.tunnel_text)]


def remote_lines(attempt: Attempt, outer: Visit) -> list[Decision]:
    assert outer.wrapped
    if link := _tunnel_of(attempt, outer.wrapped):
        return _lines(link, outer.carried, outer.arrived.dst)[:1]
    return ipsec.outbound_lines(attempt, outer)


@lists
def tunnel_and_endpoint(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    outer = next((each for each in attempt.way if each.wrapped is visit), None)
    if link := _tunnel_of(attempt, visit):
        yield from map(Step, _lines(link, visit.left, outer.arrived.dst if outer else None))
    elif outer and not attempt.config(visit):
        yield Step(line("tunnel", visit, f"{visit.oif or 'IPsec'} to {outer.arrived.dst}"))


def presumed_outer(attempt: Attempt) -> Visit | None:
    """Where a tunnel found no route for the packet that it was to make."""
    end = attempt.end
    link = _tunnel_of(attempt, end) if attempt.subcause in _WITHOUT_A_ROUTE else None
    if not link or not (remotes := attempt.network.remotes(link)):
        return None
    device = link.namespace.wireguards.get(link.name)
    peer = device.peer_for(end.left.dst) if device else None
    flow = Flow("udp", link.setting("local") or None, None, peer.address if peer else remotes[0])
    mark = device.mark if device else 0
    return Visit(
        end.host, end.netns, end.inode, flow, mark, mark, is_origin=True, carried=end.left, is_presumed=True
    )


def may_be_meant(attempt: Attempt, link: Link, address: str | None) -> bool:
    """Whether anything says that the tunnel is for that address."""
    ends = [link, *attempt.network.far_ends(link)]
    if any(address in attempt.network.remotes(each) for each in ends):
        return False
    if link.kind == "wireguard":
        devices = (each.namespace.wireguards.get(each.name) for each in ends)
        return any(device and device.peer_for(address) for device in devices)
    return True


@compares(Rank.SEEN)
def with_its_other_end(attempt: Attempt) -> Iterator[Contrast]:
    """Not where the firewall has dropped it: the two ends' differences have not mattered yet."""
    if not (attempt.is_astray or attempt.cause in _IN_A_TUNNEL or attempt.end.carried):
        return
    for visit in attempt.way:
        link = _tunnel_of(attempt, visit)
        later = attempt.way[attempt.way.index(visit) + 1 :]
        has_passed = any(each.unwrapped and each.inode != visit.inode and each.is_routed for each in later)
        if not link or (has_passed and attempt.cause != "wireguard"):
            continue
        remote = next((each.arrived.dst for each in later if each.wrapped is visit), None)
        if not remote and any(each.inode == visit.inode and link.name in each.devices for each in later):
            # VXLAN hands a frame for its own address straight back, without wrapping it.
            remote = next(filter(link.namespace.link_with, attempt.network.remotes(link)), None)
        far = _far_end(attempt, link, remote or visit.left.dst)
        for found in _compared(attempt, visit, link, far, remote):
            yield found._replace(says=None) if attempt.cause.startswith("firewall") else found
        return


def _far_end(attempt: Attempt, link: Link, address: str | None) -> Link | None:
    """If neither end names the other, the only one of its kind will do."""
    alike = [
        each
        for each in attempt.network.links()
        if each.kind == link.kind and each.namespace is not link.namespace
    ]
    others = attempt.network.far_ends(link) or alike[: len(alike) == 1]
    return min(others, key=lambda each: not each.namespace.link_with(address), default=None)


def _compared(
    attempt: Attempt, visit: Visit, link: Link, far: Link | None, remote: str | None
) -> Iterator[Contrast]:
    config, words = link.namespace, {"dev": link.name, "place": link.namespace.name}
    if remote and (own := config.address(remote)):
        lines = _lines(link, visit.left, remote)
        yield Contrast(
            _OWN_ADDRESS(**words, address=remote), lines[:1], [line("address", link, own), *lines[1:]]
        )
    if far and not far.is_up:
        says = _IS_DOWN(dev=far.name, place=far.namespace.name)
        yield Contrast(says, [line("device", far, f"{far.name} state DOWN")])
    if device := config.wireguards.get(link.name):
        yield from _of_wireguard(attempt, visit.left, link, device, far)
    elif far:
        yield from between(attempt, link, far, None, remote)


def between(
    attempt: Attempt, link: Link, far: Link, mac: str | None, remote: str | None = None
) -> Iterator[Contrast]:
    """For tunnels that their devices describe. A reply needs the other direction too."""
    both = [line("tunnel", each, each.tunnel_text) for each in (link, far)]
    words = {"place": link.namespace.name, "there": far.namespace.name}
    for mine, its, what in (("id", "id", "VNI"), ("port", "port", "port"), ("okey", "ikey", "key")):
        if link.setting(mine) != far.setting(its) and not any(
            each.more for each in link.namespace.forwardings
        ):
            yield Contrast(_DIFFER(**words, what=what), both)
    for one, other, used in ((link, far, remote), (far, link, None)):
        words = {"dev": one.name, "place": one.namespace.name, "there": other.namespace.name}
        remotes, local = [used] if used else attempt.network.remotes(one), one.setting("local")
        if local and not one.namespace.link_with(local):
            yield Contrast(
                _NOT_LOCAL(**words, address=local),
                [line("tunnel", one, one.tunnel_text)],
                _underlay(one, local),
            )
        if not remotes and not one.setting("group") and not one.data.get("external"):
            lacks = missing("bridge", one, f"no forwarding entry with a dst on {one.name}")
            yield Contrast(_NO_REMOTE(**words), [lacks], [line("tunnel", one, one.tunnel_text)])
        elif remotes and not any(map(other.namespace.link_with, remotes)):
            yield _about_its_remote(attempt, one, other, remotes[0], _lines(one, None, remotes[0]))
    entries = [each for each in link.namespace.forwardings if each.dev == link.name]
    if entries and not {mac or far.mac, _NO_MAC} & {each.mac for each in entries}:
        lacks = missing("bridge", link, f"no forwarding entry for {mac or far.mac} on {link.name}")
        yield Contrast(None, (), [*(line("bridge", link, each) for each in entries[:1]), lacks])
    yield Contrast(None, (), both)


def _underlay(link: Link, like: str) -> list[Decision]:
    others = [each for each in link.namespace.links.values() if each.kind not in (*TUNNELS, "loopback")]
    return addresses.candidates(
        [
            each
            for each in others
            if not each.is_port and (each.kind != "bridge" or each.addresses_like(like))
        ],
        like,
    )[:1]


def _about_its_remote(
    attempt: Attempt, link: Link, far: Link, remote: str, lines: list[Decision]
) -> Contrast:
    """NAT on the way may be meant to lead there, so an address that a router has is not blamed."""
    says = _OTHER_REMOTE(dev=link.name, place=link.namespace.name, there=far.namespace.name, address=remote)
    is_translated = any(each.rewrites for each in attempt.way if each.carried)
    return Contrast(
        None if attempt.network.is_open or is_translated else says,
        lines[:1],
        [*_underlay(far, remote), *lines[1:]],
    )


def _of_wireguard(
    attempt: Attempt, flow: Flow, link: Link, device: WireGuard, far: Link | None
) -> Iterator[Contrast]:
    other = far.namespace.wireguards.get(far.name) if far else None
    peer = device.peer_for(flow.dst)
    if peer and peer.address:
        yield from _about_a_loop(link, device, peer)
    if not far or not other:
        yield Contrast(
            None, (), [line("tunnel", link, each) for each in ([peer] if peer else device.peers[:2])]
        )
        return
    for end, mine, far_end, its, address in (
        (link, device, far, other, flow.dst),
        (far, other, link, device, flow.src),
    ):
        yield from _about_the_peer(attempt, end, mine, far_end, its, address, must_know_it=end is link)
    mine_too, its_too = device.peer_with(other.key), other.peer_with(device.key)
    if mine_too and its_too and attempt.subcause in ("bad-response", "no-handshake", None):
        keys = ((link, mine_too), (far, its_too))
        lines = [
            line("tunnel", end, each, f"{'a' if each.has_preshared_key else 'no'} preshared key")
            for end, each in keys
        ]
        is_sure = mine_too.has_preshared_key != its_too.has_preshared_key
        says = _DIFFER(place=link.namespace.name, there=far.namespace.name, what="preshared key")
        if mine_too.has_preshared_key or its_too.has_preshared_key:
            yield Contrast(says if is_sure else None, lines)


def _about_a_loop(link: Link, device: WireGuard, peer: Peer) -> Iterator[Contrast]:
    config, nowhere = link.namespace, "::" if ":" in peer.address else "0.0.0.0"
    port = int(peer.port) if peer.port.isdecimal() else None
    routing = config.decide(fib.Lookup(Flow("udp", nowhere, None, peer.address, port), "lo", device.mark))
    if routing and routing.rule and routing.route and routing.route.devices == [link.name]:
        mark = (
            line("tunnel", link, device)
            if device.mark
            else missing("tunnel", link, f"no fwmark on {link.name}")
        )
        rule = [line("routing-rule", link, f"{routing.rule.priority}: {routing.rule}")]
        says = _INTO_ITSELF(place=config.name, address=peer.address, dev=link.name)
        blamed = [
            line("route", link, routing.route.line),
            mark,
            *rule[: routing.rule not in fib.DEFAULT_RULES],
        ]
        yield Contrast(says, blamed, [line("tunnel", link, peer)])


def _about_the_peer(
    attempt: Attempt,
    link: Link,
    device: WireGuard,
    far: Link,
    other: WireGuard,
    address: str | None,
    *,
    must_know_it: bool,
) -> Iterator[Contrast]:
    """How one end has the other. Only the end that begins must know an endpoint."""
    words = {"dev": link.name, "place": link.namespace.name, "there": far.namespace.name, "other": far.name}
    theirs = (
        line("tunnel", far, other) if other.key else missing("tunnel", far, f"no private key on {far.name}")
    )
    if not (peer := device.peer_with(other.key)):
        meant = device.peer_for(address) or next(iter(device.peers), None)
        lacks = missing("tunnel", link, f"no peer {short(other.key)} on {link.name}")
        yield Contrast(
            _OTHER_KEY(**words),
            *(([line("tunnel", link, meant), theirs], []) if meant else ([lacks], [theirs])),
        )
        return
    mine = line("tunnel", link, peer)
    if device.peer_for(address) != peer:
        rival = [line("tunnel", link, each) for each in [device.peer_for(address)] if each]
        yield Contrast(
            _NOT_ALLOWED(**words, address=address),
            [*rival, mine],
            addresses.original_source(attempt, address),
        )
    if not must_know_it:
        return
    if not peer.address:
        yield Contrast(None, (), [mine, missing("tunnel", link, f"no endpoint for that peer of {link.name}")])
    elif not far.namespace.link_with(peer.address):
        yield _about_its_remote(attempt, link, far, peer.address, [mine])
    elif peer.port != other.port:
        yield Contrast(_DIFFER(**words, what="port"), [mine, theirs])

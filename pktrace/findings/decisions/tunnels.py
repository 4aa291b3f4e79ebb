"""Tunnels and their endpoints, and one end against the other."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.config.namespace import TUNNELS, Link
from pktrace.findings.decisions import ipsec, wireguard
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, Step, compares, line, lists, missing
from pktrace.findings.decisions.remotes import DIFFER, about_its_remote, underlay_lines
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.facts import Endpoint
from pktrace.model import Decision, Flow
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
_NO_REMOTE = Sentence(
    "{dev} in {place} has no remote for its other end, in {there}.", root_cause="tunnel-mismatch"
)
_NOT_LOCAL = Sentence(
    "{dev} in {place} sends from {address}, which {place} does not have.", root_cause="tunnel-mismatch"
)
_BOTH_EXPECT = Sentence(
    "Both ends of the tunnel expect {dev} in {place} at {address}, which {place} does not have.",
    root_cause="missing-address",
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


def _lines(link: Link, flow: Flow | None, remote: str | None) -> list[Decision]:
    """What chose the remote for that packet comes first."""
    if device := link.namespace.wireguards.get(link.name):
        peer = device.peer_for(flow.dst) if flow else None
        return [line("tunnel", link, peer or device)]
    entries = [each for each in link.namespace.forwardings if each.dev == link.name and each.remote]
    entries = [each for each in entries if remote in (None, each.remote)]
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
    """A firewall or a queue drops a tunnel's packet whatever the two ends' differences are."""
    may_blame = attempt.is_astray or attempt.cause in _IN_A_TUNNEL
    may_blame |= bool(attempt.end.carried) and attempt.cause == "no-socket"
    if not may_blame and not attempt.end.carried:
        return
    for visit in attempt.way:
        link = _tunnel_of(attempt, visit)
        later = attempt.way[attempt.way.index(visit) + 1 :]
        has_passed = any(each.unwrapped and each.inode != visit.inode and each.is_routed for each in later)
        if visit.sampled and visit.sampled.iif and visit.sampled.is_on_its_input:
            continue  # it has come out of that tunnel
        if not link or (has_passed and attempt.cause != "wireguard"):
            continue
        remote = next((each.arrived.dst for each in later if each.wrapped is visit), None)
        if not remote and any(each.inode == visit.inode and link.name in each.devices for each in later):
            # VXLAN hands a frame for its own address straight back, without wrapping it.
            remote = next(filter(link.namespace.link_with, attempt.network.remotes(link)), None)
        device = link.namespace.wireguards.get(link.name)
        if visit.sampled and device and any(each.address == visit.left.dst for each in device.peers):
            may_blame = False  # it may be the tunnel's own packet, routed back into it
        for found in _compared(attempt, visit, link, remote):
            yield found if may_blame else found._replace(says=None)
        return


def _far_end(attempt: Attempt, link: Link, address: str | None) -> Link | None:
    """Where tunnels may lead elsewhere, it must have the remote or the key. Else the only other will do."""
    network = attempt.network
    others = network.far_ends(link)
    if network.is_open:
        return next(
            (each for each in others if each.namespace.link_with(address) or _is_peer(link, each)), None
        )
    alike = [
        each for each in network.links() if each.kind == link.kind and each.namespace is not link.namespace
    ]
    others = others or (alike if len(alike) == 1 else [])
    return min(others, key=lambda each: not each.namespace.link_with(address), default=None)


def _is_peer(link: Link, other: Link) -> bool:
    mine, its = (each.namespace.wireguards.get(each.name) for each in (link, other))
    return bool(mine and its and mine.peer_with(its.key))


def _compared(attempt: Attempt, visit: Visit, link: Link, remote: str | None) -> Iterator[Contrast]:
    config, device = link.namespace, link.namespace.wireguards.get(link.name)
    peer = device.peer_for(visit.left.dst) if device else None
    far = _far_end(
        attempt, link, remote or (peer.address if peer else link.setting("remote")) or visit.left.dst
    )
    if remote and (own := config.address(remote)):
        says, lines = (
            _OWN_ADDRESS(dev=link.name, place=config.name, address=remote),
            _lines(link, visit.left, remote),
        )
        yield Contrast(says, lines[:1], [line("address", link, own), *lines[1:]])
    if far and not far.is_up:
        says = _IS_DOWN(dev=far.name, place=far.namespace.name)
        yield Contrast(says, [line("device", far, f"{far.name} state DOWN")])
    if device:
        yield from wireguard.compared(attempt, visit.left, link, device, far)
    elif far:
        yield from between(attempt, link, far, None, remote)


def between(
    attempt: Attempt, link: Link, far: Link, mac: str | None, remote: str | None = None
) -> Iterator[Contrast]:
    """For tunnels that their devices describe. A reply needs the other direction too."""
    both = [line("tunnel", each, each.tunnel_text) for each in (link, far)]
    entries = [each for each in link.namespace.forwardings if each.dev == link.name]
    is_overridden = (
        any(each.more for each in entries) or link.data.get("external") or far.data.get("external")
    )
    for mine, its, what in (("id", "id", "VNI"), ("port", "port", "port"), ("okey", "ikey", "key")):
        if link.setting(mine) != far.setting(its) and not is_overridden:
            yield Contrast(DIFFER(place=link.namespace.name, there=far.namespace.name, what=what), both)
    for one, other in ((link, far), (far, link)):
        local = one.setting("local")
        if local and local in attempt.network.remotes(other) and not attempt.network.owners(local):
            says = _BOTH_EXPECT(dev=one.name, place=one.namespace.name, address=local)
            yield Contrast(says, underlay_lines(one, local), both)
    yield from _towards(attempt, link, far, [remote] if remote else attempt.network.remotes(link))
    if attempt.network.remotes(far) or not far.data.get("learning"):
        yield from _towards(attempt, far, link, attempt.network.remotes(far))
    if entries and not {mac or far.mac, _NO_MAC} & {each.mac for each in entries}:
        lacks = missing("bridge", link, f"no forwarding entry for {mac or far.mac} on {link.name}")
        yield Contrast(None, (), [line("bridge", link, entries[0]), lacks])
    yield Contrast(None, (), both)


def _towards(attempt: Attempt, link: Link, far: Link, remotes: list[str]) -> Iterator[Contrast]:
    words = {"dev": link.name, "place": link.namespace.name, "there": far.namespace.name}
    own, local = [line("tunnel", link, link.tunnel_text)], link.setting("local")
    if local and not link.namespace.link_with(local):
        yield Contrast(_NOT_LOCAL(**words, address=local), own, underlay_lines(link, local))
    if not remotes and not link.setting("group") and not link.data.get("external"):
        lacks = missing("bridge", link, f"no forwarding entry with a dst on {link.name}")
        yield Contrast(_NO_REMOTE(**words), [lacks], own)
    elif remotes and not any(map(far.namespace.link_with, remotes)):
        yield about_its_remote(attempt, link, far, remotes[0], _lines(link, None, remotes[0]))

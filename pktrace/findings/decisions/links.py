"""The way from a device to its next hop: neighbour entries, bridges and their VLANs, and devices' states."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.config import vlans
from pktrace.config.entries import Neighbour
from pktrace.config.namespace import TUNNELS, Link
from pktrace.config.network import Segment
from pktrace.findings.decisions import addresses, nat, tunnels
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import (
    Contrast,
    Rank,
    Step,
    compares,
    line,
    lists,
    missing,
    unless,
)
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Remark, Sentence
from pktrace.model import Decision
from pktrace.subsystems.ip.groups import may_reach_many
from pktrace.subsystems.link import neighbour
from pktrace.wire import Message

_ON_THE_LINK = ("bridge-vlan", "peer-refused", "unknown-vni", "bridge-port-locked")

_STALE = Sentence(
    "It leads to {reached}, and the address is on {owner}. Announce the address there, or run "
    "`in place: ip neigh del {address} dev {dev}`.",
    root_cause="stale-neighbour",
    headline="{traffic} went to the wrong host: the neighbour entry for {address} in {place} is out of date",
    check="in place: ip neigh show {address}",
)
_OTHER_MAC = Sentence(
    "The neighbour entry for {address} in {place} has another link address than {dev} in {owner}, which has "
    "{address}. Correct or delete it.",
    root_cause="stale-neighbour",
)
_TWO_ON_THE_LINK = Sentence(
    "Both {first} and {second} have {address} on that link. Remove it from one.",
    root_cause="duplicate-address",
)
_IS_DOWN = Sentence(
    "The path to {address} is through {dev} in {place}, which is down.", root_cause="device-down"
)
_VLANS_DIFFER = Sentence(
    "The VLANs on the path to {address}, on {dev} in {owner}, do not fit together.",
    root_cause="vlan-mismatch",
)
_NOT_A_PORT = Sentence(
    "{address} is on {dev} in {owner}, which {port} in {place} would lead to if it were a port of {bridge}.",
    root_cause="not-in-bridge",
)
_OTHER_BRIDGE = Sentence(
    "{address} is on {dev} in {owner}, which is on another bridge of {place}.", root_cause="not-in-bridge"
)
_OTHER_ENTRY = Sentence(
    "A static forwarding entry in {place} sends the frames for {address} to another port than its owner's.",
    root_cause="stale-forwarding-entry",
)


@lists
def neighbour_entry(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    """One that the kernel has learnt by itself is no decision until it is wrong."""
    if way_on := attempt.exit_of(visit):
        entry = way_on[0].namespace.neighbours.get((way_on[1], way_on[0].name))
        if entry and entry.is_permanent:
            yield Step(line("neighbour", visit, entry))


def _hand_overs(attempt: Attempt) -> Iterator[tuple[Visit, Link, str, Visit | None]]:
    """Each visit that was routed on, with its device, its next hop, and the visit at which IP next had it."""
    routed = [each for each in attempt.way if each.is_routed and not _is_a_solicitation(each)]
    for at, visit in enumerate(routed):
        way_on = attempt.exit_of(visit)
        if way_on and visit.oif and not may_reach_many(way_on[1]):
            alike = (each for each in routed[at + 1 :] if bool(each.carried) == bool(visit.carried))
            yield visit, *way_on, next(alike, None)


def _is_a_solicitation(visit: Visit) -> bool:
    message = visit.headers and visit.headers.message
    return message in (Message.NEIGHBOUR_SOLICITATION, Message.NEIGHBOUR_ADVERTISEMENT)


@compares(Rank.SEEN)
def with_the_owner_of_the_next_hop(attempt: Attempt) -> Iterator[Contrast]:
    """The frame went to another host than the one that has the address."""
    has_failed = attempt.is_astray or attempt.cause in nat.NOT_TAKEN
    for visit, link, address, after in _hand_overs(attempt) if has_failed else ():
        owners = [each for each in attempt.network.neighbours(link) if each.has(address) and each.is_up]
        entry, reached = link.namespace.neighbours.get((address, link.name)), after and attempt.config(after)
        if len({each.namespace for each in owners}) > 1 and after in (None, attempt.end):
            says = _TWO_ON_THE_LINK(
                first=owners[0].namespace.name, second=owners[1].namespace.name, address=address
            )
            yield Contrast(says, [line("address", each, each.namespace.address(address)) for each in owners])
        elif owners and entry and link.uses_arp and _leads_elsewhere(entry, owners[0]):
            words = {"address": address, "place": visit.netns, "owner": owners[0].namespace.name}
            lines = [line("neighbour", visit, entry)], [_with_its_mac(owners[0], address)]
            if reached and not reached.link_with(address) and after and after is attempt.end:
                yield Contrast(_STALE(**words, reached=after.netns, dev=link.name), *lines)
            elif not after:
                yield Contrast(_OTHER_MAC(**words, dev=owners[0].name), *lines)


def _leads_elsewhere(entry: Neighbour, owner: Link) -> bool:
    """A host answers ARP for all its addresses on each of its devices, so a learnt entry may have any."""
    devices = [owner] if entry.is_permanent else owner.namespace.links.values()
    return bool(entry.mac) and all(each.mac != entry.mac for each in devices)


def _with_its_mac(link: Link, address: str) -> Decision:
    return line("address", link, link.namespace.address(address), f"link address {link.mac}")


def _last_hand_over(attempt: Attempt) -> tuple[Visit, Link, str] | None:
    """The one that failed. A tunnel's packet that has arrived is not it."""
    if not attempt.is_astray and attempt.cause not in _ON_THE_LINK:
        return None
    failed = [each[:3] for each in _hand_overs(attempt) if not each[3]]
    failed = [each for each in failed if not each[0].carried or attempt.end.carried]
    return failed[-1] if failed else None


def wire_to_the_next_hop(attempt: Attempt) -> tuple[str, list[Link]] | None:
    """Its address, and the devices that lead there, if its owner has been surveyed."""
    if not (found := _last_hand_over(attempt)):
        return None
    segment, address = attempt.network.segment(found[1]), found[2]
    return next(((address, segment.path_to(each)) for each in segment.ends if each.has(address)), None)


@compares(Rank.MISMATCH)
def with_the_wiring(attempt: Attempt) -> Iterator[Contrast]:
    """What stands between a device and the owner of its next hop."""
    if not (found := _last_hand_over(attempt)):
        return
    _, link, address = found
    segment = attempt.network.segment(link)
    if owner := next((each for each in segment.ends if each.has(address)), None):
        yield from _obstacles(attempt, segment.path_to(owner), address)
        for own in link.addresses_like(address) if owner.namespace is not link.namespace else ():
            yield from addresses.both_have(owner.namespace, own.address, [link])
        yield Contrast(None, (), addresses.lines_of(owner, address)[:1])
    else:
        for owner in attempt.network.owners(address):
            yield from _gaps(segment, attempt.network.segment(owner), address)


@compares(Rank.ABSENCE)
def with_who_is_on_the_link(attempt: Attempt) -> Iterator[Contrast]:
    if not (found := _last_hand_over(attempt)) or not found[1].uses_arp:
        return
    visit, link, address = found
    segment, routing = attempt.network.segment(link), attempt.routing(visit)
    if any(each.has(address) for each in segment.ends) or not routing or not routing.route:
        return
    is_a_gateway = address != visit.routed.dst
    chosen_by = [line("route", visit, routing.route.line)] if is_a_gateway else _chooser_of(attempt, visit)
    others = attempt.network.neighbours(link) or [
        each for each in segment.ends if each.namespace is not link.namespace
    ]
    found_here = addresses.unowned(attempt, address, chosen_by, others)
    # Beyond a card, only silence says that nobody has it.
    is_certain = not segment.is_open or attempt.cause in ("neighbour-failed", "awaiting-neighbour")
    is_explained = attempt.subcause in (neighbour.REQUEST_IGNORED.subcause, neighbour.REPLY_LOST.subcause)
    if not is_certain or is_explained:
        yield found_here._replace(says=None)
    elif segment.is_open:  # the host that lacks it may be out of sight, so no line is singled out
        yield Contrast(found_here.says, (), [*found_here.blamed, *found_here.shown])
    else:
        yield found_here


def _chooser_of(attempt: Attempt, visit: Visit) -> list[Decision]:
    """The line that made its destination what it is. None did if the sender chose it."""
    address = visit.routed.dst
    outer = next((each for each in attempt.way if each.wrapped and each.arrived.dst == address), None)
    return tunnels.remote_lines(attempt, outer) if outer else nat.chooser_of(attempt, address)


def _obstacles(attempt: Attempt, path: Sequence[Link], address: str) -> Iterator[Contrast]:
    owner = {"address": address, "dev": path[-1].name, "owner": path[-1].namespace.name}
    for link in path:
        if not link.is_up:
            says = _IS_DOWN(address=address, dev=link.name, place=link.namespace.name)
            yield Contrast(
                unless(attempt.cause == "device-down", says),
                [line("device", link, f"{link.name} state DOWN")],
            )
    if not vlans.carries(path) or not vlans.carries(path[::-1]):
        yield _about_the_vlans(path, _VLANS_DIFFER(**owner))
    for before, link in zip(path, path[1:]):
        if before.kind in TUNNELS and link.kind == before.kind:
            yield from tunnels.between(attempt, before, link, path[-1].mac)
        entries = before.namespace.forwardings if link.master == before.name else ()
        for entry in (each for each in entries if each.mac == path[-1].mac and each.dev != link.name):
            yield Contrast(
                _OTHER_ENTRY(place=link.namespace.name, address=address), [line("bridge", link, entry)]
            )


def _about_the_vlans(path: Sequence[Link], says: Remark) -> Contrast:
    """Those are blamed that lack the VLAN which most others have; all, if none has a majority."""
    members = list(dict.fromkeys(port for each in vlans.crossings(path) for port in each[1:]))
    tagging = {link: link.data.get("id", 0) for link in path if link.kind == "vlan"}
    used = [*tagging.values(), *(vlan.first for each in members for vlan in each.vlans if vlan.is_pvid)]
    used += [vlan.first for each in members for vlan in each.vlans]

    def has(link: Link, number: int) -> bool:
        return tagging[link] == number if link in tagging else link.vlan(number) is not None

    votes = {
        number: sum(has(each, number) for each in (*tagging, *members)) for number in used if number != 1
    }
    best = max(votes, key=votes.__getitem__, default=1)
    is_clear = list(votes.values()).count(votes.get(best, 0)) == 1
    lacking = [each for each in (*members, *tagging) if not has(each, best)]
    # Such a port sends the VLAN's frames without a tag and takes them back into another, or the reverse.
    lopsided = [each for each in members if (own := each.vlan(best)) and own.is_untagged != own.is_pvid]
    suspects = (is_clear and (lacking or lopsided)) or [*lacking, *members, *tagging]
    blamed = [missing("bridge", each, f"no vid {best} on {each.name}") for each in lacking if each in members]
    blamed += [
        _vlan_line(each) for each in suspects if each in tagging or any(v.last != 1 for v in each.vlans)
    ]
    return Contrast(says, blamed, [_vlan_line(each) for each in (*tagging, *members)])


def _vlan_line(link: Link) -> Decision:
    if link.kind == "vlan" and not link.vlans:
        return line("device", link, f"{link.name} link {link.lower_name} type vlan id {link.data.get('id')}")
    return line("bridge", link, f"dev {link.name} {', '.join(map(str, link.vlans[:5])) or 'without a VLAN'}")


def _gaps(near: Segment, far: Segment, address: str) -> Iterator[Contrast]:
    """One namespace has a device of each, and would join them with one more port."""
    owner = {"address": address, "dev": far.links[0].name, "owner": far.links[0].namespace.name}
    for one, other in ((near, far), (far, near)):
        for bridge in (each for each in one.links if each.kind == "bridge"):
            beside = [each for each in other.links if each.namespace is bridge.namespace]
            place = bridge.namespace.name
            for port in (each for each in beside if _is_loose(each, address)):
                says = _NOT_A_PORT(**owner, port=port.name, place=place, bridge=bridge.name)
                yield Contrast(says, [missing("bridge", port, f"{port.name} has no master {bridge.name}")])
                return
            if (
                any(each.kind == "bridge" for each in beside)
                and bridge.namespace is not near.links[0].namespace
            ):
                ports = [*one.path_to(bridge), *beside]
                ports = [each for each in ports if each.is_port and each.namespace is bridge.namespace]
                lines = [line("bridge", each, f"{each.name} master {each.master}") for each in ports]
                yield Contrast(_OTHER_BRIDGE(**owner, place=place), lines[:3])
                return


def _is_loose(link: Link, address: str) -> bool:
    is_a_parent = any(
        each.lower_name == link.name and each.kind == "vlan" for each in link.namespace.links.values()
    )
    return link.kind != "bridge" and not (link.master or link.addresses_like(address) or is_a_parent)

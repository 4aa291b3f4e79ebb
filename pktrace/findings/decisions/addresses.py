"""Who chose an address, and who really has it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pktrace.config.addresses import common_bits, is_specified
from pktrace.config.namespace import Link, Namespace
from pktrace.findings.decisions import nat
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, Step, compares, line, lists, missing
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Sentence
from pktrace.model import Decision

_MAX_CANDIDATES = 2

_NOBODY_HAS_IT = Sentence(
    "{address} comes from the {chooser} in {place}. Either that is wrong, or its host is down or "
    "lacks the address.",
    root_cause="unowned-address",
)
_NOT_ITS_ADDRESS = Sentence(
    "The route in {place} sends traffic for {address} to {there}, and {there} does not have that address.",
    root_cause="unowned-address",
)
_HAS_NONE = Sentence("{dev} in {place} has no {family} address.", root_cause="missing-address")
_TWO_OWNERS = Sentence(
    "Both {first} and {second} have {address}, and {first} took the packet. Remove it from one.",
    root_cause="duplicate-address",
)
_ALSO_ITS_OWN = Sentence(
    "Both {first} and {second} have {address}. Remove it from one.", root_cause="duplicate-address"
)
_CHOOSERS = {"nat": "NAT rule", "ipvs": "IPVS service", "ipsec": "IPsec state"}


def family_of(address: str | None) -> str:
    return "IPv6" if ":" in (address or "") else "IPv4"


def lines_of(link: Link, like: str | None) -> list[Decision]:
    """Its addresses of that family, the most similar first, or that it has none."""
    found = sorted(link.addresses_like(like), key=lambda each: -common_bits(each.address, like))
    lacks = missing("address", link, f"no {family_of(like)} address on {link.name}")
    if (
        not found
        and ":" in (like or "")
        and (switch := link.namespace.switched_on("disable_ipv6", link.name))
    ):
        return [line("setting", link, switch)]
    return [line("address", link, each) for each in found[:_MAX_CANDIDATES]] or [lacks]


def source_line(attempt: Attempt, visit: Visit) -> list[Decision]:
    config = attempt.config(visit)
    found = config.address(visit.arrived.src) if config and visit.is_origin else None
    return [line("address", visit, found, "its source")] if found else []


def original_source(attempt: Attempt, address: str | None) -> list[Decision]:
    """The line that gave the packet that source."""
    origins = (each for each in reversed(attempt.visits) if each.arrived.src == address)
    lines = (line for visit in origins for line in source_line(attempt, visit))
    return nat.chooser_of(attempt, address, as_source=True) or list(lines)[:1]


@lists
def source_address(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    """It is a decision only where the device has another, or where it is another device's."""
    link = attempt.link(visit, visit.oif)
    own = [each.address for each in link.addresses_like(visit.arrived.src)] if link else None
    if (
        own is not None
        and not visit.is_reply
        and own != [visit.arrived.src]
        and visit.arrived.src != visit.arrived.dst
    ):
        yield from map(Step, source_line(attempt, visit))


def candidates(links: Iterable[Link], address: str) -> list[Decision]:
    """Of those that might be meant to have it: the ones with a similar address, and the ones with none."""

    def likeness(link: Link) -> int:
        return max((common_bits(each.address, address) for each in link.addresses_like(address)), default=999)

    meant = (link for link in links if link.addresses_like(address) or _is_idle(link, address))
    ordered = sorted(meant, key=likeness, reverse=True)
    return [lines_of(link, address)[0] for link in ordered[:_MAX_CANDIDATES]]


def _is_idle(link: Link, address: str) -> bool:
    """A bridge, a trunk or a tunnel has its use without an address."""
    others = link.namespace.links.values()
    is_a_parent = any(each.lower_name == link.name and each.kind != "veth" for each in others)
    is_in_a_router = any(each.addresses_like(address) for each in others if each.kind != "loopback")
    return not is_a_parent and (link.kind != "bridge" or is_in_a_router)


def unowned(attempt: Attempt, address: str, chosen_by: list[Decision], links: Iterable[Link]) -> Contrast:
    """Two mistakes look alike here: a wrong address in a line, and a host that lacks the right one."""
    links = list(links)
    found = candidates(links, address)
    if chosen_by:
        kind, place = chosen_by[0].kind, chosen_by[0].netns
        says = _NOBODY_HAS_IT(address=address, chooser=_CHOOSERS.get(kind, kind), place=place)
        is_as_likely = bool(found) and (len(links) == 1 or found[0].missing or found[0].kind == "setting")
        return Contrast(says, [*chosen_by, *found[:is_as_likely]], found)
    if found and len(links) == 1 and not links[0].addresses_like(address):
        return Contrast(_HAS_NONE(dev=links[0].name, place=found[0].netns, family=family_of(address)), found)
    return Contrast(None, (), found)


@compares(Rank.DETOUR)
def with_a_host_that_lacks_it(attempt: Attempt) -> Iterator[Contrast]:
    """It was routed to a namespace that neither has the address nor knows a way on."""
    end, dst = attempt.end, attempt.end.routed.dst
    config = attempt.config(end)
    if not attempt.is_astray or not config or not dst or attempt.network.owners(dst) or not end.is_routed:
        return
    if end.is_delivered or ((way_on := attempt.exit_of(end)) and way_on[1] == dst):
        return  # links.py looks at who is on that link
    everywhere = [link for link in attempt.network.links() if not link.is_port and link.addresses_like(dst)]
    similar = [each for each in everywhere if any(_is_similar(own.address, dst) for own in each.addresses)]
    if chosen_by := nat.chooser_of(attempt, dst):
        found = unowned(attempt, dst, chosen_by, similar)
        yield found._replace(says=None) if attempt.network.is_open else found
        return
    yield Contrast(None, (), [] if attempt.network.is_open else candidates(similar, dst))
    for visit, _ in attempt.configured(attempt.way):
        yield from _with_the_end_of_its_route(attempt, visit, dst)


def _is_similar(address: str, other: str) -> bool:
    return common_bits(address, other) >= (48 if ":" in other else 16)


def _with_the_end_of_its_route(attempt: Attempt, visit: Visit, dst: str) -> Iterator[Contrast]:
    routing, way_on = attempt.routing(visit), attempt.exit_of(visit)
    if not routing or not routing.route or not routing.route.length or not way_on or visit.routed.dst != dst:
        return
    for link in attempt.network.owners(way_on[1])[:1] if way_on[1] != dst else ():
        there = link.namespace
        if not there.forwards(dst) and not there.services:
            lacks = missing("address", there, f"no address {dst}")
            says = _NOT_ITS_ADDRESS(place=visit.netns, there=there.name, address=dst)
            yield Contrast(says, [line("route", visit, routing.route.line), lacks])


@compares(Rank.MISMATCH)
def with_another_owner(attempt: Attempt) -> Iterator[Contrast]:
    """The packet was taken by a namespace that has its destination, and so has one with the service."""
    end, flow = attempt.end, attempt.end.routed
    config = attempt.config(end)
    if not config or not is_specified(flow.dst) or attempt.cause not in ("no-socket", "refused"):
        return
    mine = config.address(flow.dst)
    others = [each for each in attempt.network.owners(flow.dst) if each.kind != "loopback"]
    for other in others if mine and mine.dev != "lo" else ():
        is_served = other.namespace.listens_to(flow)
        if other.namespace is not config and is_served:
            says = _TWO_OWNERS(first=config.name, second=other.namespace.name, address=flow.dst)
            yield Contrast(
                says, [line("address", end, mine), line("address", other, other.namespace.address(flow.dst))]
            )
            return


@compares(Rank.MISMATCH)
def with_the_source(attempt: Attempt) -> Iterator[Contrast]:
    """A host takes nothing that comes from an address of its own."""
    end, config = attempt.end, attempt.config(attempt.end)
    if config and attempt.cause == "martian" and not end.is_origin:
        yield from both_have(config, end.arrived.src, attempt.network.owners(end.arrived.src))


def both_have(config: Namespace, address: str | None, links: Iterable[Link]) -> Iterator[Contrast]:
    """For an address that one of those devices sends from."""
    other = next((each for each in links if each.namespace is not config), None)
    if other and (own := config.address(address)):
        says = _ALSO_ITS_OWN(first=config.name, second=other.namespace.name, address=address)
        yield Contrast(
            says, [line("address", config, own), line("address", other, other.namespace.address(address))]
        )

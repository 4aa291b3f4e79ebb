"""What tunnels of every kind have in common, where one end is held against the other."""

from __future__ import annotations

from pktrace.config.namespace import TUNNELS, Link
from pktrace.findings.decisions import addresses
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast
from pktrace.findings.declarations import Sentence
from pktrace.model import Decision

DIFFER = Sentence(
    "The two ends of the tunnel, in {place} and {there}, differ in their {what}.",
    root_cause="tunnel-mismatch",
)
_OTHER_REMOTE = Sentence(
    "{dev} in {place} sends to {address}, which {there} does not have, where its other end is.",
    root_cause="tunnel-mismatch",
)


def underlay_lines(link: Link, like: str) -> list[Decision]:
    """The address of that tunnel's namespace that comes nearest."""
    others = (each for each in link.namespace.links.values() if each.kind not in (*TUNNELS, "loopback"))
    usable = (
        each for each in others if each.addresses_like(like) or not (each.is_port or each.kind == "bridge")
    )
    return addresses.candidates(usable, like)[:1]


def about_its_remote(attempt: Attempt, link: Link, far: Link, remote: str, lines: list[Decision]) -> Contrast:
    """For a remote that the other end does not have. NAT on the way may be meant to lead there."""
    network = attempt.network
    bare = (
        each for each in far.namespace.links.values() if not each.is_port and not each.addresses_like(remote)
    )
    for each in bare if not network.owners(remote) else ():
        belongs_there = any(other.holds_prefix_of(remote) for other in network.neighbours(each))
        if belongs_there and (found := addresses.unowned(attempt, remote, [], [each])).says:
            return found._replace(shown=lines)
    says = _OTHER_REMOTE(dev=link.name, place=link.namespace.name, there=far.namespace.name, address=remote)
    may_be_translated = attempt.network.is_open or any(each.rewrites for each in attempt.way if each.carried)
    return Contrast(
        None if may_be_translated else says, lines[:1], [*underlay_lines(far, remote), *lines[1:]]
    )

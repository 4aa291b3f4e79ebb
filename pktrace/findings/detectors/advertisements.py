"""A missing IPv6 route or address, tied to the router advertisements that should have given it."""

from __future__ import annotations

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence, verdicts
from pktrace.findings.facts import Site
from pktrace.findings.incident import Incident
from pktrace.findings.rules import annotates
from pktrace.flows.history import Advertisement
from pktrace.subsystems.ip import routing
from pktrace.subsystems.link.advertisements import IGNORED_WHOLE
from pktrace.subsystems.transport import calls

_NO_ROUTE = ((routing.NO_ROUTE.name, None), (routing.NO_ROUTE.name, routing.NO_TABLE_HAS_ONE.subcause))
_NO_WAY_BACK = verdicts(routing.NO_WAY_BACK)

_IGNORED = "{netns} has no IPv6 {lack}, and ignores the router advertisements on {dev}"
_WAS_DROPPED = Sentence(
    "A router advertisement from {router} had been dropped {where}.", root_cause="ra-dropped"
)
_OFFERS_NONE = Sentence(
    "The advertisement from {router} on {dev} offered no default route: its router lifetime is 0.",
    root_cause="ra-no-router",
)


def _lack(incident: Incident) -> str | None:
    kind = incident.root.kind
    if (kind.cause, kind.subcause) in _NO_ROUTE or _NO_WAY_BACK.picks(kind):
        return "default route"
    return "address" if (kind.cause, kind.subcause) == (calls.NO_SOURCE.name, None) else None


def _of(advertisement: Advertisement, lack: str) -> Remark | None:
    verdict, router = advertisement.verdict, advertisement.router
    if not advertisement.lifetime and lack != "address":
        return _OFFERS_NONE(router=router, dev=verdict.dev)
    if verdict.kind == "dropped":
        return _WAS_DROPPED(router=router, where=Site.of(verdict))
    if not verdict.subcause or (lack == "address" and verdict.subcause not in IGNORED_WHOLE):
        return None
    facts = {"lack": lack, "dev": verdict.dev, "router": router, "why": verdict.explanation}
    return Remark(
        "An advertisement had come from {router}. {why}", facts, "ra-ignored", _IGNORED, "ip -6 route show"
    )


@annotates(sets_apart=True)
def with_the_advertisement_before_it(incident: Incident, case: FlowCase) -> Remark | None:
    root, dst = incident.root, case.addresses.dst or ""
    if ":" not in dst or routing.is_link_local(dst) or not (lack := _lack(incident)):
        return None
    seen = case.history.advertisements_in(root.host, root.netns)
    offers = [each for each in seen if each.lifetime] or seen
    remarks = [_of(each, lack) for each in offers]
    # Where one was accepted, something else has removed its route.
    return remarks[-1] if remarks and all(remarks) else None

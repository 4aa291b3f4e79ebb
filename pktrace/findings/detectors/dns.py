"""DNS errors, and those that a resolver meets on its way through the search domains."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Kind, Remark, Sentence, Symptom
from pktrace.findings.evidence import SECOND
from pktrace.findings.facts import Query, Subject
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.findings.rules import NOT_YET, Undecided, annotates, detects, harmless
from pktrace.flows.state import Protocol, lookup_of
from pktrace.subsystems.transport.resolver import search_domains

_SEARCH_NS = 2 * SECOND  # a resolver tries the next name at once
_DELIVERED = "The query was not lost: this is its answer."

DNS_ERROR = Symptom(
    "dns-error", "The {query} for {subjects} {was} answered with {result} by {server}", _DELIVERED
)
_CHECKED = {
    result: DNS_ERROR.variant(f"{_DELIVERED} {meaning}", subcause=result.lower())
    for result, meaning in {
        "REFUSED": "Servers say that to a client that they do not serve, or if they have nobody to ask.",
        "SERVFAIL": "Mostly the server got no answer itself, or could not validate one. See its log.",
        "NXDOMAIN": "The server says that there is no such name, and no search domain was seen to help.",
    }.items()
}
NXDOMAIN = _CHECKED["NXDOMAIN"]
_CHECK = "dig @{server_address} -q {name} -t {type}"
_SEARCHED = Sentence("The resolver tried {subjects} on its way through the search domains")
_NOT_ASKED = Sentence(
    "The same client then resolved {other}. That would make this harmless if both end in its search domains, "
    "which the trace does not have."
)


@detects(Protocol.DNS)
def in_an_answer(case: FlowCase) -> Iterator[Observation]:
    answer, lookup = case.server.last, lookup_of(case.client, case.server)
    if not answer or not lookup or lookup.result in (None, "NOERROR") or answer.is_lost:
        return
    if (lookup.result, lookup.type) == ("NXDOMAIN", "PTR"):
        return
    symptom, server = _CHECKED.get(str(lookup.result), DNS_ERROR), case.address_of(case.server)
    facts = {"result": lookup.result, "server": server, "server_address": server.address}
    found = case.observe(symptom, answer, answer.verdict.netns, **facts, name=lookup.name, type=lookup.type)
    found.kind = Kind(symptom, "dns-error", str(lookup.result).lower(), symptom.kind.severity)
    found.subjects = {Subject(Query(lookup.name or "a name", lookup.type)): None}
    if lookup.name and lookup.type and lookup.name[0] != "-" and answer.verdict.socket:
        found.check = _CHECK
    yield found


def _resolved_next(error: Observation, case: FlowCase) -> list[str]:
    """The names with the same first label that the same client resolved right after this one."""
    query, name = case.client.first, str(error.facts["name"] or "").lower()
    if not query or not name:
        return []
    spans = case.history.lookups_like(case.client, case.addresses, name).items()
    # Some resolvers ask for all of them at once.
    since_ns, until_ns = query.time_ns - _SEARCH_NS // 20, error.last_ns + _SEARCH_NS
    return [
        other
        for other, span in spans
        if other != name and span.last_ns >= since_ns and span.first_ns <= until_ns
    ]


def _is_nested(name: str, other: str) -> bool:
    """Whether one has more labels than the other, after a common start: search domains mostly nest so."""
    short, long = sorted((name.split("."), other.split(".")), key=len)
    splits = range(1, len(short) + 1) if len(short) < len(long) else ()
    return any(long[:at] + long[len(long) - len(short) + at :] == short for at in splits)


def _bases(name: str, domains: list[str]) -> set[str]:
    return {name} | {name.removesuffix(f".{domain}") for domain in domains}


def _domains_of(case: FlowCase) -> list[str] | None:
    query = case.client.first
    answer = case.ask(query, search_domains, query.sender.pid) if query and query.sender else None
    return answer.domains if answer else None


@harmless(NXDOMAIN, within_ns=_SEARCH_NS + SECOND)
def if_a_search_domain_helped(error: Observation, case: FlowCase) -> Remark | Undecided:
    name, others = str(error.facts["name"]).lower(), _resolved_next(error, case)
    if others and (domains := _domains_of(case)):
        is_one_search = any(_bases(name, domains) & _bases(other, domains) for other in others)
        return _SEARCHED() if is_one_search or any(_is_nested(name, other) for other in others) else NOT_YET
    return _SEARCHED() if any(_is_nested(name, other) for other in others) else NOT_YET


@annotates()
def if_the_search_domains_are_unknown(incident: Incident, case: FlowCase) -> Remark | None:
    root = incident.root
    others = _resolved_next(root, case) if NXDOMAIN.picks(root.kind) and root.kind.symptom is NXDOMAIN else []
    if others and not any(_is_nested(str(root.facts["name"]).lower(), each) for each in others):
        return _NOT_ASKED(other=others[0]) if _domains_of(case) is None else None
    return None

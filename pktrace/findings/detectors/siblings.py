"""A failure, compared with a flow that was answered and differs from it in one thing."""

from __future__ import annotations

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.detectors.silence import UNANSWERED
from pktrace.findings.facts import Count, Endpoint
from pktrace.findings.incident import Incident
from pktrace.findings.rules import annotates
from pktrace.flows.history import backend_of, size_of
from pktrace.flows.state import lookup_of

_LARGE = 512  # bytes; nothing on a path tells smaller packets apart by their size

_OTHER_BACKEND = Sentence("Its back end was {backend}. Another one of {service}, {other}, answered.")
_OTHER_TYPE = Sentence("The same server answered the {other} query for {name}, but not {type}.")
_TYPE_IGNORED = Sentence(
    "It read the query for {name}. Make it answer {type} queries, with an empty answer if it has no record.",
    headline="{server} reads {type} queries and does not answer them, though it answers {other}",
    root_cause="query-type-ignored",
)
_OTHER_FAMILY = Sentence("Over {family}, {other} answered the same client.")
_SMALLER = Sentence("One of {other} bytes was answered, and this had {size}.")


def _has_failed(incident: Incident) -> bool:
    return bool(incident.failures or incident.root.calls)


@annotates(sets_apart=True)
def with_the_type_that_is_answered(incident: Incident, case: FlowCase) -> Remark | None:
    query, lookup = case.client.first, lookup_of(case.client, case.server)
    if not query or not lookup or not UNANSWERED.picks(incident.root.kind):
        return None
    if not (other := _answered_type(case)) or not query.verdict.socket or query.verdict.unread:
        return None
    return _TYPE_IGNORED(server=case.party(case.server), name=lookup.name, type=lookup.type, other=other)


def _answered_type(case: FlowCase) -> str | None:
    """None also if this type was answered at another time, as it is where queries are just lost."""
    lookup = lookup_of(case.client, case.server)
    if not lookup or not lookup.name or not lookup.type or lookup.result == "NOERROR":
        return None
    if case.history.has_answered_type(case.addresses, lookup.type):
        return None
    return next(iter(case.history.types_answered(case.addresses, lookup.name)), None)


def _of_its_type(incident: Incident, case: FlowCase) -> Remark | None:
    lookup, other = lookup_of(case.client, case.server), _answered_type(case)
    if not lookup or not other or lookup.result or any(each.headline for each in incident.remarks):
        return None
    return _OTHER_TYPE(other=other, name=lookup.name, type=lookup.type)


def _of_its_backend(case: FlowCase) -> Remark | None:
    backend, working = backend_of(case.client, case.addresses), case.history.backends_of(case.addresses)
    if not backend or not working or backend in working:
        return None
    return _OTHER_BACKEND(backend=Endpoint(*backend), service=case.service, other=Endpoint(*min(working)))


def _of_its_size(incident: Incident, case: FlowCase) -> Remark | None:
    size, other = size_of(case.client), case.history.largest_answered(case.addresses)
    if other is None or size <= other or size < _LARGE or incident.root.kind.cause == "too-big":
        return None
    return _SMALLER(size=Count(size), other=Count(other))


def _of_its_family(incident: Incident, case: FlowCase) -> Remark | None:
    if not (other := case.history.in_the_other_family(incident.root.host, case.client, case.server)):
        return None
    return _OTHER_FAMILY(family="IPv6" if ":" in str(other[0]) else "IPv4", other=Endpoint(*other))


@annotates()
def with_a_sibling_that_works(incident: Incident, case: FlowCase) -> Remark | None:
    if not _has_failed(incident):
        return None
    return (
        _of_its_backend(case)
        or _of_its_type(incident, case)
        or _of_its_size(incident, case)
        or _of_its_family(incident, case)
    )

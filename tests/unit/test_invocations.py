"""The calls of --uprobe, from their records to each output."""

import io
import json
from dataclasses import replace

import pytest

from pktrace import abi
from pktrace.api.log import Snapshot
from pktrace.api.view import Trace
from pktrace.findings.engine import Engine
from pktrace.model import Family, Invocation, Process
from pktrace.output.formats.json_lines import JsonOutput
from pktrace.output.text.findings import findings_text
from pktrace.output.text.flat import FlatOutput
from pktrace.output.text.output import TextOutput
from pktrace.packets.pipeline import Pipeline
from pktrace.stream.records import Traced, Uprobed
from pktrace.typed import Malformed
from tests.unit import builders as b
from tests.unit import streams as s

LOOKUP = Invocation(
    1, "node1", "/lib/libc.so.6", "getaddrinfo", b.CURL, b.START_NS, 5 * 10**9, -3, "EAI_AGAIN"
)
RETURN = "getaddrinfo of curl[812], which sent #1, took 5.0 s and failed (EAI_AGAIN)"


def query(number=1, within=LOOKUP):
    return b.dropped(number, flow=b.DNS, sender=b.CURL, within=within)


def printed(kind, *events):
    """With two hosts, so that nothing is sorted by time."""
    stream = io.StringIO()
    b.play(kind(stream) if kind is JsonOutput else kind(stream, stream), b.trace(b.header("node2"), *events))
    return stream.getvalue()


@pytest.mark.parametrize("place", [0, 1])
def test_a_return_follows_its_packet_whichever_comes_first(place):
    events = [query(1), query(2)]
    events.insert(place, LOOKUP)
    for kind in (TextOutput, FlatOutput):
        before, _ = " ".join(printed(kind, *events).split()).split(RETURN)
        assert "DROPPED" in before
    kinds = [json.loads(line)["type"] for line in printed(JsonOutput, *events).splitlines()]
    assert kinds == ["header", "host", "packet", "invocation", "packet", "summary"]


@pytest.mark.parametrize("kind", [TextOutput, FlatOutput, JsonOutput])
def test_a_return_whose_packets_are_not_shown_is_not_either(kind):
    assert "getaddrinfo" not in printed(kind, LOOKUP, b.dropped(2))


def test_the_story_of_the_api_has_the_return_after_the_last_packet():
    families = [query(1), query(2), query(3, replace(LOOKUP, id=3, duration_ns=None))]
    story = Trace(lambda: Snapshot(families, [b.header()])).story()
    assert story.endswith(RETURN + "\n") and story.count("which sent") == 1


def test_a_finding_and_its_conversation_name_the_call():
    conclusion = b.play(Engine(), [b.header(), query()]).conclude(b.summary())
    [finding], [conversation] = conclusion.findings, conclusion.conversations
    assert finding.within == (LOOKUP,) and conversation.within == LOOKUP
    assert finding.explanation.startswith(
        "It happened in the call getaddrinfo of curl[812], which took 5.0 s"
    )


def test_the_names_of_a_function_and_its_caller_stay_text():
    hostile = replace(LOOKUP, host=b.HOSTILE, function=b.HOSTILE, process=Process(1, b.HOSTILE))
    events = [query(within=hostile), hostile]
    conclusion = b.play(Engine(), [b.header(), *events]).conclude(b.summary())
    texts = (printed(TextOutput, *events), printed(FlatOutput, *events), findings_text(conclusion))
    assert not b.controls("".join(texts))


def analysed(*events):
    names = {"functions": {1: Traced("ip_output")}, "uprobes": {1: Uprobed("libc", "getaddrinfo", True)}}
    pipeline = Pipeline()
    return [each for record in (s.start(names), *map(s.batch, events)) for each in pipeline.feed(record)]


SENT = s.event(1, notes=s.note(abi.NOTE_WITHIN, 0, abi.WITHIN_NOTE, function=1, id=1))
RETURNED = s.packed(
    abi.INVOCATION_EVENT, kind=abi.EVENT_INVOCATION, id=1, value=2**32 - 3, duration=7, time=9
)


@pytest.mark.parametrize("events", [(SENT, RETURNED), (RETURNED, SENT)])
def test_a_call_may_return_before_or_after_its_packet_ends(events):
    _, family, invocation = analysed(*events)
    assert isinstance(family, Family) and family.packets[0].within is invocation
    assert (invocation.time_ns, invocation.duration_ns, invocation.returned) == (2, 7, -3)


@pytest.mark.parametrize("damaged", [RETURNED[:16], RETURNED[:-8] + b"\xff" * 8])
def test_a_damaged_return_is_refused(damaged):
    with pytest.raises(Malformed):
        analysed(SENT, damaged)

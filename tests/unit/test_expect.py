"""--expect and --junit."""

import io
import weakref
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.errors import UsageError
from pktrace.expect import checker as expect
from pktrace.expect.checker import Checker, exit_code, parse_expectation
from pktrace.model import Conclusion, Family, Finding, Link, Lost, Verdict
from pktrace.output.formats.junit import write_junit
from pktrace.output.text.expectations import results_text
from tests.unit import builders as b

LOSS = {"lost": Lost(1, 0), "complete": False}


def results(events, *texts):
    return b.play(Checker(map(parse_expectation, texts)), events).results()


def outcome(text, *families, **summary):
    return results(b.trace(*families, **summary), text)[0].outcome


def merged(number, into):
    return b.family(
        number, "server eth0: skb_gro_receive", Verdict("merged"), links=(Link("merged-into", into),)
    )


@pytest.mark.parametrize(
    ("text", "healthy", "dropped"),
    [
        ("delivered", "held", "failed"),
        ("sent", "failed", "failed"),
        ("dropped", "failed", "held"),
        ("no-drops", "held", "failed"),
        ("dropped:NETFILTER_DROP", "failed", "held"),
        ("dropped:skb_drop_reason_netfilter_drop", "failed", "held"),
        ("dropped:firewall-rule", "failed", "held"),
        ("dropped:NO_SOCKET", "failed", "failed"),
        ("through:nf_hook_slow", "failed", "held"),
        ("through:tcp_v?_rcv", "held", "failed"),
        ("through:ip_forw", "failed", "failed"),
        ("not-through:nf_hook_slow", "held", "failed"),
        ("dev:right", "held", "failed"),
        ("netns:server", "held", "failed"),
        ("none", "failed", "failed"),
        ("0 dropped", "held", "failed"),
    ],
)
def test_each_expectation_on_a_healthy_and_a_dropped_packet(text, healthy, dropped):
    assert (outcome(text, b.family()), outcome(text, b.dropped())) == (healthy, dropped)


@pytest.mark.parametrize(
    ("expected", "counts"),
    [
        ("held", ["any", "2", "=2", ">=2", "<=2", "1..2"]),
        ("failed", ["", "all", "1", "3", ">=3", "<=1", "3..9"]),
    ],
)
def test_counts_of_two_drops_among_three(expected, counts):
    families = b.dropped(1), b.family(2), b.dropped(3)
    assert {count: outcome(f"{count} dropped", *families) for count in counts} == dict.fromkeys(
        counts, expected
    )


@pytest.mark.parametrize("text", ["delivered", "no-drops", "not-through:ip_rcv", "any dropped"])
def test_no_matching_packet_is_a_failure(text):
    assert outcome(text, b.family(matched=False)) == "failed"


@pytest.mark.parametrize("text", ["none", "0 delivered", "<=3 dropped"])
def test_unless_that_was_asked_for(text):
    assert outcome(text, b.family(matched=False)) == "held"


@pytest.mark.parametrize(
    "text",
    ["", "arrived", "through", "dev:", "dropped:", "delivered:x", "any", "any none", "5..2 sent", "-1 sent"],
)
def test_a_bad_expectation_is_refused(text):
    with pytest.raises(UsageError, match="--expect"):
        parse_expectation(text)


def test_healthy_tcp_is_delivered_with_its_clones_and_merges_in_any_order():
    cloned = Family([b.packet(1, "client -: tcp_push", b.SPLIT), b.packet(2, parent=1, relation="clone")])
    for text in ("4 delivered", "through:tcp_v4_rcv"):
        assert outcome(text, merged(3, 4), merged(4, 2), cloned, merged(5, 2)) == "held"


def test_a_packet_shares_the_drop_of_the_one_it_merged_into():
    assert outcome("2 dropped", merged(1, 2), b.dropped(2)) == "held"


def test_a_family_with_one_dropped_segment_is_not_delivered():
    lost = b.packet(3, b.DROPPED_PATH, b.FIREWALLED, parent=1)
    assert (
        outcome("delivered", Family([b.packet(1, verdict=b.SPLIT), b.packet(2, parent=1), lost])) == "failed"
    )


def test_a_waiting_family_counts_once_and_by_its_end():
    assert outcome("1 delivered", b.family(verdict=b.PENDING, waiting=True), b.family()) == "held"


@pytest.mark.parametrize(
    ("text", "families", "expected"),
    [
        ("no-drops", [b.family()], "undecided"),
        ("delivered", [], "undecided"),
        ("none", [], "undecided"),
        ("2 delivered", [b.family()], "undecided"),
        ("through:ip_forward", [b.family(1, "server eth0: udp_rcv", complete=False)], "undecided"),
        ("through:ip_forward", [b.family(1, "server eth0: udp_rcv")], "failed"),
        ("no-drops", [b.dropped(complete=False)], "failed"),
        ("0 delivered", [b.family()], "failed"),
    ],
)
def test_after_a_loss_only_a_violation_that_was_seen_decides(text, families, expected):
    assert outcome(text, *families, **LOSS) == expected


def test_sampling_and_a_trace_without_an_end_decide_nothing():
    assert outcome("no-drops", b.family(), unsampled=9) == "undecided"
    assert results([b.header(), b.family()], "no-drops")[0].outcome == "undecided"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from(["whole", "cut", "gone"])), max_size=6),
    st.sampled_from(["", "any", "2", "<=1", ">=2"]),
    st.sampled_from(["delivered", "dropped", "no-drops", "netns:server", "not-through:ip_rcv"]),
)
def test_a_failure_despite_losses_is_a_failure_without_them(fates, count, test):
    whole = [(b.dropped if dropped else b.family)(number) for number, (dropped, _) in enumerate(fates)]
    damaged = [
        family
        if fate == "whole"
        else b.family(number, "client eth0: ip_output", Verdict("unknown"), complete=False)
        for number, (family, (_, fate)) in enumerate(zip(whole, fates))
        if fate != "gone"
    ]
    seen = outcome(f"{count} {test}", *damaged, **LOSS)
    assert seen == "undecided" or seen == outcome(f"{count} {test}", *whole) == "failed"


def test_a_trace_of_drops_only_refuses_what_it_cannot_know():
    events = [b.header(drops_only=True), b.summary()]
    assert [each.outcome for each in results(events, "no-drops", "any dropped")] == ["held", "failed"]
    with pytest.raises(UsageError, match="without --drops"):
        results(events, "dropped")


def test_memory_is_bounded_when_merges_never_end(monkeypatch):
    monkeypatch.setattr(expect, "_MAX_DEFERRED", 10)
    checker, alive = Checker([parse_expectation("delivered")]), []
    for number in range(200):
        family = merged(number, 1000 + number)
        alive.append(weakref.ref(family))
        checker.handle(family)
    checker.handle(b.summary())

    assert sum(each() is not None for each in alive) <= 10
    assert [(each.outcome, each.families) for each in checker.results()] == [("undecided", 200)]


def test_a_failure_goes_before_a_doubt_in_the_exit_code():
    failed, undecided = results(b.trace(b.dropped(), **LOSS), "delivered", "dropped")
    (held,) = results(b.trace(b.family()), "delivered")
    assert [exit_code(each) for each in ([held], [held, undecided], [undecided, failed])] == [0, 4, 1]


def test_a_failure_prints_the_packets_that_broke_it():
    events = b.trace(b.family(1), *map(b.dropped, range(2, 10)))

    lines = results_text(results(events, "no-drops", "any delivered")).splitlines()

    assert lines[0] == "Expectation 'no-drops' FAILED: 8 of 9 packets broke it."
    assert [line.split()[0] for line in lines if line.startswith("  #")] == ["#2", "#3", "#4", "#5", "#6"]
    assert lines[-2:] == ["  and 3 more", "Expectation 'any delivered' held: true of 1 of 9 packets."]


FOUND = Conclusion(
    [
        Finding("reset", "server", f"It was reset {b.HOSTILE}", packets=1),
        Finding("delay", None, "It waited", packets=1),
    ]
)


@pytest.mark.parametrize(
    ("families", "summary", "wanted"),
    [
        ([b.family(), b.routine(2)], {}, "held"),
        ([b.family()], {"conclusion": FOUND}, "failed"),
        ([b.family()], {"conclusion": FOUND, **LOSS}, "failed"),
        ([b.family()], LOSS, "undecided"),
        ([b.family()], {"unsampled": 1}, "undecided"),
        ([b.family(complete=False)], {}, "undecided"),
        ([], {}, "failed"),
        ([], LOSS, "undecided"),
    ],
)
def test_no_findings_holds_only_for_a_whole_trace_with_packets(families, summary, wanted):
    assert outcome("no-findings", *families, **summary) == wanted


def test_no_findings_takes_no_count_and_needs_healthy_packets():
    for text in ("any no-findings", "0 no-findings", "no-findings:reset"):
        with pytest.raises(UsageError):
            parse_expectation(text)
    with pytest.raises(UsageError, match="needs the healthy packets"):
        results([b.header(drops_only=True)], "no-findings")


def test_every_failure_in_junit_names_the_first_finding_and_tells_them_all():
    events = b.trace(b.family(), command_exit=7, conclusion=FOUND)
    found = results(events, "no-findings", "sent", "delivered")
    suite, cases = junit(found, events[-1], report="It waited")

    assert [name for name, tags in cases.items() if tags] == ["command", "expect no-findings", "expect sent"]
    for failure in suite.iter("failure"):
        assert failure.get("message").count("2 findings, the first: It was reset") == 1
        assert "It waited" in failure.text
    assert b.controls("".join(suite.itertext()) + results_text(found)) == set()


def junit(*arguments, **options):
    stream = io.StringIO()
    write_junit(stream, *arguments, **options)
    suite = ElementTree.fromstring(stream.getvalue().encode("ascii")).find("testsuite")
    return suite, {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")}


def test_junit_has_a_case_for_each_expectation_and_the_command():
    events = b.trace(b.hostile_family(), command_exit=7, remarks=[b.HOSTILE], **LOSS)

    suite, cases = junit(results(events, "delivered", "dropped"), events[-1], report=b.HOSTILE)

    assert cases == {
        "trace": [],
        "command": ["failure"],
        "expect delivered": ["failure"],
        "expect dropped": ["error"],
    }
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "2", "1", "0"]
    assert "</script><img" in suite.find("testcase[@name='expect delivered']/failure").text
    assert b.controls("".join(suite.itertext())) == set()


def test_junit_tells_a_broken_trace_from_one_that_was_done_without():
    assert junit([], error="The disk is full.")[1] == {"trace": ["error"]}
    assert junit(results([], "none"), skipped="No BTF.")[1] == {
        "trace": ["skipped"],
        "expect none": ["skipped"],
    }


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("not-through:nf_hook_slwo", "undecided"),
        ("through:nf_hook_slwo", "undecided"),
        ("0 through:nf_hook_slwo", "undecided"),
        ("not-through:nf_hook_*", "held"),
        ("not-through:ip_error", "held"),
        ("through:ip_forward", "held"),
        ("not-through:ip_forward", "failed"),
    ],
)
def test_a_function_that_was_not_traced_at_the_start_decides_nothing_unless_it_is_seen(text, wanted):
    header = b.header(functions=frozenset({"nf_hook_slow", "ip_error.isra.0"}))
    [result] = results([header, b.family(), b.summary()], text)
    assert result.outcome == wanted
    assert ("no traced function" in results_text([result])) == (wanted == "undecided")

"""--count, and the narrowing of a recording."""

from pktrace.model import Family, Link
from pktrace.session.selection import Selection
from tests.unit.builders import DNS, PENDING, dropped, family, trace


def chosen(selection, *families):
    *events, summary = selection.over(trace(*families))
    return [event.packets[0].id for event in events if isinstance(event, Family)], summary.packets


def answer(number, to):
    return family(number, matched=False, links=(Link("answers", to),))


def test_answers_come_with_their_cause_and_do_not_count():
    families = (answer(2, 1), dropped(1), answer(4, 3), dropped(3), answer(5, 1))
    assert chosen(Selection(count=1), *families) == ([1, 2, 5], 3)


def test_a_packet_that_lies_unread_fills_the_count_and_is_counted_once():
    selection = Selection(count=1)
    selection.feed(family(1, waiting=True))
    assert selection.full
    assert chosen(selection, family(2), family(1)) == ([1], 1)


def test_a_packet_is_not_announced_if_its_end_may_never_be_shown():
    waiting = family(1, verdict=PENDING, waiting=True)
    assert chosen(Selection(count=1), waiting, family(2), dropped(1)) == ([2], 1)


def test_a_filter_and_drops_narrow_together():
    selection = Selection(matches=lambda packet: packet.flow == DNS, drops=True)
    assert chosen(selection, dropped(1), family(2, flow=DNS), dropped(3, flow=DNS)) == ([3], 1)

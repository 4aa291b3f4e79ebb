"""A conversation's figures and time in text and JSON, and a packet's code. test_html.py has the page."""

import io
import json
from dataclasses import replace

import pytest

from pktrace.model import Code, Conversation, Progress, Spent
from pktrace.output.formats.json_lines import JsonOutput
from pktrace.output.text.conversations import conversation_text
from pktrace.output.text.output import TextOutput
from pktrace.output.transfers import percent, size_text
from tests.unit import builders as b

MS = 1_000_000
DOWNLOAD = Conversation(
    *(1, b.WEB, "completed", 400, 12, b.START_NS, 8000 * MS),
    bytes=(812, 400_000),
    rtt_ns=61 * MS,
    segments=300,
    time_spent_ns={Spent.RECEIVE_WINDOW: 6000 * MS, Spent.LOSS_RECOVERY: 1920 * MS, Spent.HANDSHAKE: 80 * MS},
    progress=(
        Progress(2000 * MS, (812, 200_000), (0, 0)),
        Progress(6000 * MS, (812, 210_000), (0, 17_000)),
        Progress(8000 * MS, (812, 400_000), (0, 17_000)),
    ),
)


def lines(width=80, **fields):
    return conversation_text(replace(DOWNLOAD, **fields), width=width).splitlines()[1:]


def test_a_transfer_has_its_figures_and_its_largest_shares():
    assert lines() == [
        "  sent 812 B, got 400 kB at 400 kbit/s, round trip 61 ms, 4.0% resent",
        "  time: 75% receive window, 24% loss recovery",
    ]


def test_a_trivial_connection_has_one_line_and_one_without_data_none():
    quick = {"retransmissions": 0, "time_spent_ns": {Spent.THINKING: 90 * MS}}

    assert lines(bytes=(78, 1200), **quick) == ["  sent 78 B, got 1.2 kB, round trip 61 ms"]
    assert lines(bytes=(0, 0)) == lines(flow=b.DNS) == []


@pytest.mark.parametrize("spent", Spent)
def test_the_longest_words_and_numbers_take_two_lines(spent):
    shares = {Spent.NAGLE: 900 * MS, Spent.CONGESTION_WINDOW: 900 * MS, spent: 1000 * MS}
    found = lines(bytes=(999 * 10**9, 998 * 10**9), rtt_ns=12_345 * MS, segments=10**6, time_spent_ns=shares)

    assert len(found) == 2 and max(map(len, found)) <= 80 and found[1].count("%") == len(shares)


def test_numbers_are_rounded_into_the_next_unit_and_never_to_nothing():
    assert [*map(size_text, (999, 1000, 9949, 9950, 999_499, 999_500))] == [
        *("999 B", "1.0 kB", "9.9 kB", "10 kB", "999 kB", "1.0 MB")
    ]
    assert [*map(percent, (1e-6, 0.001, 0.0996, 1))] == ["<0.1%", "0.1%", "10%", "100%"]


def test_json_has_the_time_and_the_code():
    stream = io.StringIO()
    output = b.play(JsonOutput(stream), [b.family(1, code=Code("tls-alert", 70)), b.family(2)])
    output.write_conversation(DOWNLOAD)

    alert, plain, conversation = map(json.loads, stream.getvalue().splitlines())
    assert (alert["code"], plain["code"]) == (
        {"kind": "tls-alert", "value": 70, "name": "protocol_version"},
        None,
    )
    assert conversation["segments"] == 300 and conversation["time_spent_ns"] == {
        "receive-window": 6000 * MS,
        "loss-recovery": 1920 * MS,
        "handshake": 80 * MS,
    }


def test_text_tells_the_code_of_a_packet_that_is_like_those_before():
    stream, legs = io.StringIO(), b.legs(b.DELIVERED_PATH)
    families = [b.family(n, legs, code=Code("http-status", 502) if n == 4 else None) for n in range(1, 6)]

    b.play(TextOutput(stream, io.StringIO()), b.trace(*families))

    assert [line[:2] for line in stream.getvalue().splitlines() if "HTTP 502" in line] == ["#4"]

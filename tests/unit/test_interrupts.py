"""A signal while pktrace is behind, and the progress of long work."""

import contextlib
import os
import pty
import signal
import threading

import pytest

from pktrace.collect.queries.thread import QueryThread
from pktrace.stream.recording import RecordingReader, RecordingWriter
from pktrace.stream.records import Kind, Outcome, events_in
from tests.unit.stand_ins import SAMPLE, ended, json_lines, wait_until
from tests.unit.stand_ins.collector import BACKLOG

BRIEFLY = ("--catch-up", "0.001")
SIGNALS = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])


@SIGNALS
@pytest.mark.parametrize("where", [(), ("--via", "env"), ("--via", "env HOST=a", "--via", "env HOST=b")])
def test_a_signal_leaves_the_backlog_to_the_recording_and_upholds_nothing(cli, number, where):
    options = ("--json", "-q", "-w", "r", "--expect", "no-drops", *BRIEFLY, *where)
    with cli.tracing(*options, plan="delivered backlog lost") as process:
        process.send_signal(number)
        result = ended(process)

    summary, hosts = json_lines(result.stdout)[-1], len(where) // 2 or 1
    unread = [
        int(each.split("left ")[1].split()[0].replace(",", ""))
        for each in summary["remarks"]
        if "unread" in each
    ]
    assert (result.returncode, summary["complete"], summary["lost"]["packets"]) == (4, False, hosts)
    assert summary["unread_bytes"] and "a signal left a part of the trace unread" in result.stderr
    assert summary["packets"] + sum(unread) == hosts * (BACKLOG + 2)

    whole = json_lines(cli.run("report", "r", "--json", "-q").stdout)[-1]
    assert (whole["packets"], whole["verdicts"]["dropped"]) == (hosts * (BACKLOG + 2), hosts)


def test_the_findings_so_far_are_given_and_still_fail_an_expectation(cli):
    with cli.tracing("--brief", "--expect", "no-drops", *BRIEFLY, plan="dropped backlog") as process:
        process.terminate()
        result = ended(process)
    assert result.returncode == 1 and "udp dport 80 drop" in result.stdout
    assert "unread" in result.stderr and result.stderr.count("The trace is INCOMPLETE") == 1


def test_only_a_signal_cuts_the_catching_up_short(cli):
    result = cli.run("--json", "-q", *BRIEFLY, "--", "true", plan="backlog")
    assert json_lines(result.stdout)[-1]["packets"] == BACKLOG + 1
    assert "Catching up" not in result.stderr


def test_a_signal_also_hurries_a_trace_that_is_ending_already(cli):
    with cli.started("--json", *BRIEFLY, "--", "true", plan="backlog") as process:
        assert any('"packet"' in line for line in process.stdout)
        process.terminate()
        summary = json_lines(process.stdout.read())[-1]
    assert summary["stop_reason"] == "command" and summary["unread_bytes"]


def test_drops_stop_waiting_for_the_host_when_there_is_no_more_time(monkeypatch):
    monkeypatch.setattr(QueryThread, "_run_in_thread", lambda _self: None)  # so no answer ever comes
    detour, asked = QueryThread(None, None, lambda: None), []
    with RecordingReader(str(SAMPLE)) as reader:
        data = [record.payload for _, record in reader.records() if record.kind == Kind.EVENTS][-1]
    *_, (at, size) = events_in(data)
    assert detour.hold(data[at : at + size], 1)

    notice, events = detour.records(True, lambda waiting: asked.append(waiting) or len(asked) < 2)

    assert asked == [1, 1] and b"no time to ask" in notice.payload and data[at : at + size] in events.payload


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """A drop, and then deliveries for many seconds of reading."""
    path = tmp_path_factory.mktemp("big") / "big"
    with RecordingReader(str(SAMPLE)) as reader:
        *records, tick, end = (record for _, record in reader.records())
        writer = RecordingWriter(str(path), reader.settings)
    delivered = records[[record.kind for record in records].index(Kind.NAMES) + 1]
    for record in (*records, *[delivered, tick, tick, tick] * 50_000, end):
        writer.write(0, record)
    writer.finish(Outcome("command", 0))
    yield path
    path.unlink()


@pytest.mark.parametrize(
    ("number", "more", "code"), [(signal.SIGINT, (), 130), (signal.SIGTERM, ("--expect", "<=1 dropped"), 4)]
)
def test_an_interrupted_report_gives_the_findings_so_far(cli, big, number, more, code):
    with cli.started("report", big, "--brief", *more) as process:
        assert process.stderr.readline().startswith("Tracing")
        process.send_signal(number)
        result = ended(process)
    assert result.returncode == code and "udp dport 80 drop" in result.stdout
    assert f"% of {big} unread" in result.stderr and "Reading" not in result.stderr


def test_an_interrupted_report_stops_waiting_for_a_pipe(cli):
    reading, writing = os.pipe()
    with cli.started("report", "-", "--brief", stdin=reading) as process, open(writing, "wb", 0) as pipe:
        os.close(reading)
        pipe.write(SAMPLE.read_bytes()[:-100])
        assert process.stderr.readline().startswith("Tracing")
        process.terminate()
        result = ended(process)
    assert result.returncode == 143 and "udp dport 80 drop" in result.stdout
    assert "left the rest of - unread" in result.stderr


@contextlib.contextmanager
def on_a_terminal(cli, *arguments, plan=""):
    """Gives the process, and the bytes that the terminal has got so far."""
    ours, theirs = pty.openpty()
    screen = bytearray()

    def read():
        with contextlib.suppress(OSError):  # EIO is a terminal's end
            while data := os.read(ours, 1 << 16):
                screen.extend(data)

    reader = threading.Thread(target=read)
    with cli.started(*arguments, plan=plan, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        reader.start()
        yield process, screen
    reader.join()
    os.close(ours)


@pytest.mark.parametrize("command", ["report {} --brief", "report {} port 9", "diff {0} {0}"])
def test_reading_shows_its_progress_on_a_terminal_and_takes_it_away(cli, big, command):
    with on_a_terminal(cli, *command.format(big).split()) as (process, screen):
        wait_until(lambda: screen.count(b"\rReading, ") > 1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert screen.rpartition(b"\rReading, ")[2].partition(b"\x1b[K")[2].startswith(b"\r\x1b[K")


def test_catching_up_shows_its_progress_on_a_terminal_and_takes_it_away(cli):
    with on_a_terminal(cli, "-q", "--duration", "1", plan="backlog") as (process, screen):
        assert process.wait(60) == 0
    assert b"\rCatching up: 1\x1b[K\r\x1b[K" in screen

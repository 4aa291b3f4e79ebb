"""How a trace starts and ends, and what it exits with."""

import os
import signal
import stat
import subprocess
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from tests.unit.stand_ins import SAMPLE, ended, json_lines, wait_until

FAILS = ("--", "sh", "-c", "exit 7")


def test_a_command_runs_while_tracing_is_on_and_its_output_stays_out_of_the_json(cli):
    script = "test -e ready && test -e attached && echo hello"
    result = cli.run("--json", "--ready-file", "ready", "-w", "r", "--", "sh", "-c", script, plan="dropped")

    header, packet, _update, _conversation, _finding, summary = json_lines(result.stdout)
    assert (result.returncode, header["type"], packet["verdict"]["kind"]) == (0, "header", "dropped")
    assert (summary["stop_reason"], summary["command_exit"]) == ("command", 0)
    assert "hello\n" in result.stderr
    assert cli.collector_facts()["grace"] == 0.3
    assert stat.S_IMODE((cli.folder / "r").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("arguments", "plan", "code"),
    [
        (("--expect", "delivered", "--", "true"), "delivered", 0),
        (("--expect", "delivered", "--", "true"), "", 1),
        (("--expect", "delivered", "--", "true"), "delivered lost", 4),
        (("--expect", "delivered", "--", "true"), "dropped lost", 1),
        (("--expect", "delivered", *FAILS), "dropped", 7),
        (("--expect", "delivered", "--output-file", "/dev/full"), "dropped", 1),
        (("--expect", "delivered", "--output-file", "/dev/full"), "delivered lost", 5),
        (("--output-file", "/dev/full", *FAILS), "delivered", 7),
        (FAILS, "crash", 7),
        ((), "crash", 5),
        (FAILS, "cannot", 3),
        (("--best-effort", *FAILS), "cannot", 7),
        (("--best-effort", "--expect", "delivered", "--", "true"), "cannot", 0),
        (("--", "sh", "-c", "kill -9 $$"), "", 137),
        (("--", "no-such-command"), "", 127),
        (("--", "/"), "", 126),
    ],
)
def test_exit_codes_follow_their_order(cli, arguments, plan, code):
    result = cli.run(*arguments, plan=plan)
    assert result.returncode == code, result.stderr


@pytest.mark.parametrize(
    "arguments",
    [("tcp prot 80",), ("--expect", "deliverd"), ("-w", "no/folder"), ("--ready-file", "no/folder")],
)
def test_a_mistake_is_refused_before_anything_is_attached(cli, arguments):
    result = cli.run(*arguments, "--", "touch", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert os.listdir(cli.folder) == ["bin"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_a_normal_end(cli, number):
    without_nohup = ["env", "--default-signal=HUP", *cli.argv]
    with cli.tracing("--json", plan="delivered", argv=without_nohup) as process:
        process.send_signal(number)
        result = ended(process)
    summary = json_lines(result.stdout)[-1]
    assert (result.returncode, summary["stop_reason"], summary["packets"]) == (0, "signal", 1)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_signal_reaches_the_command(cli, number, code):
    with cli.tracing("--json", "--", "sh", "-c", "touch running; exec sleep 600") as process:
        wait_until((cli.folder / "running").exists)
        process.send_signal(number)
        result = ended(process)
    assert (result.returncode, json_lines(result.stdout)[-1]["command_exit"]) == (code, 128 + number)


def test_a_signal_that_does_not_wake_the_main_thread_is_still_heard(cli):
    in_a_thread = """
import os, signal, threading
def raise_here():
    os.read(0, 1)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
threading.Thread(target=raise_here, daemon=True).start()
"""
    argv = [*cli.argv[:-1], in_a_thread + cli.argv[-1]]
    with cli.tracing(argv=argv, stdin=subprocess.PIPE) as process:
        wait_until(lambda: ") S " in Path(f"/proc/{process.pid}/stat").read_text())
        assert ended(process).returncode == 0


def test_a_signal_during_start_up_does_not_pass_a_test_that_never_ran(cli):
    (cli.folder / "ready").touch()
    with cli.started("--ready-file", "ready", "-w", "r", "--", "touch", "ran", plan="hang") as process:
        wait_until(cli.attached.exists)
        process.send_signal(signal.SIGINT)
        assert ended(process).returncode == 130
    assert sorted(os.listdir(cli.folder)) == ["attached", "bin"]


@pytest.mark.parametrize(
    ("arguments", "plan", "reason", "packets"),
    [
        (("-c", "3"), "flood", "count", 3),
        (("--duration", "0.01"), "delivered", "duration", 1),
        (("--stop-on", "drop"), "delivered dropped", "drop", 2),
    ],
)
def test_a_trace_stops_when_asked_and_its_recording_replays_the_same(cli, arguments, plan, reason, packets):
    live = cli.run("--json", "-w", "r", *arguments, plan=plan)

    records = json_lines(live.stdout)
    assert (live.returncode, records[-1]["stop_reason"], records[-1]["packets"]) == (0, reason, packets)
    assert (
        sum(record["type"] not in ("conversation", "finding", "finding-update") for record in records)
        == packets + 2
    )
    assert cli.run("report", "r", "--json").stdout == live.stdout


def test_a_command_that_outlives_the_trace_still_decides_the_exit_code(cli):
    with cli.started("-c", "1", "--", "sh", "-c", "read x; exit 7", plan="flood", stdin=subprocess.PIPE) as p:
        assert any("Waiting for the command" in line for line in p.stderr)
        assert ended(p).returncode == 7


def test_a_closed_pipe_ends_the_trace_and_keeps_the_recording_whole(cli):
    with cli.started("-w", "r", plan="flood") as process:
        assert process.stdout.readline().startswith("#1")
        process.stdout.close()
        assert process.wait(60) == 0
    assert json_lines(cli.run("report", "r", "--json", "-q").stdout)[-1]["stop_reason"] == "pipe"


def test_a_full_disk_breaks_the_trace_off_and_leaves_a_readable_recording(cli):
    limited = ["sh", "-c", 'ulimit -f 256; exec "$@"', "sh", *cli.argv]
    result = cli.run("-w", "r", "-q", plan="flood", argv=limited)
    assert result.returncode == 5
    assert "Cannot write r: File too large" in result.stderr

    report = cli.run("report", "r")
    assert (report.returncode, report.stdout[:2]) == (0, "#1")
    assert "was cut off" in report.stderr


def test_a_bug_in_the_collector_still_leaves_the_packets_and_a_summary(cli):
    result = cli.run("--json", plan="dropped crash")
    _, packet, _update, _conversation, _finding, summary = json_lines(result.stdout)
    assert (packet["id"], summary["complete"], summary["stop_reason"]) == (2, False, "error")
    assert "KeyError('a bug') at collector.py:" in result.stderr


def test_a_rotated_recording_replays_as_one_and_an_older_part_says_that_it_is_one(cli):
    live = cli.run("-w", "r", "--rotate-size", "64K", "-c", "100", "--json", plan="flood")
    assert "goes on in the next" in cli.run("report", "r.1", "-q").stderr
    assert cli.run("report", "r", "--json").stdout == live.stdout


def test_a_second_recording_says_that_it_took_the_parts_of_the_first_away(cli):
    cli.run("-w", "r", "--rotate-size", "64K", "-c", "100", "-q", plan="flood")
    assert (cli.folder / "r.1").exists()
    assert cli.run("-w", "r", plan="cannot").returncode == 3 and (cli.folder / "r.1").exists()

    header, notice, *_ = json_lines(cli.run("-w", "r", "--json", "--", "true").stdout)
    assert header["type"] == "header" and "deleted its older part" in notice["text"]
    assert not list(cli.folder.glob("r.*"))


def test_a_hint_follows_a_trace_that_matched_nothing(cli):
    assert "--explain-filter" in cli.run("udp", "port", "9", "--", "true").stderr
    assert "No packet matched" not in cli.run("udp", "--expect", "none", "--", "true").stderr


def test_on_failure_is_silent_until_the_command_fails(cli):
    passed = cli.run("--on-failure", "--", "true", plan="dropped")
    assert (passed.returncode, passed.stdout, passed.stderr) == (0, "", "")

    failed = cli.run("--on-failure", *FAILS, plan="dropped")
    assert failed.returncode == 7
    example, findings = failed.stdout.split("\n1 finding\n")
    assert "DROPPED" in example and "udp dport 80 drop" in findings and "With a filter" in findings


def test_no_findings_names_the_finding_and_everything_ends_with_it(cli):
    options = ("udp", "--on-failure", "--expect", "no-findings", "--junit", "j.xml")
    assert cli.run(*options, "--", "true", plan="delivered").returncode == 0

    failed = cli.run(*options, "--", "true", plan="delivered dropped")
    [failure] = ElementTree.parse(cli.folder / "j.xml").iter("failure")
    assert failed.returncode == 1
    for text in (failed.stderr, failure.get("message")):
        assert "1 finding: " in text and "by the firewall" in text
    for text in (failed.stdout, failure.text):
        assert "udp dport 80 drop" in text.split("1 finding\n")[1] and "With a filter" not in text


@pytest.mark.parametrize(
    ("plan", "more", "element"),
    [("dropped", (), "failure"), ("cannot", (), "error"), ("cannot", ("--best-effort",), "skipped")],
)
def test_ci_gets_its_junit_file_whatever_happens(cli, plan, more, element):
    cli.run("--expect", "delivered", "--junit", "j.xml", *more, "--", "true", plan=plan)
    assert ElementTree.parse(cli.folder / "j.xml").findall(f".//testcase/{element}")


def test_several_outputs_come_from_one_trace(cli):
    files = ("--pcapng", "p", "--html", "h", "--output-file", "o")
    result = cli.run("--stats", *files, "--", "true", plan="delivered dropped")

    assert (result.returncode, result.stdout) == (0, "")
    assert (cli.folder / "p").read_bytes()[:4] == b"\n\r\r\n"
    assert "udp dport 80 drop" in (cli.folder / "h").read_text()
    assert "firewall-rule" in (cli.folder / "o").read_text()


def test_pwrus_line_limit_ends_the_trace(cli):
    result = cli.run("--output-limit-lines", "5", "--filter-func", "ip_rcv", plan="flood")
    _heading, *lines = result.stdout.splitlines()
    assert (result.returncode, ["ip_rcv" in line.split() for line in lines]) == (0, [True] * 5)


def test_a_plain_trace_imports_nothing_heavy_before_tracing_is_on(cli):
    cli.run("tcp port 80", "-w", "r", "--", "true")
    imported = {name.split(".")[0] for name in cli.collector_facts()["modules"]}
    assert not imported & {"scapy", "tabulate", "subprocess", "shutil", "difflib", "xml", "tempfile"}


def junit_problems(cli):
    cases = ElementTree.parse(cli.folder / "j.xml").iter("testcase")
    return {case.get("name"): case[0].tag for case in cases if len(case)}


NO_DROPS = ("--expect", "no-drops", "--junit", "j.xml")


def test_a_closed_pipe_upholds_no_expectation_and_nor_does_its_recording(cli):
    with cli.started(*NO_DROPS, "-w", "r", "--", "cat", plan="flood", stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert any("Waiting for the command" in line for line in process.stderr)
        process.stdin.close()
        assert process.wait(60) == 4
        assert "a closed pipe ended the trace early" in process.stderr.read()
    assert junit_problems(cli) == {"expect no-drops": "error"}

    assert cli.run("report", "r", "-q", "--expect", "no-drops").returncode == 4
    script = "import pktrace; pktrace.read('r').expect('no-drops')"
    with cli.started(argv=[*cli.argv[:-1], script]) as process:
        assert "UNDECIDED" in process.communicate(timeout=60)[1]


@pytest.mark.parametrize(("more", "code"), [((), 0), (("--expect", "no-drops"), 4)])
def test_a_report_into_a_closed_pipe_is_undecided_only_with_an_expectation(cli, more, code):
    reading, writing = os.pipe()
    os.close(reading)
    assert cli.run("report", SAMPLE, *more, stdout=writing).returncode == code
    os.close(writing)


def test_a_trace_that_broke_off_upholds_no_expectation_and_nor_does_its_recording(cli):
    assert cli.run(*NO_DROPS, "-w", "r", "--output-file", "/dev/full", plan="delivered").returncode == 5
    assert junit_problems(cli) == {"expect no-drops": "error"}
    assert cli.run("report", "r", "--expect", "no-drops").returncode == 4


@pytest.mark.parametrize("stop", [("-c", "1"), ("--duration", "0.01")])
def test_a_stop_that_was_asked_for_upholds_an_expectation(cli, stop):
    assert cli.run(*NO_DROPS, *stop, plan="delivered").returncode == 0
    assert junit_problems(cli) == {}


@pytest.mark.parametrize("view", [(), ("--json",)])
def test_a_limit_on_the_output_upholds_no_expectation_and_nor_does_its_recording(cli, view):
    result = cli.run(*NO_DROPS, *view, "--output-limit-lines", "1", "-w", "r", plan="delivered")
    assert result.returncode == 4 and "--output-limit-lines cut the trace short" in result.stderr
    assert cli.run("report", "r", "--expect", "no-drops").returncode == 4
    assert json_lines(cli.run("report", "r", "--json").stdout)[-1]["stop_reason"] == "count"


def test_a_reason_that_the_kernel_lacks_is_refused_before_the_command_runs(cli):
    result = cli.run("--expect", "0 dropped:NETFILTER_DORP", "--", "touch", "ran")
    assert result.returncode == 2 and "Did you mean NETFILTER_DROP" in result.stderr
    assert not (cli.folder / "ran").exists()


def test_a_signal_upholds_an_expectation(cli):
    with cli.tracing(*NO_DROPS, plan="delivered") as process:
        process.terminate()
        assert ended(process).returncode == 0


VIEWS = ("--pcapng", "old.p", "--html", "old.h", "--output-file", "old.o")
FILES = (*VIEWS, "-w", "old.r", "--rotate-size", "64K")


@pytest.fixture
def old_files(cli):
    """Returns a function that lists those that have changed. old.h is a link."""
    paths = [cli.folder / f"old.{suffix}" for suffix in ("p", "h", "o", "r", "r.1.bak")]
    (cli.folder / "old.h").symlink_to("page")
    for path in paths:
        path.write_text("old")
    return lambda: [path.name for path in paths if not path.exists() or path.read_bytes() != b"old"]


@pytest.mark.parametrize(
    ("arguments", "plan", "code"),
    [
        ((*FILES, "--via", "false"), "", 3),
        (FILES, "cannot", 3),
        ((*FILES, "--best-effort", "--", "true"), "cannot", 0),
        ((*FILES, "tcp prot"), "", 2),
        ((*FILES, "--expect", "none", "--junit", "no/folder"), "", 2),
        ((*VIEWS, "-w", "no/folder"), "", 2),
        (("report", "missing", *VIEWS), "", 2),
        (("report", "cut", *VIEWS), "", 2),
    ],
)
def test_a_trace_that_does_not_start_harms_no_file(cli, old_files, arguments, plan, code):
    (cli.folder / "cut").write_bytes(SAMPLE.read_bytes()[:1000])
    assert (cli.run(*arguments, plan=plan).returncode, old_files()) == (code, [])


def test_ctrl_c_during_start_up_harms_no_file_and_junit_reports_it(cli, old_files):
    with cli.started(*FILES, *NO_DROPS, plan="hang") as process:
        wait_until(cli.attached.exists)
        process.send_signal(signal.SIGINT)
        assert ended(process).returncode == 130
    assert (old_files(), junit_problems(cli)) == ([], {"trace": "error"})


def test_a_trace_that_starts_replaces_its_files_before_it_is_ready(cli, old_files):
    with cli.tracing(*FILES):
        assert old_files() == ["old.p", "old.h", "old.o", "old.r"]
    assert stat.S_IMODE((cli.folder / "old.p").stat().st_mode) == 0o600


@pytest.mark.parametrize("flag", ["-w", "--pcapng", "--html", "--output-file", "--junit"])
@pytest.mark.parametrize("path", ["no/folder", "bin", "/proc/new"])
def test_an_unwritable_path_is_refused_before_attaching(cli, flag, path):
    result = cli.run("--expect", "none", flag, path, "--", "true")
    assert (result.returncode, f"Cannot write {path}" in result.stderr) == (2, True)
    assert not cli.attached.exists()


@pytest.mark.parametrize("more", [(), ("--json",), ("-q",), ("-w", "r", "--rotate-size", "64K")])
def test_a_finding_ends_the_trace(cli, more):
    result = cli.run("--stop-on", "finding", "--output-file", "out", *more, plan="delivered dropped idle")
    said = (cli.folder / "out").read_text() + result.stderr
    assert result.returncode == 0 and "firewall-rule" in said and "Found so far" not in said
    assert cli.collector_facts()["grace"] == 0.3


def test_a_finding_on_another_host_ends_the_trace_and_its_recording_says_so(cli):
    live = cli.run("--stop-on", "finding", "--via", "env", "--json", "-w", "r", plan="dropped idle")
    assert json_lines(live.stdout)[-1]["stop_reason"] == "finding"
    assert cli.run("report", "r", "--json").stdout == live.stdout


def test_an_ignored_finding_does_not_end_the_trace(cli):
    arguments = "--stop-on", "finding", "--ignore", "firewall-rule", "--duration", "0.5", "--json"
    summary = json_lines(cli.run(*arguments, plan="dropped idle").stdout)[-1]
    assert (summary["stop_reason"], summary["findings"], summary["notes"]) == ("duration", 0, 1)


def test_the_finding_is_said_while_a_command_goes_on(cli):
    arguments = "--stop-on", "finding", "--", "sh", "-c", "read x; exit 7"
    with cli.started(*arguments, plan="dropped idle", stdin=subprocess.PIPE) as process:
        said = ""
        while "Waiting for the command" not in said:
            said += (line := process.stderr.readline())
            assert line, said
        assert "Found so far" in said and "firewall-rule" in said
        assert ended(process).returncode == 7

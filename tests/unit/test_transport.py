"""The collector under sudo and behind a transport. Local commands stand in for both."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import termios

import pytest

from tests.unit.stand_ins import TIMEOUT, ended, json_lines, wait_until

# Like ssh, it joins its words and hands them to a shell, whose login script talks.
SSH = """
echo "$@" > ssh-arguments
while [ "$1" != -- ]; do shift; done
export HOST=$2
shift 2
echo "Welcome to $HOST"; printf 'no newline'; echo 'a warning' >&2
exec sh -c "$*"
"""


def test_the_collector_is_shipped_in_memory_and_told_to_leave_nothing(cli):
    result = cli.run("--via", "env", "-w", "r", "--json", "udp", "--", "true", plan="dropped")

    records, facts = json_lines(result.stdout), cli.collector_facts()
    assert [record["type"] for record in records] == [
        "header",
        "packet",
        "finding-update",
        "conversation",
        "finding",
        "summary",
    ]
    assert facts["file"] == "/<shipped>/pktrace/collect/collector.py"
    assert bytes.fromhex(facts["object"]) == bytes(range(256))
    assert (facts["cache"], records[0]["filter"], facts["grace"]) == (False, "udp", 0.3)


def test_several_hosts_make_one_trace_that_replays_the_same(cli):
    cli.program("ssh", SSH)
    live = cli.run("--ssh", "a", "--ssh", "b", "--json", "-w", "r", "--", "true", plan="dropped")

    records = json_lines(live.stdout)
    packets = [record for record in records if record["type"] == "packet"]
    assert sorted(packet["host"] for packet in packets) == ["a", "b"]
    assert sorted(packet["id"] for packet in packets) == [3, 4]  # the second packet of each host
    assert (live.returncode, records[-1]["packets"]) == (0, 2)
    assert cli.run("report", "r", "--json").stdout == live.stdout


def test_an_ordinary_user_raises_only_the_collector(cli):
    cli.env["UID_SEEN"] = "1000"
    result = cli.run("--json", "--", "sh", "-c", "echo $PPID > parent", plan="delivered")

    assert (result.returncode, json_lines(result.stdout)[-1]["packets"]) == (0, 1)
    assert "pktrace.collect.serve" in (cli.folder / "attached.sudo").read_text()
    assert (cli.folder / "parent").read_text().strip() != cli.attached.read_text()


@pytest.mark.parametrize("where", [(), ("--via", "env")])
def test_a_sudo_that_wants_a_password_and_has_no_terminal_is_explained(cli, where):
    cli.env.update(UID_SEEN="1000", SUDO="password")
    result = cli.run(*where)
    assert result.returncode == 3
    assert "NOPASSWD" in result.stderr


def test_a_remote_sudo_gets_its_password_from_the_terminal_here(cli):
    cli.env.update(UID_SEEN="1000", SUDO="password")
    keyboard, terminal = os.openpty()
    own_it = {"stdin": terminal, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with cli.started("--via", "env", "--", "true", plan="dropped", **own_it) as process:
        for typed in (b"wrong\n", b"sesame\n"):
            screen = b""
            while b"Password for sudo" not in screen:
                assert select.select([keyboard], [], [], TIMEOUT)[0]
                screen += os.read(keyboard, 1000)
            os.write(keyboard, typed)
        result = ended(process)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout[:2]) == (0, "#2")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("printf 'Permission denied \\033[2J\\n' >&2; exit 255", "Permission denied \\x1b[2J"),
        ("echo @pktrace. hello linux 3 6; cat >/dev/null", "has Python 3.6. Install Python 3.9"),
        ("echo @pktrace. hello darwin 3 12; cat >/dev/null", "only Linux"),
        ("printf '@pktrace. hello linux 3 12\\r\\n'; cat >/dev/null", "Leave out its -t"),
        ("{ echo 'command() { false; }'; cat; } | sh", "has no python3"),
        ("PLAN=cannot exec sh", "'far': This kernel refuses"),
    ],
)
def test_a_remote_host_that_cannot_trace_says_why(cli, script, message):
    cli.program("far", script)
    result = cli.run("--via", "far", "--", "touch", "ran")
    assert (result.returncode, message in result.stderr) == (3, True), result.stderr
    assert not (cli.folder / "ran").exists()


def test_a_dropped_link_ends_the_other_hosts_and_leaves_the_recording_intact(cli):
    hosts = ("--via", "env HOST=a", "--via", "env HOST=b 'PLAN=dropped die'")
    result = cli.run(*hosts, "-w", "r", "--json")
    assert result.returncode == 5
    assert "dropped: env exited with code 9" in result.stderr

    records = json_lines(cli.run("report", "r", "--json").stdout)
    assert [record["host"] for record in records if record["type"] == "packet"] == ["b"]
    assert (records[-1]["complete"], records[-1]["stop_reason"]) == (False, "error")


@pytest.mark.parametrize("plan", ["", "flood"])
def test_the_remote_side_stops_when_this_side_is_killed(cli, plan):
    with cli.tracing("--via", "env", plan=plan) as process:
        assert not cli.collector_is_gone()
        process.kill()
        wait_until(cli.collector_is_gone)


def test_the_remote_side_stops_when_the_link_falls_silent(cli):
    argv = [sys.executable, "-c", "from pktrace.collect.serve import main; main()"]
    with cli.started(argv=argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        print('{"request": {}, "patience": 0.05}', file=process.stdin, flush=True)
        assert process.wait(TIMEOUT) == 0


def test_ctrl_c_to_the_whole_job_still_brings_the_last_records(cli):
    cli.program("relay", "sh | cat")
    with cli.tracing("--via", "relay", "--json", plan="delivered") as process:
        os.killpg(process.pid, signal.SIGINT)
        result = ended(process)
    assert (result.returncode, json_lines(result.stdout)[-1]["complete"]) == (0, True)


SYNC = """
from pktrace.collect.request import Request
from pktrace.model import Tick
from pktrace.session.live import Session
from pktrace.session.source import Host

with Session(Request(), [Host.via("env HOST=a"), Host.via("env HOST=b")]) as session:
    asked = [session.sync(), session.sync()]
    answered = []
    for event in session.events():
        if isinstance(event, Tick) and event.sync:
            answered.append(event.sync)
            if event.sync == asked[-1]:
                session.stop()
print(asked, answered, event.complete)
"""


def test_a_sync_is_answered_once_by_all_hosts_together(cli):
    assert cli.run(argv=[sys.executable, "-c", SYNC]).stdout == "[1, 2] [1, 2] True\n"

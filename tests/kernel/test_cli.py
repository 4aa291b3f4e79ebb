"""The command line around a real collector."""

import json
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.kernel.support import PKTRACE, pktrace

pytestmark = pytest.mark.quick_on("6.1")

TO_A_CLOSED_PORT = ("ip", "netns", "exec", "client", "bash", "-c", "echo > /dev/udp/10.0.2.2/9")


def test_a_broken_expectation_exits_1_and_shows_the_packet(module_net):
    expectations = ("--expect", "1 dropped:NO_SOCKET", "--expect", "netns:router", "--expect", "delivered")
    result = pktrace("udp port 9", "--json", *expectations, "--", *TO_A_CLOSED_PORT)

    assert result.returncode == 1, result.stderr
    assert result.stderr.count("DROPPED in server") == 1
    summary = json.loads(result.stdout.splitlines()[-1])
    assert (summary["stop_reason"], summary["command_exit"], summary["complete"]) == ("command", 0, True)


@pytest.mark.long
def test_count_stops_by_itself_though_more_packets_came(module_net):
    argv = [*PKTRACE, "udp port 9", "--json", "-c", "2"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert json.loads(process.stdout.readline())["type"] == "header"
            with module_net.client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                for _ in range(5):
                    sender.sendto(b"x", ("10.0.2.2", 9))
            rest = process.communicate(timeout=120)[0]  # it may be more than a pipe holds
            assert process.returncode == 0
        finally:
            process.kill()
        *packets, summary = map(json.loads, rest.splitlines())

    assert sum(packet["type"] == "packet" and packet["matched"] for packet in packets) == 2
    assert summary["stop_reason"] == "count"


@pytest.fixture
def sudoer():
    """A user who may use sudo, and a folder of theirs."""
    if not os.environ.get("PKTRACE_GUEST"):
        pytest.skip("changes sudoers, so it runs only in a guest")
    user = pwd.getpwnam("nobody")
    rule = Path("/etc/sudoers.d/pktrace-test")
    rule.write_text("Defaults !fqdn, !pam_acct_mgmt, !pam_session\nnobody ALL=(ALL) NOPASSWD: ALL\n")
    rule.chmod(0o440)
    folder = Path(tempfile.mkdtemp())
    os.chown(folder, user.pw_uid, user.pw_gid)
    yield user, folder
    rule.unlink()
    shutil.rmtree(folder)


def test_an_ordinary_user_keeps_the_command_and_the_files(module_net, sudoer):
    user, folder = sudoer
    script = f"id -u > {folder}/uid; echo > /dev/udp/10.0.2.2/9"
    arguments = ("udp port 9", "-w", f"{folder}/r", "--expect", "1 dropped", "--", "bash", "-c", script)
    with module_net.client.entered():
        result = pktrace(*arguments, user=user.pw_uid, group=user.pw_gid, start_new_session=True)

    assert result.returncode == 0, result.stderr
    assert int((folder / "uid").read_text()) == (folder / "r").stat().st_uid == user.pw_uid

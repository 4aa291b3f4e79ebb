"""Tracing through a real sshd in `server`, from `client`; and two hosts on one kernel."""

import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from tests.kernel.support import PKTRACE, pktrace, wait_until

pytestmark = pytest.mark.quick_on("6.1")

SSHD_CONFIG = """
ListenAddress 10.0.2.2
HostKey {0}/key
AuthorizedKeysFile {0}/key.pub
PidFile none
StrictModes no
UsePAM no
KexAlgorithms curve25519-sha256
"""
SSH_CONFIG = """
HostName 10.0.2.2
IdentityFile {0}/key
UserKnownHostsFile {0}/known
StrictHostKeyChecking accept-new
BatchMode yes
"""
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


@pytest.fixture(scope="module")
def ssh_env(module_net, tmp_path_factory):
    """An environment whose ssh reaches the server under any name."""
    folder = tmp_path_factory.mktemp("ssh")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder))
    (folder / "config").write_text(SSH_CONFIG.format(folder))
    client = f'exec ip netns exec client {shutil.which("ssh")} -F {folder}/config "$@"'
    (folder / "ssh").write_text(f"#!/bin/sh\necho $$ > {folder}/pid\n{client}\n")
    (folder / "ssh").chmod(0o755)
    argv = ["ip", "netns", "exec", "server", "/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"]
    with subprocess.Popen(argv) as sshd:
        try:
            wait_until(lambda: ":22 " in module_net.server.run("ss -Hltn"))
            yield {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "SSH_PID": f"{folder}/pid"}
        finally:
            sshd.terminate()


@contextlib.contextmanager
def json_trace(*arguments, **options):
    argv = [*PKTRACE, "--json", "--duration", "120", *arguments]
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            records = map(json.loads, process.stdout)
            assert next(records, None), process.stderr.read()
            yield process, records
        finally:
            process.kill()


def packets_in(records):
    return (record for record in records if record["type"] == "packet")


def collectors():
    def is_collector(path):
        with contextlib.suppress(OSError):
            return b"pktrace.collect.serve" in path.read_bytes()

    return list(filter(is_collector, Path("/proc").glob("[0-9]*/cmdline")))


def send_one(namespace, address="10.0.2.2"):
    with namespace.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"x", (address, 9))


def test_a_far_trace_leaves_out_its_own_connection(module_net, ssh_env):
    with json_trace("--ssh", "far", "tcp or udp", env=ssh_env) as (process, records):
        send_one(module_net.client)
        first = next(packet for packet in packets_in(records) if packet["matched"])
        process.send_signal(signal.SIGINT)
        *rest, summary = records
        assert process.wait(60) == 0
        assert "ssh" in process.stderr.read()

    assert (first["flow"]["dport"], first["verdict"]["kind"]) == (9, "dropped")
    assert [packet["flow"]["proto"] for packet in packets_in(rest) if packet["matched"]] == []
    assert summary["complete"]


@pytest.mark.long
def test_a_dropped_link_stops_the_far_side_and_leaves_the_recording_intact(module_net, ssh_env, tmp_path):
    recording = str(tmp_path / "r")
    with json_trace("--ssh", "far", "udp port 9", "-w", recording, env=ssh_env) as (process, records):
        send_one(module_net.client)
        shown = next(packets_in(records))
        assert collectors()
        os.kill(int(Path(ssh_env["SSH_PID"]).read_text()), signal.SIGKILL)
        assert process.wait(60) == 5
        assert "The link to far dropped" in process.stderr.read()

    wait_until(lambda: not collectors())
    assert shown in map(json.loads, pktrace("report", recording, "--json").stdout.splitlines())


@pytest.mark.long
def test_a_far_trace_stops_at_its_first_finding_and_says_who_added_the_rule(module_net, ssh_env):
    arguments = "--ssh", "far", "udp port 9", "--stop-on", "finding"
    with json_trace(*arguments, env=ssh_env) as (_, records):
        module_net.server.nft(
            "table ip far { chain in { type filter hook input priority 0; udp dport 9 drop; }; }"
        )
        try:
            send_one(module_net.client)
            *rest, summary = records
        finally:
            module_net.server.nft("delete table ip far")

    [finding] = [each for each in rest if each["type"] == "finding"]
    assert (finding["rule"]["text"], summary["stop_reason"]) == ("udp dport 9 drop", "finding")
    assert re.search(r"earlier, nft\[\d+\] added this rule", finding["explanation"])


@contextlib.contextmanager
def wire_end(namespace, address):
    """A packet that is carried from one tun device to another is a new skb there, as on another host."""
    with namespace.entered():
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", b"wire", IFF_TUN | IFF_NO_PI))
    try:
        namespace.run(f"ip address add {address}/24 dev wire; ip link set wire up")
        yield descriptor
    finally:
        os.close(descriptor)


def next_ipv4(descriptor):
    while select.select([descriptor], [], [], 60)[0]:
        if (packet := os.read(descriptor, 2048))[0] >> 4 == 4:
            return packet
    raise AssertionError("no packet left through the wire")


@pytest.mark.long
def test_two_hosts_join_a_packet_that_crossed_and_name_one_that_did_not(module_net):
    hosts = []
    for name in ("client", "server"):
        hosts += ["--via", f"ip netns exec {name} unshare --uts sh -c 'hostname {name}; exec $0'"]
    arguments = (*hosts, "--filter-netns", "/proc/self/ns/net", "udp port 9", "--", "cat")
    with (
        wire_end(module_net.client, "10.0.9.1") as near,
        wire_end(module_net.server, "10.0.9.2") as far,
        json_trace(*arguments, stdin=subprocess.PIPE) as (process, records),
    ):
        send_one(module_net.client, "10.0.9.2")
        os.write(far, next_ipv4(near))
        send_one(module_net.client, "10.0.9.2")
        next_ipv4(near)
        process.stdin.close()  # ends the command, so that the last packet has had time to arrive
        matched = [packet for packet in packets_in(records) if packet["matched"]]

    crossed, lost = sorted((p for p in matched if p["host"] == "client"), key=lambda p: p["time"])
    [arrived] = [packet for packet in matched if packet["host"] == "server"]
    assert {"kind": "continues", "id": crossed["id"]} in arrived["links"]
    assert (crossed["verdict"]["kind"], lost["verdict"]["cause"]) == ("sent", "never-arrived")

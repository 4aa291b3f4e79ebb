"""--container and --pod, with a container that is a process in a cgroup and a namespace of its own."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import pytest

from tests.kernel.support import PKTRACE, pktrace, tracing, wait_until

RULES = """
table inet host {
  chain published {
    type nat hook prerouting priority -100
    udp dport 8080 dnat ip to 10.0.2.2:81
    udp dport 8080 dnat ip6 to [fd00:2::2]:81
    udp dport 7001 dnat ip to 10.0.2.2:99
  }
  chain forwarded {
    type filter hook forward priority 0
    udp dport { 81, 82, 99 } drop
  }
}
"""
FILTER = "udp port 80 or 81 or 7001"


@contextlib.contextmanager
def container(name, namespace):
    cgroup = Path(f"/sys/fs/cgroup/lxc.payload.{name}")
    cgroup.mkdir()
    with namespace.entered():
        process = subprocess.Popen(["sleep", "600"])
    try:
        (cgroup / "cgroup.procs").write_text(str(process.pid))
        yield
    finally:
        process.kill()
        process.wait()
        cgroup.rmdir()


def astray(packets):
    """Where each packet that the filter did not pick was going at its end."""
    found = set()
    for packet in packets:
        if packet["context"] == "container":
            verdict, flow = packet["verdict"], [packet["flow"], *(c["after"] for c in packet["changes"])][-1]
            assert (packet["matched"], verdict["kind"], verdict["netns"]) == (False, "dropped", "router")
            found.add((flow["dst"], flow["dport"]))
    return found


@pytest.mark.quick_on("6.12")
def test_what_was_bound_for_a_container_and_died_on_the_host_is_shown(net, tmp_path):
    """The router is the host. The container starts during the trace, after its network."""
    subprocess.run(["modprobe", "-a", "nft_nat", "nft_chain_nat"], check=True)
    net.router.nft(RULES)
    net.router.run("ip route add 10.9.0.0/24 via 10.0.2.2; ip route add fd00:9::/64 via fd00:2::2")
    net.warm_up("10.0.2.2", "fd00:2::2")
    recording = tmp_path / "recording"
    receiver = net.server.bound("::", 80)

    def until_shown(address, port, end):
        sender = net.client.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        wait_until(lambda: sender.sendto(b"?", (address, port)) and end in astray(trace.packets[:]), 20)

    options = ["--container", "web", FILTER, "-w", recording]
    with container("db", net.client), tracing(*options) as trace, container("web", net.server):
        until_shown("10.0.2.2", 81, ("10.0.2.2", 81))
        for address in ("10.9.0.1", "fd00:9::1"):
            net.client.send(address, 81)  # not the container's
        net.client.send("10.0.2.2", 82)  # not the filter's
        net.client.send("10.0.1.1", 7001)  # the filter's only before DNAT
        published = [net.client.send(host, 8080).getsockname()[1] for host in ("10.0.1.1", "fd00:1::1")]
        net.client.send("10.0.2.2", 80)
        receiver.recv(100)
        for address, flags in (("10.9.0.2", ""), ("fd00:9::2", "nodad")):
            net.server.run(f"ip address add {address} dev eth0 {flags}")
            until_shown(address, 81, (address, 81))

    expected = {(to, 81) for to in ("10.0.2.2", "fd00:2::2", "10.9.0.2", "fd00:9::2")} | {("10.0.2.2", 99)}
    assert astray(trace.packets) == expected
    assert set(published) <= {packet["flow"]["sport"] for packet in trace.packets}
    arrived = [(each["flow"]["dport"], each["verdict"]["kind"], each["context"]) for each in trace.matched]
    assert arrived == [(80, "delivered", None)]
    assert "There is no container 'web' now. It will be traced if it appears. There are: db." in trace.notices

    report = pktrace("report", recording, "--container", "web", "--json", "--expect", "1 delivered")
    records = map(json.loads, report.stdout.splitlines())
    assert astray(record for record in records if record["type"] == "packet") == expected
    assert report.returncode == 0, report.stderr


@pytest.mark.long
def test_from_a_container_with_the_hosts_pids_the_hosts_names_are_found(net, tmp_path):
    """It has a root, a /run and a cgroup namespace of its own, and no tracefs."""
    script = f"""cd {tmp_path}; mount -t tmpfs none .; cd {tmp_path}
        for each in /*; do
          [ -d $each ] && mkdir .$each && [ $each != /run ] && mount --rbind $each .$each
        done
        umount -l sys/kernel/tracing sys/kernel/debug sys/fs/cgroup
        exec chroot . "$@" """
    sender = "echo $$ > /proc/1/root/sys/fs/cgroup/lxc.payload.db/cgroup.procs; echo > /dev/udp/10.0.2.2/81"
    selection = 'cgroup == "/lxc.payload.db" and netns == "/var/run/netns/client" and UDP'
    trace = [*PKTRACE, "--json", selection, "--", "nsenter", f"--net=/proc/1/root{net.client.path}"]
    net.warm_up()
    net.router.nft("table inet fw { chain f { type filter hook forward priority 0; udp dport 81 drop; }; }")
    with container("db", net.client):
        result = subprocess.run(
            ["unshare", "--mount", "--cgroup", "sh", "-c", script, "sh", *trace, "bash", "-c", sender],
            capture_output=True,
            text=True,
            timeout=180,
        )

    assert result.returncode == 0, result.stderr
    records = map(json.loads, result.stdout.splitlines())
    [verdict] = [record["verdict"] for record in records if record["type"] == "packet"]
    assert (verdict["netns"], verdict["rule"]["text"]) == ("router", "udp dport 81 drop")
    assert verdict["check"].startswith("ip netns exec router ")

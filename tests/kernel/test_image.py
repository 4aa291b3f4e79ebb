"""The archive of scripts/build-image, loaded and run as docs/hosts.md says."""

import json
import os
import signal
import socket
import subprocess
import tarfile

import pytest

from pktrace.version import VERSION
from tests.kernel import runtimes
from tests.kernel.pasting import paste
from tests.kernel.runtimes import BOX, CTR, DOCKER, PODMAN, attempt, run
from tests.kernel.support import wait_until

pytestmark = [pytest.mark.kernels("7.3"), pytest.mark.quick_on()]
ARCHIVE = os.environ.get("PKTRACE_ARCHIVE", "")
IMAGE = f"localhost/pktrace:{VERSION}"
FLAGS = "--privileged --pid=host --network=host"
NFT = "table inet fw { chain passing { type filter hook forward priority 0; udp dport 7301 drop; }; }"


@pytest.fixture(scope="module", autouse=True)
def loaded():
    with runtimes.started():
        for runtime in (PODMAN, DOCKER):
            run(f"{runtime} load --input {ARCHIVE}")
        yield


@pytest.fixture(scope="module")
def neighbour(loaded):
    run(f"{DOCKER} import {BOX}.tar box")
    run(f"{DOCKER} run --detach --rm --name ledger --network none box /bin/sleep 900")
    yield runtimes.pid_of(DOCKER, "ledger")
    run(f"{DOCKER} kill ledger")


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("runtime", [PODMAN, DOCKER], ids=["podman", "docker"])
def test_it_traces_the_host_with_names(runtime, net, neighbour, tmp_path):
    net.warm_up()
    net.router.nft(NFT)
    net.router.run("iptables-nft -A FORWARD -p udp --dport 7302 -j DROP")
    net.router.run("iptables-legacy -A FORWARD -p udp --dport 7303 -j DROP")
    net.server.bound("127.0.0.1", 7304)
    receiver = net.server.bound("10.0.2.2", 7306)
    command = f"{runtime} run --rm {FLAGS} --volume {tmp_path}:/out {IMAGE} --json --ready-file /out/ready"
    output = tmp_path / "output"

    def ends():
        records = [json.loads(line) for line in output.read_text().split("\n")[:-1]]
        packets = [each for each in records if each["type"] == "packet" and each["matched"]]
        return records, {packet["flow"]["dport"]: packet["verdict"] for packet in packets}

    with output.open("w") as file:
        process = subprocess.Popen([*command.split(), "UDP(dport=(7301, 7306))"], stdout=file)
    try:
        wait_until(lambda: (tmp_path / "ready").exists() or process.poll() is not None, 300)
        for port in (7301, 7302, 7303, 7304, 7306):
            net.client.send("10.0.2.2", port)
        runtimes.send_inside(neighbour, 7305)
        receiver.recv(100)
        wait_until(lambda: len(ends()[1]) == 6 or process.poll() is not None)
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(120)

    records, verdicts = ends()
    assert process.returncode == 0
    assert records[0]["host"] == socket.gethostname()
    assert not [each for each in records if each["type"] == "notice" and "container" in each["text"]]
    where = [verdicts[port]["netns"] for port in range(7301, 7307)]
    assert where == ["router", "router", "router", "server", "ledger", "server"]
    for port, text in ((7301, "udp dport 7301 drop"), (7302, "--dport 7302"), (7303, "--dport 7303")):
        assert text in verdicts[port]["rule"]["text"]
        said, failures = paste(verdicts[port]["check"])
        assert str(port) in said and not failures
    assert f"[{os.getpid()}]" in verdicts[7304]["explanation"]
    assert str(os.getpid()) in json.dumps(verdicts[7306])
    assert f"/proc/{neighbour}/" in verdicts[7305]["check"] and not paste(verdicts[7305]["check"])[1]


@pytest.mark.parametrize("runtime", [PODMAN, DOCKER], ids=["podman", "docker"])
def test_without_privileges_it_names_the_flag(runtime):
    result = attempt(f"{runtime} run --rm --pid=host --network=host {IMAGE} icmp")
    assert result.returncode == 3 and "--privileged" in words(result.stderr), result.stderr


@pytest.mark.parametrize(
    ("runtime", "given", "missing"),
    [(PODMAN, "--network=host", "--pid=host"), (DOCKER, "--pid=host", "--network=host")],
    ids=["pid", "network"],
)
def test_without_another_flag_it_traces_and_names_that(runtime, given, missing):
    ping = "icmp --expect delivered -- ping -c 1 127.0.0.1"
    result = attempt(f"{runtime} run --rm --privileged {given} {IMAGE} {ping}")
    said = words(result.stdout + result.stderr)
    assert result.returncode == 0 and missing in said and given not in said, said


def test_a_fault_spares_the_logins_of_the_host():
    login = {**os.environ, "SSH_CONNECTION": "10.0.1.2 40000 10.0.2.2 22"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=login):
        result = attempt(f"{PODMAN} run --rm {FLAGS} {IMAGE} fault tcp --drop 100% --light --duration 0.1")
    assert "(10.0.1.2 port 40000) are left out" in words(result.stderr), result.stderr


def test_containerd_takes_it_and_it_has_the_metrics_extra():
    run(f"{CTR} images import {ARCHIVE}")
    run(f"{CTR} run --rm {IMAGE} extra python3 -c 'import prometheus_client'")


def test_nothing_of_the_machine_that_built_it_is_in_it():
    with tarfile.open(ARCHIVE) as archive:
        [layer] = json.load(archive.extractfile("manifest.json"))[0]["Layers"]
        with tarfile.open(fileobj=archive.extractfile(layer)) as files:
            owners = {member.name: member.uid for member in files}
    assert "usr/bin/pktrace" in owners and set(owners.values()) == {0}
    assert not [
        name for name in owners if name.startswith(("etc/apt", "var/lib/apt", "etc/host", "etc/resolv"))
    ]

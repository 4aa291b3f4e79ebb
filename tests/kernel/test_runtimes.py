"""Containers of real runtimes have their names. Each runtime says itself which process is its container's."""

import json
import os
import signal
from typing import NamedTuple

import pytest

from tests.kernel import runtimes
from tests.kernel.runtimes import BOX, CTR, DOCKER, MOVED_PODMAN, PODMAN, ROOTLESS_PODMAN, pid_of, run
from tests.kernel.support import pktrace, tracing

pytestmark = [pytest.mark.kernels("7.3"), pytest.mark.quick_on()]
SLEEP = "/bin/sleep 900"


class Tenant(NamedTuple):
    runtime: str
    container: str
    options: str = "--network none"
    pod: str = ""


TENANTS = {
    "podman": Tenant(PODMAN, "cache", options=""),  # its namespace has a made-up name in /run/netns
    "podman-rm": Tenant(PODMAN, "brief", "--network none --rm"),
    "podman-pod": Tenant(PODMAN, "cart", "--pod shop", pod="shop"),
    "podman-moved-vfs": Tenant(MOVED_PODMAN, "queue"),
    "podman-rootless": Tenant(ROOTLESS_PODMAN, "mine"),
    "podman-rootless-second": Tenant(ROOTLESS_PODMAN, "mine-too", "--network none --rm"),
    "docker-moved": Tenant(DOCKER, "db", options=""),
    "ctr": Tenant(CTR, "job"),
}
PORTS = {key: 7100 + index for index, key in enumerate(TENANTS)}
NAMESAKES_PORT = 7200


def start(tenant):
    if tenant.runtime == CTR:
        run(f"{CTR} run --detach --rootfs {BOX} {tenant.container} {SLEEP}")
        return int(run(f"{CTR} tasks list").split()[-2])
    run(f"{tenant.runtime} run --detach --name {tenant.container} {tenant.options} box {SLEEP}")
    return pid_of(tenant.runtime, tenant.container)


@pytest.fixture(scope="module")
def pids():
    found = {}
    with runtimes.started():
        try:
            for runtime in (PODMAN, MOVED_PODMAN, ROOTLESS_PODMAN, DOCKER):
                run(f"{runtime} import {BOX}.tar box")
            # Without systemd, podman 4.3 gives a pod a cgroup in which no container can start.
            run(f"{PODMAN} pod create --name shop --hostname other --network none --share-parent=false")
            for key, tenant in TENANTS.items():
                found[key] = start(tenant)
            found["namesake"] = start(Tenant(DOCKER, "cache"))
            yield found
        finally:
            for pid in found.values():
                os.kill(pid, signal.SIGKILL)
            runtimes.attempt(f"{PODMAN} pod rm --force --time 0 shop")


def sent(records):
    packets = [record for record in records if record["type"] == "packet" and record["matched"]]
    return {(packet["flow"]["dport"], packet["verdict"]["netns"]) for packet in packets}


def expected(key):
    return PORTS[key], TENANTS[key].pod or TENANTS[key].container


@pytest.fixture(scope="module")
def recorded(pids, tmp_path_factory):
    recording = tmp_path_factory.mktemp("runtimes") / "recording"
    with tracing("udp portrange 7100-7200", "-w", recording) as trace:
        for key, pid in pids.items():
            runtimes.send_inside(pid, PORTS.get(key, NAMESAKES_PORT))
        trace.wait_for(lambda packets: len(sent(packets)) == len(pids))
    return recording, sent(trace.records)


@pytest.mark.parametrize("key", TENANTS)
def test_a_namespace_is_called_after_its_container_which_a_recording_lists(recorded, key):
    recording, live = recorded
    assert expected(key) in live

    report = pktrace("report", recording, "udp", "--json", "--container", TENANTS[key].container)
    selected = sent(map(json.loads, report.stdout.splitlines()))
    assert {each for each in selected if each[0] != NAMESAKES_PORT} == {expected(key)}, report.stderr


def test_a_namesake_under_another_runtime_goes_by_its_id(recorded):
    assert (NAMESAKES_PORT, run(f"{DOCKER} inspect --format {{{{.Id}}}} cache")[:12]) in recorded[1]


def test_a_filter_finds_each_container_and_no_other(pids):
    tests = [f'(container == "{TENANTS[key].container}" and UDP.dport == {PORTS[key]})' for key in TENANTS]
    with tracing(" or ".join([*tests, '(pod == "shop" and UDP.dport == 7199)'])) as trace:
        for key in TENANTS:
            for port in (*PORTS.values(), 7199):
                runtimes.send_inside(pids[key], port)
        trace.wait_for(lambda packets: len(sent(packets)) > len(TENANTS))
    assert sent(trace.records) == {*map(expected, TENANTS), (7199, "shop")}

"""--uprobe: which call of an application sent a packet."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from socket import SOCK_STREAM

import pytest

from tests.kernel.support import FLAVOUR, pktrace, tracing, wait_until
from tests.kernel.test_ssh import ssh_env  # noqa: F401

SERVER = "10.0.2.2"
LOOK_UP = f"""
import socket, time
socket.getaddrinfo("127.0.0.1", 1)
started = time.monotonic()
try:
    socket.getaddrinfo("a.test.", 1, socket.AF_INET)
except socket.gaierror as error:
    print(error.errno, time.monotonic() - started, file=open("/run/looked-up", "w"))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"outside", ("{SERVER}", 53))
"""


@pytest.fixture
def resolv_conf():
    path = Path("/etc/netns/client/resolv.conf")
    path.parent.mkdir(parents=True, exist_ok=True)
    yield path
    path.unlink(missing_ok=True)


@pytest.mark.quick_on("7.3", "6.1")
def test_a_lookup_that_fails_is_named_with_its_time_its_error_and_the_rule(net, resolv_conf, tmp_path):
    net.warm_up()
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; udp dport 53 drop; }; }")
    resolv_conf.write_text(f"nameserver {SERVER}\noptions timeout:1 attempts:2\n")
    command = ["ip", "netns", "exec", "client", sys.executable, "-Sc", LOOK_UP]
    result = pktrace(
        "udp port 53", "--uprobe", "libc:getaddr*", "--json", "-w", tmp_path / "r", "--", *command
    )

    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    packets, [call], [finding] = (
        [each for each in records if each["type"] == kind] for kind in ("packet", "invocation", "finding")
    )
    error, seconds = Path("/run/looked-up").read_text().split()
    assert (call["function"], call["returned"], call["error"]) == ("getaddrinfo", int(error), "EAI_AGAIN")
    assert 1.9 < call["duration_ns"] / 1e9 <= float(seconds)
    assert [(each["within"] or {}).get("id") for each in packets] == [call["id"], call["id"], None]
    assert finding["rule"]["text"] == "udp dport 53 drop" and finding["within"][0]["error"] == "EAI_AGAIN"
    text = " ".join(pktrace("report", tmp_path / "r").stdout.split())
    assert "in getaddrinfo" in text and text.count("s and failed (EAI_AGAIN)") == 2, text


TWO_LOSSES = f"""
import contextlib, socket, subprocess
with contextlib.suppress(socket.gaierror):
    socket.getaddrinfo("a.test.", 1, socket.AF_INET)
client = socket.create_connection(("{SERVER}", 80))
subprocess.run("ip netns exec router nft add rule t c tcp dport 80 drop".split(), check=True)
client.send(b"x")
"""


@pytest.mark.quick_on()
def test_a_finding_names_the_call_that_waited_and_not_one_that_was_over(net, resolv_conf):
    net.warm_up()
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; udp sport 53 drop; }; }")
    resolv_conf.write_text(f"nameserver {SERVER}\noptions timeout:3 attempts:1\n")
    probes = ("--uprobe", "libc:getaddrinfo", "--uprobe", "libc:connect")
    with (
        net.server.bound(SERVER, 80, SOCK_STREAM) as listener,
        net.server.bound(SERVER, 53) as resolver,
        tracing("udp port 53 or tcp port 80", "--light", *probes) as trace,
    ):
        listener.listen()
        with subprocess.Popen(["ip", "netns", "exec", "client", sys.executable, "-Sc", TWO_LOSSES]):
            query, asker = resolver.recvfrom(512)
            resolver.sendto(query[:2] + b"\x81\x80" + query[4:], asker)

    findings = [each for each in trace.records if each["type"] == "finding"]
    calls = {each["rule"]["text"]: [call["function"] for call in each["within"]] for each in findings}
    assert calls == {"udp sport 53 drop": ["getaddrinfo"], "tcp dport 80 drop": []}
    assert "connect" in {(each["within"] or {}).get("function") for each in trace.matched}


def build(folder, *options):
    subprocess.run(
        ["gcc", "-O0", *options, "-o", folder / "app", Path(__file__).with_name("calls.c")], check=True
    )
    return folder / "app"


def prebuilt(name):
    if not (folder := os.environ.get("PKTRACE_PROGRAMS")):
        pytest.skip("run by ./check field uprobe and kernels, which build the program")
    return Path(folder, name)


def calls_by_port(trace):
    return {each["flow"]["dport"]: (each["within"] or {}).get("function") for each in trace.matched}


@pytest.mark.quick_on()
@pytest.mark.parametrize("switches", [False, True])
def test_nested_calls_and_a_longjmp_with_and_without_return_probes(tmp_path, switches):
    if FLAVOUR == "arm64":  # that guest has no compiler
        program = prebuilt("switching" if switches else "calls")
    else:
        program = build(tmp_path, *["-DSWITCHES", "-no-pie"] * switches)
    with tracing("udp dst portrange 1-4", "--light", "--uprobe", f"{program}:work_*") as trace:
        subprocess.run([program], check=True)

    assert calls_by_port(trace) == {1: "work_outer", 2: "work_inner", 3: "work_outer", 4: None}
    returns = [(each["function"], each["returned"]) for each in trace.records if each["type"] == "invocation"]
    assert sorted(returns) == ([] if switches else [("work_inner", 7), ("work_outer", -9)])
    assert any("switches stacks" in notice for notice in trace.notices) == switches


@pytest.mark.quick_on()
def test_a_go_program_survives_and_is_named():
    program = prebuilt("go")
    with tracing("udp dst portrange 1-4", "--light", "--uprobe", f"{program}:main.work*") as trace:
        subprocess.run([program], check=True)

    # On arm64, Go before 1.21 leaves its frame pointers behind when it moves a stack.
    minor = int(re.search(rb"go1\.(\d+)", program.read_bytes())[1])
    moved = None if FLAVOUR == "arm64" and minor < 21 else "main.workDeep"
    assert calls_by_port(trace) == {1: moved, 2: "main.workCalled", 3: None, 4: None}
    assert any("Go moves its stacks" in notice for notice in trace.notices)


CONTAINER = "/sys/fs/cgroup/lxc.payload.box"


@pytest.mark.quick_on()
def test_a_file_inside_a_container_is_found_through_its_own_links(tmp_path):
    root = tmp_path / "root"
    (root / "opt").mkdir(parents=True)
    build(root / "opt", "-static")
    (root / "app").symlink_to("/opt/app")
    (root / "busybox").write_bytes(Path("/run/busybox").read_bytes())
    (root / "busybox").chmod(0o755)
    os.mkdir(CONTAINER)
    script = f"echo $$ > {CONTAINER}/cgroup.procs; ip link set lo up; "
    script += f"exec chroot {root} /busybox sh -c 'echo; read go; /app; read go'"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-mn", "sh", "-ec", script], **pipes) as container:
        container.stdout.readline()
        with tracing("udp", "--container", "box", "--light", "--uprobe", "/app:work_inner") as trace:
            container.stdin.write(b"\n")
            container.stdin.flush()
            trace.wait_for(lambda _: 4 in calls_by_port(trace))
    wait_until(lambda: not Path(CONTAINER, "cgroup.procs").read_text())
    os.rmdir(CONTAINER)
    assert calls_by_port(trace) == {1: None, 2: "work_inner", 3: None, 4: None}


@pytest.mark.quick_on()
def test_over_ssh(module_net, ssh_env, tmp_path):  # noqa: F811
    program = build(tmp_path)
    options = ("udp dst port 2", "--ssh", "far", "--light", "--uprobe", f"{program}:work_inner")
    result = pktrace(*options, "--", program, env=ssh_env)

    assert "in work_inner" in result.stdout and "and returned 7" in result.stdout, (
        result.stdout + result.stderr
    )

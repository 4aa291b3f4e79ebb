"""The one file, in a root that has an old C library and no Python, libpcap or usable libbpf."""

import json
import os
import shutil
import ssl
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.kernel.support import PKTRACE, tracing, wait_until
from tests.kernel.test_ssh import ssh_env  # noqa: F401

FILE, BARE = os.environ.get("PKTRACE_FILE", ""), Path(os.environ.get("PKTRACE_BARE_ROOT", ""))
pytestmark = pytest.mark.kernels(*(["7.3", "6.12", "6.1"] if FILE else []))
INSTALLED = "/usr/local/bin/pktrace"
ENVIRONMENT = ["/usr/bin/env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"]
ROOT = ["chroot", str(BARE), *ENVIRONMENT, "HOME=/root"]
USER = ["chroot", "--userspec=1000:1000", str(BARE), *ENVIRONMENT, "HOME=/home/ann"]
ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n",
    "group": "root:x:0:\nann:x:1000:\n",
    "hosts": "127.0.0.1 localhost guest shop.test\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "sudoers": "ann ALL=(ALL) NOPASSWD: ALL\n",
    "pam.d/sudo": "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session")),
}
NFT = "table inet fw { chain passing { type filter hook forward priority 0; udp dport 7301 drop; }; }"
PING = ["--light", "icmp", "--expect", "delivered", "--", "ping", "-c", "1", "127.0.0.1"]


def run(*words, **options):
    result = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=600, **options)
    result.said = " ".join((result.stdout + result.stderr).split())
    return result


@pytest.fixture(scope="module", autouse=True)
def bare():
    """What installing its packages would have done. The guest forgets all of it."""
    assert not [
        *BARE.glob("usr/bin/python*"),
        *BARE.glob("usr/lib/*/libpcap*"),
        *BARE.glob("usr/lib/*/libbpf.so.1"),
    ]
    for name, text in ETC.items():
        (BARE / "etc" / name).write_text(text)
    script = f"""
        install -d -o 1000 -g 1000 home/ann; install -D {FILE} .{INSTALLED}
        chown 0:0 . var var/cache usr usr/bin/sudo etc/sudo* usr/lib/sudo/*; chmod 4755 usr/bin/sudo
        mkdir -p /run/netns; mount --bind /run/netns /run/netns; mount --make-rshared /run
        for each in proc sys dev run tmp; do mount --rbind /$each $each; mount --make-rslave $each; done
    """
    subprocess.run(["sh", "-ec", script], cwd=BARE, check=True)


def left_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*"))


@pytest.mark.parametrize("expression", ["udp dst portrange 7301-7302", "UDP(dport=(7301, 7302))"])
def test_it_traces_and_quotes_a_rule_through_the_hosts_nft(net, expression):
    net.warm_up()
    net.router.nft(NFT)
    receiver = net.server.bound("10.0.2.2", 7302)
    with tracing(expression, program=[*ROOT, "pktrace"]) as trace:
        maps = Path(f"/proc/{trace.process.pid}/maps").read_text()
        net.client.send("10.0.2.2", 7301)
        net.client.send("10.0.2.2", 7302)
        receiver.recv(100)
        trace.wait_for(lambda packets: len(packets) >= 2)

    verdicts = {packet["flow"]["dport"]: packet["verdict"] for packet in trace.matched}
    assert (verdicts[7301]["netns"], verdicts[7302]["kind"]) == ("router", "delivered")
    assert "udp dport 7301 drop" in verdicts[7301]["rule"]["text"]
    assert trace.summary["complete"] and "/libc-2.31.so" in maps
    assert left_in(BARE / "root") == []
    assert left_in(BARE / "var/cache/pktrace")[0] == "lock" and len(left_in(BARE / "var/cache/pktrace")) == 2


def test_a_command_gets_the_environment_and_the_limits_as_they_were():
    show = "umask; ulimit -a; /usr/bin/tr '\\0' '\\n' < /proc/$$/environ; ls -l /proc/$$/fd"
    start = [*ROOT, "LANG=C.UTF-8"]
    plain = run(*start, "sh", "-c", show, umask=0o27).stdout.partition("total")[0]
    traced = run(*start, "pktrace", "--light", "icmp", "--", "sh", "-c", f"({show}) > /tmp/shown", umask=0o27)
    assert traced.returncode == 0, traced.said
    shown, _, descriptors = Path("/tmp/shown").read_text().partition("total")
    assert shown == plain and "/lock" not in descriptors


def test_under_sudo_root_runs_nothing_from_the_users_cache(net):
    Path("/tmp").chmod(0o1777)
    show = "until [ -e /tmp/seen ]; do : > /tmp/running; sleep 0.2; done; ping -c 1 127.0.0.1"
    (BARE / "usr/bin/ping").chmod(0o4755)
    command = [*USER, "pktrace", *PING[:5], "sh", "-c", show]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_until(lambda: Path("/tmp/running").exists() or process.poll() is not None, 600, 0.2)
            found = [Path("/proc", pid) for pid in run("pgrep", "-x", "pktrace").stdout.split()]
            maps = {path.stat().st_uid: (path / "maps").read_text() for path in found}
        finally:
            Path("/tmp/seen").touch()
        said = process.communicate()[0]
    assert process.returncode == 0, said
    assert "/home/ann/.cache/pktrace/" in maps[1000]
    assert "/var/cache/pktrace/" in maps[0] and "/home/ann" not in maps[0]
    assert left_in(BARE / "home/ann") == [".cache"] and left_in(BARE / "home/ann/.cache") == ["pktrace"]


@pytest.mark.parametrize(
    ("prepare", "why"),
    [
        ("mount -t tmpfs -o noexec,mode=755 none x", "its file system is mounted noexec"),
        ("mount -t tmpfs -o ro,mode=755 none x", "its file system is read-only"),
        ("mount -t tmpfs -o size=1M,mode=755 none x", "there is no room"),
        ("chown 1000 x", "another user can write to /x."),
        ("chmod 775 x", "another user can write to /x."),
        ("mkdir -m 1777 x/cache", "another user can write to /x/cache."),
        ("chmod 1777 x; install -d -o 1000 x/cache", "another user can write to /x/cache."),
        ("ln -s /home/ann x/cache", "another user can write to /home/ann."),
    ],
)
def test_root_says_why_it_will_not_use_a_folder(prepare, why):
    try:
        subprocess.run(["sh", "-ec", f"mkdir x; {prepare}"], cwd=BARE, check=True)
        result = run(*ROOT, "PKTRACE_CACHE=/x/cache", "pktrace", "--version")
        assert result.returncode == 3 and why in result.said and "PKTRACE_CACHE=" in result.said, result.said
        assert not list((BARE / "x").glob("cache/runtime-*"))
    finally:
        run("umount", BARE / "x")
        shutil.rmtree(BARE / "x")


def test_a_user_learns_why_roots_cache_is_refused():
    run("mount", "-t", "tmpfs", "-o", "noexec,mode=755", "none", BARE / "var/cache", check=True)
    try:
        result = run(*USER, "pktrace", *PING)
    finally:
        run("umount", BARE / "var/cache", check=True)
    assert result.returncode == 3 and "noexec" in result.said and "did not grant" not in result.said, (
        result.said
    )


def test_why_trusts_the_hosts_authorities_and_uses_its_resolver(tmp_path):
    key, certificate = tmp_path / "key", BARE / "etc/ssl/certs/ca-certificates.crt"
    certificate.parent.mkdir(parents=True)
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shop.test"
    names = "subjectAltName=DNS:shop.test"
    run("openssl", *new.split(), "-addext", names, "-keyout", key, "-out", certificate, check=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = run(*ROOT, "pktrace", "why", f"https://shop.test:{server.server_port}/", "--duration", "60")
    assert (
        result.returncode == 0
        and "the certificate is valid" in result.said
        and "204 No Content" in result.said
    ), result.said


def test_the_units_command_watches_and_serves_metrics(tmp_path):
    [start] = [
        line for line in run(*ROOT, "pktrace", "watch", "--unit").stdout.splitlines() if "ExecStart=" in line
    ]
    program, command, *_ = start.removeprefix("ExecStart=").split()
    assert program == INSTALLED
    ready = tmp_path / "ready"
    with subprocess.Popen(
        [*ROOT, program, command, "--metrics", "127.0.0.1:9464", "--ready-file", ready]
    ) as watch:
        try:
            wait_until(lambda: ready.exists() or watch.poll() is not None, 300)
            assert b"pktrace_" in urllib.request.urlopen("http://127.0.0.1:9464/metrics", timeout=60).read()
        finally:
            watch.terminate()
    assert watch.returncode == 0


def test_the_unit_never_names_a_file_that_a_user_can_replace():
    shutil.copy(FILE, BARE / "home/ann/pktrace")
    result = run(*ROOT, "/home/ann/pktrace", "watch", "--unit")
    assert (
        result.returncode == 2 and "another user can write to /home/ann." in result.said and not result.stdout
    )


def test_where_c_says_what_the_host_lacks():
    result = run(*ROOT, "pktrace", "--where-c", "skb->len > 1")
    assert result.returncode == 3 and "--where-c needs" in result.said, result.said


def test_it_traces_another_host_over_ssh(ssh_env):  # noqa: F811
    Path("/root/.bashrc").unlink(missing_ok=True)  # it may lead to a Python of another architecture
    environment = {**ssh_env, "PKTRACE_CACHE": str(BARE / "var/cache/pktrace"), "HOME": "/root"}
    result = run(FILE, "--json", "--ssh", "far", *PING, env=environment)
    assert result.returncode == 0, result.said
    packets = [each for each in map(json.loads, result.stdout.splitlines()) if each["type"] == "packet"]
    assert "icmp_rcv" in {hop["function"] for packet in packets for hop in packet["hops"]}
    assert Path(ssh_env["SSH_PID"]).exists()


def test_a_far_host_without_python_is_told_of_the_one_file():
    result = run(*PKTRACE, "--via", " ".join(ROOT), "icmp")
    assert result.returncode == 3 and "has no python3" in result.said and "one file" in result.said, (
        result.said
    )


@pytest.mark.parametrize("where", [[], ["--via", "env"]], ids=["here", "far"])
def test_a_host_without_libbpf_is_told_of_the_one_file(where):
    hide = 'for file in /usr/lib/*/libbpf.so.1; do mount --bind /dev/null "$file"; done; exec "$@"'
    result = run("unshare", "--mount", "sh", "-ec", hide, "sh", *PKTRACE, *where, "icmp")
    assert result.returncode == 3 and "libbpf is not" in result.said and "one file" in result.said, (
        result.said
    )

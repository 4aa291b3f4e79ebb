"""Real podman, Docker and containerd in a guest, from what lab/fetch-runtimes unpacked."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from pktrace.kernel.namespaces import entered
from tests.kernel.support import wait_until

STATE = Path("/run/runtimes")
BOX = STATE / "box"  # a root file system with only busybox; box.tar has the same
USER = 4321
PODMAN = "podman"
DOCKER = "/usr/bin/docker"
CTR = "ctr --address /run/docker/containerd/containerd.sock --namespace team"
MOVED_PODMAN = (
    f"podman --root {STATE}/moved --runroot {STATE}/moved-run --tmpdir {STATE}/moved-tmp --storage-driver vfs"
)
ROOTLESS_PODMAN = (
    f"setpriv --reuid {USER} --regid {USER} --clear-groups "
    f"env -C / HOME={STATE}/home XDG_RUNTIME_DIR={STATE}/home/run podman --storage-driver vfs"
)


def attempt(command):
    return subprocess.run(shlex.split(command), capture_output=True, text=True, timeout=300)


def run(command):
    result = attempt(command)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout.strip()


def pid_of(runtime, name):
    return int(run(f"{runtime} inspect --format {{{{.State.Pid}}}} {name}"))


def send_inside(pid, port):
    """A datagram to a closed port on the loopback device of that process."""
    path = f"/proc/{pid}/ns/net"
    with entered(path, os.stat(path).st_ino), socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"?", ("127.0.0.1", port))


def _append(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def _install():
    unpacked = Path(os.environ["PKTRACE_LAB"], "runtimes")
    run(f"cp -rsf {unpacked}/usr {unpacked}/etc /")
    for name in ("newuidmap", "newgidmap"):
        run(f"install -m 4755 {unpacked}/usr/bin/{name} /usr/bin/")
    # Overlays cannot be written on the guest's root, which is one.
    for folder in (STATE, Path("/var/lib/containers")):
        folder.mkdir(exist_ok=True)
        run(f"mount -t tmpfs -o mode=755 none {folder}")
    run("mount --make-rshared /")
    Path("/etc/containers/containers.conf").write_text(
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
    )
    Path("/etc/docker").mkdir(exist_ok=True)
    Path("/etc/docker/daemon.json").write_text(
        json.dumps({"data-root": f"{STATE}/docker", "iptables": False, "ip-forward": False})
    )
    _append("/etc/passwd", f"tenant:x:{USER}:{USER}::{STATE}/home:/bin/sh")
    for path in ("/etc/subuid", "/etc/subgid"):
        _append(path, "tenant:700000:65536")
    run(f"install -d -o {USER} -g {USER} -m 700 {STATE}/home {STATE}/home/run")
    (BOX / "bin").mkdir(parents=True)
    shutil.copy("/run/busybox", BOX / "bin")
    for name in ("ping", "sleep"):
        (BOX / "bin" / name).symlink_to("busybox")
    run(f"tar -C {BOX} -cf {BOX}.tar .")


@contextlib.contextmanager
def started():
    """Docker brings a containerd with it."""
    if not STATE.exists():
        _install()
    with open(STATE / "dockerd.log", "w") as log:
        daemon = subprocess.Popen(["dockerd"], stdout=log, stderr=log)
    try:
        wait_until(lambda: daemon.poll() is not None or attempt(f"{DOCKER} info").returncode == 0, 200)
        assert daemon.poll() is None, (STATE / "dockerd.log").read_text()
        yield
    finally:
        daemon.terminate()
        daemon.wait(120)

"""Packets and calls that a cgroup's BPF program refuses."""

import contextlib
import os
import socket
import struct
import subprocess

import pytest

from pktrace.kernel import bpf
from tests.kernel.answers import SERVER, assert_says, connect, failed_call
from tests.kernel.bpf_programs import returning

PROG_CGROUP_SKB, PROG_CGROUP_SOCK_ADDR, PROG_ATTACH, ALLOW_MULTI = 8, 18, 8, 2
HOOKS = {"ingress": 0, "egress": 1, "connect4": 10, "sendmsg4": 14}
SO_ATTACH_BPF, PROG_SOCKET_FILTER = 50, 1


class Service:
    """The cgroup /jail.slice/web.service."""

    def __init__(self, root):
        self.root, self.slice = root, root / "jail.slice"
        self.folder = self.slice / "web.service"
        self.folder.mkdir(parents=True)

    def attach(self, folder, hook, name, result):
        """Returns the program's id."""
        kind = PROG_CGROUP_SKB if hook.endswith("gress") else PROG_CGROUP_SOCK_ADDR
        program = bpf.load_program(name, bpf.Code(returning(result)), bpf.Target(kind, HOOKS[hook]))
        cgroup = os.open(folder, os.O_RDONLY)
        bpf._bpf(PROG_ATTACH, struct.pack("<4I", cgroup, program, HOOKS[hook], ALLOW_MULTI))
        number = bpf.program_info(program).id
        os.close(cgroup)
        os.close(program)
        return number

    @contextlib.contextmanager
    def joined(self):
        """A socket stays in the cgroup in which it was made."""
        (self.folder / "cgroup.procs").write_text("0")
        try:
            yield
        finally:
            (self.root / "cgroup.procs").write_text("0")


@pytest.fixture
def service(tmp_path):
    root = tmp_path / "control groups"
    root.mkdir()
    subprocess.run(["mount", "-t", "cgroup2", "none", root], check=True)
    yield (made := Service(root))
    made.folder.rmdir()
    made.slice.rmdir()
    subprocess.run(["umount", root], check=True)


def test_a_slice_that_may_not_send(net, scene, service):
    number = service.attach(service.slice, "egress", "deny_all", 0)
    with service.joined():
        connect(net.client, SERVER, scene.port)

    words = (
        "cgroup /jail.slice/web.service",
        f"program deny_all (id {number}) on /jail.slice.",
        "IPAddressDeny=",
    )
    verdict = scene.dropped("socket-filter", "client")["verdict"]
    assert "deny_all" in assert_says(verdict, "cgroup-program", "egress", *words)


@pytest.mark.parametrize(
    "kind", [socket.SOCK_STREAM, pytest.param(socket.SOCK_DGRAM, marks=pytest.mark.quick_on("6.12"))]
)
def test_a_service_that_may_not_receive(net, scene, service, kind):
    service.attach(service.slice, "ingress", "count", 1)
    service.attach(service.folder, "ingress", "deny_all", 0)
    with service.joined():
        receiver = net.server.bound(SERVER, scene.port, kind)
    if kind == socket.SOCK_STREAM:
        receiver.listen()
        connect(net.client, SERVER, scene.port)
    else:
        net.client.send(SERVER, scene.port)

    verdict = scene.dropped("socket-filter", "server")["verdict"]
    assert_says(verdict, "cgroup-program", "ingress", "program deny_all", "or program count")


@pytest.mark.quick_on("6.12")
def test_a_cgroup_is_not_blamed_for_the_sockets_own_filter(net, scene, service):
    service.attach(service.folder, "ingress", "count", 1)
    with service.joined():
        receiver = net.server.bound(SERVER, scene.port)
    program = bpf.load_program("nothing", bpf.Code(returning(0)), bpf.Target(PROG_SOCKET_FILTER))
    receiver.setsockopt(socket.SOL_SOCKET, SO_ATTACH_BPF, program)
    os.close(program)
    net.client.send(SERVER, scene.port)

    assert scene.dropped("socket-filter", "server")["verdict"]["subcause"] is None


@pytest.mark.parametrize("hook", ["connect4", pytest.param("sendmsg4", marks=pytest.mark.quick_on("6.12"))])
def test_a_program_that_refuses_the_call(net, scene, service, hook):
    service.attach(service.folder, hook, "no_backend", 0)
    with service.joined():
        sender = net.client.socket()
    call, arguments = (sender.connect, ()) if hook == "connect4" else (sender.sendto, (b"hello",))
    with pytest.raises(PermissionError):
        call(*arguments, (SERVER, scene.port))

    failed = failed_call(scene)
    assert (failed["call"], failed["errno"]) == (call.__name__, "EPERM")
    assert_says(failed["verdict"], "cgroup-program", f"the {hook} hook", "program no_backend")

"""A host that cannot trace is told why, and what to do. The kernel here is a stand-in."""

import errno
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, host, processes
from pktrace.kernel.btf import Btf
from pktrace.session import live
from tests.unit.small_kernel import small_kernel

STATUS = "/proc/self/status"
ALL_CAPABILITIES, DOCKERS_CAPABILITIES = "000001ffffffffff", "00000000a80425fb"
FIRST_USER_NAMESPACE = 4026531837


@pytest.fixture
def files(monkeypatch):
    texts = {}
    for module in (host, processes):
        monkeypatch.setattr(module, "read_text", lambda path: texts.get(path, ""))
    return texts


def pretend(monkeypatch, module, **functions):
    """Replaces functions of `os` for that module alone."""
    monkeypatch.setattr(module, "os", SimpleNamespace(**{**vars(os), **functions}))


def kernel_refuses(monkeypatch, code, log="", only=None):
    def load_program(_name, _code, target):
        if only not in (None, target.program_type):
            return os.open(os.devnull, os.O_RDONLY)
        error = bpf.Rejected(code, os.strerror(code))
        error.log = log
        raise error

    monkeypatch.setattr(bpf, "load_program", load_program)


@pytest.mark.parametrize(
    ("uid", "capabilities", "namespace", "remedy"),
    [
        (0, None, FIRST_USER_NAMESPACE, "mount -t proc"),
        (1000, "0" * 16, FIRST_USER_NAMESPACE, "sudo"),
        (0, DOCKERS_CAPABILITIES, FIRST_USER_NAMESPACE, "--privileged"),
        (0, ALL_CAPABILITIES, 4026532500, "rootless container"),
        (0, ALL_CAPABILITIES, FIRST_USER_NAMESPACE, None),
        (1000, ALL_CAPABILITIES, FIRST_USER_NAMESPACE, None),
    ],
)
def test_privileges(files, monkeypatch, uid, capabilities, namespace, remedy):
    files[STATUS] = f"CapPrm:\t{ALL_CAPABILITIES}\nCapEff:\t{capabilities}\n" if capabilities else ""
    pretend(monkeypatch, host, geteuid=lambda: uid, stat=lambda _path: SimpleNamespace(st_ino=namespace))
    if remedy is None:
        assert host.require_privileges() is None
    else:
        with pytest.raises(CannotTrace, match=remedy):
            host.require_privileges()


@pytest.mark.parametrize(
    ("code", "log", "lockdown", "seccomp", "words"),
    [
        (errno.EPERM, "", "none integrity [confidentiality]", 2, "write integrity.*cannot be lowered"),
        (errno.EINVAL, "unknown func bpf_probe_read_kernel#113", "", 0, "in lockdown"),
        (errno.EPERM, "", "none [integrity] confidentiality", 0, "security policy.*--ssh"),
        (errno.EPERM, "", "[none] integrity confidentiality", 2, "seccomp.*--privileged"),
        (errno.EINVAL, "", "", 2, "CONFIG_BPF_EVENTS.*--ssh"),
        (errno.ENOSYS, "", "", 0, "not implemented"),
    ],
)
def test_a_refused_program_is_explained(files, monkeypatch, code, log, lockdown, seccomp, words):
    files.update({host.LOCKDOWN: lockdown, STATUS: f"Seccomp:\t{seccomp}\nSeccomp_filters:\t1\n"})
    kernel_refuses(monkeypatch, code, log)
    with pytest.raises(CannotTrace, match=words):
        host.require_tracing_programs(Btf(small_kernel()))


def test_a_lockdown_from_the_command_line_is_lowered_there(files, monkeypatch):
    files.update({host.LOCKDOWN: "[confidentiality]", "/proc/cmdline": "ro lockdown=confidentiality\n"})
    kernel_refuses(monkeypatch, errno.EPERM)
    with pytest.raises(CannotTrace, match="Boot with lockdown=integrity"):
        host.require_tracing_programs(Btf(small_kernel()))


def test_a_kernel_may_lack_fentry_but_not_forbid_it(files, monkeypatch):
    kernel_refuses(monkeypatch, errno.EINVAL, only=bpf.PROG_TRACING)
    host.require_tracing_programs(Btf(small_kernel()))
    kernel_refuses(monkeypatch, errno.EPERM, only=bpf.PROG_TRACING)
    with pytest.raises(CannotTrace, match="refuses BPF tracing programs"):
        host.require_tracing_programs(Btf(small_kernel()))


def test_missing_btf_is_the_hosts_fault_and_a_bad_file_the_users(files, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "BTF_FOLDER", str(tmp_path))
    with pytest.raises(CannotTrace, match=r"No such file.*CONFIG_DEBUG_INFO_BTF"):
        host.load_btf()
    with pytest.raises(UsageError, match="not raw BTF"):
        host.load_btf(__file__)
    (tmp_path / "vmlinux").write_bytes(small_kernel())
    assert host.load_btf().member("sk_buff", "dev")


def test_another_architecture_is_named(monkeypatch):
    pretend(monkeypatch, host, uname=lambda: SimpleNamespace(machine="riscv64"))
    with pytest.raises(CannotTrace, match=r"x86-64 and arm64.*riscv64"):
        host.require_architecture()


def test_a_module_counts_once_it_is_live_and_anew_when_reloaded(files, monkeypatch):
    files["/proc/modules"] = (
        "veth 40960 0 - Live 0x0000000000000000\n"
        "zfs 6000640 6 zcommon,icp, Live 0x0000000000000000 (POE)\n"
        "vxlan 159744 1 - Loading 0x0000000000000000 (+)\n"
    )
    pretend(monkeypatch, host, stat=lambda _path: SimpleNamespace(st_ino=1))
    before = host.live_modules()
    assert (list(before), host.modules_are_loading()) == (["veth", "zfs"], True)
    pretend(monkeypatch, host, stat=lambda _path: SimpleNamespace(st_ino=2))
    assert host.live_modules()["veth"] != before["veth"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("10.0.1.2 50022 10.0.2.2 22", ("10.0.1.2", 50022, "10.0.2.2", 22)),
        ("fe80::1%eth0 50022 fe80::2%eth0 22", ("fe80::1", 50022, "fe80::2", 22)),
        ("::ffff:10.0.1.2 50022 ::ffff:10.0.2.2 22", ("10.0.1.2", 50022, "10.0.2.2", 22)),
        ("UNKNOWN 65535 UNKNOWN 65535", None),  # over a Unix socket or vsock
        ("10.0.1.2 50022", None),
        ("10.0.1.2 x 10.0.2.2 22", None),
    ],
)
def test_the_ssh_connection_is_read_from_the_environment(files, monkeypatch, value, expected):
    monkeypatch.setenv("SSH_CONNECTION", value)
    assert processes.ssh_connection() == expected


def test_under_sudo_an_ancestor_has_the_ssh_connection(files, monkeypatch):
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    pretend(monkeypatch, processes, getppid=lambda: 30)
    files["/proc/30/stat"], files["/proc/20/stat"] = "30 (odd) S 7 (name) S 20 30", "20 (bash) S 1 20"
    files["/proc/30/environ"] = "OLD_SSH_CONNECTION=10.9.9.9 1 10.9.9.8 2\0"
    assert processes.ssh_connection() is None
    files["/proc/20/environ"] = "HOME=/\0SSH_CONNECTION=10.0.1.2 50022 10.0.2.2 22\0"
    assert processes.ssh_connection() == ("10.0.1.2", 50022, "10.0.2.2", 22)


def test_a_socket_is_traced_to_the_process_that_holds_it():
    with socket.socket(socket.AF_UNIX) as held:
        inode = os.fstat(held.fileno()).st_ino
        assert processes.socket_owners({inode})[inode][0] == os.getpid()


BPF_AND_PERFMON, SYS_ADMIN = "000000c000000000", "0000000000200000"


@pytest.fixture
def own_tools(tmp_path, monkeypatch):
    for name in ("sudo", "sh"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("held", "enough"), [("0" * 16, False), (BPF_AND_PERFMON, False), (SYS_ADMIN, True)])
def test_sudo_is_skipped_only_with_what_the_collector_needs(files, monkeypatch, own_tools, held, enough):
    files[STATUS] = f"CapEff:\t{held}\nCapAmb:\t{held}\n"
    pretend(monkeypatch, live, geteuid=lambda: 1000)
    assert (host.may_trace(), live._needs_sudo()) == (enough, not enough)


@pytest.mark.parametrize(
    ("uid", "held", "trusted"), [(0, "0" * 16, False), (1000, SYS_ADMIN, False), (1000, "0" * 16, True)]
)
def test_only_an_unprivileged_process_trusts_its_path(files, monkeypatch, own_tools, uid, held, trusted):
    files[STATUS] = f"CapEff:\t{held}\n"
    pretend(monkeypatch, host, geteuid=lambda: uid)
    assert host.find_tool("sh") in ([f"{own_tools}/sh"] if trusted else ["/usr/bin/sh", "/bin/sh"])
    assert host.find_tool("no-such-tool") is None


def test_a_child_that_execs_while_it_is_looked_at_does_not_own_its_parents_socket(monkeypatch):
    read_text = processes.read_text
    program = "import os, sys; os.set_inheritable(int(sys.argv[1]), False); input(); os.execlp('cat', 'cat')"
    with socket.socket() as own:
        command = [sys.executable, "-Sc", program, str(own.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        with subprocess.Popen(command, pass_fds=[own.fileno()], **pipes) as child:

            def after_the_exec(path):
                if path == f"/proc/{child.pid}/comm":
                    os.write(child.stdin.fileno(), b"\n")
                    while read_text(path) != "cat\n":
                        assert child.poll() is None
                return read_text(path)

            monkeypatch.setattr(processes, "read_text", after_the_exec)
            inode = os.fstat(own.fileno()).st_ino
            assert processes.socket_owners({inode})[inode][0] == os.getpid()

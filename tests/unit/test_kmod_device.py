"""Python's side of /dev/pktrace, against the C header and a stand-in for the module."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from pktrace import abi
from pktrace.cli.kmod import source_folder
from pktrace.errors import CannotTrace
from pktrace.kernel import trampoline
from pktrace.kernel.trampoline import REASONS, Target, Trampoline, TrampolineBusy


def structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


U8, U32, S32, U64 = ctypes.c_uint8, ctypes.c_uint32, ctypes.c_int32, ctypes.c_uint64
CTarget = structure(
    *(("address", U64), ("cookie", U64), ("argument_count", U8), ("skb_position", U8)),
    *(("flags", U8), ("outcome", U8), ("reserved", U32)),
)
CAttach = structure(("targets", U64), ("count", U32), ("entry_fd", S32), ("exit_fd", S32), ("reserved", U32))
CStatus = structure(("tracers", U32), ("functions", U32), ("misses", U64))


class FakeModule:
    def __init__(self):
        self.version, self.failure, self.outcomes, self.requests = trampoline.VERSION, None, {}, []

    def ioctl(self, descriptor, command, argument=0):
        os.fstat(descriptor)
        if command == abi.MODULE_IOC_VERSION:
            return self.version
        if self.failure:
            raise OSError(self.failure, os.strerror(self.failure))
        if command == abi.MODULE_IOC_STATUS:
            return bytes(CStatus(tracers=2, functions=1700, misses=2**40))
        request = CAttach.from_buffer_copy(argument)
        targets = (CTarget * request.count).from_address(request.targets)
        seen = [(t.address, t.cookie, t.argument_count, t.skb_position, t.flags) for t in targets]
        self.requests.append((request.entry_fd, request.exit_fd, seen))
        for target in targets:
            target.outcome = self.outcomes.get(target.address, abi.PKTRACE_ATTACHED)
        return argument


@pytest.fixture
def module(monkeypatch, tmp_path):
    fake = FakeModule()
    (tmp_path / "device").touch()
    monkeypatch.setattr(trampoline, "DEVICE", str(tmp_path / "device"))
    monkeypatch.setattr(trampoline, "FTRACE_ENABLED", str(tmp_path / "ftrace_enabled"))
    monkeypatch.setattr(trampoline, "fcntl", SimpleNamespace(ioctl=fake.ioctl))
    return fake


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_stand_in_agrees_with_the_header():
    facts = []
    for name, layout in (("target", CTarget), ("attach", CAttach), ("status", CStatus)):
        facts.append(f"sizeof(struct pktrace_{name}) == {ctypes.sizeof(layout)}")
        facts += [
            f"__builtin_offsetof(struct pktrace_{name}, {field}) == {getattr(layout, field).offset}"
            for field, _ in layout._fields_
        ]
    source = '#include "uapi.h"\n' + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    command = ["gcc", "-fsyntax-only", f"-I{source_folder()}", "-xc", "-"]
    checked = subprocess.run(command, input=source, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_dkms_and_the_stub_agree_with_python():
    assert f'PACKAGE_VERSION="{trampoline.VERSION}"' in (source_folder() / "dkms.conf").read_text()
    assert f"MAX_TRACERS\t\t{abi.MODULE_MAX_TRACERS}\n" in (source_folder() / "stub.h").read_text()


def test_targets_reach_the_module_field_by_field(module):
    with Trampoline() as tracer:
        tracer.attach(
            5, 6, [Target(2**64 - 16, 10, 8, 2**63, exit=True), Target(32, 0, None, 7, always=True)]
        )
        tracer.attach(5, None, iter([Target(48, 1, 0, 1), Target(48, 2, 1, 2)]))
        tracer.attach(5, None, [])
    assert module.requests == [
        (5, 6, [(2**64 - 16, 2**63, 10, 8, 2), (32, 7, 0, 0xFF, 1)]),
        (5, -1, [(48, 1, 1, 0, 0)]),
    ]


@pytest.mark.parametrize(("count", "position"), [(3, 3), (3, -1), (3, 255), (300, 255), (3, 1000)])
def test_a_position_out_of_range_stays_one_that_the_module_refuses(count, position):
    packed = CTarget.from_buffer_copy(trampoline.pack_target(Target(16, count, position, 0)))
    assert packed.argument_count <= packed.skb_position < abi.MODULE_NO_SKB


def test_skipped_and_half_covered_functions_are_reported_apart(module):
    module.outcomes = {address: address for address in range(abi.PKTRACE_DUPLICATE + 1)}
    with Trampoline() as tracer:
        assert tracer.attach(5, 6, [Target(address, 1, 0, 0) for address in module.outcomes]) == REASONS
        assert tracer.entry_only == {abi.PKTRACE_ENTRY_ONLY}


def test_the_counters_are_read(module):
    assert trampoline.status() == (2, 1700, 2**40)
    with Trampoline() as tracer:
        assert tracer.misses() == 2**40


def test_closing_twice_closes_once(module):
    with Trampoline() as tracer:
        descriptor = tracer.fileno()
    tracer.close()
    assert not os.path.exists(f"/proc/self/fd/{descriptor}")


def test_a_module_of_another_version_is_refused_with_the_remedy(module):
    module.version, descriptors = 99, os.listdir("/proc/self/fd")
    with pytest.raises(CannotTrace, match=r"version 99.*pktrace kmod unload"):
        Trampoline()
    assert os.listdir("/proc/self/fd") == descriptors


@pytest.mark.parametrize(
    ("failure", "kind", "remedy"),
    [
        (errno.ENOENT, CannotTrace, "pktrace kmod load"),
        (errno.EACCES, CannotTrace, "sudo"),
        (errno.EPERM, CannotTrace, "CAP_SYS_ADMIN"),
        (errno.EBUSY, TrampolineBusy, "--backend"),
        (errno.EMFILE, CannotTrace, "Too many open files"),
    ],
)
def test_a_device_that_does_not_open_says_what_to_do(module, monkeypatch, failure, kind, remedy):
    def refuse(*_):
        raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr(trampoline, "os", SimpleNamespace(open=refuse, O_RDWR=os.O_RDWR))
    with pytest.raises(CannotTrace, match=remedy) as raised:
        Trampoline()
    assert type(raised.value) is kind


def test_a_refused_request_is_an_error_with_its_cause(module):
    module.failure = errno.ENOMEM
    with Trampoline() as tracer, pytest.raises(CannotTrace, match="attach 1 functions: Cannot allocate"):
        tracer.attach(5, None, [Target(16, 1, 0, 0)])


def test_ftrace_switched_off_is_not_a_silent_empty_trace(module, tmp_path):
    (tmp_path / "ftrace_enabled").write_text("0\n")
    with pytest.raises(CannotTrace, match="ftrace_enabled=1"):
        Trampoline()

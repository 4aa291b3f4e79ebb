"""The module under rough use. lab/guest fails the run if the kernel complains.

PKTRACE_KMOD_ROUNDS=200 makes this the long form.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import re
import signal
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from bench.trampoline import KPROBE, bpf, create_map, load_program, module_loaded, returning, shared_words
from pktrace import abi
from pktrace.cli import kmod
from pktrace.cli.main import main
from pktrace.errors import CannotTrace
from pktrace.kernel import trampoline
from pktrace.kernel.trampoline import Target, Trampoline
from tests.kernel.support import wait_until
from tests.kernel.test_kmod import MMAP, Counter, Recorder, call_mmap, crowd, loopback_socket, symbols, target

pytestmark = [pytest.mark.kernels("6.1", "6.12"), pytest.mark.races]

ROUNDS = int(os.environ.get("PKTRACE_KMOD_ROUNDS", "3"))
LONG_FORM = ROUNDS >= 100
MAX_DATAGRAMS = 5_000_000
NETWORK_FUNCTION = re.compile(r"_*(skb|udp|ip|netif|dev_queue|dev_hard|loopback|kfree_skb|p9_client)_")
PROG_GET_FD_BY_ID, MAP_HASH = 13, 1
ENABLED_FUNCTIONS = Path("/sys/kernel/tracing/enabled_functions")


@pytest.fixture(scope="module", autouse=True)
def module():
    with module_loaded(os.environ["PKTRACE_KMOD"]):
        yield


@pytest.fixture(autouse=True)
def nothing_is_left(module):
    trampoline.settle()
    before = set(ENABLED_FUNCTIONS.read_text().splitlines())
    yield
    trampoline.settle()
    assert trampoline.status()[:2] == (0, 0)
    assert set(ENABLED_FUNCTIONS.read_text().splitlines()) <= before
    wait_until(lambda: references() == 0)


@pytest.fixture
def stack(nothing_is_left):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def traffic(nothing_is_left):
    """Datagrams over loopback from another thread, each of which must come back whole."""
    done = threading.Event()

    def exchange():
        with loopback_socket() as udp:
            udp.settimeout(60)
            for number in range(MAX_DATAGRAMS):
                payload = number.to_bytes(8, "big") * 20
                udp.send(payload)
                assert udp.recv(200) == payload
                if done.is_set():
                    return

    with ThreadPoolExecutor(1) as pool:
        exchanging = pool.submit(exchange)
        yield
        done.set()
        exchanging.result()


def references():
    return int(Path("/sys/module/pktrace/refcnt").read_text())


def network_targets():
    """Some 700, in vmlinux and in a module. Every other one goes through the hints."""
    addresses = [address for name, address in symbols().items() if NETWORK_FUNCTION.match(name)]
    return [Target(address, 1, 0, 0, always=bool(i % 2), exit=True) for i, address in enumerate(addresses)]


def kernel_kib():
    memory = Path("/proc/meminfo").read_text()
    return sum(map(int, re.findall(r"(?:SUnreclaim|VmallocUsed): +(\d+)", memory)))


def program_id(descriptor):
    return int(re.search(r"prog_id:\s+(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())[1])


def program_exists(number):
    try:
        os.close(bpf(PROG_GET_FD_BY_ID, struct.pack("=I", number)))
    except FileNotFoundError:
        return False
    return True


def fork(work):
    """The child exits with what `work` returns."""
    pid = os.fork()
    if not pid:
        code = 99
        try:
            code = work()
        finally:
            os._exit(code)
    return pid


def test_attaching_and_detaching_under_traffic_leaks_nothing(traffic):
    targets = network_targets()

    def one_round(number):
        with ExitStack() as stack:
            entry, leave = Counter(stack), Counter(stack)
            tracer = stack.enter_context(Trampoline())
            tracer.set_hints(shared_words(stack, abi.MODULE_HINTS)[0])
            assert len(tracer.attach(entry.fd, leave.fd, targets)) < len(targets) / 2
            wait_until(lambda: leave.runs > 100)
            assert tracer.misses() == 0
            program = program_id(entry.fd)
        if number % 3:  # otherwise the next round races with the unpatching
            trampoline.settle()
        return program

    programs = [one_round(1)]
    memory = kernel_kib()
    programs += [one_round(number) for number in range(ROUNDS)]
    trampoline.settle()
    wait_until(lambda: not any(map(program_exists, programs)))
    wait_until(lambda: kernel_kib() - memory < 4096)


def test_a_quick_stub_loses_no_call_while_other_tracers_come_and_go(stack):
    targets, entry, done = crowd(0, "udp_send_skb"), Counter(stack), threading.Event()
    tracer, (hints_fd, hints) = stack.enter_context(Trampoline()), shared_words(stack, abi.MODULE_HINTS)
    for number in range(abi.MODULE_HINTS):
        hints[number] = 1
    tracer.set_hints(hints_fd)
    tracer.attach(entry.fd, None, targets)

    def send():
        sent = 0
        with loopback_socket() as udp:
            while sent < MAX_DATAGRAMS and not done.is_set():
                sent += udp.send(b"x")
                udp.recv(1)
        return sent

    with ThreadPoolExecutor(1) as pool:
        sending, bystander = pool.submit(send), Counter(stack)
        try:
            for _ in range(10 * ROUNDS):
                with ExitStack() as inner:
                    other, before = inner.enter_context(Trampoline()), entry.runs
                    other.set_hints(shared_words(inner, abi.MODULE_HINTS)[0])
                    other.attach(bystander.fd, None, targets)
                    wait_until(lambda before=before: entry.runs > before)
        finally:
            done.set()
        assert (sending.result(), bystander.runs) == (entry.runs, 0)


@pytest.mark.parametrize("moment", ["reading the targets", "patching"])
def test_sigkill_while_attaching_detaches(stack, traffic, moment):
    targets, counter = network_targets(), Counter(stack)

    def attach_for_ever():
        tracer = Trampoline()
        os.kill(os.getpid(), signal.SIGSTOP)
        tracer.attach(counter.fd, counter.fd, targets)
        signal.pause()

    def kernel_ticks(pid):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[12])

    for _ in range(max(1, ROUNDS // 10)):
        pid = fork(attach_for_ever)
        try:
            assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
            ticks = kernel_ticks(pid) + (2 if moment == "reading the targets" else 10**9)
            os.kill(pid, signal.SIGCONT)
            wait_until(
                lambda pid=pid, ticks=ticks: kernel_ticks(pid) > ticks or trampoline.status().functions
            )
        finally:
            os.kill(pid, signal.SIGKILL)
        assert os.WTERMSIG(os.waitpid(pid, 0)[1]) == signal.SIGKILL
        trampoline.settle()
        assert trampoline.status()[:2] == (0, 0)


def test_thousands_of_functions_attach_in_one_step(stack, traffic):
    """More than get direct calls on 6.1, where the last ones take the other way to the stub."""
    addresses = sorted(set(symbols().values()) - {symbols()[MMAP]})
    addresses = addresses if LONG_FORM else addresses[:11000]
    counter, entry, leave = Counter(stack), Recorder(stack, token=1), Recorder(stack)
    tracer = stack.enter_context(Trampoline())
    tracer.set_hints(shared_words(stack, abi.MODULE_HINTS)[0])
    trampoline.settle()

    skipped = tracer.attach(counter.fd, None, [Target(address, 1, 0, 0, LONG_FORM) for address in addresses])
    assert trampoline.status().functions == len(addresses) - len(skipped) > 7000
    assert tracer.attach(entry.fd, leave.fd, [target(MMAP, exit=True)]) == {}
    call_mmap()
    assert (len(entry.take_entries()), len(leave.take_exits())) == (1, 1)


def test_unloading_is_refused_while_a_tracer_is_open(stack):
    stack.enter_context(Trampoline())
    with pytest.raises(CannotTrace, match="in use"):
        kmod.unload()
    assert trampoline.available()


def test_a_task_asleep_in_the_stub_delays_unloading_but_not_detaching(stack):
    receive = target("__x64_sys_recvfrom", 1, exit=True)
    entry, leave = Recorder(stack, token=1), Recorder(stack)
    udp = stack.enter_context(loopback_socket())
    pool = stack.enter_context(ThreadPoolExecutor(1))
    stack.callback(udp.send, b"wake, whatever failed")
    with Trampoline() as first:
        first.attach(entry.fd, leave.fd, [receive])
        sleeper = pool.submit(udp.recv, 100)
        wait_until(lambda: references() == 2)
    trampoline.settle()
    assert trampoline.status()[:2] == (0, 0)
    with pytest.raises(CannotTrace, match="in use"):
        kmod.unload()

    # This one has the first's slot, and must not be given the first's token.
    stack.enter_context(Trampoline()).attach(entry.fd, leave.fd, [receive])
    udp.send(b"wake")
    assert sleeper.result(60) == b"wake"
    assert (len(entry.take()), leave.take(), references()) == (1, [], 1)


def test_a_traced_module_can_be_unloaded_and_traced_again(stack):
    counter, entry = Counter(stack), Recorder(stack)
    tracer = stack.enter_context(Trampoline())
    tracer.attach(entry.fd, None, [target(MMAP)])
    for number in range(1, max(2, ROUNDS // 20) + 1):
        subprocess.run(["modprobe", "dummy", "numdummies=0"], check=True)
        found = subprocess.run(["grep", "-F", " dummy_setup\t[", "/proc/kallsyms"], stdout=subprocess.PIPE)
        setup = Target(int(found.stdout[:16], 16), 1, None, 0)
        assert tracer.attach(counter.fd, None, [setup]) == {}
        subprocess.run(["unshare", "--net", "ip", "link", "add", "dummy0", "type", "dummy"], check=True)
        assert (counter.runs, trampoline.status().functions) == (number, 2)

        subprocess.run(["rmmod", "dummy"], check=True)
        assert trampoline.status().functions == 1
        assert list(tracer.attach(counter.fd, None, [setup])) == [setup.address]
    call_mmap()
    assert len(entry.take_entries()) == 1


def refusal(descriptor, command, argument=0):
    try:
        fcntl.ioctl(descriptor, command, argument)
    except OSError as error:
        return errno.errorcode[error.errno]
    return None


def test_malformed_requests_are_refused_and_attach_nothing(stack):
    device = stack.enter_context(Trampoline()).fileno()
    program, kprobe = load_program(stack, returning(0)), load_program(stack, returning(0), KPROBE)
    hints, _ = shared_words(stack, abi.MODULE_HINTS)
    page = stack.enter_context(mmap.mmap(-1, mmap.PAGESIZE))
    targets = ctypes.addressof(ctypes.c_char.from_buffer(page))

    def attach(at=targets, count=1, entry=program, leave=-1, reserved=0, flags=0, padding=0):
        struct.pack_into("=QQBBBBI", page, 0, symbols()[MMAP], 0, 6, 0, flags, 0, padding)
        return refusal(
            device, abi.MODULE_IOC_ATTACH, struct.pack("=QIiiI", at, count, entry, leave, reserved)
        )

    def set_hints(descriptor):
        return refusal(device, abi.MODULE_IOC_SET_HINTS, struct.pack("=i", descriptor))

    assert refusal(device, 0xE7FF) == "ENOTTY"
    assert refusal(device, abi.MODULE_IOC_ATTACH + (8 << 16), bytes(32)) == "ENOTTY"  # another size
    assert [
        refusal(device, c) for c in (abi.MODULE_IOC_ATTACH, abi.MODULE_IOC_SET_HINTS, abi.MODULE_IOC_STATUS)
    ] == ["EFAULT"] * 3
    assert [attach(at=0), attach(at=symbols()[MMAP]), attach(at=2**64 - 8)] == ["EFAULT"] * 3
    assert [attach(count=abi.MODULE_MAX_TARGETS + 1), attach(count=2**32 - 1)] == ["E2BIG"] * 2
    assert [attach(count=0), attach(reserved=1), attach(flags=4), attach(padding=1)] == ["EINVAL"] * 4
    assert [attach(entry=-1), attach(leave=-2), attach(leave=10**6), set_hints(-1)] == ["EBADF"] * 4
    assert [attach(entry=kprobe), attach(leave=kprobe), attach(entry=hints)] == ["EINVAL"] * 3
    small, hashed = (
        shared_words(stack, abi.MODULE_HINTS - 2)[0],
        create_map(stack, MAP_HASH, 4, 1 << 18, 1, 1),
    )
    assert [set_hints(small), set_hints(hashed), set_hints(program), set_hints(device)] == ["EINVAL"] * 4
    assert [set_hints(hints), set_hints(hints)] == [None, "EALREADY"]
    with open(trampoline.DEVICE, "rb", buffering=0) as onlooker:
        assert (
            refusal(onlooker, abi.MODULE_IOC_ATTACH, struct.pack("=QIiiI", targets, 1, program, -1, 0))
            == "EBADF"
        )
    assert trampoline.status().functions == 0

    assert attach() is None
    assert trampoline.status().functions == 1


def test_an_ordinary_user_can_use_neither_the_device_nor_an_open_file(stack):
    device = stack.enter_context(Trampoline()).fileno()

    def try_as_nobody():
        os.setuid(65534)
        with pytest.raises(CannotTrace, match="root"):
            Trampoline()
        return 0 if refusal(device, abi.MODULE_IOC_VERSION) == "EPERM" else 1

    assert os.waitpid(fork(try_as_nobody), 0)[1] == 0


def test_the_module_unloads_straight_after_a_trace_and_loads_again(capsys):
    with ExitStack() as stack:
        stack.enter_context(Trampoline()).attach(Counter(stack).fd, None, [target(MMAP)])
    try:
        assert main(["kmod", "unload"]) == 0
        assert not trampoline.available()
        call_mmap()
        assert main(["kmod", "status"]) == CannotTrace.exit_code
    finally:
        symbols.cache_clear()
        assert main(["kmod", "load", os.environ["PKTRACE_KMOD"]]) == 0
    assert main(["kmod", "status"]) == 0
    assert capsys.readouterr().out == "not loaded\nloaded, version 1\ntracers: 0 of 4\nfunctions: 0\n"

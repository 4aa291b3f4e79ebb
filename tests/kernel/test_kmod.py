"""What the module gives to programs. They are a few instructions each, so no collector is involved."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import re
import socket
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from bench.trampoline import (
    attach_fentry,
    attach_kprobe,
    bpf,
    create_map,
    instruction,
    load_program,
    module_loaded,
    returning,
    shared_words,
    system_call,
    text_symbols,
)
from pktrace import abi
from pktrace.kernel import trampoline
from pktrace.kernel.trampoline import REASONS, Target, Trampoline, TrampolineBusy
from tests.kernel.support import wait_until

pytestmark = pytest.mark.kernels("6.1", "6.12")

# mmap() hands six words of our choosing to this function, which then fails on the fifth, a descriptor.
MMAP = "ksys_mmap_pgoff"
WORDS = tuple(0x5A << 32 | (0x1000 + position) << abi.MODULE_HINT_SHIFT for position in range(6))
MMAP_RESULT = -errno.EBADF % 2**64

MOVE, ADD_IMMEDIATE, SET, SHIFT_RIGHT = 0xBF, 0x07, 0xB7, 0x77
LOAD, STORE, LOAD_WORD, STORE_WORD, ATOMIC_WORD = 0x79, 0x7B, 0x61, 0x63, 0xC3
SKIP_IF_EQUAL, SKIP_UNLESS_SAME, CALL = 0x15, 0x5D, 0x85
GET_TIME, GET_CPU, GET_PID, PUSH = 5, 8, 14, 87
MAP_QUEUE, LOOKUP_AND_DELETE = 22, 21


class Call(NamedTuple):
    cookie: int
    address: int  # on exit, the token
    value: int  # the skb, or on exit the result
    caller: int
    arguments: tuple[int, ...]


def load_map(register, descriptor, *, value=False):
    return instruction(0x18, register, 2 if value else 1, immediate=descriptor) + bytes(8)


class Recorder:
    """A program that keeps its context whenever it runs for this process, and then returns `token`."""

    def __init__(self, stack, token=0):
        self._queue = create_map(stack, MAP_QUEUE, 0, 96, 1024)
        code = [
            instruction(MOVE, 6, 1),
            instruction(CALL, immediate=GET_PID),
            instruction(SHIFT_RIGHT, 0, immediate=32),
            instruction(SKIP_IF_EQUAL, 0, offset=2, immediate=os.getpid()),
            returning(0),
            *(instruction(LOAD, 0, 6, at) + instruction(STORE, 10, 0, at - 96) for at in range(0, 96, 8)),
            load_map(1, self._queue),
            instruction(MOVE, 2, 10),
            instruction(ADD_IMMEDIATE, 2, immediate=-96),
            instruction(SET, 3),
            instruction(CALL, immediate=PUSH),
            returning(token),
        ]
        self.fd = load_program(stack, b"".join(code))

    def take(self):
        calls, buffer = [], ctypes.create_string_buffer(96)
        while True:
            try:
                bpf(LOOKUP_AND_DELETE, struct.pack("=I4xQQ", self._queue, 0, ctypes.addressof(buffer)))
            except FileNotFoundError:
                return calls
            words = struct.unpack("=12Q", buffer)
            calls.append(Call(*words[:4], words[4:]))

    def take_entries(self):
        """Those of call_mmap(): the interpreter maps memory too."""
        return [call for call in self.take() if call.arguments[0] == WORDS[0]]

    def take_exits(self):
        return [call for call in self.take() if call.value == MMAP_RESULT]


class Counter:
    """A program that counts its runs, and returns a token."""

    def __init__(self, stack):
        descriptor, self._words = shared_words(stack, 2)
        add_one = instruction(SET, 2, immediate=1) + instruction(ATOMIC_WORD, 1, 2)
        self.fd = load_program(stack, load_map(1, descriptor, value=True) + add_one + returning(1))

    @property
    def runs(self):
        return self._words[0]


@functools.cache
def symbols():
    return dict(text_symbols())


def target(name, count=6, position=None, *, cookie=0, always=False, exit=False):
    return Target(symbols()[name], count, position, cookie, always, exit)


def function_at(address):
    return max((start, name) for name, start in symbols().items() if start <= address)[1]


def call_mmap():
    with pytest.raises(OSError, match="Bad file descriptor"):
        system_call(9, *WORDS[:5], WORDS[5] << 12)


def hint_of(word):
    return (word >> abi.MODULE_HINT_SHIFT) % abi.MODULE_HINTS


def loopback_socket():
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    udp.connect(udp.getsockname())
    return udp


@pytest.fixture(scope="module", autouse=True)
def module():
    with module_loaded(os.environ["PKTRACE_KMOD"]):
        yield
        trampoline.settle()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def tracer():
    with Trampoline() as tracer:
        yield tracer


def test_a_call_gives_its_arguments_on_entry_and_its_result_on_exit(stack, tracer):
    entry, leave = Recorder(stack, token=77), Recorder(stack)
    assert tracer.attach(entry.fd, leave.fd, [target(MMAP, 6, 3, cookie=2**64 - 5, exit=True)]) == {}
    call_mmap()

    [call] = entry.take_entries()
    assert call == Call(2**64 - 5, symbols()[MMAP], WORDS[3], call.caller, (*WORDS, 0, 0))
    assert leave.take_exits() == [Call(2**64 - 5, 77, MMAP_RESULT, call.caller, (0,) * 8)]
    assert (tracer.misses(), tracer.entry_only) == (0, set())

    tracer.close()
    call_mmap()
    assert entry.take_entries() == []


def test_a_program_sees_no_argument_that_the_function_lacks(stack, tracer):
    entry = Recorder(stack)
    tracer.attach(entry.fd, None, [target(MMAP, 2)])
    call_mmap()
    [call] = entry.take_entries()
    assert (call.value, call.arguments) == (0, (*WORDS[:2], 0, 0, 0, 0, 0, 0))


@pytest.mark.parametrize(("token", "asked"), [(0, True), (1, False)])
def test_the_exit_is_seen_only_if_target_and_entry_program_both_ask(stack, tracer, token, asked):
    entry, leave = Recorder(stack, token), Recorder(stack)
    tracer.attach(entry.fd, leave.fd, [target(MMAP, exit=asked)])
    call_mmap()
    assert (len(entry.take_entries()), leave.take_exits()) == (1, [])


def test_the_hint_of_the_recorded_argument_alone_decides_whether_a_call_reaches_bpf(stack):
    entry = Recorder(stack)
    hints_fd, hints = shared_words(stack, abi.MODULE_HINTS)
    for position in range(6):
        with Trampoline() as tracer:
            tracer.set_hints(hints_fd)
            tracer.attach(entry.fd, None, [target(MMAP, 6, position)])
            seen = []
            for word in WORDS * 2:  # twice, as the first call finds the stub's cache empty
                hints[hint_of(word)] = 1
                call_mmap()
                hints[hint_of(word)] = 0
                seen += [(word, call.value) for call in entry.take_entries()]
        assert seen == [(WORDS[position], WORDS[position])] * 2


def crowd(position, name=MMAP):
    """A function among enough others, which nothing calls, for them to get a quick stub."""
    native = {at for each, at in symbols().items() if each.startswith("__x64_sys_")}  # some have both names
    idle = [each for each, at in symbols().items() if each.startswith("__ia32_sys_") and at not in native][
        :150
    ]
    return [target(each, 6, position) for each in (name, *idle)]


def stub_of(name):
    listing = Path("/sys/kernel/tracing/enabled_functions").read_text()
    return re.search(rf"^{name} \(.*?direct-->(\w+)", listing, re.MULTILINE | re.DOTALL)[1]


def words_that_pass(hints, entry):
    """The arguments of mmap whose hint alone lets a call reach the program."""
    passed = []
    for word in WORDS:
        hints[hint_of(word)] = 1
        call_mmap()
        hints[hint_of(word)] = 0
        passed += [word for _ in entry.take_entries()]
    return passed


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_quick_stub_tests_the_recorded_argument(stack, tracer, position):
    trampoline.settle()
    entry, (hints_fd, hints) = Recorder(stack), shared_words(stack, abi.MODULE_HINTS)
    tracer.set_hints(hints_fd)
    tracer.attach(entry.fd, None, crowd(position))
    assert stub_of(MMAP) == f"pktrace_quick_stub_{position}"
    assert words_that_pass(hints, entry) == [WORDS[position]]


@pytest.mark.parametrize(
    ("position", "always", "expected"),
    [(1, False, [WORDS[1]]), (4, False, [WORDS[4]]), (1, True, list(WORDS))],
    ids=["other hints", "another argument", "a gate"],
)
def test_a_quick_stub_hides_no_call_from_a_second_tracer(stack, position, always, expected):
    trampoline.settle()
    tracers = []
    for targets in (crowd(1), [target(MMAP, 6, position, always=always)]):
        entry, (hints_fd, hints) = Recorder(stack), shared_words(stack, abi.MODULE_HINTS)
        tracer = stack.enter_context(Trampoline())
        tracer.set_hints(hints_fd)
        tracer.attach(entry.fd, None, targets)
        tracers.append((tracer, hints, entry))
    (first, *firsts), (_, *seconds) = tracers
    assert stub_of(MMAP) == "pktrace_quick_stub_1"
    assert words_that_pass(*seconds) == expected
    assert words_that_pass(*firsts) == [WORDS[1]]

    first.close()
    seconds[1].take()
    assert words_that_pass(*seconds) == expected


@pytest.mark.parametrize("count", range(7))
def test_the_short_way_in_gives_the_same_context_as_the_long_one(stack, tracer, count):
    entry, position = Recorder(stack), count - 1 if count else None
    tracer.attach(entry.fd, None, [target(MMAP, count, position, cookie=7)])
    with Trampoline() as other:  # a second probe forces the long way
        other.attach(Counter(stack).fd, None, [target(MMAP)])
        call_mmap()
        long_way = entry.take()
    call_mmap()
    expected = (7, symbols()[MMAP], WORDS[position] if count else 0, (*WORDS[:count], *[0] * (8 - count)))
    calls = [each for each in long_way if (*each[:3], each.arguments) == expected]
    assert calls
    assert calls[-1] in entry.take()


def test_a_gate_reaches_bpf_without_a_hint(stack, tracer):
    entry = Recorder(stack)
    tracer.set_hints(shared_words(stack, abi.MODULE_HINTS)[0])
    tracer.attach(entry.fd, None, [target(MMAP, 6, 0, always=True)])
    call_mmap()
    call_mmap()
    assert len(entry.take_entries()) == 2


def test_stack_arguments_reach_both_the_program_and_the_function(stack, tracer):
    entry, leave = Recorder(stack, token=1), Recorder(stack)
    # udp_sendmsg() passes its cork as the ninth argument of one and the third of the other.
    targets = [target("ip_make_skb", 10, 8, exit=True), target("udp_send_skb", 3, 0)]
    assert tracer.attach(entry.fd, leave.fd, targets) == {}
    udp = stack.enter_context(loopback_socket())
    udp.settimeout(30)
    udp.send(b"whole")
    assert udp.recv(100) == b"whole"

    make, send = entry.take()
    [made] = leave.take()
    assert make.value == send.arguments[2]
    assert made.value == send.value
    assert all(0 < abs(local - make.value) < 1024 for local in make.arguments[6:])  # on the caller's stack
    assert function_at(make.caller) == function_at(made.caller) == "udp_sendmsg"


def test_a_tail_call_from_an_awaited_function_names_a_caller_in_the_kernel(stack, tracer):
    entry, leave = Recorder(stack, token=1), Recorder(stack)
    tracer.attach(entry.fd, leave.fd, [target("__x64_sys_mmap", 1, exit=True), target(MMAP, exit=True)])
    call_mmap()
    [call] = entry.take_entries()
    assert symbols()["_stext"] < call.caller < symbols()["_etext"]
    assert len(leave.take_exits()) == 2


def test_targets_that_cannot_be_attached_are_skipped_with_their_reason(stack, tracer):
    entry = Recorder(stack)
    expected = {
        Target(0, 0, None, 0): abi.PKTRACE_NOT_A_FUNCTION,
        Target(2**64 - 1, 0, None, 0): abi.PKTRACE_NOT_A_FUNCTION,
        Target(symbols()["ip_rcv"] + 1, 0, None, 0): abi.PKTRACE_NOT_A_FUNCTION,
        target("rcu_is_watching"): abi.PKTRACE_NOT_TRACEABLE,
        target("__rcu_read_lock"): abi.PKTRACE_DENIED,
        target("pktrace_enter"): abi.PKTRACE_DENIED,
        target("do_exit", exit=True): abi.PKTRACE_NEVER_RETURNS,
        target("udp_rcv", 1, 1): abi.PKTRACE_BAD_POSITION,
        target("ip_output", 17, exit=True): abi.PKTRACE_TOO_MANY_ARGUMENTS,
    }
    skipped = tracer.attach(entry.fd, entry.fd, [*expected, target(MMAP)])
    assert skipped == {bad.address: REASONS[outcome] for bad, outcome in expected.items()}
    assert tracer.attach(entry.fd, None, [target(MMAP)]) == {symbols()[MMAP]: REASONS[abi.PKTRACE_DUPLICATE]}
    call_mmap()
    assert len(entry.take_entries()) == 1


def test_two_tracers_each_see_entry_and_exit_and_one_outlives_the_other(stack):
    tracers = []
    for number in (1, 2):
        tracer, entry, leave = stack.enter_context(Trampoline()), Recorder(stack, number), Recorder(stack)
        assert tracer.attach(entry.fd, leave.fd, [target(MMAP, cookie=10 * number, exit=True)]) == {}
        tracers.append((tracer, leave))

    def exits():
        call_mmap()
        return [[call[:2] for call in leave.take_exits()] for _, leave in tracers]

    assert exits() == [[(10, 1)], [(20, 2)]]
    tracers[0][0].close()
    trampoline.settle()
    assert exits() == [[], [(20, 2)]]


def test_one_tracer_too_many_is_told_so(stack):
    for _ in range(abi.MODULE_MAX_TRACERS):
        stack.enter_context(Trampoline())
    with pytest.raises(TrampolineBusy):
        Trampoline()
    assert trampoline.status().tracers == abi.MODULE_MAX_TRACERS


def test_a_function_that_has_a_kprobe_is_traced_in_full(stack, tracer):
    trampoline.settle()
    attach_kprobe(stack, MMAP)
    entry, leave = Recorder(stack, token=1), Recorder(stack)
    assert tracer.attach(entry.fd, leave.fd, [target(MMAP, exit=True)]) == {}
    call_mmap()
    assert [call.arguments[:6] for call in entry.take_entries()] == [WORDS]
    assert (len(leave.take_exits()), tracer.entry_only) == (1, set())


@pytest.mark.parametrize("others", [[attach_fentry], [attach_fentry, attach_kprobe]], ids=["alone", "hidden"])
def test_a_function_that_another_trampoline_holds_is_covered_on_entry(stack, tracer, others):
    trampoline.settle()
    for attach in others:
        attach(stack, MMAP)
    entry, leave = Recorder(stack, token=1), Recorder(stack)
    targets = [target(MMAP, 6, 5, exit=True), target("__x64_sys_mmap", 1, cookie=9, exit=True)]
    assert tracer.attach(entry.fd, leave.fd, targets) == {}
    assert tracer.entry_only == {symbols()[MMAP]}
    call_mmap()

    assert [(call.value, call.arguments[:6]) for call in entry.take_entries()] == [(WORDS[5], WORDS)]
    assert [call.cookie for call in leave.take_exits()] == [9]
    assert tracer.misses() == 0
    tracer.close()
    trampoline.settle()


def test_a_call_made_by_a_program_is_a_counted_miss(stack, tracer):
    entry = Recorder(stack)
    assert (
        tracer.attach(entry.fd, None, [target(MMAP), target("bpf_get_current_pid_tgid", 0, cookie=1)]) == {}
    )
    call_mmap()
    assert {call.cookie for call in entry.take()} == {0}
    assert tracer.misses() >= 1


def test_an_interrupt_during_a_program_is_no_miss(stack, tracer):
    # The first word is the slow program's CPU plus 1 while it runs. A tick that finds it so sets the second.
    descriptor, words = shared_words(stack, 2)
    this_cpu = instruction(CALL, immediate=GET_CPU) + instruction(ADD_IMMEDIATE, 0, immediate=1)
    prologue = load_map(6, descriptor, value=True) + this_cpu
    slow = [
        instruction(STORE_WORD, 6, 0),
        instruction(CALL, immediate=GET_TIME) * 500,
        instruction(SET, 0),
        instruction(STORE_WORD, 6, 0),
    ]
    tick = [
        instruction(LOAD_WORD, 1, 6),
        instruction(SKIP_UNLESS_SAME, 0, 1, 1),
        instruction(STORE_WORD, 6, 0, 4),
    ]
    for name, code in ((MMAP, slow), ("update_process_times", tick)):
        program = load_program(stack, prologue + b"".join(code) + returning(0))
        assert tracer.attach(program, None, [target(name, 0)]) == {}

    def was_interrupted():
        for _ in range(100):
            call_mmap()
        return words[1]

    wait_until(was_interrupted)
    assert tracer.misses() == 0

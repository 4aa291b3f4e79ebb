"""The bpf and perf_event_open system calls. Every result is a file descriptor, closed on exec."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pktrace.kernel.machines import HERE

PROG_KPROBE, PROG_SCHED_CLS, PROG_SCHED_ACT, PROG_XDP = 2, 3, 4, 6
PROG_RAW_TRACEPOINT, PROG_TRACING, PROG_SYSCALL = 17, 26, 31
TRACE_FENTRY, TRACE_FEXIT, MODIFY_RETURN, TRACE_ITER, PERF_EVENT = 24, 25, 26, 28, 41
SLEEPABLE = 1 << 4

_MAP_LOOKUP, _MAP_UPDATE, _MAP_DELETE, _MAP_NEXT_KEY = 1, 2, 3, 4
_PROG_LOAD, _TEST_RUN, _PROG_NEXT_ID, _PROG_BY_ID = 5, 10, 11, 13
_GET_INFO, _TRACEPOINT_OPEN, _BTF_BY_ID, _BTF_NEXT_ID, _LINK_CREATE = 15, 17, 19, 23, 28
_PROG_QUERY, _QUERY_EFFECTIVE, _MAX_CGROUP_PROGRAMS = 16, 1, 1024
_MAP_LOOKUP_BATCH, _ITER_CREATE = 24, 33
_MULTI_RETURN = 1
_LIVE_FRAMES = 2
_PERF_CLOEXEC = 8
_LOG_SIZE = 1 << 22
_EVENT_TYPE = "/sys/bus/event_source/devices/{}/type"

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_long] * 6


class Code(NamedTuple):
    """Instructions, and the BTF that names their functions."""

    instructions: bytes
    btf_fd: int = 0
    functions: tuple[tuple[int, int], ...] = ()  # the first instruction and the BTF id of each


class Target(NamedTuple):
    """What a program will be attached to, as far as the kernel must know when loading it."""

    program_type: int
    attach_type: int = 0
    btf_id: int = 0
    owner_fd: int = 0  # the module's BTF, or the program, that `btf_id` is in
    flags: int = 0


class ProgramInfo(NamedTuple):
    type: int
    id: int
    name: str
    btf_id: int
    function_id: int  # of its main function, in that BTF
    misses: int


class Rejected(OSError):
    """The kernel did not take a program. `log` is the verifier's."""

    log = ""


def _address(buffer: array[int]) -> int:
    return buffer.buffer_info()[0]


def _buffer(data: bytes) -> array[int]:
    return array("B", data)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _bpf(command: int, attributes: bytes | array[int]) -> int:
    buffer = attributes if isinstance(attributes, array) else _buffer(attributes)
    return _checked(_syscall(HERE.sys_bpf, command, _address(buffer), len(buffer), 0, 0))


def places_of(operation: int, instructions: bytes) -> Iterator[int]:
    """The indexes of the instructions with that opcode."""
    operations, at = instructions[::8], -1
    while (at := operations.find(operation, at + 1)) >= 0:
        yield at


def load_program(name: str, code: Code, target: Target) -> int:
    instructions, licence = _buffer(code.instructions), _buffer(b"GPL\0")
    functions = array("I", [word for pair in code.functions for word in pair])

    def attempt(log: array[int]) -> int:
        attributes = struct.pack(
            "<IIQQIIQII16sIIIIQI16xII4x",
            *(target.program_type, len(instructions) // 8, _address(instructions), _address(licence)),
            *(bool(log), len(log), _address(log), 0, target.flags, name.encode()[:15], 0, target.attach_type),
            *(code.btf_fd, 8 * bool(functions), _address(functions), len(code.functions)),
            *(target.btf_id, target.owner_fd),
        )
        while True:
            try:
                return _bpf(_PROG_LOAD, attributes)
            except BlockingIOError:  # a signal interrupted the verifier
                continue

    try:
        return attempt(array("B"))
    except OSError as error:
        rejected = Rejected(error.errno, error.strerror)
    if rejected.errno != errno.EPERM:
        log = _buffer(bytes(_LOG_SIZE))
        try:
            return attempt(log)
        except OSError:
            rejected.log = log.tobytes().partition(b"\0")[0].decode(errors="replace")
    raise rejected


def run_program(program: int, context: bytes) -> bytes:
    buffer = _buffer(context)
    _bpf(_TEST_RUN, struct.pack("<I36xI4xQ24x", program, len(buffer), _address(buffer)))
    return buffer.tobytes()


def run_on_live_frame(program: int, ifindex: int, frame: bytes) -> None:
    data, xdp_md = _buffer(frame), _buffer(struct.pack("<4xI4xI8x", len(frame), ifindex))
    inputs = (len(data), _address(data), 1, len(xdp_md), _address(xdp_md))
    _bpf(_TEST_RUN, struct.pack("<I4xI4xQ8xI4xI4xQ8xI4xI4x", program, *inputs, _LIVE_FRAMES, 1))


def look_up(map_fd: int, key: bytes, value_size: int) -> bytes | None:
    keys, values = _buffer(key), _buffer(bytes(value_size))
    try:
        _bpf(_MAP_LOOKUP, struct.pack("<I4xQQQ", map_fd, _address(keys), _address(values), 0))
    except FileNotFoundError:
        return None
    return values.tobytes()


def update_map(map_fd: int, key: bytes, value: bytes) -> None:
    keys, values = _buffer(key), _buffer(value)
    _bpf(_MAP_UPDATE, struct.pack("<I4xQQQ", map_fd, _address(keys), _address(values), 0))


def delete_from_map(map_fd: int, key: bytes, *, missing_ok: bool = False) -> None:
    keys = _buffer(key)
    try:
        _bpf(_MAP_DELETE, struct.pack("<I4xQ", map_fd, _address(keys)))
    except FileNotFoundError:
        if not missing_ok:
            raise


def is_empty(map_fd: int, key_size: int) -> bool:
    first = _buffer(bytes(key_size))
    try:
        _bpf(_MAP_NEXT_KEY, struct.pack("<I4xQQ", map_fd, 0, _address(first)))
    except FileNotFoundError:
        return True
    return False


def read_map(map_fd: int, key_size: int, value_size: int, entries: int) -> dict[bytes, bytes]:
    """All of a hash map that has room for so many entries."""
    keys, values = _buffer(bytes(key_size * entries)), _buffer(bytes(value_size * entries))
    cursor = _buffer(bytes(key_size))
    attributes = _buffer(struct.pack("<8xQQQII16x", *map(_address, (cursor, keys, values)), entries, map_fd))
    with contextlib.suppress(FileNotFoundError):  # it has reached the end
        _bpf(_MAP_LOOKUP_BATCH, attributes)
    return {
        keys[at * key_size : (at + 1) * key_size].tobytes(): values[
            at * value_size : (at + 1) * value_size
        ].tobytes()
        for at in range(struct.unpack_from("<I", attributes, 32)[0])
    }


def link_tracepoint(program: int, name: str, cookie: int) -> int:
    text = _buffer(name.encode() + b"\0")
    return _bpf(_TRACEPOINT_OPEN, struct.pack("<QI4xQ", _address(text), program, cookie))


def link_trampoline(program: int, attach_type: int) -> int:
    """Attaches a program to the target that it was loaded for."""
    return _bpf(_LINK_CREATE, struct.pack("<IIII", program, 0, attach_type, 0))


def iterate(program: int) -> None:
    """Runs an iterator's program, which prints nothing, on all its objects."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, link := link_trampoline(program, TRACE_ITER))
        stack.callback(os.close, reader := _bpf(_ITER_CREATE, struct.pack("<II", link, 0)))
        while True:
            with contextlib.suppress(BlockingIOError):  # it pauses after a million
                os.read(reader, 1)
                return


def link_tracing_multi(program: int, attach_type: int, btf_ids: Sequence[int], cookies: Sequence[int]) -> int:
    ids, words = array("I", btf_ids), array("Q", cookies)
    return _bpf(
        _LINK_CREATE,
        struct.pack("<IIIIQQI4x", program, 0, attach_type, 0, _address(ids), _address(words), len(ids)),
    )


def link_kprobe_multi(
    program: int, attach_type: int, addresses: Sequence[int], cookies: Sequence[int], at_return: bool = False
) -> int:
    places, words = array("Q", addresses), array("Q", cookies)
    common = struct.pack("<IIII", program, 0, attach_type, 0)
    flags = _MULTI_RETURN * at_return
    return _bpf(
        _LINK_CREATE, common + struct.pack("<IIQQQ", flags, len(places), 0, _address(places), _address(words))
    )


def link_uprobe_multi(
    program: int, attach_type: int, path: str, cookies: Mapping[int, int], at_return: bool
) -> int:
    """`cookies` are by offset in the file."""
    name, offsets, words = (
        _buffer(os.fsencode(path) + b"\0"),
        array("Q", cookies),
        array("Q", cookies.values()),
    )
    places = (_address(name), _address(offsets), 0, _address(words), len(offsets), _MULTI_RETURN * at_return)
    return _bpf(_LINK_CREATE, struct.pack("<IIIIQQQQII8x", program, 0, attach_type, 0, *places))


def event_type(probe: str) -> int:
    """Of `kprobe` or `uprobe`."""
    with open(_EVENT_TYPE.format(probe)) as file:
        return int(file.read())


def link_kprobe(program: int, event_type: int, address: int, cookie: int, at_return: bool = False) -> int:
    return _link_event(program, event_type, at_return, 0, address, cookie)


def link_kprobe_by_name(program: int, function: str, at_return: bool = False) -> int:
    name = _buffer(function.encode() + b"\0")
    return _link_event(program, event_type("kprobe"), at_return, _address(name), 0, 0)


def link_uprobe(program: int, path: str, offset: int, cookie: int, at_return: bool) -> int:
    name = _buffer(os.fsencode(path) + b"\0")
    return _link_event(program, event_type("uprobe"), at_return, _address(name), offset, cookie)


def _link_event(program: int, event_type: int, at_return: bool, name: int, place: int, cookie: int) -> int:
    attributes = _buffer(struct.pack("<IIQ40xQQ40x", event_type, 112, at_return, name, place))
    event = _checked(_syscall(HERE.sys_perf_event_open, _address(attributes), -1, 0, -1, _PERF_CLOEXEC))
    try:
        return _bpf(_LINK_CREATE, struct.pack("<IIIIQ", program, event, PERF_EVENT, 0, cookie))
    finally:
        os.close(event)  # the link keeps it


def _info(descriptor: int, layout: bytes) -> bytes:
    buffer = _buffer(layout)
    _bpf(_GET_INFO, struct.pack("<IIQ", descriptor, len(buffer), _address(buffer)))
    return buffer.tobytes()


def program_info(program: int) -> ProgramInfo:
    function = array("I", [0, 0])
    info = _info(program, struct.pack("<132xIQI68x", 8, _address(function), 1))
    kind, number, name, btf_id, misses = struct.unpack("<II56x16s48xI76xQ", info)
    return ProgramInfo(kind, number, name.rstrip(b"\0").decode(), btf_id, function[1], misses)


def program_misses(program: int) -> int:
    """How often it did not run because it was already running on that CPU."""
    return int.from_bytes(_info(program, bytes(216))[208:], "little")


def kprobe_multi_misses(link: int) -> int:
    """How often the probe itself was skipped. Kernels before 6.7 do not say."""
    return int.from_bytes(_info(link, bytes(40))[32:], "little")


def _ids(command: int, after: int) -> Iterator[int]:
    while True:
        attributes = _buffer(struct.pack("<III", after, 0, 0))
        try:
            _bpf(command, attributes)
        except FileNotFoundError:
            return
        after = struct.unpack_from("<I", attributes, 4)[0]
        yield after


def loaded_programs(after: int = 0) -> Iterator[tuple[int, ProgramInfo]]:
    """The host's, from that id on. Each descriptor is closed when the next is asked for."""
    for program_id in _ids(_PROG_NEXT_ID, after):
        try:
            program = open_program(program_id)
        except OSError:  # it has gone meanwhile
            continue
        try:
            yield program, program_info(program)
        finally:
            os.close(program)


def open_program(program_id: int) -> int:
    return _bpf(_PROG_BY_ID, struct.pack("<III", program_id, 0, 0))


def cgroup_program_ids(cgroup: int, attach_type: int, *, inherited: bool) -> list[int]:
    """Those attached to an open cgroup. With `inherited`, all that run for it."""
    ids = array("I", bytes(4 * _MAX_CGROUP_PROGRAMS))
    flags = _QUERY_EFFECTIVE if inherited else 0
    attributes = _buffer(struct.pack("<IIIIQI36x", cgroup, attach_type, flags, 0, _address(ids), len(ids)))
    _bpf(_PROG_QUERY, attributes)
    return list(ids[: struct.unpack_from("<I", attributes, 24)[0]])


def open_btf(btf_id: int) -> int:
    return _bpf(_BTF_BY_ID, struct.pack("<III", btf_id, 0, 0))


def btf_data(btf_fd: int) -> bytes:
    data = _buffer(bytes(struct.unpack_from("<I", _info(btf_fd, bytes(16)), 8)[0]))
    _info(btf_fd, struct.pack("<QI4x", _address(data), len(data)))
    return data.tobytes()


def module_btf_ids() -> dict[str, int]:
    found = {}
    for btf_id in _ids(_BTF_NEXT_ID, 0):
        name = _buffer(bytes(64))
        try:
            descriptor = open_btf(btf_id)
        except FileNotFoundError:  # gone meanwhile
            continue
        try:
            info = _info(descriptor, struct.pack("<16xQII", _address(name), len(name), 0))
        finally:
            os.close(descriptor)
        if info[28]:
            found[name.tobytes().rstrip(b"\0").decode()] = btf_id
    return found

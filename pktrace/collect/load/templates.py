"""Turns the object's templates into loaded programs: fills in settings, kfuncs and the filter."""

from __future__ import annotations

import mmap
import os
import pkgutil
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pktrace import abi
from pktrace.collect.load import relocations
from pktrace.collect.load.pruning import CALL, GOTO, INSTRUCTION, WIDE_LOAD, prune
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, libbpf
from pktrace.kernel.btf import FUNC, STRUCT, Btf
from pktrace.kernel.machines import HERE

_MOVE = 0xB7
# As the source register.
_PSEUDO_CALL, _KFUNC_CALL = 0x10, 0x20
_MAP, _MAP_VALUE, _FUNCTION_POINTER = 0x10, 0x20, 0x40
_NOTHING = INSTRUCTION.pack(GOTO, 0, 0, 0)  # a jump to the next, which the verifier removes
_RAW_BYTES = "saved_cmdlines_buffer"  # direct loads cast to it: it begins with 128 KiB of plain numbers


def _marked(code: bytes | bytearray, marker: int) -> Iterator[int]:
    """The offsets of the instructions whose constant has the marker's high half."""
    mark = marker.to_bytes(4, "little")[2:]
    position = code.find(mark)
    while position >= 0:
        if position % 8 == 6:
            yield position - 6
        position = code.find(mark, position + 1)


def _references(code: bytes) -> Iterator[int]:
    """The indexes of the instructions that call another function, or take its address."""
    for operation, source in ((CALL, _PSEUDO_CALL), (WIDE_LOAD, _FUNCTION_POINTER)):
        yield from (at for at in bpf.places_of(operation, code) if code[8 * at + 1] & 0xF0 == source)


class _Body(NamedTuple):
    code: bytes
    references: dict[int, int]  # the index of each, here and in the template's function


class Templates:
    """The BPF object in the kernel. Owns every program that it loads."""

    def __init__(
        self,
        btf: Btf,
        sizes: Mapping[str, int],
        btf_path: str | None = None,
        package: str = "pktrace.collect",
        stem: str = "pktrace",
        unused: Collection[str] = (),
        use_cache: bool = False,
    ) -> None:
        self._btf = btf
        raw_bytes = btf.find(_RAW_BYTES, STRUCT)
        direct = raw_bytes and btf.find("bpf_rdonly_cast", FUNC)
        name = f"{stem}.bpf.o" if direct else f"{stem}-probe-read.bpf.o"
        try:
            image = pkgutil.get_data(package, name) or b""
        except OSError:
            raise CannotTrace(
                f"pktrace is installed without its {name}. Install it again with pip."
            ) from None
        try:
            if use_cache:
                self.object, self._map_fds = relocations.open_object(image, sizes, unused)
            else:
                self.object, self._map_fds = libbpf.Object(image, sizes, btf_path, unused), {}
        except OSError as error:
            raise CannotTrace(
                f"libbpf could not set up pktrace's maps: {error.strerror} "
                "If memory is short, lower --ring-size or --max-packets; else see `pktrace doctor`."
            ) from None
        self.types = Btf(self.object.btf_data())
        self.programs: list[int] = []
        self.filter_code: bytes | None = None
        self.settings: dict[str, int] = {
            "RAW_TYPE": raw_bytes.id if raw_bytes else 0,
            "NO_REASON": btf.enum("skb_drop_reason").get("SKB_DROP_REASON_NOT_SPECIFIED", 0),
            "ARGUMENT_REGISTERS": len(HERE.arguments),
            "CALL_PUSHES": HERE.call_pushes,
            "STACK_AT": 8 * HERE.stack,
            "FRAME_AT": 8 * HERE.frame,
            "WEAK_ORDER": HERE.is_weakly_ordered,
            "PAGE_SHIFT": mmap.PAGESIZE.bit_length() - 1,
        }
        self._setting_names = {number: name[4:] for name, number in self.types.enum("setting").items()}
        self._kfuncs: dict[int, bytes] = {}
        self._registers: dict[int, int] = {}
        self._resolve_placeholders()
        self._runnable: dict[str, int] = {}
        self._bodies: dict[tuple[int, ...], _Body] = {}
        self._filter_id = found.id if (found := self.types.find("filter", FUNC)) else None

    def _resolve_placeholders(self) -> None:
        """One that this kernel or machine lacks is in code that the settings switch off."""
        words = {
            "RESULT": HERE.result,
            "STACK": HERE.stack,
            "INSTRUCTION": HERE.instruction,
            "LINK": HERE.link,
        }
        words |= {str(position): word for position, word in enumerate(HERE.arguments)}
        for name, number in self.types.enum("placeholder").items():
            kind, _, target = name.partition("_")
            if kind == "REGISTER":
                self._registers[number] = 8 * words.get(target, 0)
            elif function := self._btf.find(target, FUNC):
                self._kfuncs[number] = INSTRUCTION.pack(CALL, _KFUNC_CALL, 0, function.id)

    def load(self, template: str, target: bpf.Target, name: str = "pktrace", /, **settings: int) -> int:
        """Raises bpf.Rejected. A setting that is not given is 0."""
        values = {**self.settings, **settings}
        if values.get("ROLES", 0) >> 31:  # an instruction's number has a sign
            values["ROLES"] -= 1 << 32
        code = self._link(self.object.templates[template], values)
        program = bpf.load_program(name, code, target)
        self.programs.append(program)
        return program

    def _link(self, source: bpf.Code, values: Mapping[str, int]) -> bpf.Code:
        """Puts together the functions that can run with these settings."""
        if not source.functions:
            return source
        type_ids = dict(source.functions)
        edges = [*type_ids, len(source.instructions) // 8]
        ends = dict(zip(edges, edges[1:]))
        bodies: dict[int, bytes] = {}
        callees: dict[int, dict[int, int]] = {}
        wanted = [0]
        while wanted:
            if (start := wanted.pop()) not in bodies:
                code = source.instructions[8 * start : 8 * ends[start]]
                bodies[start], references = self._body(type_ids[start], code, values)
                callees[start] = {
                    at: start + origin + 1 + INSTRUCTION.unpack_from(code, 8 * origin)[3]
                    for at, origin in references.items()
                }
                wanted += callees[start].values()
        linked, places = bytearray(), {}
        for start in sorted(bodies):
            places[start] = len(linked) // 8
            linked += bodies[start]
        for start, place in places.items():
            for at, callee in callees[start].items():
                struct.pack_into("<i", linked, 8 * (place + at) + 4, places[callee] - place - at - 1)
        functions = tuple((place, type_ids[start]) for start, place in places.items())
        return bpf.Code(bytes(linked), source.btf_fd, functions)

    def _body(self, type_id: int, code: bytes, values: Mapping[str, int]) -> _Body:
        if type_id == self._filter_id and self.filter_code is not None:
            return _Body(self.filter_code, {})
        numbers = {
            at: values.get(self._setting_names[code[at + 4]], 0)
            for at in _marked(code, abi.SETTING_MARKER)
            if code[at] == _MOVE
        }
        key = (type_id, *numbers.values())  # most programs share most functions
        if key not in self._bodies:
            filled = self._fill_placeholders(code)
            for at, number in numbers.items():
                struct.pack_into("<i", filled, at + 4, number)
            body, origins = prune(filled) if numbers else (bytes(filled), range(len(filled) // 8))
            self._bodies[key] = _Body(body, {at: origins[at] for at in _references(body)})
        return self._bodies[key]

    def _fill_placeholders(self, source: bytes) -> bytearray:
        code = bytearray(source)
        for at in _marked(source, abi.PLACEHOLDER_MARKER):
            operation, _, _, number = INSTRUCTION.unpack_from(code, at)
            if operation == _MOVE and number in self._registers:
                code[at : at + 8] = _NOTHING
                struct.pack_into("<h", code, at + 10, self._registers[number])
            elif operation == CALL and number in self._kfuncs:
                code[at : at + 8] = self._kfuncs[number]
        for at in bpf.places_of(WIDE_LOAD, source) if self._map_fds else ():
            _, registers, _, number = INSTRUCTION.unpack_from(code, 8 * at)
            if registers & 0xF0 in (_MAP, _MAP_VALUE):
                struct.pack_into("<i", code, 8 * at + 4, self._map_fds[number])
        return code

    def _run(self, template: str, context: bytes) -> bytes:
        if template not in self._runnable:
            self._runnable[template] = self.load(template, bpf.Target(bpf.PROG_SYSCALL, flags=bpf.SLEEPABLE))
        return bpf.run_program(self._runnable[template], context)

    def _query(self, address: int, symbol: str) -> abi.Query:
        query = abi.Query(address=address, memory=b"", name=symbol.encode())
        return abi.QUERY.read(self._run("read_kernel", abi.QUERY.pack(query)))

    def read_memory(self, address: int) -> bytes:
        """16 bytes of the kernel's; zeros if the address is bad."""
        return self._query(address, "").memory

    def address_of(self, name: str) -> int:
        """0 if the kernel does not show it."""
        return self._query(0, name).address

    def bearings(self, descriptor: int) -> abi.Bearings:
        question = abi.BEARINGS.pack(abi.Bearings(object=descriptor, process=0, cpu=0, scheduler_queue=0))
        return abi.BEARINGS.read(self._run("take_bearings", question))

    def rule_position(self, digest: int, handle: int) -> int:
        """Its number in its chain; 0 if it has been changed or deleted."""
        query = abi.RULE_QUERY.pack(abi.RuleQuery(handle=handle, digest=digest, position=0))
        return abi.RULE_QUERY.read(self._run("check_rule", query)).position

    def note_pid_namespace(self) -> None:
        """Has the programs count pids as this process does."""
        self._run("take_pid_namespace", bytes(4))

    def send_counts(self) -> bool:
        """Has the logs sent that stand for counted packets. False if some were in use."""
        return not self.settings["COUNTS"] or not any(self._run("send_counts", bytes(4)))

    def close(self) -> None:
        while self.programs:
            os.close(self.programs.pop())
        self.object.close()


def explain_rejection(error: bpf.Rejected, has_filter: bool) -> CannotTrace | UsageError:
    reason = " | ".join(line for line in error.log.splitlines()[-4:] if not line.startswith("processed"))
    if has_filter and ("too large" in reason or "too complex" in reason):
        return UsageError(
            "The filter is too complex for this kernel's verifier. Split it, or shorten its lists."
        )
    return CannotTrace(
        f"Linux {os.uname().release} did not accept pktrace's program: {error.strerror}. "
        f"It has the features that pktrace asks for, so please report this. {reason}".rstrip()
    )

"""Turns the object's templates into loaded programs: fills in settings, kfuncs and the filter."""

from __future__ import annotations

import os
import pkgutil
import struct
from collections.abc import Iterator, Mapping

from pktrace import abi
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, libbpf, x86
from pktrace.kernel.btf import FUNC, STRUCT, VAR, Btf

_INSTRUCTION = struct.Struct("<BBhi")
_CALL, _MOVE, _WIDE_LOAD = 0x85, 0xB7, 0x18
# As the source register.
_PSEUDO_CALL, _KFUNC_CALL, _KERNEL_VARIABLE, _FUNCTION_POINTER = (0x10, 0x20, 0x30, 0x40)


def _marked(code: bytes | bytearray, marker: int) -> Iterator[int]:
    """The offsets of the instructions whose constant has the marker's high half."""
    mark = marker.to_bytes(4, "little")[2:]
    position = code.find(mark)
    while position >= 0:
        if position % 8 == 6:
            yield position - 6
        position = code.find(mark, position + 1)


class Templates:
    """The BPF object in the kernel. Owns every program that it loads."""

    def __init__(
        self,
        btf: Btf,
        sizes: Mapping[str, int],
        btf_path: str | None = None,
        package: str = "pktrace.collect",
        stem: str = "pktrace",
    ) -> None:
        self._btf = btf
        raw_bytes = btf.find(x86.RAW_BYTES, STRUCT)
        direct = raw_bytes and btf.find("bpf_rdonly_cast", FUNC)
        name = f"{stem}.bpf.o" if direct else f"{stem}-probe-read.bpf.o"
        try:
            image = pkgutil.get_data(package, name) or b""
        except OSError:
            raise CannotTrace(
                f"pktrace is installed without its {name}. Install it again with pip."
            ) from None
        try:
            self.object = libbpf.Object(image, sizes, btf_path)
        except OSError as error:
            raise CannotTrace(
                f"libbpf could not set up pktrace's maps: {error.strerror} "
                "If memory is short, lower --ring-size or --max-packets; else see `pktrace doctor`."
            ) from None
        self.types = Btf(self.object.btf_data())
        self.programs: list[int] = []
        self.filter_code: bytes | None = None
        self.settings: dict[str, int] = {"RAW_TYPE": raw_bytes.id if raw_bytes else 0}
        self._setting_names = {number: name[4:] for name, number in self.types.enum("setting").items()}
        self._placeholders = self._resolve_placeholders()
        self._runnable: dict[str, int] = {}

    def _resolve_placeholders(self) -> dict[int, bytes]:
        """One that this kernel lacks stays as it is, in code that the settings switch off."""
        found = {}
        for name, number in self.types.enum("placeholder").items():
            kind, _, target = name.partition("_")
            if kind == "KFUNC" and (function := self._btf.find(target, FUNC)):
                found[number] = _INSTRUCTION.pack(_CALL, _KFUNC_CALL, 0, function.id)
        variable = self._btf.find(x86.PREEMPT_COUNT, VAR) or self._btf.find(x86.HOT_VARIABLES, VAR)
        member = self._btf.member(x86.HOT_VARIABLES, "preempt_count")
        self._preempt_count = variable.id if variable else 0
        self.settings["HAS_PREEMPT_COUNT"] = bool(variable)
        self.settings["PREEMPT_COUNT_OFFSET"] = member.bit_offset // 8 if member else 0
        return found

    def load(self, template: str, target: bpf.Target, **settings: int) -> int:
        """Raises bpf.Rejected. A setting that is not given is 0."""
        values = {**self.settings, **settings}
        source = self.object.templates[template]
        code = bytearray(source.instructions)
        for at in _marked(source.instructions, abi.SETTING_MARKER):
            if code[at] == _MOVE:
                struct.pack_into("<i", code, at + 4, values.get(self._setting_names[code[at + 4]], 0))
        for at in _marked(source.instructions, abi.PLACEHOLDER_MARKER):
            operation, registers, _, number = _INSTRUCTION.unpack_from(code, at)
            if operation == _WIDE_LOAD and self._preempt_count:
                _INSTRUCTION.pack_into(
                    code, at, operation, registers | _KERNEL_VARIABLE, 0, self._preempt_count
                )
            elif operation == _CALL and number in self._placeholders:
                code[at : at + 8] = self._placeholders[number]
        functions = self._splice_filter(code, source.functions)
        program = bpf.load_program("pktrace", bpf.Code(bytes(code), source.btf_fd, functions), target)
        self.programs.append(program)
        return program

    def _splice_filter(
        self, code: bytearray, functions: tuple[tuple[int, int], ...]
    ) -> tuple[tuple[int, int], ...]:
        marker = self.types.find("filter", FUNC)
        index = next((i for i, (_, type_id) in enumerate(functions) if marker and type_id == marker.id), None)
        if index is None or self.filter_code is None:
            return functions
        start = functions[index][0]
        end = functions[index + 1][0] if index + 1 < len(functions) else len(code) // 8
        growth = len(self.filter_code) // 8 - (end - start)
        for opening in (
            bytes([_CALL, _PSEUDO_CALL]),
            *(bytes([_WIDE_LOAD, _FUNCTION_POINTER | r]) for r in range(10)),
        ):
            at = code.find(opening)
            while at >= 0:
                if at % 8 == 0:
                    distance = struct.unpack_from("<i", code, at + 4)[0]
                    caller, callee = at // 8, at // 8 + 1 + distance
                    struct.pack_into(
                        "<i", code, at + 4, distance + growth * ((callee >= end) - (caller >= end))
                    )
                at = code.find(opening, at + 1)
        code[8 * start : 8 * end] = self.filter_code
        return tuple((first + growth * (first >= end), type_id) for first, type_id in functions)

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

    def read_variable(self, name: str, size: int) -> int:
        """0 if the kernel does not show where it is."""
        return int.from_bytes(self._query(0, name).memory[:size], "little")

    def busy_flag(self, program: int) -> int:
        """The per-CPU address of the word that says that it is running."""
        query = abi.QUERY.pack(abi.Query(address=program, memory=b"", name=b""))
        return abi.QUERY.read(self._run("find_busy_flag", query)).address

    def rule_position(self, digest: int, handle: int) -> int:
        """Its number in its chain; 0 if it has been changed or deleted."""
        query = abi.RULE_QUERY.pack(abi.RuleQuery(handle=handle, digest=digest, position=0))
        return abi.RULE_QUERY.read(self._run("check_rule", query)).position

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
        f"pktrace needs Linux 5.18 or later; on such a kernel, please report this. {reason}".rstrip()
    )

"""Finds the functions that take an skb, and records how each one's arguments lead to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pktrace import abi
from pktrace.kernel import btf as kinds
from pktrace.kernel.btf import Btf, BtfError, Type
from pktrace.kernel.host import BTF_FOLDER
from pktrace.kernel.machines import HERE
from pktrace.kernel.symbols import VMLINUX, ReadMemory, Symbol, find_functions
from pktrace.subsystems.core.tracing import NEVER_ATTACHED
from pktrace.subsystems.framework.declarations import ROLES
from pktrace.subsystems.transport.calls import SITES

CARRIERS = ("nft_pktinfo",)  # structs that begin with a pointer to the skb
MAX_POSITION = (1 << abi.COOKIE_ROLE - abi.COOKIE_POSITION) - 1
MAX_OTHER_POSITION = 5
TRAMPOLINE_SLOTS = 12
_BY_VALUE = (kinds.STRUCT, kinds.UNION)
# What bpf/body.h takes a role's arguments to point to, by position.
_ROLE_ARGUMENTS = {
    "SOCKET": {0: "sock inet_timewait_sock"},
    "GATE_HANDSHAKE": {0: "wg_peer"},
    "NFT_CHAIN": {0: "nft_pktinfo", 1: "void nft_chain"},
    "NFT_EXPRESSION": {0: "nft_expr", 1: "nft_regs"},
    "XTABLES": {0: "void xt_table", 1: "sk_buff", 2: "nf_hook_state"},
}


class Function(NamedTuple):
    """Positions count 8-byte argument slots from 0: a struct passed by value may take two."""

    name: str
    module: str
    btf_id: int
    slots: int
    position: int | None  # of the skb
    reach: str  # how the argument leads to the skb: "skb", "skb **", a carrier's name, or "" without one
    other: int | None  # of a second skb
    returns: str  # void, bool, pointer, s32, u64, ..., or "enum NAME"
    fits_trampoline: bool
    symbols: Sequence[Symbol] = ()  # those that can be probed
    obstacle: str = ""  # why there are none
    is_understood: bool = True  # its arguments are what the programs take them for. If not, it is only a hop

    @property
    def indirect(self) -> bool:
        return self.reach not in ("skb", "")

    @property
    def is_clone(self) -> bool:
        return any(symbol.is_clone for symbol in self.symbols)

    @property
    def is_trusted(self) -> bool:
        """Whether its arguments may be followed."""
        return self.is_understood and not self.is_clone


def expected_arguments(name: str) -> dict[int, str]:
    """For the arguments that the programs read by their position: the names of what each may point to."""
    if (flags := SITES.get(name)) is not None:
        return {
            0: "socket" if flags & abi.CALL_HAS_SOCKET else "sock",
            1: "msghdr" if flags & abi.CALL_HAS_MESSAGE else "sockaddr sockaddr_unsized",
        }
    if not (role := ROLES.get(name)):
        return {}
    skbs = {at: "sk_buff" for at in role.positions or () if at is not None}
    return {**skbs, **_ROLE_ARGUMENTS.get(role.name, {})}


def module_btf(module: str, base: Btf) -> Btf | None:
    try:
        return base if module == VMLINUX else Btf.load(f"{BTF_FOLDER}/{module}", base)
    except (OSError, BtfError):
        return None


class Signatures:
    """Reads one BTF's functions. `inherited` is what the base's Signatures found."""

    def __init__(self, btf: Btf, module: str, inherited: Signatures | None = None) -> None:
        self.btf, self._module = btf, module
        self._structs: dict[int, str] = dict(inherited._structs) if inherited else {}
        self._reach: dict[int, str] = dict(inherited._reach) if inherited else {}
        self._shapes: dict[int, tuple[int, int | None, str, int | None, str, bool]] = {}
        carriers = (
            name for name in CARRIERS if not btf.find(name, kinds.STRUCT) or btf.offset(name, "skb") == 0
        )
        for name in ("sk_buff", *carriers):
            for found in btf.own_types_named(name, kinds.STRUCT, kinds.FWD):
                self._structs[found.id] = "skb" if name == "sk_buff" else name
        self._structs = self._with_qualifiers(self._structs)
        self._reach = self._with_qualifiers({**self._reach, **self._pointers(self._structs)})
        skb_pointers = {type_id: "skb **" for type_id, reach in self._reach.items() if reach == "skb"}
        self._reach = self._with_qualifiers({**self._reach, **self._pointers(skb_pointers)})
        self._prototypes: set[int] = btf.prototypes_taking(set(self._reach)) | (
            inherited._prototypes if inherited else set()
        )

    def _pointers(self, targets: dict[int, str]) -> dict[int, str]:
        return {
            found: reach
            for target, reach in targets.items()
            for found in self.btf.referrers(kinds.PTR, target)
        }

    def _with_qualifiers(self, types: dict[int, str]) -> dict[int, str]:
        return {
            **types,
            **{
                found: reach
                for target, reach in types.items()
                for found in self.btf.referrers(kinds.CONST, target)
            },
        }

    def skb_functions(self) -> Iterator[Function]:
        return map(self.describe, self.btf.functions_of(self._prototypes))

    def describe(self, function: Type) -> Function:
        prototype = function.size_or_type
        if prototype not in self._shapes:
            self._shapes[prototype] = self._shape(self.btf[prototype])
        found = Function(function.name, self._module, function.id, *self._shapes[prototype])
        if (expected := expected_arguments(function.name)) and not self._takes(self.btf[prototype], expected):
            return found._replace(is_understood=False)
        return found

    def _takes(self, prototype: Type, expected: dict[int, str]) -> bool:
        parameters = [self.btf.resolve(each) for each in prototype.extra[1::2]]
        if len(parameters) <= max(expected) or any(
            each.kind in _BY_VALUE for each in parameters[: max(expected)]
        ):
            return False
        return all(
            parameters[at].kind == kinds.PTR
            and self.btf.resolve(parameters[at].size_or_type).name in names.split()
            for at, names in expected.items()
        )

    def _shape(self, prototype: Type) -> tuple[int, int | None, str, int | None, str, bool]:
        result = self.btf.resolve(prototype.size_or_type)
        fits = result.kind not in (kinds.STRUCT, kinds.UNION)
        slots = int(not fits and result.size_or_type > 16 and HERE.returns_large_by_argument)
        found: list[tuple[int, str]] = []
        for parameter in prototype.extra[1::2]:
            if parameter in self._reach:
                found.append((slots, self._reach[parameter]))
                slots += 1
            elif not parameter or (size := self.btf.size(parameter)) > 16:  # variable arguments
                fits = False
                slots += bool(parameter) and HERE.passes_large_by_pointer
            else:
                slots += 2 if size > 8 else 1
        found.sort(key=lambda argument: argument[1] != "skb")
        position, reach = found[0] if found else (None, "")
        other = next((at for at, how in found[1:] if how == "skb" and at <= MAX_OTHER_POSITION), None)
        return slots, position, reach, other, self._result_type(result), fits and slots <= TRAMPOLINE_SLOTS

    @staticmethod
    def _result_type(result: Type) -> str:
        if result.kind == kinds.PTR:
            return "pointer"
        if result.kind in (kinds.ENUM, kinds.ENUM64) and result.name:
            return f"enum {result.name}"
        if result.kind == kinds.INT and result.name == "_Bool":
            return "bool"
        if result.kind in (kinds.INT, kinds.ENUM):
            signed = result.kind == kinds.ENUM or result.extra[0] >> 24 & 1
            return f"{'s' if signed else 'u'}{8 * result.size_or_type}"
        return "void"


def locate(functions: Iterable[Function], read: ReadMemory) -> list[Function]:
    """Gives each function its symbols, or the reason why it cannot be probed."""
    # BTF lists static functions of one name separately only where their signatures differ.
    by_name: dict[tuple[str, str], list[Function]] = {}
    for function in functions:
        by_name.setdefault((function.module, function.name), []).append(function)
    symbols = find_functions({name for _, name in by_name}, read) if by_name else {}
    located = []
    for key, (function, *namesakes) in by_name.items():
        found = tuple(symbol for symbol in symbols.get(key, ()) if symbol.traceable)
        obstacle = next((why for start, why in NEVER_ATTACHED.items() if function.name.startswith(start)), "")
        if not obstacle and not found:
            obstacle = "ftrace cannot probe it: it is inlined, marked notrace, or freed after boot"
        elif (function.position or 0) > MAX_POSITION:
            obstacle = f"its skb comes after argument {MAX_POSITION + 1}"
        fits = function.fits_trampoline and not namesakes and len(symbols.get(key, ())) == 1
        fits = fits and not obstacle and not found[0].is_renamed
        if namesakes:  # there is no telling which symbol has which signature
            function = function._replace(is_understood=False)
        located.append(
            function._replace(symbols=() if obstacle else found, obstacle=obstacle, fits_trampoline=fits)
        )
    return located

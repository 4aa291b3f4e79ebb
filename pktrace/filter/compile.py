"""From a filter tree to the body of the BPF function `int filter(struct view *view)`.

The function is straight-line code whose tests jump forward. It calls no helper but
bpf_probe_read_kernel, and that only for `skb.*`, `cgroup` and C conditions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.errors import UsageError
from pktrace.filter import classic, ebpf, ranges
from pktrace.filter.ebpf import R0, R1, VIEW, Assembler, Label
from pktrace.filter.locate import Locator
from pktrace.filter.needs import needs_of, reads_link
from pktrace.filter.protocols import HeaderTable
from pktrace.filter.search import Word, big_endian_words, emit_search
from pktrace.filter.tree import Node, Tree, all_of, any_of, field
from pktrace.filter.view import FRAME_MAX, MEMBERS
from pktrace.kernel.btf import Btf

Connection = tuple[str, int, str, int]

# The member that is zero while a packet lacks the one that is tested.
_KNOWN_BY = {"dev": "ifindex", "ifindex": "ifindex", "comm": "pid", "pid": "pid"}


class CompiledFilter(NamedTuple):
    code: bytes
    reach: int  # how much of the frame it can read
    needs_vlan: bool
    needs_place: bool
    needs_sender: bool
    needs_link: bool  # it reads Ethernet addresses
    exhaustive: bool  # it tests something that can change between two gates
    namespaces: list[tuple[str, str]]  # kind and text, in the order of the bits of view.netns_sets
    frame_only: bool  # it reads nothing but the length, and the untagged frame from its type on


def compile_filter(tree: Tree | None, btf: Btf, *, exclude: Sequence[Connection] = ()) -> CompiledFilter:
    """Compile for the kernel that `btf` describes. No packet of the TCP connections in `exclude` matches."""
    needs, asm, reject, reach = needs_of(tree), Assembler(), Label(), 0
    asm.jump_if(R1, ebpf.JEQ, 0, reject)
    asm.alu(ebpf.MOV, VIEW, R1)
    if tree and tree["test"]:
        matched = Label()
        locator = Locator(asm, tree["headers"], tagged=needs.vlan)
        reach = _Emitter(asm, btf, locator, needs.namespaces).run(tree["test"], matched, reject)
        asm.place(matched)
    if exclude:
        table, other = HeaderTable(), Label()
        test = any_of(_connection_test(table, connection) for connection in exclude)
        locator = Locator(asm, table.headers, tagged=needs.vlan, extension_bytes=0)
        reach = max(reach, _Emitter(asm, btf, locator, []).run(test, reject, other))
        asm.place(other)
    if tree and tree["where_c"]:
        from pktrace.filter.bcc import compile_condition
        from pktrace.filter.splice import emit_condition

        emit_condition(asm, compile_condition(tree["where_c"]), reject)
    asm.leave(1)
    asm.place(reject)
    asm.leave(0)
    return CompiledFilter(
        asm.assemble(),
        min(reach, FRAME_MAX),
        needs_vlan=needs.vlan,
        needs_place=needs.place,
        needs_sender=needs.sender,
        needs_link=needs.link,
        exhaustive=needs.exhaustive,
        namespaces=needs.namespaces,
        frame_only=not any(needs),
    )


def _connection_test(table: HeaderTable, connection: Connection) -> Node:
    from ipaddress import ip_address

    try:
        addresses = [ip_address(text.partition("%")[0]) for text in (connection[0], connection[2])]
    except ValueError as error:
        raise UsageError(f"cannot leave a connection out of the trace: {error}.") from None
    packed = [(getattr(address, "ipv4_mapped", None) or address).packed for address in addresses]
    ports = [port.to_bytes(2, "big") for port in (connection[1], connection[3])]
    layer, addresses_at = ("IP", 12) if len(packed[0]) == 4 else ("IPv6", 8)

    def equals(header: int, offset: int, value: bytes) -> Node:
        return field("", header, offset, len(value), [[int.from_bytes(value, "big")] * 2])

    return any_of(
        all_of(
            [
                equals(table.outermost("TCP"), 0, b"".join(ports[::direction])),
                equals(table.outermost(layer), addresses_at, b"".join(packed[::direction])),
            ]
        )
        for direction in (1, -1)
    )


class _Emitter:
    def __init__(self, asm: Assembler, btf: Btf, locator: Locator, namespaces: list[tuple[str, str]]) -> None:
        self._asm, self._btf, self._locator, self._namespaces = asm, btf, locator, namespaces
        self._pcap_reach = 0

    def run(self, test: Node, yes: Label, no: Label) -> int:
        """Go to `yes` if the test holds, and to `no` if it fails or is undecided. Returns the reach."""
        self._locator.find_all()
        self._emit(test, False, yes, no)
        return max(self._pcap_reach, self._locator.reach)

    def _emit(self, node: Node, negated: bool, yes: Label, no: Label) -> None:
        # Negation is carried down to the leaves, so that an undecided one counts as `no` either way.
        if node["op"] == "not":
            self._emit(node["arg"], not negated, yes, no)
        elif node["op"] in ("and", "or"):
            needs_all = (node["op"] == "and") != negated
            for arg in node["args"]:
                following = Label()
                self._emit(arg, negated, *((following, no) if needs_all else (yes, following)))
                self._asm.place(following)
            self._asm.jump(yes if needs_all else no)
        else:
            holds, fails = (no, yes) if negated else (yes, no)
            self._leaf(node, holds, fails, no)

    def _leaf(self, node: Node, holds: Label, fails: Label, undecided: Label) -> None:
        asm, op = self._asm, node["op"]
        if op == "pcap":
            reach = classic.translate(asm, node["code"], holds, fails, undecided)
            self._pcap_reach = max(self._pcap_reach, reach)
        elif op == "has":
            self._locator.enter(node["header"], 0, fails, undecided, holds if node["fragments"] else None)
            asm.jump(holds)
        elif op == "field":
            if reads_link(node):
                self._require("has_link", undecided)
            base, start = self._locator.enter(node["header"], node["offset"] + node["size"], fails, undecided)
            words = big_endian_words(
                asm, base, start + node["offset"], node["size"], node["shift"], node["mask"]
            )
            emit_search(asm, words, node["ranges"], holds, fails)
        elif op in ("view", "text"):
            if node["name"] in _KNOWN_BY:
                self._require(_KNOWN_BY[node["name"]], undecided)
            (self._number if op == "view" else self._text)(node, holds, fails)
        elif op == "namespace":
            self._require("netns", undecided)
            asm.load_view(R0, "netns_sets")
            asm.alu32(ebpf.AND, R0, 1 << self._namespaces.index((node["kind"], node["text"])))
            asm.jump_if32(R0, ebpf.JNE, 0, holds)
            asm.jump(fails)
        else:
            from pktrace.filter.kernel_fields import emit_cgroup_test, emit_skb_test

            {"skb": emit_skb_test, "cgroup": emit_cgroup_test}[op](
                asm, self._btf, node, holds, fails, undecided
            )

    def _require(self, member: str, undecided: Label) -> None:
        self._asm.load_view(R0, member)
        self._asm.jump_if32(R0, ebpf.JEQ, 0, undecided)

    def _number(self, node: Node, holds: Label, fails: Label) -> None:
        def load() -> None:
            self._asm.load_view(R0, node["name"])
            if node["mask"] != classic.WORD:
                self._asm.alu32(ebpf.AND, R0, node["mask"])

        emit_search(self._asm, [Word(32, load)], node["ranges"], holds, fails)

    def _text(self, node: Node, holds: Label, fails: Label) -> None:
        offset, size = MEMBERS[node["name"]]
        matching = ranges.starting_with(map(ranges.text_prefix, node["patterns"]), size)
        emit_search(self._asm, big_endian_words(self._asm, VIEW, offset, size), matching, holds, fails)

"""eBPF for a tree of tests. A filter that is only pcap syntax does without this module."""

from collections.abc import Sequence

from pktrace.errors import UsageError
from pktrace.filter import ranges, tree
from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf import classic
from pktrace.filter.ebpf.assembler import R0, VIEW, Assembler, Label
from pktrace.filter.ebpf.locate import Locator
from pktrace.filter.ebpf.search import Word, big_endian_words, emit_search
from pktrace.filter.needs import Needs, reads_link
from pktrace.filter.protocols import HeaderTable
from pktrace.filter.tree import Connection, Header, Leaf, Node
from pktrace.filter.view import MEMBERS
from pktrace.kernel.btf import Btf

# A test of the first member is undecided while the second is zero.
_KNOWN_BY = {"dev": "ifindex", "ifindex": "ifindex", "comm": "pid", "pid": "pid"}


def connections_test(connections: Sequence[Connection]) -> tuple[Node, list[Header]]:
    """Holds for any packet of these TCP connections."""
    table = HeaderTable()
    return tree.any_of(test for each in connections for test in _both_directions(table, each)), table.headers


def _both_directions(table: HeaderTable, connection: Connection) -> list[Node]:
    from ipaddress import ip_address

    try:
        addresses = [ip_address(text.partition("%")[0]) for text in (connection[0], connection[2])]
    except ValueError as error:
        raise UsageError(f"cannot leave a connection out of the trace: {error}.") from None
    packed = [(getattr(address, "ipv4_mapped", None) or address).packed for address in addresses]
    ports = [port.to_bytes(2, "big") for port in (connection[1], connection[3])]
    layer, addresses_at = ("IP", 12) if len(packed[0]) == 4 else ("IPv6", 8)

    def equals(layer: str, offset: int, parts: list[bytes]) -> Node:
        size, value = sum(map(len, parts)), int.from_bytes(b"".join(parts), "big")
        return tree.whole_bytes("", header=table.outermost(layer), offset=offset, size=size, value=value)

    return [
        tree.all_of([equals("TCP", 0, ports[::direction]), equals(layer, addresses_at, packed[::direction])])
        for direction in (1, -1)
    ]


class Emitter:
    def __init__(self, asm: Assembler, btf: Btf, headers: list[Header], needs: Needs, *, extensions: bool):
        self._asm, self._btf, self._namespaces = asm, btf, needs.namespaces
        self._locator = Locator(asm, headers, tagged=needs.vlan, extensions=extensions)
        self._pcap_reach = 0

    def run(self, test: Node, yes: Label, no: Label) -> int:
        """Go to `yes` if the test holds, and to `no` if it fails or is undecided. Returns the reach."""
        self._locator.find_all()
        self._emit(test, False, yes, no)
        return max(self._pcap_reach, self._locator.reach)

    def _emit(self, node: Node, negated: bool, yes: Label, no: Label) -> None:
        # Negation is carried down to the leaves, so that an undecided one counts as `no` either way.
        if isinstance(node, tree.Not):
            self._emit(node.arg, not negated, yes, no)
        elif isinstance(node, tree.Group):
            needs_all = (node.op == "and") != negated
            for arg in node.args:
                following = Label()
                self._emit(arg, negated, *((following, no) if needs_all else (yes, following)))
                self._asm.place(following)
            self._asm.jump(yes if needs_all else no)
        else:
            holds, fails = (no, yes) if negated else (yes, no)
            self._leaf(node, holds, fails, no)

    def _leaf(self, node: Leaf, holds: Label, fails: Label, undecided: Label) -> None:
        asm = self._asm
        if isinstance(node, tree.Pcap):
            reach = classic.Translator(asm, holds, fails, undecided).run(node.code)
            self._pcap_reach = max(self._pcap_reach, reach)
        elif isinstance(node, tree.HasHeader):
            self._locator.enter(node.header, 0, fails, undecided, holds if node.fragments else None)
            asm.jump(holds)
        elif isinstance(node, tree.HeaderField):
            if reads_link(node):
                self._require("has_link", undecided)
            base, start = self._locator.enter(node.header, node.offset + node.size, fails, undecided)
            words = big_endian_words(asm, base, start + node.offset, node.size, node.shift, node.mask)
            emit_search(asm, words, node.ranges, holds, fails)
        elif isinstance(node, tree.ViewNumber):
            if node.name in _KNOWN_BY:
                self._require(_KNOWN_BY[node.name], undecided)
            emit_search(asm, [Word(32, lambda: self._load(node.name, node.mask))], node.ranges, holds, fails)
        elif isinstance(node, tree.ViewText):
            self._require(_KNOWN_BY[node.name], undecided)
            offset, size = MEMBERS[node.name]
            matching = ranges.starting_with(map(ranges.text_prefix, node.patterns), size)
            emit_search(asm, big_endian_words(asm, VIEW, offset, size), matching, holds, fails)
        elif isinstance(node, tree.Namespace):
            self._require("netns", undecided)
            self._load("netns_sets", 1 << self._namespaces.index(node))
            asm.jump_if32(R0, ebpf.JNE, 0, holds)
            asm.jump(fails)
        else:
            from pktrace.filter.ebpf.kernel_fields import emit_cgroup_test, emit_skb_test

            if isinstance(node, tree.SkbField):
                emit_skb_test(asm, self._btf, node, holds, fails, undecided)
            else:
                emit_cgroup_test(asm, self._btf, node, holds, fails, undecided)

    def _require(self, member: str, undecided: Label) -> None:
        self._asm.load_view(R0, member)
        self._asm.jump_if32(R0, ebpf.JEQ, 0, undecided)

    def _load(self, member: str, mask: int) -> None:
        self._asm.load_view(R0, member)
        if mask != classic.WORD:
            self._asm.alu32(ebpf.AND, R0, mask)

"""Python's side of the records, roles and cookies, against the compiled objects."""

import re
import struct
from pathlib import Path

import pytest

import pktrace
from pktrace.collect import roles
from pktrace.collect.backends import base as backends
from pktrace.collect.discovery import MAX_OTHER_POSITION, MAX_POSITION, Function
from pktrace.collect.probes import MAX_FUNCTIONS, Numbering, role_mask
from pktrace.errors import CannotTrace
from pktrace.kernel.btf import ARRAY, INT, STRUCT, Btf
from pktrace.kernel.symbols import Symbol
from pktrace.stream import layout
from tests.unit.small_kernel import compiler_confirms
from tests.unit.test_filter_metadata import elf_section

PACKAGE = Path(pktrace.__file__).parent
ENUMS = {
    "event": "EVENT_",
    "ending": "END_",
    "relation": "RELATION_",
    "packet_flag": "PACKET_",
    "note_kind": "NOTE_",
    "detail": "DETAIL_",
}
# The struct behind each format, and its fields in the order that Python unpacks them.
FORMATS = {
    "PACKET": "packet_event: kind ending relation flags hops notes_size headers_size first_hop children "
    "parent_hop id root parent time",
    "HOP": "hop: function length time",
    "NOTE": "note: kind words hops",
    "PLACE": "place_note: netns netns_cookie dev mark cpu length_high",
    "PROCESS": "process_note: pid comm",
    "LINK": "link_note: id",
    "PROGRAM": "program_note: result",
    "XTABLES": "xtables_note: family hook table",
    "HEADERS": "headers_note: length captured has_link outbound",
    "SOCKET": "socket_note: inode family type protocol port address state accept_queue_full pid comm",
    "DROP": "drop_note: reason location mtu route_error forwarding",
    "RETURN": "return_event: kind hop id value time",
    "DETAIL": "detail_event: kind detail hop id",
    "META": "meta_detail: ifindex mtu protocol pkt_type",
    "CONNTRACK": "conntrack_detail: state status",
    "RULE": "rule_event: kind family hook policy generation id netns_cookie handle",
    "NAMESPACE_EVENT": "namespace_event: kind inode cookie",
    "SOCKET_EVENT": "socket_event: kind inode",
    "SYMBOL_EVENT": "symbol_event: kind address name",
}


@pytest.fixture(scope="module", params=["pktrace.bpf.o", "pktrace-probe-read.bpf.o"])
def types(request):
    return Btf(elf_section(PACKAGE / "collect" / request.param, b".BTF\0"))


def python_fields(form, start):
    """The offset, size and kind of each value."""
    for item in re.findall(r"\d*\D", form.format[1:]):
        size = struct.calcsize("<" + item)
        if item[-1] != "x":
            yield start, size, "bytes" if item[-1] == "s" else "signed" if item.islower() else "unsigned"
        start += size


def compiled_field(types, member):
    found = types.resolve(member.type)
    signed = found.kind == INT and found.extra[0] >> 24 & 1
    kind = "bytes" if found.kind == ARRAY else "signed" if signed else "unsigned"
    return member.bit_offset // 8, types.size(member.type), kind


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_each_field_of_its_struct(types, name):
    struct_name, _, fields = FORMATS[name].partition(": ")
    compiled, form = types.find(struct_name, STRUCT), getattr(layout, name)
    members = {member.name: compiled_field(types, member) for member in types.members(compiled)}
    start = members.pop("note", (0, 0))[1]
    tail = members.pop("frame", None) or members.pop("data", None)
    members.pop("unused", None)
    assert list(members) == fields.split()
    assert list(python_fields(form, start)) == list(members.values())
    assert start + form.size == (tail[0] if tail else compiled.size_or_type)


def test_no_format_is_left_uncompared():
    formats = {name for name, value in vars(layout).items() if isinstance(value, struct.Struct)}
    assert formats == {*FORMATS, "RING_HEADER"}  # which is the kernel's


def test_notes_are_whole_words(types):
    names = [text.partition(":")[0] for text in FORMATS.values()]
    assert {types.find(name, STRUCT).size_or_type % 8 for name in names if name.endswith("_note")} == {0}


@pytest.mark.parametrize(("enum", "prefix"), ENUMS.items())
def test_constants_are_those_of_their_enum(types, enum, prefix):
    assert {name: value for name, value in vars(layout).items() if name.startswith(prefix)} == types.enum(
        enum
    )


def test_phases_are_those_of_their_enum(types):
    names = ("ENTRY", "SESSION", "BEFORE", "AFTER")
    assert {f"PHASE_{name}": getattr(backends, name) for name in names} == types.enum("phase")


def test_every_role_is_handed_out_and_fits_a_setting(types):
    given = {*roles.ROLES.values(), *roles.TRACEPOINT_GATES.values(), "PLAIN", "FREED", "IN_HAND", "RESCAN"}
    assert {f"ROLE_{role}" for role in given} == set(types.enum("role"))
    assert max(types.enum("role").values()) < 31


def test_birth_roles_are_in_the_order_of_their_relations(types):
    numbers, relations = types.enum("role"), types.enum("relation")
    assert len({numbers[f"ROLE_{r}"] - relations[f"RELATION_{r}"] for r, _, _ in roles.BIRTHS.values()}) == 1


def function(name="f", position=0, other=None, reach="skb", clone=False):
    return Function(name, "vmlinux", 1, 16, position, reach, other, "s32", True, [Symbol(4096, clone)])


def macros_confirm(claims):
    return compiler_confirms('#include "helpers.h"\n#include "settings.h"', claims, f"-I{PACKAGE.parent}/bpf")


def numbering(types, *, returns=False, exhaustive=False):
    return Numbering(types.enum("role"), returns, exhaustive, False)


def test_the_programs_macros_read_back_what_a_cookie_was_given(types):
    plain, returning, role = numbering(types), numbering(types, returns=True), types.enum("role")
    for _ in range(MAX_FUNCTIONS - 2):
        returning.cookie("PLAIN", "f")
    widest = function(position=MAX_POSITION, other=MAX_OTHER_POSITION, reach="skb **")
    cases = [
        (plain.probe(function()), (1, 0, role["ROLE_PLAIN"], 0, 0, 0)),
        (plain.probe(function("__copy_skb_header", 0, 1)), (2, 1, role["ROLE_COPY"], 1, 0, 0)),
        (plain.probe(function("skb_gro_receive", 0, 1)), (3, 1, role["ROLE_GRO"], 1, 0, 0)),
        (
            plain.probe(function("nft_lookup_eval", 2, None, "x")),
            (4, 2, role["ROLE_NFT_EXPRESSION"], 0, 1, 1),
        ),
        (plain.probe(function(position=None, reach=""), "RESCAN"), (5, 0, role["ROLE_RESCAN"], 0, 0, 0)),
        (returning.probe(function("__kfree_skb")), (MAX_FUNCTIONS - 1, 0, role["ROLE_FREE"], 0, 0, 0)),
        (returning.probe(widest), (MAX_FUNCTIONS, MAX_POSITION, 0, MAX_OTHER_POSITION + 1, 1, 1)),
    ]
    readers = [f"COOKIE_{name}({{}})" for name in ("FUNCTION", "POSITION", "ROLE", "OTHER")]
    readers += [f"!!({{}} & COOKIE_{name})" for name in ("INDIRECT", "RETURN")]
    claims = [
        f"{reader.format(probe.cookie)} == {value}"
        for probe, values in cases
        for reader, value in zip(readers, values)
    ]
    assert macros_confirm(claims)
    with pytest.raises(CannotTrace, match="--kmods"):
        returning.probe(function())


def test_only_a_mere_hop_gets_a_small_program(types):
    plain = numbering(types)
    assert plain.probe(function()).is_plain
    assert not any(plain.probe(function(name)).is_plain for name in ("__kfree_skb", "nf_hook_slow"))
    assert not numbering(types, returns=True).probe(function()).is_plain
    assert not numbering(types, exhaustive=True).probe(function()).is_plain


def test_a_program_runs_without_a_hint_only_where_the_hint_cannot_tell(types):
    plain = numbering(types)
    always = [function("nf_hook_slow"), function(other=1), function(reach="skb **")]
    probes = [plain.probe(each) for each in (function(), function("__kfree_skb"), *always)]
    assert [probe.needs_every_call for probe in probes] == [False, False, True, True, True]
    claims = [f"!!({probe.cookie} & COOKIE_ALWAYS) == {probe.needs_every_call:d}" for probe in probes]
    assert macros_confirm(claims)


def test_a_compilers_clone_is_not_trusted_with_a_role(types):
    assert numbering(types).probe(function("tcp_v4_do_rcv", 1, clone=True)).role == "PASSIVE"


def test_the_mask_has_one_bit_for_each_role(types):
    probes = [numbering(types).probe(function(name)) for name in ("a", "b", "__kfree_skb")]
    assert role_mask(probes) == 1 << types.enum("role")["ROLE_PLAIN"] | 1 << types.enum("role")["ROLE_FREE"]

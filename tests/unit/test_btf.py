"""The BTF reader and field paths, against the compiler's own idea of small_kernel.c."""

import ctypes
import random
import struct

import pytest

from pktrace.collect.discover.evidence import described
from pktrace.errors import UsageError
from pktrace.kernel.btf import FUNC, PTR, STRUCT, Btf, BtfError
from pktrace.kernel.fields import resolve_field, resolve_from
from pktrace.packets import details
from tests.unit.small_kernel import SOURCE, compiler_confirms, small_kernel

# Each path in C: the pointers that it follows, then the field.
PATHS = {
    "skb.protocol": ["sk_buff protocol"],
    "skb.scratch": ["sk_buff scratch"],
    "skb.cb": ["sk_buff cb"],
    "skb.cb[47]": ["sk_buff cb[47]"],
    "skb->dev->mtu": ["sk_buff dev", "net_device mtu"],
    "skb.dev.queues[3].limits[1][2]": ["sk_buff dev", "net_device queues[3].limits[1][2]"],
    "skb.sk.sk_err": ["sk_buff sk", "sock sk_err"],
    "skb.sk.sk_state": ["sk_buff sk", "sock __sk_common.skc_state"],
    "skb.next.next.sk": ["sk_buff next", "sk_buff next", "sk_buff sk"],
}


@pytest.fixture(scope="module")
def btf():
    return Btf(small_kernel())


def test_sizes_and_offsets_are_the_compilers(btf):
    claims = []
    for name in ("sk_buff", "sock", "net_device", "queue"):
        found = btf.find(name, STRUCT)
        claims.append(f"sizeof(struct {name}) == {btf.size(found.id)}")
        for member in (member for member in btf.members(found) if not member.bit_size):
            claims.append(f"8 * __builtin_offsetof(struct {name}, {member.name}) == {member.bit_offset}")
            claims.append(f"sizeof(((struct {name} *)0)->{member.name}) == {btf.size(member.type)}")
    assert compiler_confirms(SOURCE, claims)


def test_members_of_anonymous_parts_are_the_structs_own(btf):
    names = " ".join(member.name for member in btf.members(btf.find("sk_buff", STRUCT)))
    assert names == "next dev sk scratch cb protocol pkt_type cloned straddling delta wide"


def test_enums_may_be_negative_or_wide(btf):
    assert (btf.enum("state"), btf.enum("wide")) == ({"DOWN": -1, "UP": 7}, {"HUGE": 1 << 40})
    assert btf.enum("absent") == {}


def test_a_name_is_found_only_whole_and_of_its_kind(btf):
    assert btf.find("plain", FUNC).name == "plain"
    assert [btf.find(name, STRUCT) for name in ("plain", "buff", "sk_", "mtu")] == [None] * 4


def test_a_modules_types_continue_those_of_its_base(btf):
    first_string, skb = struct.unpack_from("<I", small_kernel(), 20)[0], btf.find("sk_buff", STRUCT)
    strings = b"private\0held\0"
    words = [0, PTR << 24, skb.id, first_string, STRUCT << 24 | 1, 16, first_string + 8, btf.end_id, 64]
    header = struct.pack("<HBBIIIII", 0xEB9F, 1, 0, 24, 0, 36, 36, len(strings))
    module = Btf(header + struct.pack("<9I", *words) + strings, btf)
    assert module.member("private", "held") == ("held", btf.end_id, 64, 0)
    assert module.referrers(PTR, skb.id) == [btf.end_id]
    assert resolve_from(module, "it.held.dev.mtu", module.find("private", STRUCT).id).pointers == (8, 8)
    assert btf.find("private", STRUCT) is None


def test_what_is_cut_short_or_no_btf_is_refused():
    whole = small_kernel()
    for data in (b"\x7fELF" + whole, *(whole[:size] for size in range(0, len(whole), 37))):
        with pytest.raises(BtfError):
            Btf(data)


def test_paths_lead_where_the_compiler_goes(btf):
    claims = []
    for path, steps in PATHS.items():
        field = resolve_field(btf, path)
        assert len(field.pointers) == len(steps) - 1
        for (owner, member), offset in zip(map(str.split, steps), (*field.pointers, field.offset)):
            claims.append(f"__builtin_offsetof(struct {owner}, {member}) == {offset}")
        claims.append(f"sizeof(((struct {owner} *)0)->{member}) == {field.size}")
    assert compiler_confirms(SOURCE, claims)


def shown(btf, path, memory):
    field = resolve_field(btf, path)
    return details.decode_value(described(path, field), memory[field.offset :])


def test_bit_fields_read_as_in_c(btf):
    class Skb(ctypes.Structure):
        _fields_ = (
            ("before", ctypes.c_uint16 * 37),
            ("pkt_type", ctypes.c_uint16, 3),
            ("cloned", ctypes.c_uint16, 1),
            ("straddling", ctypes.c_uint16, 9),
            ("delta", ctypes.c_int16, 5),
        )

    rng = random.Random(1)
    for _ in range(50):
        values = {"pkt_type": rng.randrange(8), "cloned": rng.randrange(2), "straddling": rng.randrange(512)}
        values["delta"] = rng.randrange(-16, 16)
        memory = bytes(Skb(**values))
        assert {name: shown(btf, f"skb.{name}", memory) for name in values} == values


def test_a_field_is_shown_by_its_type(btf):
    assert shown(btf, "skb.protocol", bytes(72) + b"\x86\xdd") == 0x86DD
    assert shown(btf, "skb.dev.name", b"eth0\0leftovers") == "eth0"
    assert shown(btf, "skb.dev.state", bytes(20) + b"\xff" * 4) == "DOWN"
    assert shown(btf, "skb.next", b"\x10" + bytes(7)) == "0x10"


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("skb.protocl", "Did you mean protocol"),
        ("skb.dev.zzz", "It has: name, mtu"),
        ("skb.protocol.x", "skb.protocol is not a struct"),
        ("skb.protocol[0]", "takes no index"),
        ("skb.cb[48]", "highest index is 47"),
        ("skb.cb[-1]", "not a field path"),
        ("skb..dev", "not a field path"),
        ("skb.dev.queues", "Give an index"),
        ("skb.dev.queues[0]", "Name one of its fields"),
        ("skb" + ".next" * 7, "the limit is 5"),
    ],
)
def test_a_bad_path_is_explained(btf, path, complaint):
    with pytest.raises(UsageError, match=complaint):
        resolve_field(btf, path)

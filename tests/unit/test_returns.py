"""Return values: the register's unused bits mean nothing, and codes have the kernel's names."""

import ctypes
import random

import pytest

from pktrace.packets.returns import decode, program_result

JUNK = 0xDEADBEEF << 32


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_an_integer_is_what_c_would_cast_it_to(bits):
    rng = random.Random(bits)
    for raw in (0, (1 << 64) - 1, 1 << bits - 1, *(rng.getrandbits(64) for _ in range(200))):
        assert decode("f", f"s{bits}", raw, {})[0] == getattr(ctypes, f"c_int{bits}")(raw).value
        assert decode("f", f"u{bits}", raw, {})[0] == getattr(ctypes, f"c_uint{bits}")(raw).value


@pytest.mark.parametrize(
    ("function", "kind", "value", "name"),
    [
        ("ip_route_input_noref", "s32", -113, "-EHOSTUNREACH"),
        ("ip_route_input_noref", "s32", 0, None),
        ("nft_do_chain", "u32", 0, "NF_DROP"),
        ("nft_do_chain_inet", "u32", 1, "NF_ACCEPT"),
        ("nft_do_chain", "u32", 1 << 16 | 2, "NF_STOLEN"),  # with EPERM
        ("ipt_do_table", "u32", 7 << 16 | 3, "NF_QUEUE"),  # to queue 7
        ("tcf_classify", "s32", -1, "TC_ACT_UNSPEC"),
        ("tcf_gact_act", "s32", 2, "TC_ACT_SHOT"),
        ("tcf_mirred_act", "s32", 4, "TC_ACT_STOLEN"),
        ("tbf_enqueue", "s32", 1, "NET_XMIT_DROP"),
        ("netem_enqueue", "s32", 0x20000, "NET_XMIT_SUCCESS"),  # with __NET_XMIT_BYPASS
        ("__dev_queue_xmit", "s32", -100, "-ENETDOWN"),
        ("enqueue_to_backlog", "s32", 1, "NET_RX_DROP"),
        ("do_xdp_generic", "s32", 2, "XDP_PASS"),
        ("sfq_classify", "u32", 2, None),  # the number of a flow
    ],
)
def test_a_code_is_named_by_its_function(function, kind, value, name):
    assert decode(function, kind, JUNK | value & 0xFFFFFFFF, {}) == (value, name)


@pytest.mark.parametrize(
    ("kind", "raw", "expected"),
    [
        ("bool", 0xFF00, (0, "false")),
        ("bool", 0xFF01, (1, "true")),
        ("pointer", 0, (0, "NULL")),
        ("pointer", (1 << 64) - 12, (-12, "-ENOMEM")),
        ("pointer", 0xFFFF888000001000, (0xFFFF888000001000, "0xffff888000001000")),
        ("enum netdev_tx", JUNK | 16, (16, "NETDEV_TX_BUSY")),
        ("enum netdev_tx", 3, (3, None)),
        ("enum unheard_of", 0xFFFFFFFF, (-1, None)),
        ("void", 5, (None, None)),
    ],
)
def test_other_values_are_named_by_their_type(kind, raw, expected):
    assert decode("f", kind, raw, {"netdev_tx": {16: "NETDEV_TX_BUSY"}}) == expected


def test_a_programs_result_depends_on_its_hook():
    assert [program_result("xdp", raw) for raw in (1, 2, 99)] == ["XDP_DROP", "XDP_PASS", "99"]
    expected = ["TC_ACT_UNSPEC", "TC_ACT_SHOT", "TC_ACT_REDIRECT"]
    assert [program_result("tc", raw) for raw in (0xFFFFFFFF, 2, 7)] == expected

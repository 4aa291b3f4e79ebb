"""--where-c, with a stand-in for bcc. The kernel tests use the real one."""

import struct
import sys

import pytest

from pktrace.errors import CannotTrace
from pktrace.filter.ebpf import bcc
from tests.unit.filter_support import machine, refusal

SKB, SHARED_INFO = 0xFFFF_8880_0000_0000, 0xFFFF_8880_0000_1000
EXIT = (0x95, 0, 0, 0, 0)

# Instructions are (opcode, dst, src, offset, constant).
GSO_SIZE_ABOVE_1400 = [
    (0xB7, 0, 0, 0, 1),  # r0 = 1, which must survive the reads
    (0x61, 2, 1, 8, 0),  # r2 = skb->end
    (0x7B, 10, 2, -8, 0),
    (0x79, 1, 1, 0, 0),  # r1 = skb->head
    (0x05, 0, 0, 3, 0),  # to the last block, which jumps back
    (0x25, 1, 0, 1, 1400),
    (0xB7, 0, 0, 0, 0),
    EXIT,
    (0x79, 3, 10, -8, 0),
    (0x0F, 1, 3, 0, 0),
    (0x69, 1, 1, 4, 0),  # r1 = gso_size
    (0x05, 0, 0, -7, 0),
]


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A function that sets what bcc's process answers."""
    (tmp_path / "include/linux").mkdir(parents=True)
    (tmp_path / "include/linux/kconfig.h").touch()
    monkeypatch.setenv("BCC_KERNEL_SOURCE", str(tmp_path))
    monkeypatch.setattr(bcc, "SYSTEM_PYTHON", sys.executable)

    def answers(code=(), errors="", status=0):
        data = b"".join(struct.pack("<BBhi", op, src << 4 | dst, *rest) for op, dst, src, *rest in code)
        worker = f"import os; os.write(1, {data!r}); os.write(2, {errors.encode()!r}); os._exit({status})"
        monkeypatch.setattr(bcc, "_WORKER", worker)

    return answers


def skb(gso_size, head=SHARED_INFO - 64):
    memory = {SKB: struct.pack("<QI", head, 64), SHARED_INFO: struct.pack("<4xH", gso_size)}
    return {"skb": SKB, "memory": memory}


def test_the_condition_reads_kernel_memory_and_narrows_the_filter(compiler):
    compiler(GSO_SIZE_ABOVE_1400)
    kernel = machine("greater 20", where_c="skb_shinfo(skb)->gso_size > 1400")
    assert [kernel.matches(bytes(30), **skb(size)) for size in (0, 1400, 1401)] == [False, False, True]
    assert not kernel.matches(bytes(14), **skb(1401))
    assert kernel.compiled.needs.exhaustive


def test_a_bad_pointer_or_an_xdp_frame_does_not_match(compiler):
    compiler(GSO_SIZE_ABOVE_1400)
    kernel = machine("", where_c="skb_shinfo(skb)->gso_size > 1400")
    assert kernel.matches(**skb(1401))
    assert not kernel.matches(**skb(1401, head=0))
    assert not kernel.matches(skb=0)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ([(0x85, 0, 1, 0, -1), EXIT], "calls a function"),
        ([(0x62, 1, 0, 0, 3), EXIT], "write == and not ="),
        ([(0x18, 0, 0, 0, 0), (0, 0, 0, 0, 0), EXIT], "global variable"),
        ([(0x79, 1, 1, 0, 0), (0x55, 1, 0, -2, 0), EXIT], "loop"),
        ([(0x7B, 10, 1, -80, 0), EXIT], "too much stack"),
        ([], "undefined"),
    ],
)
def test_what_the_verifier_would_refuse_is_refused_in_words(compiler, code, reason):
    compiler(code)
    assert reason in refusal("", where_c="skb->len")


def test_a_compiler_error_points_into_the_users_text(compiler):
    compiler(errors="--where-c:1:6: error: no member named 'lenn'\n1 error generated.\nTraceback", status=1)
    assert refusal("", where_c="skb->lenn > 3") == (
        "bad --where-c: no member named 'lenn'.\n    skb->lenn > 3\n         ^"
    )


def test_only_an_expression_reaches_the_compiler(compiler):
    compiler(GSO_SIZE_ABOVE_1400)
    assert "one expression" in refusal("", where_c="1); } int other() { return (1")


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        ({"status": 3}, "apt install python3-bpfcc"),
        ({"status": 1, "errors": "include/linux/bpf.h:3:1: error: unknown type"}, "newer bcc"),
    ],
)
def test_a_missing_or_old_bcc_is_named(compiler, answer, advice):
    compiler(**answer)
    with pytest.raises(CannotTrace, match=advice):
        machine("", where_c="skb->len")


def test_missing_headers_are_named(compiler, tmp_path):
    compiler(GSO_SIZE_ABOVE_1400)
    (tmp_path / "include/linux/kconfig.h").unlink()
    with pytest.raises(CannotTrace, match="apt install linux-headers-"):
        machine("", where_c="skb->len")

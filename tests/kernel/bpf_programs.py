"""The smallest tc and XDP programs, loaded with the BTF that any compiled one has."""

import os
import struct
from array import array

from pktrace.kernel import bpf

XDP_DROP, XDP_PASS, XDP_TX = 1, 2, 3
TC_ACT_OK, TC_ACT_SHOT = 0, 2
_BTF_LOAD, _OBJ_PIN, _REDIRECT = 18, 6, 23
_TYPES = {"tc": bpf.PROG_SCHED_CLS, "xdp": bpf.PROG_XDP, "cgroup": 8}


def _btf(name, context):
    strings = f"\0int\0{context}\0ctx\0{name}\0".encode()
    at = {word: strings.index(f"\0{word}\0".encode()) + 1 for word in ("int", context, "ctx", name)}
    types = array("I", [at["int"], 1 << 24, 4, 1 << 24 | 32])
    types += array("I", [at[context], 4 << 24, 0, 0, 2 << 24, 2])
    types += array("I", [0, 13 << 24 | 1, 1, at["ctx"], 3, at[name], 12 << 24 | 1, 4])
    header = struct.pack("<HBBIIIII", 0xEB9F, 1, 0, 24, 0, 4 * len(types), 4 * len(types), len(strings))
    data = array("B", header + types.tobytes() + strings)
    return bpf._bpf(_BTF_LOAD, struct.pack("<QQIII4x", data.buffer_info()[0], 0, len(data), 0, 0))


def returning(result):
    return struct.pack("<QQ", result << 32 | 0xB7, 0x95)


def redirecting(ifindex):
    return struct.pack("<4Q", ifindex << 32 | 0x1B7, 0x2B7, _REDIRECT << 32 | 0x85, 0x95)


def pin(name, kind, code):
    """Returns its path, for tc and ip."""
    program_type, context = _TYPES[kind], "xdp_md" if kind == "xdp" else "__sk_buff"
    btf = _btf(name, context)
    program = bpf.load_program(name, bpf.Code(code, btf, ((0, 5),)), bpf.Target(program_type))
    path = array("B", f"/sys/fs/bpf/{name}\0".encode())
    bpf._bpf(_OBJ_PIN, struct.pack("<QII", path.buffer_info()[0], program, 0))
    os.close(program)
    os.close(btf)
    return f"/sys/fs/bpf/{name}"

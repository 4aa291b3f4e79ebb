"""Compile bpf/ into the objects that pktrace loads, and bring pktrace/abi.py up to date.

Usage: python scripts/build_bpf.py [FOLDER]
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = "bpf/pktrace.bpf.c"
FOLDER = ROOT / "pktrace/collect"
# Whether kernel memory is read by direct loads, which kernels before 6.2 do not allow.
OBJECTS = {"pktrace.bpf.o": True, "pktrace-probe-read.bpf.o": False}
WATCH_SOURCE = "bpf/watch.bpf.c"
WATCH_OBJECTS = {"watch.bpf.o": True, "watch-probe-read.bpf.o": False}
FLAGS = ["-target", "bpfel-freestanding", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-Werror"]


def compiler(direct_loads: bool) -> list[str]:
    zig = importlib.util.find_spec("ziglang")
    if zig is None or zig.origin is None:
        sys.exit("build_bpf: the compiler is missing. Install it with: pip install -e '.[dev]'")
    home = Path(zig.origin).resolve().parent
    includes = [f"-isystem{home}/lib/libc/include/{name}-linux-any" for name in ("x86", "any")]  # for uapi.h
    # The object names its sources, and must not name the machine that built it.
    anonymous = ["-fdebug-compilation-dir=.", f"-ffile-prefix-map={ROOT}=.", f"-ffile-prefix-map={home}=zig"]
    return [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        *FLAGS,
        *includes,
        *anonymous,
        f"-DDIRECT_LOADS={direct_loads:d}",
    ]


def build(output: Path, direct_loads: bool, source: str = SOURCE) -> int:
    output.parent.mkdir(parents=True, exist_ok=True)
    # zig's own cache is under HOME, which a package build may not write to.
    with tempfile.TemporaryDirectory() as cache:
        compiled = Path(cache, output.name)
        status = subprocess.call(
            [*compiler(direct_loads), "-c", source, "-o", str(compiled)],
            cwd=ROOT,
            env={**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
        )
        if status == 0:
            draft = output.with_suffix(f".{os.getpid()}.o")  # a running pktrace never reads half an object
            draft.write_bytes(compiled.read_bytes())
            draft.replace(output)
    return status


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else FOLDER
    if any(build(folder / name, direct_loads) for name, direct_loads in OBJECTS.items()):
        sys.exit(1)
    if any(
        build(folder.parent / "watch" / name, direct, WATCH_SOURCE) for name, direct in WATCH_OBJECTS.items()
    ):
        sys.exit(1)
    sys.path.insert(0, str(ROOT))
    from scripts.generate_abi import object_btf, source

    abi, text = folder.parent / "abi.py", source(object_btf(folder / "pktrace.bpf.o"))
    if not abi.exists() or abi.read_text() != text:
        abi.write_text(text)

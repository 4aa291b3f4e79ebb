"""Compile bpf/ into the object that pktrace loads: python scripts/build_bpf.py [OUTPUT]"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = "bpf/pktrace.bpf.c"
OBJECT = ROOT / "pktrace/collect/pktrace.bpf.o"
FLAGS = ["-target", "bpfel-freestanding", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-Werror"]


def build(output: Path) -> int:
    zig = importlib.util.find_spec("ziglang")
    if zig is None or zig.origin is None:
        sys.exit("build_bpf: the compiler is missing. Install it with: pip install -e '.[dev]'")
    # The object names its sources, and must not name the machine that built it.
    anonymous = [
        "-fdebug-compilation-dir=.",
        f"-ffile-prefix-map={ROOT}=.",
        f"-ffile-prefix-map={Path(zig.origin).resolve().parent}=zig",
    ]
    output.parent.mkdir(parents=True, exist_ok=True)
    # zig's own cache is under HOME, which a package build may not write to.
    with tempfile.TemporaryDirectory() as cache:
        compiled = Path(cache, output.name)
        status = subprocess.call(
            [sys.executable, "-m", "ziglang", "cc", *FLAGS, *anonymous, "-c", SOURCE, "-o", str(compiled)],
            cwd=ROOT,
            env={**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
        )
        if status == 0:
            draft = output.with_suffix(f".{os.getpid()}.o")  # a running pktrace never reads half an object
            draft.write_bytes(compiled.read_bytes())
            draft.replace(output)
    return status


if __name__ == "__main__":
    sys.exit(build(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else OBJECT))

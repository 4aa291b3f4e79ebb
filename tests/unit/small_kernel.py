"""C for the tests, through the compiler that builds bpf/."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.unit.test_filter_metadata import elf_section

SOURCE = Path(__file__).with_suffix(".c").read_text()


def compile_to_btf(source, *flags):
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-O2", "-g"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test.c").write_text(source + "\nint something_to_describe;\n")
        result = subprocess.run(
            [*compiler, *flags, "-c", "test.c", "-o", "test.o"],
            cwd=folder,
            env={"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return elf_section(Path(folder, "test.o"), b".BTF\0")


def compiler_confirms(source, claims, *flags):
    """Fails, in the compiler's words, unless each claim is a true constant expression."""
    return bool(
        compile_to_btf(source + "".join(f'\n_Static_assert({claim}, "");' for claim in claims), *flags)
    )


@cache
def small_kernel():
    return compile_to_btf(SOURCE)

"""--uprobe and `pktrace fault`, as far as they need no kernel."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from pktrace.cli.main import main
from pktrace.collect.load.uprobes import Uprobes
from pktrace.errors import UsageError
from pktrace.kernel.elf import read_elf
from pktrace.kernel.files import Root


def found(*wanted):
    with contextlib.ExitStack() as stack:
        return list(Uprobes(wanted, [], stack).functions.values())


def test_the_functions_and_their_offsets_are_those_that_objdump_gives():
    [function] = found("libc:getaddrinfo")
    with open(function.file, "rb") as file:
        elf = read_elf(file.fileno())
    listing = subprocess.run(
        ["objdump", "-T", function.file], capture_output=True, text=True, check=True
    ).stdout
    for name in ("getaddrinfo", "sendto", "connect"):
        start = int(re.search(rf"^(\w+) .* {name}$", listing, re.MULTILINE)[1], 16)
        command = ["objdump", "-dF", f"--start-address={start}", f"--stop-address={start + 1}", function.file]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert set(elf.functions[name]) == {int(re.search(r"File Offset: (\w+)", code)[1], 16)}


def test_a_function_with_several_names_is_probed_once_and_setjmp_without_its_return():
    assert [each.function for each in found("libc:*connect", "libc.so.6:connect")] == ["connect"]
    assert {each.returns for each in found("libc:*setjmp")} == {False}
    assert found("libc:getaddrinfo")[0].returns


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("libc:getadrinfo", "has no function getadrinfo. Did you mean getaddrinfo"),
        ("libc:memmove", "chosen when a program starts"),
        ("libc:memcpy", "chosen when a program starts"),  # it also has a version for old programs
        ("libcc:connect", "there is no file libcc on .* Did you mean .*libc"),
        ("/usr/bin/envv:main", "Did you mean /usr/bin/env"),
        (f"{sys.executable}:getaddrinfo", "as in libc:getaddrinfo"),
        (f"{__file__}:found", "no 64-bit program"),
        ("/dev/zero:main", "there is no file"),
        ("libc:*", "2,000 at most"),
    ],
)
def test_what_is_not_there_is_refused_with_advice(wanted, said):
    with pytest.raises(UsageError, match=said):
        found(wanted)


def test_the_cold_part_of_a_function_is_not_probed(tmp_path):
    source = "int work(int n) { if (n > 5) __builtin_abort(); return n; } int main(int n) { return work(n); }"
    program = tmp_path / "app"
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", program], input=source, text=True, check=True)
    assert b"work.cold" in program.read_bytes()
    assert [each.function for each in found(f"{program}:work*")] == ["work"]


def test_a_damaged_program_is_refused(tmp_path):
    with open("/usr/bin/env", "rb") as file:
        whole = file.read()
    for size in (0, 10, 64, 500, len(whole) - 100):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(UsageError, match="no 64-bit program"):
            found(f"{tmp_path}/cut:main")


def test_a_file_that_cannot_be_mapped_is_no_program(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100))
    with open(tmp_path / "file", "ab") as file, pytest.raises(ValueError, match="denied"):
        read_elf(file.fileno())


def test_a_link_does_not_lead_out_of_a_container(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("inside")
    for name, target in (("absolute", "/etc/passwd"), ("relative", "../" * 20 + "etc/passwd")):
        (tmp_path / name).symlink_to(target)
        with os.fdopen(Root(str(tmp_path)).open(f"/{name}")) as file:
            assert file.read() == "inside"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("udp --uprobe getaddrinfo", "FILE:FUNCTION"),
        ("fault udp --duration 1", "needs --drop"),
        ("fault udp --drop 1", "must not be left on"),
        ("fault --drop 1 --duration 1", "needs a filter"),
        ("fault udp --drop 0 --duration 1", "such as 20%"),
        ("fault udp --drop 0.2 --duration 1", "such as 20%"),
        ("fault udp --drop 101% --duration 1", "up to 100%"),
        ("fault udp --drop 1 --seed 1 --duration 1", "--seed picks a share"),
        ("fault udp --drop 1 --keep-ssh --duration 1", "logged in over"),
        ("fault udp --drop 1 --best-effort -- true", "could pass"),
        ("udp --drop 1", "--drops"),
        ("fault udp --drop 5% --sed 1 --duration 1", "Did you mean --seed?"),
        ("fault udp --wrong", "See pktrace fault --help"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_attached(arguments, said, capfd):
    assert main(arguments.split()) == 2
    assert said in capfd.readouterr().err

"""What the one file does without a kernel: its cache, and the commands that do not trace."""

import os
import signal
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from pktrace.version import VERSION

FILE = Path(os.environ["PKTRACE_FILE"])
SAMPLES = Path(__file__).resolve().parents[1] / "unit/samples"
TRAILER = 40


@pytest.fixture
def cache(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("PKTRACE_CACHE", f"{folder}/new/cache")
        yield Path(folder, "new/cache")


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=300, **options)


def runtimes(cache):
    return sorted(path.name for path in cache.glob("runtime-*"))


def executable(path, content):
    path.write_bytes(content)
    path.chmod(0o755)
    return path


def other_version(folder, digit):
    content = FILE.read_bytes()
    return executable(folder / digit, content[:-TRAILER] + digit.encode() * 16 + content[16 - TRAILER :])


def test_many_first_starts_at_once_unpack_one_runtime_that_only_its_owner_can_write(cache):
    starts = [subprocess.Popen([FILE, "--version"], stdout=subprocess.PIPE, umask=0) for _ in range(6)]
    assert all(VERSION.encode() in start.communicate()[0] for start in starts)
    assert len(runtimes(cache)) == 1
    assert not [
        path for path in [cache, *cache.rglob("*")] if path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ]


def test_the_next_start_clears_up_after_sigkill(cache):
    with subprocess.Popen([FILE, "--version"]) as first:
        while not list(cache.glob("*.part/bin")):
            assert first.poll() is None
            time.sleep(0.001)
        first.send_signal(signal.SIGKILL)
    [unfinished] = runtimes(cache)
    assert run(FILE, "--version").returncode == 0
    assert [f"{name}.part" for name in runtimes(cache)] == [unfinished]


def test_another_version_is_removed_unless_it_runs_and_nothing_else_is(cache, tmp_path):
    with subprocess.Popen([other_version(tmp_path, "a"), "report", "-"], stdin=subprocess.PIPE) as running:
        while not Path(f"/proc/{running.pid}/exe").readlink().is_relative_to(cache):
            time.sleep(0.01)
        (cache / "runtime-notes").mkdir()
        run(other_version(tmp_path, "b"), "--version", check=True)
        run(other_version(tmp_path, "c"), "--version", check=True)
        assert runtimes(cache) == [f"runtime-{end}" for end in ("a" * 16, "c" * 16, "notes")]
    run(tmp_path / "b", "--version", check=True)
    assert runtimes(cache) == [f"runtime-{end}" for end in ("b" * 16, "notes")]


@pytest.mark.parametrize("place", [None, 1_000_000, 15_000_000, -TRAILER - 6])
def test_a_damaged_file_says_so_and_leaves_no_runtime(cache, tmp_path, place):
    content = bytearray(FILE.read_bytes())
    if place is None:
        del content[len(content) // 2 :]
    else:
        content[place] ^= 0x10
    result = run(executable(tmp_path / "pktrace", content), "--version")
    assert result.returncode == 3 and "is damaged or cut short" in result.stderr and not runtimes(cache)


def test_it_reports_as_an_installed_pktrace_does_and_writes_only_its_cache(cache, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    environment = {**os.environ, "HOME": str(home), "SHELL": "/bin/bash", "PYTHONHOME": "/none"}
    run(FILE, "--version", check=True)
    unpacked = sorted(cache.rglob("*"))
    capture = min((SAMPLES / "captures").iterdir())
    for arguments in (
        [SAMPLES / "shop.pktrace", "TCP(flags='S')"],
        [SAMPLES / "udp.pktrace", "udp"],
        [capture],
    ):
        ours, theirs = run(FILE, "report", *arguments, env=environment), run("pktrace", "report", *arguments)
        assert ours.stdout and (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout), (
            ours.stderr
        )
    for program, name in ((FILE, "ours"), ("pktrace", "theirs")):
        run(program, "report", SAMPLES / "shop.pktrace", "--html", tmp_path / name, check=True)
    assert (tmp_path / "ours").read_text() == (tmp_path / "theirs").read_text()
    assert not list(home.iterdir()) and sorted(cache.rglob("*")) == unpacked


def test_every_module_finds_what_it_imports_and_every_part_has_its_licence(cache):
    run(FILE, "--version", check=True)
    [runtime] = cache.glob("runtime-*")
    code = f"""
import importlib, pathlib, sys
sys.path.append(packages := "{runtime}/packages")
for path in pathlib.Path(packages).glob("pktrace/**/*.py"):
    if "pytest_plugin" not in path.parts and path.stem != "__main__":
        importlib.import_module(".".join(path.relative_to(packages).with_suffix("").parts).removesuffix(".__init__"))
for path in pathlib.Path(sys.prefix).glob("lib/*/lib-dynload/*.so"):
    importlib.import_module(path.name.partition(".")[0])
import prometheus_client, scapy.contrib.geneve, tabulate
"""
    result = run(runtime / "bin/pktrace", "-ISBc", code)
    assert result.returncode == 0, result.stderr
    parts = {line.split()[0] for line in (runtime / "licenses/versions").read_text().splitlines()}
    assert parts >= {"pktrace", "python", "openssl", "libbpf", "libelf", "libpcap", "scapy", "tabulate"}
    assert all(list((runtime / "licenses" / part).iterdir()) for part in parts)


def test_by_the_name_of_the_plugin_it_is_the_plugin(cache, tmp_path):
    (tmp_path / "kubectl-pktrace").symlink_to(FILE)
    assert (
        run(tmp_path / "kubectl-pktrace").stdout
        == run(FILE, "--kube", "--help").stdout
        != run(FILE, "-h").stdout
    )


def test_it_builds_the_module(cache, tmp_path):
    headers = Path(os.environ["PKTRACE_LAB"], "6.12/build")
    result = run(FILE, "kmod", "build", "--headers", headers, "--output", tmp_path)
    assert result.returncode == 0 and list(tmp_path.rglob("*.ko")), result.stderr

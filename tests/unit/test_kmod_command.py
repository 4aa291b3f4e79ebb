"""`pktrace kmod` on a pretended host: no system call that loads or unloads is ever made."""

from __future__ import annotations

import errno
import os
from types import SimpleNamespace

import pytest

from pktrace.cli import kmod
from pktrace.cli.parser import parse
from pktrace.errors import CannotTrace, UsageError

RELEASE = "6.1.0-0-pretended"


def run(argv):
    return kmod.main(parse(argv, "kmod"))


class Host:
    def __init__(self, folder):
        self.folder, self.release, self.failure, self.system_calls = folder, RELEASE, 0, []

    def system_call(self, number, *_):
        self.system_calls.append(number)
        return self.failure

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def tool(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def headers(self, release=RELEASE):
        self.write("headers/include/generated/utsrelease.h", f'#define UTS_RELEASE "{release}"\n')
        return str(self.folder / "headers")

    def module(self, name="pktrace", version=1, release=RELEASE):
        fields = f"\0srcversion=9\0version={version}\0name={name}\0vermagic={release} SMP \0"
        return str(self.write(f"builds/{RELEASE}/pktrace.ko", f"\x7fELF{fields}"))


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    host = Host(tmp_path)
    host.tool("modprobe", "exit 1")
    monkeypatch.setattr(kmod.host, "_SYSTEM_PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=host.release, machine="x86_64"))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(kmod, "_system_call", host.system_call)
    monkeypatch.setattr(kmod, "SYSFS", tmp_path / "sysfs")
    monkeypatch.setattr(kmod.host, "LOCKDOWN", tmp_path / "lockdown")
    monkeypatch.setattr(kmod, "SYSTEM_BUILDS", tmp_path / "builds")
    monkeypatch.setattr(kmod.trampoline, "DEVICE", str(tmp_path / "device"))
    return host


LISTING_MAKE = 'for word; do case $word in M=*) cd "${word#M=}";; esac; done; ls > pktrace.ko; echo a warning'


def test_build_compiles_a_copy_of_the_source_and_shows_the_compilers_words(host, capsys):
    host.tool("make", LISTING_MAKE)
    output = host.folder / "with space"
    assert run(["build", "--headers", host.headers(), "--output", str(output)]) == 0
    assert {"Kbuild", "stub.S", "dispatch.c", "uapi.h"} <= set((output / "pktrace.ko").read_text().split())
    assert os.listdir(output) == ["pktrace.ko"]
    printed = capsys.readouterr()
    assert printed.out == f"{output}/pktrace.ko\n"
    assert "a warning" in printed.err
    assert f"kmod load '{output}/pktrace.ko'" in printed.err


def test_root_builds_where_load_looks_and_a_user_elsewhere(host, monkeypatch, capsys):
    host.tool("make", LISTING_MAKE)
    run(["build", "--headers", host.headers()])
    assert capsys.readouterr().out == f"{host.folder}/builds/{RELEASE}/pktrace.ko\n"
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(host.folder / "cache"))
    run(["build", "--headers", host.headers()])
    assert capsys.readouterr().out == f"{host.folder}/cache/pktrace/kmod/{RELEASE}/pktrace.ko\n"


def test_a_failed_build_keeps_the_last_module(host):
    host.tool("make", "exit 2")
    module = host.module()
    with pytest.raises(CannotTrace, match="did not compile"):
        run(["build", "--headers", host.headers()])
    assert os.path.getsize(module) > 0


def test_missing_headers_name_their_package(host):
    with pytest.raises(CannotTrace, match=f"apt install linux-headers-{RELEASE}"):
        run(["build"])
    with pytest.raises(UsageError, match="has no kernel headers"):
        run(["build", "--headers", str(host.folder)])


def test_an_output_that_cannot_be_written_is_a_usage_error(host):
    host.tool("make", LISTING_MAKE)
    with pytest.raises(UsageError, match="--output"):
        run(["build", "--headers", host.headers(), "--output", str(host.write("a file", ""))])


@pytest.mark.parametrize("release", ["5.15.0-1", "6.0.19", "6.13.2", "7.3.8+deb13-amd64"])
@pytest.mark.parametrize("action", ["build", "load"])
def test_other_kernels_are_refused_at_once(host, release, action):
    host.release = release
    with pytest.raises(CannotTrace, match=r"6\.1 to 6\.12.*works without it"):
        run([action])


def test_load_takes_what_root_built(host):
    host.module()
    assert run(["load"]) == 0
    assert host.system_calls == [313]


def test_load_without_a_build_says_to_build():
    with pytest.raises(CannotTrace, match="kmod build"):
        run(["load"])


def test_load_falls_back_on_what_dkms_installed(host):
    version = host.folder / "sysfs/version"
    host.tool("modprobe", f'[ "$1" = --dry-run ] || {{ /bin/mkdir {version.parent}; echo 1 > {version}; }}')
    assert run(["load"]) == 0
    assert version.exists()


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"name": "dummy"}, "not pktrace's"),
        ({"version": 7}, "version 7"),
        ({"release": "6.1.9"}, "Linux 6.1.9"),
    ],
)
def test_the_wrong_file_never_reaches_the_kernel(host, difference, message):
    with pytest.raises((CannotTrace, UsageError), match=f"{message}.*kmod build"):
        run(["load", host.module(**difference)])
    assert host.system_calls == []


@pytest.mark.parametrize(
    ("failure", "lockdown", "message"),
    [
        (errno.EKEYREJECTED, "", "Secure Boot.*mokutil.*MOK.der.*by itself"),
        (errno.EPERM, "none [integrity] confidentiality", "Secure Boot.*mokutil"),
        (errno.EPERM, "[none] integrity confidentiality", "sudo"),
        (errno.ENOEXEC, "", "dmesg"),
    ],
)
def test_the_kernels_refusal_is_explained(host, failure, lockdown, message):
    host.failure = failure
    host.write("lockdown", lockdown)
    with pytest.raises(CannotTrace, match=message):
        run(["load", host.module()])


def test_modprobes_refusal_is_explained_too(host):
    host.tool("modprobe", '[ "$1" = --dry-run ] || { echo "Key was rejected by service" >&2; exit 1; }')
    with pytest.raises(CannotTrace, match="Secure Boot"):
        run(["load"])


@pytest.mark.parametrize("action", ["load", "status"])
def test_a_loaded_module_of_another_version_is_named(host, action):
    host.write("sysfs/version", "7\n")
    with pytest.raises(CannotTrace, match=r"version 7.*kmod unload"):
        run([action])


def test_load_and_unload_can_be_repeated(host):
    assert run(["unload"]) == 0
    host.write("sysfs/version", "1\n")
    assert run(["load"]) == 0
    assert host.system_calls == []


def test_unloading_a_module_in_use_says_how_to_find_its_user(host):
    host.write("sysfs/version", "1\n")
    host.failure = errno.EWOULDBLOCK
    with pytest.raises(CannotTrace, match=r"in use.*fuser"):
        run(["unload"])


def test_status_needs_no_root_and_answers_by_its_exit_code(host, capsys):
    assert run(["status"]) == 3
    host.write("sysfs/version", "1\n")
    assert run(["status"]) == 0
    assert capsys.readouterr().out == "not loaded\nloaded, version 1\n"


def test_root_takes_neither_make_nor_what_make_runs_from_the_callers_path(host, monkeypatch):
    host.tool("make", LISTING_MAKE)
    for name in ("make", "ls"):
        host.write(f"callers/{name}", f"#!/bin/sh\n: > {host.folder}/ran\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{host.folder}/callers")
    assert run(["build", "--headers", host.headers()]) == 0
    assert not (host.folder / "ran").exists()

"""Runs the real command line where there is no kernel to trace, from a copy of the package."""

import compileall
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pktrace

HERE = Path(__file__).parent
SAMPLE = HERE.parent / "samples/udp.pktrace"
TIMEOUT = 60
# $UID_SEEN decides whether sudo is wanted, whoever runs the tests.
MAIN = """
import os, sys
os.geteuid = lambda: int(os.environ["UID_SEEN"])
from pktrace.cli.main import main
sys.exit(main())
"""
SUDO = """
echo "$@" > "$ATTACHED.sudo"
if [ "$SUDO" = password ]; then
    [ "$1" = -n ] && { echo "sudo: a password is required" >&2; exit 1; }
    until printf %s "$3" >&2; read -r typed || exit 1; [ "$typed" = sesame ]; do :; done
fi
while [ "$1" != -- ]; do shift; done
shift
exec "$@"
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Cli:
    def __init__(self, package, folder):
        self.folder = folder
        self.attached = folder / "attached"
        self.argv = [sys.executable, "-c", MAIN]
        (folder / "bin").mkdir()
        self.program("sudo", SUDO)
        self.program("id", 'echo "$UID_SEEN"')
        self.program("python3", f'exec {sys.executable} "$@"')
        self.env = {
            "PATH": f"{folder}/bin:/usr/bin:/bin",
            "PYTHONPATH": str(package),
            "PYTHONUTF8": "1",
            "ATTACHED": str(self.attached),
            "SAMPLE": str(SAMPLE),
            "UID_SEEN": "0",
        }

    def program(self, name, script):
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    @contextlib.contextmanager
    def started(self, *arguments, plan="", **options):
        """In a session of its own, so that it has no terminal."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        argv = [*options.pop("argv", self.argv), *map(str, arguments)]
        env = {**self.env, "PLAN": plan}
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a shell's background job
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen(argv, cwd=self.folder, env=env, start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def tracing(self, *arguments, **options):
        with self.started("--ready-file", "ready", *arguments, **options) as process:
            wait_until(lambda: (self.folder / "ready").exists() or process.poll() is not None)
            yield process

    def run(self, *arguments, **options):
        with self.started(*arguments, **options) as process:
            return ended(process)

    def collector_facts(self):
        """What the stand-in collector noted about itself when it ended."""
        return json.loads(self.attached.with_suffix(".json").read_text())

    def collector_is_gone(self):
        try:
            return Path(f"/proc/{self.attached.read_text()}/stat").read_text().rsplit(") ")[-1][0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True


def ended(process):
    stdout, stderr = process.communicate(timeout=TIMEOUT)
    assert "Traceback" not in (stderr or "")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    shutil.copytree(os.path.dirname(pktrace.__file__), root / "pktrace")
    shutil.copy(HERE / "collector.py", root / "pktrace/collect")
    (root / "pktrace/collect/stand-in.o").write_bytes(bytes(range(256)))
    compileall.compile_dir(root, quiet=2)
    return root


@pytest.fixture
def cli(package, tmp_path):
    return Cli(package, tmp_path)

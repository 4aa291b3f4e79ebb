"""How a collector is started in another process, and what is sent to a remote host."""

from __future__ import annotations

import marshal
import os
import shlex
import sys
import zlib
from functools import lru_cache
from typing import NamedTuple

from pktrace.collect.request import Request
from pktrace.session.source import Host

OLDEST_PYTHON = (3, 9)
# Tells the lines of our own scripts from whatever a login script prints.
HANDSHAKE_PREFIX = "@pktrace."

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SHIPPED = (
    "__init__.py",
    "errors.py",
    "model.py",
    "typed.py",
    "abi.py",
    "forms.py",
    "wire.py",
    "words.py",
    "subsystems",
    "packets",
    "version.py",
    "collect",
    "config",
    "filter",
    "kernel",
    "stream",
)
# Isolated from the user's environment, without site-packages, and writing no bytecode.
_PYTHON_FLAGS = ("-I", "-S", "-B")

_OWN = "import sys; sys.path.append(sys.argv[1])\n{}from {} import main\nmain()"
_HELLO = f"{HANDSHAKE_PREFIX} hello linux {sys.version_info.major} {sys.version_info.minor}\n".encode()

# One compound command, so that the shell has read all of it before Python takes over stdin. Without sudo the
# collector reports what it lacks.
_REMOTE = f"""\
{{
PATH=$PATH:/usr/local/bin:/usr/sbin:/sbin
for name in python3 python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 python3; do
    python=$(command -v $name) || continue
    "$python" -ISc 'import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})' && break
done </dev/null
[ -n "$python" ] || {{ echo {HANDSHAKE_PREFIX} no-python; exit 1; }}
set -- "$python" {" ".join(_PYTHON_FLAGS)} -c %s
if [ "$(id -u)" != 0 ] && command -v sudo >/dev/null; then
    exec sudo -S -p '{HANDSHAKE_PREFIX} password
' -- "$@"
fi
exec "$@"
}}
"""


class Launch(NamedTuple):
    label: str  # for messages
    argv: tuple[str, ...]
    script: bytes = b""  # for the shell at the remote end; empty for this machine
    request: Request | None = None  # if it is not that of the whole trace
    advice: str | None = None  # for when the transport fails, if the user cannot try it by hand

    @property
    def remote(self) -> bool:
        return bool(self.script)


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def own_python(module: str, first: str = "") -> tuple[str, ...]:
    """The command that runs the `main` of one of pktrace's modules, after the code in `first`."""
    return sys.executable, *_PYTHON_FLAGS, "-c", _OWN.format(first, module), os.path.dirname(_PACKAGE)


def one_file() -> str | None:
    """The path of the one file, if pktrace was started from it."""
    return str(sys._xoptions["file"]) if "file" in sys._xoptions else None


def be_collector() -> None:
    """What the one file does for `--collector`."""
    os.write(1, _HELLO)
    from pktrace.collect.serve import main

    main()


def local_launch(sudo: bool) -> Launch:
    argv = own_python("pktrace.collect.serve", f"import os; os.write(1, {_HELLO!r})\n")
    if not sudo:
        return Launch("the collector", argv)
    if file := one_file():
        argv = (file, "--collector")  # this Python lies in the user's cache, and root has its own
    prompt = ("-p", "pktrace needs root for its collector. Password for %p: ") if has_terminal() else ("-n",)
    return Launch("sudo", ("sudo", *prompt, "--", *argv))


def remote_launch(host: Host) -> Launch:
    """Only the word `sh` is appended: ssh hands its words to a shell and kubectl does not, so anything that
    needs quoting would suit just one of them."""
    bootstrap = _read("session/bootstrap.py").decode() + f"run({HANDSHAKE_PREFIX!r})\n"
    return Launch(host.label, (*host.transport, "sh"), (_REMOTE % shlex.quote(bootstrap)).encode())


@lru_cache(maxsize=1)
def bundle() -> bytes:
    """The collector's files, as bootstrap.py reads them."""
    paths = [name for name in _SHIPPED if name.endswith(".py")]
    for folder in (name for name in _SHIPPED if name not in paths):
        for place, _, names in os.walk(os.path.join(_PACKAGE, folder)):
            found = (os.path.join(place, name) for name in names if name.endswith((".py", ".o")))
            paths += (os.path.relpath(path, _PACKAGE) for path in found)
    # Version 2 of marshal's format is the same in every Python 3.
    packed = zlib.compress(marshal.dumps({f"/<shipped>/pktrace/{path}": _read(path) for path in paths}, 2), 3)
    return b"%012d" % len(packed) + packed


def _read(path: str) -> bytes:
    with open(os.path.join(_PACKAGE, path), "rb") as file:
        return file.read()

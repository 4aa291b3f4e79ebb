"""Pastes a verdict's `check` into bash, in the host's namespace, as a user would."""

import re
import subprocess
from typing import NamedTuple

from pktrace.findings.detectors import WITHOUT_A_DROP
from pktrace.subsystems.framework.declarations import CAUSES

# Names each command that fails, after what that command has said.
_PRELUDE = """set -o pipefail; trap 'printf "\\0%s\\0" "$BASH_COMMAND" >&2' ERR\n"""
# Where the route is what is wrong, the kernel answers the question with the error that the packet met.
_ASKS_FOR_A_ROUTE = re.compile(r" route get ")
_ROUTE_ERROR = re.compile(
    "RTNETLINK answers: (Network is unreachable|No route to host|Permission denied|Invalid argument"
    "|Invalid cross-device link)"
)
_pasted = set()


class Failure(NamedTuple):
    command: str
    said: str


def paste(check):
    """What it printed, and the commands that failed."""
    result = subprocess.run(
        ["bash", "-c", _PRELUDE + check],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=120,
    )
    pieces = result.stderr.split("\0")
    failed = [Failure(command, said.strip()) for said, command in zip(pieces[::2], pieces[1::2])]
    if result.returncode and not failed:  # bash could not parse it
        return result.stdout, [Failure(check, result.stderr)]
    return result.stdout, [
        failure
        for failure in failed
        if not (_ASKS_FOR_A_ROUTE.search(failure.command) and _ROUTE_ERROR.fullmatch(failure.said))
    ]


def _belongs_in_the_packets_namespace(verdict):
    if verdict["cause"] in WITHOUT_A_DROP:
        return verdict["check"]
    [template] = {
        cause.check
        for cause in CAUSES
        if (cause.name, cause.subcause) == (verdict["cause"], verdict["subcause"])
    }
    return template and not all(re.match(r"(host|in \w+): ", command) for command in template.split("; "))


def pasted_check(verdict):
    """What it prints, while the namespaces still exist. Each of its commands must succeed."""
    check = verdict["check"] or ""
    if verdict["netns"] in ("client", "router", "server") and _belongs_in_the_packets_namespace(verdict):
        named = {verdict["netns"], *re.findall(r"\w+", verdict["explanation"])}  # it may blame another
        assert named & set(re.findall(r"ip netns exec (\w+) ", check)), verdict
    printed, failures = paste(check)
    assert not failures, (check, failures)
    return printed


def assert_check_works(verdict):
    """Programs start slowly here, so each form of check is tried once."""
    form = re.sub(r"\b(\d+|client|router|server|left|right|eth0)\b", "", verdict["check"] or "")
    if form not in _pasted:
        pasted_check(verdict)
        _pasted.add(form)

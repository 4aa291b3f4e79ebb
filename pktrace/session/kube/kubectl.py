"""Runs the user's kubectl, and turns its failures into messages with a remedy."""

from __future__ import annotations

import json
import re
import subprocess
from typing import Any, NamedTuple

from pktrace.errors import CannotTrace, PktraceError, UsageError

ANSWER_SECONDS = 90.0
ANOTHER_NAMESPACE = "Or start pktrace's pod in another namespace: --namespace NAME, with --pod NAMESPACE/POD."

_ASIDE = re.compile(r"Warning:|[IWE]\d{4} \d\d:")  # the latter is its log, which repeats the error
_RBAC = re.compile(
    r'User "(?P<user>[^"]*)" cannot (?P<verb>\w+) resource "(?P<resource>[^"]+)" in API group "[^"]*" '
    r'(?:in the namespace "(?P<namespace>[^"]+)"|at the cluster scope)'
)


class Forbidden(CannotTrace):
    """RBAC does not let the user do that."""


class NotFound(UsageError):
    """The cluster has no such object."""


class Kubectl(NamedTuple):
    """What is not given is left to kubectl's own settings."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None

    def argv(self, *words: str) -> tuple[str, ...]:
        return ("kubectl", *(f"--{name}={value}" for name, value in self._asdict().items() if value), *words)

    def attempt(self, *words: str, given: object = None, seconds: float = ANSWER_SECONDS) -> tuple[str, str]:
        """Its output and, if it failed, its complaint. `given` goes to its stdin as JSON."""
        try:
            result = subprocess.run(
                self.argv(*words),
                input="" if given is None else json.dumps(given),
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds,
            )
        except OSError as error:
            raise CannotTrace(
                f"--kube works through kubectl, which cannot be run: {error.strerror}. "
                "Install it, or put it on the PATH."
            ) from None
        except subprocess.TimeoutExpired:
            return "", f"there was no answer in {seconds:.0f} seconds"
        if result.returncode == 0:
            return result.stdout, ""
        lines = [line for line in result.stderr.splitlines() if line and not _ASIDE.match(line)]
        return result.stdout, "\n".join(lines[-4:])[-2000:] or f"it exited with code {result.returncode}"

    def run(self, *words: str, given: object = None) -> str:
        output, complaint = self.attempt(*words, given=given)
        if complaint:
            raise failure(words[0], complaint)
        return output

    def objects(self, *words: str, given: object = None) -> list[Any]:
        """The objects that the command prints, alone, in a list or one after another."""
        rest, found = self.run(*words, "--output=json", given=given).strip(), []
        try:
            while rest:
                content, end = json.JSONDecoder().raw_decode(rest)
                found += content.get("items", [content])
                rest = rest[end:].lstrip()
        except (ValueError, AttributeError, TypeError):
            raise failure(words[0], "its output is not the JSON that was asked for") from None
        return found


def refusal_by_rbac(complaint: str) -> Forbidden | None:
    if not (denied := _RBAC.search(complaint)):
        return None
    where = f"in the namespace {denied['namespace']}" if denied["namespace"] else "in the whole cluster"
    return Forbidden(
        f"RBAC does not let the user {denied['user']} {denied['verb']} {denied['resource']} {where}. "
        "Where its pod runs, pktrace needs get, create, patch and delete on jobs, get and list on pods, and "
        "create on pods/exec; for --pod also get on that pod. Ask the cluster's administrator for such a "
        f"Role, or use another --context. {ANOTHER_NAMESPACE}"
    )


def failure(verb: str, complaint: str) -> PktraceError:
    if refusal := refusal_by_rbac(complaint):
        return refusal
    if missing := re.search(r'namespaces "([^"]*)" not found', complaint):
        return UsageError(
            f"There is no namespace {missing[1]!r}. `kubectl get namespaces` lists them. "
            "With --kube, the word after -n is a namespace, as for kubectl."
        )
    if "(NotFound)" in complaint:
        return NotFound(complaint)
    quoted = "".join(f"\n  {line}" for line in complaint.splitlines())
    if re.search(r"\((Forbidden|Invalid)\)|admission webhook|denied request", complaint):
        return CannotTrace(
            f"The cluster refused `kubectl {verb}`:{quoted}\n"
            f"Ask its administrator for an exception. {ANOTHER_NAMESPACE}"
        )
    return CannotTrace(
        f"`kubectl {verb}` failed:{quoted}\n"
        "Check that `kubectl get pods` works, with the same --context and --kubeconfig."
    )

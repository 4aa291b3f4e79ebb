"""The NAME of `--expect dropped:NAME`: a kernel reason, a cause or CAUSE/SUBCAUSE, with `*` and `?`."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from pktrace.model import Verdict
from pktrace.subsystems.core.reasons import SENTENCES
from pktrace.subsystems.framework.declarations import CAUSES, NO_REASON

# These come with their modules, which may be loaded during the trace.
_OF_MODULES = ("OVS_DROP_", "RX_DROP_", "QDISC_DROP_")
_CAUSES = frozenset(cause.name for cause in CAUSES)
_SUBCAUSES = frozenset(f"{cause.name}/{cause.subcause}" for cause in CAUSES if cause.subcause)
_VAGUE = frozenset(cause.name for cause in CAUSES if cause.vague)
_REASONS = frozenset({NO_REASON, *SENTENCES, *(name for cause in CAUSES for name in cause.reasons.exact)})


def _kinds_of(cause: str) -> list[str]:
    """`firewall-rule` is a kind of `firewall`."""
    return [cause, *(wider for wider in _CAUSES if cause.startswith(f"{wider}-"))]


class DropName:
    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = text.upper().removeprefix("SKB_DROP_REASON_")
        self._causes = {cause for cause in _CAUSES if self._fits_any(_kinds_of(cause))}
        if "/" in text:
            self._causes = {name.partition("/")[0] for name in _SUBCAUSES if self._fits_any([name])}

    def _fits_any(self, names: Iterable[str | None]) -> bool:
        return any(fnmatchcase(name.upper(), self._pattern) for name in names if name)

    def names(self, verdict: Verdict) -> bool:
        if verdict.kind != "dropped":
            return False
        if "/" in self._text:
            return bool(verdict.subcause) and self._fits_any([f"{verdict.cause}/{verdict.subcause}"])
        return self._fits_any([verdict.reason, *_kinds_of(verdict.cause or "")])

    def may_name(self, verdict: Verdict, *, lacks_hops: bool) -> bool:
        """Whether it is a drop whose cause pktrace could not tell, and that may be this one."""
        if verdict.kind != "dropped" or verdict.cause not in _VAGUE or verdict.subcause or verdict.routine:
            return False
        return any(lacks_hops or verdict.cause in _kinds_of(cause)[1:] for cause in self._causes)

    def is_possible(self, reasons: Iterable[str]) -> bool:
        """On a kernel that has these reasons."""
        return bool(self._causes) or self._fits_any(reasons)

    def is_unknown(self, reasons: Iterable[str] | None) -> bool:
        """`reasons` are those of the traced kernels, or None until they are known."""
        if self.is_possible(_REASONS):
            return False
        if "-" in self._text or "/" in self._text:  # no reason has these
            return True
        if reasons is None:
            return False
        reasons = list(reasons)
        to_come = tuple(start for start in _OF_MODULES if not any(name.startswith(start) for name in reasons))
        return not (self._fits_any(reasons) or self._pattern.startswith(to_come))

    def suggestions(self, reasons: Iterable[str] = ()) -> list[str]:
        def plain(name: str) -> str:
            return name.upper().replace("-", "_")

        wanted = plain(self._pattern)[:100]
        exact = sorted(name for name in _SUBCAUSES if plain(name.partition("/")[2]) == wanted)
        known = {plain(name): name for name in (*reasons, *_REASONS, *_SUBCAUSES, *_CAUSES)}
        return (exact or [known[name] for name in get_close_matches(wanted, sorted(known))])[:3]

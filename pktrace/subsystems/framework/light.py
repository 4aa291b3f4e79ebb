"""Which functions a trace can do without. It follows from what the subsystems declare."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from itertools import chain

from pktrace.subsystems.framework.declarations import (
    CONDITIONAL,
    CONSULTED,
    IMPLIED,
    PER_RULE,
    ROLES,
    STAGES,
    NameSet,
)
from pktrace.subsystems.link.device import TRACEPOINT_GATES
from pktrace.subsystems.netfilter.nftables import EXPRESSIONS


@cache
def _wanted() -> NameSet:
    with_a_role = (name for name, role in ROLES.items() if role.name != "PASSIVE")
    return NameSet(" ".join(chain(with_a_role, STAGES, *CONSULTED)))


def only_tests_rules(name: str) -> bool:
    """Whether it runs for each firewall rule, and no verdict needs it."""
    return name in PER_RULE and (name in PER_RULE.exact or name not in _wanted().exact)


def runs_for_each_rule(name: str) -> bool:
    """Whether the kernel leaves its hops out of a long path. An expression does its work without them."""
    return name in EXPRESSIONS.exact or only_tests_rules(name)


class LightSet:
    """For a kernel on which the functions `available` can be attached."""

    def __init__(self, available: Collection[str]) -> None:
        def has(functions: NameSet) -> bool:
            return any(name in available or name in TRACEPOINT_GATES for name in functions)

        self._wanted = _wanted()
        spared = [functions for functions, by in IMPLIED if has(by)]
        spared += [functions for functions, loaded in CONDITIONAL if not has(loaded)]
        self._spared = NameSet(" ".join(chain(PER_RULE.exact, *spared)))

    def __contains__(self, name: str) -> bool:
        return name in self._wanted and name not in self._spared

    def takes(self, name: str, *, may_be_hook: bool) -> bool:
        """A drop in netfilter is blamed on what ran last, so no hook may go unseen, whoever's it is."""
        return name in self or (may_be_hook and name not in self._spared)

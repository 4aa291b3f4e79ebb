"""Chooses the functions to attach: all, those of a light trace, or all but the tests of many rules."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Callable

from pktrace.collect.discover.discovery import Function
from pktrace.collect.request import Request
from pktrace.kernel import namespaces, nftables
from pktrace.subsystems.framework.light import LightSet, only_tests_rules
from pktrace.subsystems.netfilter.netfilter import HOOK_SIGNATURE
from pktrace.subsystems.netfilter.nftables import CHAIN

MANY_RULES = 500  # in one namespace


class Depth:
    def __init__(self, request: Request, notify: Callable[[str], None]) -> None:
        self._request, self._notify = request, notify
        self._available: set[str] = set()
        self._has_many_rules: bool | None = None
        self.left_out: list[Function] = []

    def choose(self, modules: Collection[str], found: Sequence[Function]) -> list[Function]:
        """Of these modules' functions, and of earlier ones that those make necessary."""
        if self._has_many_rules is None:
            self._has_many_rules = self._finds_many_rules(found)
        if not self._request.light and not self._has_many_rules:
            return list(found)
        self._available.update(function.name for function in found if function.symbols)
        light = LightSet(self._available) if self._request.light else None
        earlier, self.left_out = [f for f in self.left_out if f.module not in modules], []
        chosen: list[Function] = []
        for function in (*earlier, *found):
            name = function.name
            may_be_hook = (function.slots, function.position, function.returns) == HOOK_SIGNATURE
            is_wanted = light.takes(name, may_be_hook=may_be_hook) if light else not only_tests_rules(name)
            (chosen if is_wanted else self.left_out).append(function)
        return chosen

    def _finds_many_rules(self, found: Sequence[Function]) -> bool:
        # Asking for the rules would load nftables where it is absent.
        if self._request.light or self._request.exhaustive or not CHAIN.any_of(f.name for f in found):
            return False
        directory = namespaces.Directory()
        for inode in directory.inodes():
            with contextlib.suppress(OSError), namespaces.entered(directory.path(inode) or "", inode):
                if nftables.has_more_than(MANY_RULES):
                    break
        else:
            return False
        self._notify(
            f"There are more than {MANY_RULES} firewall rules in {directory.spoken(inode)}, so the functions "
            "that run for each rule are not traced. Verdicts still name the rule. --exhaustive traces them."
        )
        return True

"""The fixture packet_fault."""

from __future__ import annotations

import contextlib
from typing import Any

import pytest

from pktrace.api.opening import fault
from pktrace.api.view import Trace
from pktrace.errors import CannotTrace


class Faults:
    def __init__(self, config: pytest.Config, stack: contextlib.ExitStack) -> None:
        self._options, self._stack = config.option, stack
        self._ignore = [*config.getini("pktrace_ignore"), *config.option.pktrace_ignore]

    def start(self, filter: str, **keywords: Any) -> Trace:
        """A test that lost no packet has shown nothing, so it never just runs on."""
        __tracebackhide__ = True
        try:
            return self._stack.enter_context(
                fault(filter, **{"light": self._options.pktrace_light, "ignore": self._ignore, **keywords})
            )
        except CannotTrace as error:
            problem = f"pktrace: {error}"
        if self._options.pktrace_required:
            pytest.fail(problem, pytrace=False)
        pytest.skip(problem)

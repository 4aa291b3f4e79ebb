"""pktrace functions: the functions that take an skb, their recorded arguments, and why any is left out."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import json
import sys

from pktrace.collect.discover.discovery import Function
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.output.safe import printable
from pktrace.subsystems.framework.declarations import ROLES


def _describe(function: Function, refusal: str) -> dict[str, object]:
    """Arguments count from 1."""
    return {
        "function": function.name,
        "module": function.module,
        "arguments": function.slots,
        "skb": (function.position or 0) + 1,
        "through": None if function.reach == "skb" else function.reach,
        "second_skb": None if function.other is None else function.other + 1,
        "returns": function.returns,
        "role": role.name.lower().replace("_", "-") if (role := ROLES.get(function.name)) else None,
        "not_attached": function.obstacle or refusal or None,
    }


def main(options: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        tracer = Tracer(Request(backend=options.backend), stack)
        if options.attach:
            tracer.start(lambda _text: None, lambda: False)
        found, refusals = tracer.functions or tracer.discover(), tracer.backend.skipped
    rows = [
        _describe(function, refusals.get((function.module, function.name), ""))
        for function in sorted(found, key=lambda function: function.name)
        if fnmatch.fnmatchcase(function.name, options.glob) or function.module == options.glob
    ]
    if options.json:
        print("".join(json.dumps(row) + "\n" for row in rows), end="")
    elif rows:
        from tabulate import tabulate

        cells = [[printable(str(value or "")) for value in row.values()] for row in rows]
        print(tabulate(cells, [name.replace("_", " ") for name in rows[0]], disable_numparse=True))
    left_out = sum(bool(row["not_attached"]) for row in rows)
    hint = "" if rows else " Is its module loaded?"
    print(f"{len(rows):,} functions, of which {left_out:,} cannot be attached.{hint}", file=sys.stderr)
    return 0

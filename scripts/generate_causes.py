"""Writes the tables of docs/causes.md from the code: python -m scripts.generate_causes"""

from __future__ import annotations

import re
from pathlib import Path

from pktrace.subsystems.framework.declarations import CAUSES

PAGE = Path(__file__).resolve().parent.parent / "docs/causes.md"
_HEAD = "| `cause` | The packet was dropped | `subcause` |\n|---|---|---|\n"


def page() -> str:
    rows = ""
    for cause in sorted((cause for cause in CAUSES if not cause.subcause), key=lambda cause: cause.name):
        finer = sorted(f"`{each.subcause}`" for each in CAUSES if each.name == cause.name and each.subcause)
        headline = re.sub(r"\{(\w+)\}", lambda word: word[1].upper(), cause.headline) or "(see below)"
        rows += f"| `{cause.name}` | {headline} | {', '.join(finer)} |\n"
    before, _, rest = PAGE.read_text().partition(_HEAD)
    return before + _HEAD + rows + rest[rest.index("\n\n") + 1 :]


if __name__ == "__main__":
    PAGE.write_text(page())

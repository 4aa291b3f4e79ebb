"""Keeps the recordings of the tests that pass, for the corpus: `./check corpus record`."""

import json
import os
import shutil
from pathlib import Path

FOLDER = os.environ.get("PKTRACE_RECORDINGS")
_offered = []  # by the running test
_kept = []


def offer(recording, name=None, span=None):
    """`name` replaces the test's own. `span` is its share of a shared trace, on the monotonic clock."""
    _offered.append({"recording": str(recording), "name": name, "span": span})


def settle(item, *, has_passed):
    group = item.path.stem.removeprefix("test_")
    own_name = item.name.removeprefix("test_").replace("[plain]", "").replace("[plain-", "[")
    _kept.extend(
        {**each, "group": group, "name": each["name"] or own_name} for each in _offered if has_passed
    )
    _offered.clear()


def save():
    """At the end, when a shared trace is whole."""
    if not FOLDER:
        return
    copies = {path: f"{number}.pktrace" for number, path in enumerate({each["recording"] for each in _kept})}
    for path, copy in copies.items():
        shutil.copyfile(path, Path(FOLDER, copy))
    index = [{**each, "recording": copies[each["recording"]]} for each in _kept]
    Path(FOLDER, "index.json").write_text(json.dumps(index))

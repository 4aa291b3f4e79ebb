"""Brings the corpus up to date, and shows what changed: `./check corpus`.

Its argument is a folder with one for each kernel, in which the tests have left new recordings.
"""

import difflib
import json
import re
import sys
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

from tests.corpus import archives
from tests.corpus.cutting import SharedTrace
from tests.corpus.replay import replay, texts
from tests.corpus.sources import is_wanted


def short(name):
    """Some tests have whole scripts as their parameters."""
    test, _, parameters = name.partition("[")
    words = re.sub(r"[^\w.:]+", "-", parameters).strip("-")
    if len(words) > 40:
        words = f"{words[:35]}-{zlib.crc32(parameters.encode()) & 0xFFFF:04x}"
    return f"{test}[{words}]" if words else test


def new_recordings(kernel, folder, work):
    """Each with its group and its name."""
    index = json.loads(Path(folder, "index.json").read_text())
    for source in {each["recording"] for each in index}:
        entries, path = [each for each in index if each["recording"] == source], Path(folder, source)
        spans = [tuple(each["span"]) for each in entries if each["span"]]
        shared = spans and SharedTrace(path, spans)
        for number, entry in enumerate(entries):
            if shared:
                path = Path(work, f"{kernel}-{source}-{number}")
                shared.write(tuple(entry["span"]), path)
            yield entry["group"], f"{short(entry['name'])}@{kernel}", path


def show(title, before, after):
    if changes := list(difflib.unified_diff(before, after, n=2, lineterm=""))[2:]:
        print(f"==== {title}", *changes, sep="\n")


def update(group, new, work):
    old = archives.unpack(group, work)
    paths = {name: path for name, path in {**old, **new}.items() if is_wanted(group, name)}
    replays, seen = {}, {}
    for name, path in archives.in_order(paths).items():
        replayed, test = replay(path), name.rpartition("@")[0]
        if replayed.gist() in seen.setdefault(test, []):
            continue
        seen[test].append(replayed.gist())
        replays[name] = replayed
        if name in new:
            show(f"{group}: {name}", replay(old[name]).gist() if name in old else [], replayed.gist())
    for name in old.keys() - replays.keys():
        print(f"==== {group}: {name} is gone, or is now as on another kernel")
    if new or old.keys() != replays.keys():
        archives.pack(group, {name: paths[name] for name in replays})
    for path, text in texts(group, replays).items():
        if not new and path.exists():
            show(path.name, path.read_text().splitlines(), text.splitlines())
        path.write_text(text)


def main(recordings):
    new = defaultdict(dict)
    with tempfile.TemporaryDirectory() as work:
        for index in recordings.glob("*/index.json"):
            for group, name, path in new_recordings(index.parent.name, index.parent, work):
                new[group][name] = path
        for group in sorted({*archives.groups(), *new}):
            update(group, new[group], work)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

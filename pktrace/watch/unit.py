"""The systemd unit of `pktrace watch --unit`."""

from __future__ import annotations

import os
import pkgutil
import re
import stat
from pathlib import Path

from pktrace.errors import UsageError


def unit(one_file: str | None) -> str:
    """The one file may have any name and need not be on systemd's PATH, so the unit names it in full."""
    text = (pkgutil.get_data("pktrace.watch", "pktrace-watch.service") or b"").decode()
    if one_file is None:
        return text
    if obstacle := _obstacle(one_file):
        raise UsageError(
            f"The unit would run {one_file!r} as root, but {obstacle}. Install the file, and ask that copy: "
            "sudo install FILE /usr/local/bin/pktrace && /usr/local/bin/pktrace watch --unit"
        )
    return re.sub(r"(?m)^ExecStart=.*?pktrace(?= watch )", f"ExecStart={one_file}", text)


def _obstacle(file: str) -> str | None:
    if not re.fullmatch(r"[\w/.+~@,-]+", file):
        return "systemd would misread that path"
    for path in (Path(file), *Path(file).parents):
        status = os.stat(path)
        # Debian gives /usr/local to the group staff, which it counts as root.
        others = stat.S_IWOTH if path.is_relative_to("/usr/local") else stat.S_IWOTH | stat.S_IWGRP
        if status.st_uid or status.st_mode & others:
            return f"another user can write to {path}"
    return None

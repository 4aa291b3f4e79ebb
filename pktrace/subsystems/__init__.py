"""What pktrace knows about the kernel, a file for each subsystem. Importing the package loads them all.

framework/ is what such a file is written with. docs/development.md has the recipe.
"""

import os
from importlib import import_module

_AREAS = ("core", "link", "ip", "netfilter", "transport", "tunnels")
# On another host the files are in memory, and their loader lists them.
_listdir = getattr(__spec__.loader, "listdir", os.listdir)

for _file, _area in sorted((file, area) for area in _AREAS for file in _listdir(f"{__path__[0]}/{area}")):
    if _file.endswith(".py") and not _file.startswith(("_", ".")):
        import_module(f"{__name__}.{_area}.{_file[:-3]}")

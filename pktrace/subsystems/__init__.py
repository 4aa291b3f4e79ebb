"""What pktrace knows about the kernel, a file for each subsystem. Importing the package loads them all.

declarations.py, rules.py, case.py and wording.py are what such a file is written with.
docs/development.md has the recipe.
"""

import os
from importlib import import_module

# On another host the files are in memory, and their loader lists them.
for _file in sorted(getattr(__spec__.loader, "listdir", os.listdir)(__path__[0])):
    if _file.endswith(".py") and not _file.startswith(("_", ".")):
        import_module(f"{__name__}.{_file[:-3]}")

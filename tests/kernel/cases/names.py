"""The cases, and their second view: what the client's host alone would see."""

import re
from pathlib import Path

ONE_HOST = "+one-host"
_SCRIPTS = {path.stem: path.read_text() for path in Path(__file__).parent.glob("*.sh")}

CASES = sorted(_SCRIPTS)
# A case that names its namespace has only that view.
FROM_ONE_HOST = [
    name + ONE_HOST for name in CASES if not re.search(r"--filter-netns|\bONE_HOST=no\b", _SCRIPTS[name])
]

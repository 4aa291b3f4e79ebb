"""The manifest of a DaemonSet that runs `pktrace watch` on every node."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Sequence
from string import Template


def manifest(image: str, arguments: Sequence[str], port: int) -> str:
    """Values are written as JSON, which is YAML too. The kubelet would expand a lone $(NAME)."""
    template = Template((pkgutil.get_data("pktrace.watch", "daemonset.yaml") or b"").decode())
    words = [word.replace("$", "$$") for word in ("watch", *arguments)]
    return template.substitute(image=json.dumps(image), arguments=json.dumps(words), port=port)

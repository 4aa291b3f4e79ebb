"""Where the one file's launcher enters pktrace. See scripts/standalone/launcher.zig."""

from __future__ import annotations

import os
import sys


def main() -> None:
    """The arguments begin with the name by which the file was started."""
    os.set_inheritable(int(sys._xoptions["lock"]), False)  # it keeps a newer version from removing this one
    del sys.argv[0]
    if sys.argv[1:] == ["--collector"]:
        from pktrace.session.launch import be_collector

        be_collector()
    else:
        from pktrace.cli import main as cli

        is_plugin = os.path.basename(sys.argv[0]) == "kubectl-pktrace"
        sys.exit(cli.as_kubectl_plugin() if is_plugin else cli.main())

"""Security modules: where their denials are logged, and whom they confine."""

from __future__ import annotations

import os

from pktrace.kernel import namespaces, roots
from pktrace.kernel.host import read_text
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import question
from pktrace.subsystems.framework.wording import Verbatim

AUDITD_PID, SELINUX = "/run/auditd.pid", "/sys/fs/selinux/enforce"
# ausearch does not find the records of AppArmor.
_SHOW_DENIALS = {"selinux": "ausearch -m avc -ts recent", "other": "tail -n 50 /var/log/audit/audit.log"}
_UNCONFINED = ("", "unconfined", "kernel", "_")  # the last is Smack's default
_UNCONFINED_TYPES = ("unconfined_t", "unconfined_service_t", "kernel_t", "spc_t")


@question(str)
def audited_module() -> str | None:
    """None without auditd. While that runs, denials do not reach the kernel's log."""
    if not any(map(os.path.exists, roots.views(AUDITD_PID))):
        return None
    return "selinux" if any(map(os.path.exists, roots.views(SELINUX))) else "other"


def denials(case: Case) -> Verbatim:
    """The command that shows them."""
    return Verbatim(_SHOW_DENIALS.get(case.ask(audited_module) or "", "dmesg"))


@question(str)
def security_label(pid: int) -> str | None:
    if not namespaces.sees_host_pids():  # the pid would be another process's here
        return None
    return read_text(f"/proc/{pid}/attr/current").strip("\0\n") or None


def confines(label: str) -> bool:
    """Under SELinux the type decides: a confined service may well have the user unconfined_u."""
    if label in _UNCONFINED or label.endswith((" (unconfined)", " (complain)")):
        return False
    parts = label.split(":")
    return len(parts) < 3 or parts[2] not in _UNCONFINED_TYPES

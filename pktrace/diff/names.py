"""Takes from a name what is generated anew in each run, so that `diff` can compare the rest."""

from __future__ import annotations

import re
from functools import lru_cache

_HEX = "[0-9a-f]"
_UUID = f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"

# Container runtimes, the clouds' network plugins, Calico, Cilium, Weave and OpenStack.
_DEVICE_PREFIX = "vethwe(?:pl|pg)|veth|eni|vlan|cali|lxc|gke|azv|oci|tap|br-|qv[ob]|qbr|(?:q[rg]|ha|[sf]g)-"
_PREFIXED_DEVICE = f"({_DEVICE_PREFIX}){_HEX}[0-9a-f-]{{6,}}"
_DEVICES = (
    _PREFIXED_DEVICE,
    "(veth)(?=.*[A-Z])[0-9A-Z]{6}",  # LXC
    f"(){_HEX}{{7,}}(?:_[hc])?",  # OVN
    f"(.{{8}}-)(?=.*[0-9])(?=.*[a-f]){_HEX}{{6}}",  # Antrea: the start of the pod's name, and a hash
)

# Kubernetes leaves vowels, 0, 1 and 3 out of its suffixes, so few words look like one.
_LETTER = "[bcdfghjklmnpqrstvwxz2456789]"
_WORDS = "https|httpd|smtp[sd]|snmpd|dhcp[dv46]|tftpd|mqtts|[pm][gs]sql|nfsv4|grpcs"
_SUFFIX = f"(?!{_WORDS}|[0-9]{{5}}){_LETTER}{{5}}"  # a number is a StatefulSet's ordinal
_NAMESPACES = (
    f"(){_HEX}{{7,}}",  # an inode or a container's id
    f"((?:[a-z]+-)?){_UUID}",
    f"(cni-|netns-|pod-){_HEX}[0-9a-f-]{{6,}}",
    f"(.+-)[0-9]{{8,10}}-((?:[0-9]+-)?){_LETTER}{{5}}",  # a CronJob's time, and perhaps an index
    f"(.+-)(?:[4-9bcdf]{{6,10}}|(?=[a-f]*[0-9]){_HEX}{{8,10}})-(?:{_LETTER}{{5}}|(?=[a-z]*[0-9])[a-z0-9]{{5}})",
    # A name of the greatest length has lost the end of its hash, or the dash before its suffix.
    f"((?:.+/)?(?=[^/]{{63}}$)[^/]+?)(?:-[4-9bcdf]{{0,10}})?-?{_LETTER}{{5}}",
    f"(.+-){_SUFFIX}",  # a DaemonSet's or a Job's pod
)

_IN_CHAIN = re.compile(
    f"{_PREFIXED_DEVICE}|(KUBE-SEP-|KUBE-POD-FW-)[A-Z2-7]{{16}}|(CNI-(?:DN-)?){_HEX}{{20,}}"
)


def _kept(match: re.Match[str]) -> str:
    return "".join(filter(None, match.groups())) + "*"


def _steady(name: str | None, patterns: tuple[str, ...]) -> str | None:
    if not name:
        return None
    return next((_kept(match) for pattern in patterns if (match := re.fullmatch(pattern, name))), name)


@lru_cache(maxsize=4096)
def steady_device(name: str | None) -> str | None:
    return _steady(name, _DEVICES)


@lru_cache(maxsize=4096)
def steady_namespace(name: str | None) -> str | None:
    """The pods of one workload get one name. A pod's is NAMESPACE/NAME."""
    return _steady(name, _NAMESPACES)


@lru_cache(maxsize=4096)
def steady_chain(name: str | None) -> str | None:
    """Network plugins name a pod's firewall chains after its device, or after a hash of its address."""
    return name and _IN_CHAIN.sub(_kept, name)

"""Which container or pod a process is in, from its cgroup and the files that runtimes keep."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pktrace.kernel.host import read_text

DOCKER_CONFIG = "/var/lib/docker/containers/{}/config.v2.json"
PODMAN_CONTAINERS = "/var/lib/containers/storage/overlay-containers/containers.json"
POD_LOGS = "/var/log/pods"  # NAMESPACE_POD_UID
CONTAINER_LOGS = "/var/log/containers"  # POD_NAMESPACE_CONTAINER-ID.log


class Identity(NamedTuple):
    container_id: str = ""
    container: str = ""
    pod: str = ""  # NAMESPACE/NAME

    def name(self) -> str | None:
        return self.pod or self.container or self.container_id[:12] or None

    def is_container(self, text: str) -> bool:
        return text == self.container or (len(text) >= 4 and self.container_id.startswith(text))

    def is_pod(self, text: str) -> bool:
        return text in (self.pod, self.pod.partition("/")[2])

    def is_called(self, kind: str, text: str) -> bool:
        """With kind `netns`, a container or a pod will do."""
        return (kind != "pod" and self.is_container(text)) or (kind != "container" and self.is_pod(text))


def names_of(kind: str, identities: Iterable[Identity]) -> set[str]:
    """What --container or --pod would take."""
    return {
        each.pod if kind == "pod" else each.container or each.container_id[:12] for each in identities
    } - {""}


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _container_name(container_id: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(read_text(DOCKER_CONFIG.format(container_id)))["Name"]).lstrip("/")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str({c["id"]: c for c in json.loads(read_text(PODMAN_CONTAINERS))}[container_id]["names"][0])
    ending = f"-{container_id}.log"
    return next(
        (log[: -len(ending)].split("_")[-1] for log in _listing(CONTAINER_LOGS) if log.endswith(ending)), ""
    )


def from_cgroup(cgroup: str) -> Identity:
    if machine := re.search(r"lxc\.payload\.([^/\n]+)|/machine-([^/\n]+)\.scope", cgroup):
        return Identity(container=(machine[1] or machine[2]).replace("\\x2d", "-"))
    if "conmon" in cgroup:  # a container's monitor, which stays in the host's namespace
        return Identity()
    ids = re.findall(r"\b[0-9a-f]{64}\b", cgroup)
    pod = ""
    if uid := re.search(r"pod([0-9a-f]{8}[-_0-9a-f]{24,28})", cgroup):
        ending = "_" + uid[1].replace("_", "-")
        names = (log[: -len(ending)].replace("_", "/") for log in _listing(POD_LOGS) if log.endswith(ending))
        pod = next(names, "pod-" + uid[1][:8])
    return Identity(ids[-1], _container_name(ids[-1]), pod) if ids else Identity(pod=pod)


def identify(pid: int) -> Identity:
    return from_cgroup(read_text(f"/proc/{pid}/cgroup"))


def identify_all(pids: Iterable[int], known: dict[str, Identity]) -> dict[int, Identity]:
    """Of those that are in a container. `known` keeps the work for next time, by cgroup."""
    cgroups = {pid: read_text(f"/proc/{pid}/cgroup") for pid in pids}
    current = {cgroup: known.get(cgroup) or from_cgroup(cgroup) for cgroup in set(cgroups.values())}
    known.clear()
    known.update(current)
    return {pid: known[cgroup] for pid, cgroup in cgroups.items() if known[cgroup].name()}


def select(pids: Iterable[int], kind: str, text: str) -> Iterator[int]:
    """The processes of the container or pod that is so called."""
    verdicts: dict[str, bool] = {}
    for pid in pids:
        cgroup = read_text(f"/proc/{pid}/cgroup")
        if cgroup not in verdicts:
            verdicts[cgroup] = from_cgroup(cgroup).is_called(kind, text)
        if verdicts[cgroup]:
            yield pid

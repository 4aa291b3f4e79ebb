"""Which container or pod a process is in, from its runtime's monitor, or else from its cgroup."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pktrace.kernel import roots, runtimes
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


def _container_name(container_id: str) -> str:
    """From the usual places, for when no monitor tells."""
    for path in roots.views(DOCKER_CONFIG.format(container_id)):
        if name := runtimes.text_at(runtimes.load_json(path), "Name").lstrip("/"):
            return name
    for path in roots.views(PODMAN_CONTAINERS):
        if name := runtimes.name_in_storage(runtimes.load_json(path), container_id):
            return name
    ending = f"-{container_id}.log"
    logs = roots.listing(CONTAINER_LOGS)
    return next((log[: -len(ending)].split("_")[-1] for log in logs if log.endswith(ending)), "")


def from_cgroup(cgroup: str) -> Identity:
    if machine := re.search(r"lxc\.payload\.([^/\n]+)|/machine-([^/\n]+)\.scope", cgroup):
        return Identity(container=(machine[1] or machine[2]).replace("\\x2d", "-"))
    if "conmon" in cgroup:  # a container's monitor, which stays in the host's namespace
        return Identity()
    container_id, pod = runtimes.id_in(cgroup), ""
    if uid := re.search(r"pod([0-9a-f]{8}[-_0-9a-f]{24,28})", cgroup):
        ending = "_" + uid[1].replace("_", "-")
        logs = roots.listing(POD_LOGS)
        names = (log[: -len(ending)].replace("_", "/") for log in logs if log.endswith(ending))
        pod = next(names, "pod-" + uid[1][:8])
    return Identity(container_id, container_id and _container_name(container_id), pod)


def _surroundings(pid: int) -> tuple[str, str]:
    """Its cgroup and its mount namespace. A rootless container may have no cgroup of its own."""
    return read_text(f"/proc/{pid}/cgroup"), roots.link(f"/proc/{pid}/ns/mnt")


@functools.lru_cache(maxsize=4096)
def _from_monitor(pid: int, cgroup: str, mounts: str) -> Identity:
    """Raises LookupError, which is not remembered: a parent may just have been exiting."""
    cgroup_id = "" if "conmon" in cgroup else runtimes.id_in(cgroup)
    for monitor in runtimes.monitors_above(pid):
        # The monitor's helpers share its mounts. So does a container's process that has entered the host's.
        is_apart = mounts != _surroundings(monitor.pid)[1]
        names = monitor.names(cgroup) if is_apart or cgroup_id else None
        if names and (is_apart or names[0] == cgroup_id):
            return Identity(*names)
    raise LookupError(pid)


def _identify(pid: int, cgroup: str, mounts: str) -> Identity:
    told = Identity()
    if mounts:  # else it has exited
        with contextlib.suppress(LookupError):
            told = _from_monitor(pid, cgroup, mounts)
    if told.container or told.pod:
        return told
    guessed = from_cgroup(cgroup)
    return guessed if told.container_id in ("", guessed.container_id) else told


def identify(pid: int) -> Identity:
    return _identify(pid, *_surroundings(pid))


def identify_all(pids: Iterable[int]) -> dict[int, Identity]:
    """Of those that are in a container."""
    known: dict[tuple[str, str], Identity] = {}
    found = {}
    for pid in sorted(pids):
        if (key := _surroundings(pid)) not in known:
            known[key] = _identify(pid, *key)
        if known[key].name():
            found[pid] = known[key]
    return found


def select(pids: Iterable[int], kind: str, text: str) -> Iterator[int]:
    """The processes of the container or pod that is so called."""
    return (pid for pid, identity in identify_all(pids).items() if identity.is_called(kind, text))

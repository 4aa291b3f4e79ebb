"""What a container's runtime calls it, from its monitor: the conmon or containerd shim that it descends from.

The monitor leads to the runtime's files wherever they are kept, so no daemon is asked. Anyone can start a
process of that name: its files are read as it sees them, and only if they are its user's.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from os.path import dirname
from typing import Any, NamedTuple

from pktrace.kernel import roots
from pktrace.kernel.host import read_text

ID = "[0-9a-f]{64}"
_MAX_ANCESTORS = 64
# The annotations of containerd's CRI; then those of CRI-O, which are also the labels that Docker gets.
_KUBERNETES_KEYS = (
    [f"io.kubernetes.cri.{key}" for key in ("container-name", "sandbox-namespace", "sandbox-name")],
    [f"io.kubernetes.{key}" for key in ("container.name", "pod.namespace", "pod.name")],
)
_SANDBOX = "POD"  # what stands for the name of a pod's own container

Names = tuple[str, str, str]  # a container's id, its name, and its pod's


def id_in(cgroup: str) -> str:
    """That of the innermost container."""
    ids = re.findall(rf"\b{ID}\b", cgroup)
    return ids[-1] if ids else ""


def text_at(content: Any, *keys: str | int) -> str:
    """Empty unless the JSON has a string there."""
    try:
        for key in keys:
            content = content[key]
    except (LookupError, TypeError):
        return ""
    return content.encode(errors="replace").decode()[:512] if isinstance(content, str) else ""


def load_json(path: str, owner: int = 0) -> Any:
    try:
        return json.loads(roots.read_file(path, owner))
    except (ValueError, RecursionError):
        return None


def _items(content: Any, key: str | None = None) -> list[Any]:
    content = content.get(key) if key and isinstance(content, dict) else content
    return content if isinstance(content, list) else []


def name_in_storage(listing: Any, container_id: str) -> str:
    """From the containers.json of podman's storage."""
    return next((text_at(c, "names", 0) for c in _items(listing) if text_at(c, "id") == container_id), "")


def _in_kubernetes(content: Any, *keys: str) -> tuple[str, str] | None:
    """The container and the pod."""
    for wanted in _KUBERNETES_KEYS:
        container, namespace, pod = (text_at(content, *keys, key) for key in wanted)
        if namespace and pod:
            return "" if container == _SANDBOX else container, f"{namespace}/{pod}"
    return None


class Monitor(NamedTuple):
    pid: int
    is_conmon: bool
    uid: int

    def names(self, cgroup: str) -> Names | None:
        """`cgroup` is that of the container's process."""
        words = read_text(f"/proc/{self.pid}/cmdline").split("\0")
        options = dict(reversed(list(zip(words, words[1:]))))
        return self._by_conmon(options, cgroup) if self.is_conmon else self._by_shim(options, id_in(cgroup))

    def _path(self, path: str) -> str:
        return roots.under(f"/proc/{self.pid}/root", path)

    def _load(self, path: str) -> Any:
        return load_json(self._path(path), self.uid)

    def _by_conmon(self, options: dict[str, str], cgroup: str) -> Names | None:
        container_id, bundle = options.get("-c", ""), options.get("-b", "")
        if not re.fullmatch(ID, container_id):
            return None
        # That of `podman exec` is in a folder of the container's own.
        bundle = "".join(bundle.partition(f"/{container_id}/userdata")[:2])
        spec = self._load(f"{bundle}/config.json")
        if kubernetes := _in_kubernetes(spec, "annotations"):
            return container_id, *kubernetes
        # The storage knows of a later `podman rename`.
        listings = (f"{dirname(dirname(bundle))}/{kind}containers.json" for kind in ("", "volatile-"))
        stored = (name_in_storage(self._load(listing), container_id) for listing in listings)
        name = next(filter(None, stored), options.get("-n", "")[:512])
        pod = re.search(rf"({ID})(?:\.slice)?/libpod-", cgroup) or re.fullmatch("([0-9a-f]{12})-infra", name)
        return container_id, name, self._podman_pod(dirname(dirname(dirname(bundle))), pod[1]) if pod else ""

    def _podman_pod(self, storage: str, pod_id: str) -> str:
        """Only podman's database has the name. Both kinds hold it as JSON, and a pod cannot be renamed."""
        record = re.compile(rb'\{"id":"%s[0-9a-f]*","name":"([\w.-]{1,253})"' % pod_id.encode())
        for database in ("db.sql", "libpod/bolt_state.db"):
            if found := record.search(roots.read_file(self._path(f"{storage}/{database}"), self.uid)):
                return found[1].decode()
        return ""

    def _by_shim(self, options: dict[str, str], cgroup_id: str) -> Names | None:
        """It works in its bundle. One shim serves a whole pod, whose other bundles lie beside that one."""
        bundle, own_id = roots.link(f"/proc/{self.pid}/cwd"), options.get("-id", "")[:512]
        if not own_id:
            return None
        beside = self._load(f"{dirname(bundle)}/{cgroup_id}/config.json") if cgroup_id else None
        container_id, spec = (cgroup_id, beside) if beside else (own_id, self._load(f"{bundle}/config.json"))
        name = text_at(spec, "annotations", "nerdctl/name")
        if not re.fullmatch(ID, container_id):  # ctr's user chooses the id, which is all the name that it has
            return "", name or container_id, ""
        if kubernetes := _in_kubernetes(spec, "annotations"):
            return container_id, *kubernetes
        # Docker mounts /etc/hosts and the like from its data root.
        for mount in _items(spec, "mounts"):
            if found := re.match(f"(.*/containers)/{ID}/", text_at(mount, "source")):
                config = self._load(f"{found[1]}/{container_id}/config.v2.json")
                if name_in_docker := text_at(config, "Name").lstrip("/"):
                    _, pod = _in_kubernetes(config, "Config", "Labels") or ("", "")
                    return container_id, name_in_docker, pod
        return container_id, name, ""


def monitors_above(pid: int) -> Iterator[Monitor]:
    """The nearest first: there are several where containers run in a container."""
    for generation in range(_MAX_ANCESTORS):
        status = re.match(
            r"(?s)Name:\t([^\n]*)\n.*?\bPPid:\t(\d+)\n.*?\bUid:\t(\d+)", read_text(f"/proc/{pid}/status")
        )
        if not status:
            return
        if generation and status[1] in ("conmon", "containerd-shim"):
            yield Monitor(pid, is_conmon=status[1] == "conmon", uid=int(status[3]))
        pid = int(status[2])

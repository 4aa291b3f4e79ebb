"""Network namespaces: their names, and how to get into them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence

from pktrace.kernel import containers, roots
from pktrace.kernel.containers import Identity
from pktrace.kernel.host import kernel_version, read_text
from pktrace.model import HOST

NAMED = "/run/netns"
OWN = "/proc/thread-self/ns/net"
_CLONE_NEWNET = 0x40000000
_LOWEST_INODE = 0xE0000000  # of a namespace, and far above any pid
_HOST_INODE, _HOST_INODE_SINCE = 0xEFFFFFF9, (6, 18)  # fixed since that kernel
_HOST_COOKIE = 1  # before it
_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_SO_NETNS_COOKIE = 71
_INIT = "/proc/1/ns/net"
# The names that containerd, podman and CRI-O make up.
_MADE_UP = re.compile(r"cni-|netns-|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except (OSError, ValueError):
        return 0


def own_inode() -> int:
    return _inode(OWN)


def init_inode() -> int:
    """Where process 1 is, and so root's shell. In a container that need not be the host's namespace."""
    return _inode(_INIT)


def is_host(inode: int, cookie: int) -> bool:
    """Whether it is the namespace that the kernel started with."""
    return inode == _HOST_INODE or cookie == _HOST_COOKIE


def sees_host_pids() -> bool:
    """A trace has the host's pids, which mean nothing in a container."""
    return _inode("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE


def host_inode() -> int:
    """0 if a container hides it."""
    if _inode("/proc/1/ns/pid") == _FIRST_PID_NAMESPACE:
        return init_inode()
    if kernel_version() >= _HOST_INODE_SINCE:
        return _HOST_INODE
    with contextlib.suppress(OSError), entered(_INIT, init_inode()), socket.socket(socket.AF_UNIX) as asker:
        cookie = int.from_bytes(asker.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), sys.byteorder)
        return init_inode() if cookie == _HOST_COOKIE else 0
    return 0


def _inode_on_host(path: str) -> int:
    return next(filter(None, map(_inode, roots.views(path))), 0)


def _named_files() -> dict[int, str]:
    return {_inode(path): path for _, path in sorted(roots.listing(NAMED).items(), reverse=True)}


def _names(files: dict[int, str]) -> dict[int, str]:
    return {inode: path.rpartition("/")[2] for inode, path in files.items() if inode}


def named() -> dict[int, str]:
    """The names that `ip netns` gave, by inode."""
    return _names(_named_files())


def container_notices(*, needs_network: bool = True) -> Iterator[str]:
    """Which flags pktrace's own container lacks, and whether its pids are not the kernel's."""
    unnamed = (
        "so namespaces, containers and sockets' owners have no names, and other namespaces' rules no text."
    )
    is_marked = "container" in os.environ or os.path.exists("/.dockerenv")
    is_nested = _inode("/proc/self/ns/pid") and not sees_host_pids()
    if is_nested and (roots.is_host_elsewhere() or not is_marked):
        yield (
            "This system runs in a nested PID namespace, as under WSL2. The pids that pktrace shows and "
            "filters on are the kernel's own, and not those of ps: go by the name, with `comm`. "
            "Only --pid takes those of ps."
        )
    if roots.is_host_elsewhere():
        network = init_inode()
    elif not is_marked:
        return
    elif not _inode(roots.HOST_ROOT):
        yield f"This container may not look into the host's processes, {unnamed} Start it with --privileged."
        return
    elif not sees_host_pids():
        yield f"This container cannot see the host's processes, {unnamed} Start it with --pid=host."
        network = host_inode()
    else:
        return
    if needs_network and own_inode() != network:
        yield (
            "This container has a network of its own, in which a command or a probe runs. "
            "For the host's, start it with --network=host."
        )


def is_inode(text: str) -> bool:
    """A filter takes such a number at its word, whether or not a namespace has it."""
    return text.startswith("inode:") or (text.isdecimal() and int(text) >= _LOWEST_INODE)


def pinned(kind: str, text: str) -> tuple[str, str]:
    """A pid stands for the namespace that it is in at the start, also after it has exited."""
    is_pid = kind == "netns" and text.isdecimal() and not _inode_on_host(f"{NAMED}/{text}")
    return kind, str((is_pid and _inode(f"/proc/{text}/ns/net")) or text)


def first_processes() -> dict[int, int]:
    """The lowest pid in each namespace. For the host's that is init, so no container lends it a name."""
    return {_inode(f"/proc/{pid}/ns/net"): pid for pid in reversed(roots.pids())}


@contextlib.contextmanager
def entered(path: str, inode: int) -> Iterator[None]:
    """Moves this thread into a namespace. It is opened only for that long, so as not to keep it alive."""
    setns = ctypes.CDLL(None, use_errno=True).setns
    with open(OWN, "rb") as home, open(path, "rb") as there:
        if os.fstat(there.fileno()).st_ino != inode:
            raise FileNotFoundError(path)
        if setns(there.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            yield
        finally:
            setns(home.fileno(), _CLONE_NEWNET)


class Directory:
    """The namespaces at one moment. Processes are looked through only when a name is not enough."""

    def __init__(self) -> None:
        self._files = _named_files()
        self.named = _names(self._files)
        self._tenants: dict[int, Identity] = {}
        self._processes: dict[int, int] | None = None

    def _pids(self) -> dict[int, int]:
        if self._processes is None:
            self._processes = first_processes()
        return self._processes

    def inodes(self) -> set[int]:
        return {*self.named, *self._pids()} - {0}

    def path(self, inode: int) -> str | None:
        if inode in self.named:
            return self._files[inode]
        if inode == _inode(OWN):
            return OWN
        return f"/proc/{self._pids()[inode]}/ns/net" if inode in self._pids() else None

    def way_in(self, inode: int) -> list[str] | None:
        """The words that run a command there, from the host's own namespace."""
        if inode in self.named:
            return ["ip", "netns", "exec", self.named[inode]]
        if inode == init_inode():
            return []
        return ["nsenter", f"--net=/proc/{self._pids()[inode]}/ns/net"] if inode in self._pids() else None

    def name(self, inode: int) -> str | None:
        name = self.named.get(inode)
        # A container runtime's made-up name says less than the pod's.
        if (name is None and inode != init_inode()) or _MADE_UP.match(name or ""):
            return self._container_name(inode) or name
        return name

    def _tenant(self, inode: int) -> Identity:
        if inode not in self._tenants:
            pid = self._pids().get(inode)
            self._tenants[inode] = containers.identify(pid) if pid else Identity()
        return self._tenants[inode]

    def _container_name(self, inode: int) -> str | None:
        """Each runtime and user has its own names. The oldest keeps a name, and the others go by id."""
        tenant = self._tenant(inode)
        name = tenant.name()
        if not name or "/" in tenant.pod:
            return name
        pids = self._pids()
        older = (self._tenant(other) for other, pid in pids.items() if other and pid < pids[inode])
        is_taken = name == HOST or name in self.named.values() or any(other.name() == name for other in older)
        return tenant.container_id[:12] or None if is_taken else name

    def spoken(self, inode: int) -> str:
        """Its name in a sentence."""
        if inode == host_inode() and not self.is_host_name_taken():
            return HOST
        return self.name(inode) or str(inode)

    def is_host_name_taken(self) -> bool:
        """Whether `ip netns` calls another namespace `host`, which then keeps the name."""
        return _inode_on_host(f"{NAMED}/{HOST}") not in (0, host_inode())

    def find(self, kind: str, text: str) -> set[int]:
        """The inodes that a filter's `netns`, `container` or `pod` stands for."""
        found = self._find(kind, text)
        return {host_inode()} - {0} if not found and (kind, text) == ("netns", HOST) else found

    def _find(self, kind: str, text: str) -> set[int]:
        if kind == "netns":
            if inode := _inode_on_host(text if "/" in text else f"{NAMED}/{text}"):
                return {inode}
            if text.isdecimal():
                return {int(text) if int(text) >= _LOWEST_INODE else _inode(f"/proc/{text}/ns/net")} - {0}
            if text.startswith("inode:") and text[6:].isdecimal():  # as pwru writes it
                return {int(text[6:])}
        return {_inode(f"/proc/{pid}/ns/net") for pid in containers.select(roots.pids(), kind, text)} - {0}

    def containers(self) -> dict[int, set[Identity]]:
        """By inode."""
        found: dict[int, set[Identity]] = {}
        for pid, identity in containers.identify_all(roots.pids()).items():
            if inode := _inode(f"/proc/{pid}/ns/net"):
                found.setdefault(inode, set()).add(identity)
        return found

    def devices(self, inodes: Iterable[int] | None = None) -> set[str]:
        """The names in these namespaces, or in all."""
        names: set[str] = set()
        for inode in self.inodes() if inodes is None else inodes:
            with contextlib.suppress(OSError), entered(self.path(inode) or "", inode):
                lines = read_text("/proc/thread-self/net/dev").splitlines()[2:]
                names.update(line.rpartition(":")[0].strip() for line in lines)
        return names

    def sets(self, wanted: Sequence[tuple[str, str]]) -> dict[int, int]:
        """For each inode, a bit for each of the wanted names that it has."""
        bits: dict[int, int] = {}
        for index, (kind, text) in enumerate(wanted):
            for inode in self.find(kind, text):
                bits[inode] = bits.get(inode, 0) | 1 << index
        return bits

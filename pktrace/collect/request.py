"""What a collector is asked to do. It travels to another process or host through typed.py."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from pktrace.abi import MAX_SHOWN_FIELDS
from pktrace.errors import UsageError
from pktrace.filter.tree import Connection, Tree

BACKENDS = ("tracing-multi", "kprobe-multi", "trampoline", "kprobe")
DETAILS = ("stack", "caller", "meta", "skb", "shared-info", "cb", "conntrack")
MAX_SNAPLEN = 2048


class Limit(NamedTuple):
    """The whole numbers that an option or an argument takes."""

    low: int
    high: int = 10**12
    power_of_two: bool = False

    def __str__(self) -> str:
        return (
            f"a {'power of two' if self.power_of_two else 'whole number'} from {self.low:,} to {self.high:,}"
        )

    def allows(self, value: object) -> bool:
        if not isinstance(value, int) or (self.power_of_two and value & (value - 1)):
            return False
        return self.low <= value <= self.high

    def check(self, name: str, value: object) -> None:
        if not self.allows(value):
            raise UsageError(f"{name} takes {self}, not {value!r}.")

    def parse(self, text: str) -> int:
        """Raises ValueError with what it takes."""
        if not (text.isascii() and text.isdigit() and len(text) < 19 and self.allows(int(text))):
            raise ValueError(self)
        return int(text)


LIMITS = {
    "sample": Limit(1, 10**9),
    "snaplen": Limit(0, MAX_SNAPLEN),
    "ring_mib": Limit(1, 1024, power_of_two=True),
    "max_packets": Limit(16, 65536, power_of_two=True),
}


class Fault(NamedTuple):
    """Which of the matching packets that reach a socket are dropped: the first few, or a seeded share."""

    first: int = 0
    percent: float = 0.0
    seed: int = 0
    seconds: Optional[float] = None  # after which the kernel drops no more

    @classmethod
    def of(cls, text: str, seed: int = 0) -> "Fault":
        """From `3` or `20%`. Raises ValueError with what it takes."""
        if re.fullmatch(r"[0-9]{1,12}", text) and int(text):
            return cls(first=int(text))
        if re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,6} ?%", text) and 0 < float(text[:-1]) <= 100:
            return cls(percent=float(text[:-1]), seed=seed)
        raise ValueError("a number of packets, such as 1, or a share up to 100%, such as 20%")


SEEDS = Limit(0, 10**18 - 1)
PIDS = Limit(1, 1 << 22)


@dataclass
class Request:
    filter: Optional[Tree] = None  # None takes every network packet
    filter_text: str = ""
    backend: str = "auto"
    light: bool = False  # attach only what the verdicts need
    counts: bool = False  # nothing shows single packets: be light, and count the ordinary ones in the kernel
    exhaustive: bool = False
    inner: bool = False
    conntrack: bool = False
    keep_ssh: bool = False  # also trace the ssh connection that the collector was started over
    returns: bool = False
    drops_only: bool = False
    sample: int = 1  # follow one matching packet in this many
    snaplen: int = 0  # 0 keeps headers only
    payload: bool = True  # and the little of it that findings need: see bpf/payload.h
    ring_mib: int = 16
    max_packets: int = 8192  # followed at once
    details: list[str] = field(default_factory=list)  # from DETAILS, recorded at every hop
    show: list[str] = field(default_factory=list)  # field paths such as skb.sk.sk_state
    non_skb_functions: list[str] = field(default_factory=list)
    all_programs: bool = False  # trace every tc and XDP program, however many there are
    modules: Optional[list[str]] = None  # None is every module
    kernel_btf: Optional[str] = None
    cache: bool = True
    list_containers: bool = False  # and namespaces and devices, for a recording
    watch_places: bool = False  # list all of those, and also the short-lived ones, for expectations
    heartbeat: bool = False  # a TICK about once a second, also while there is no traffic
    keeps_history: bool = True  # of changes to the configuration
    # For a collector in a pod:
    host_name: Optional[str] = None  # the node's, which need not be its kernel's
    lifeline: Optional[str] = None  # a FIFO to hold open; the pod ends when it is closed
    fellow_streams: int = 0  # of the whole trace, if their connections are to be found: see carriers.py
    carriers: list[Connection] = field(default_factory=list)  # those that were found
    uprobes: list[str] = field(default_factory=list)  # each FILE:FUNCTION
    fault: Optional[Fault] = None
    # Only the packets of some processes, by their pids as the collector sees them:
    pids: list[int] = field(default_factory=list)  # these, with the descendants that they have or get
    children_of: Optional[int] = None  # the descendants that this one gets from now on
    marks_owned: bool = False  # mark their packets, and leave the others in

    @property
    def watches_processes(self) -> bool:
        return bool(self.pids) or self.children_of is not None

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            limit.check(name, getattr(self, name))
        for pid in self.pids:
            PIDS.check("pid", pid)
        if self.light and self.exhaustive:
            raise UsageError(
                "--exhaustive runs the filter at every function, and --light attaches few. Give one of them."
            )
        for text in self.uprobes:
            if not all(text.rpartition(":")):
                raise UsageError(f"--uprobe takes FILE:FUNCTION, such as libc:getaddrinfo, not {text!r}.")
        if self.fault:
            self._check_fault()
        if len(self.show) > MAX_SHOWN_FIELDS:
            raise UsageError(f"--show takes {MAX_SHOWN_FIELDS} fields at most. For all, use --output-skb.")

    def _check_fault(self) -> None:
        if self.filter is None:
            raise UsageError("pktrace fault needs a filter, or it would drop anybody's packets. Give one.")
        if self.keep_ssh or self.conntrack or self.inner:
            raise UsageError(
                "With --keep-ssh, --conntrack or --inner, pktrace fault could cut the connection that you "
                "are logged in over. Leave it out, and filter on the packet as its socket gets it."
            )
        if self.sample > 1:
            raise UsageError("--sample would hide packets that pktrace fault drops. Leave it out.")
